// The settings of a queue or a topic endpoint, and the dialogs that make, change and delete one.

import { api, get, targetOf } from "../api.js";
import * as format from "../format.js";
import { openDelete, openEdit, openNew } from "../parts/collections.js";
import { LOCAL, SUBSCRIPTION_CODES } from "../parts/common-fields.js";
import { openForm, withLatest } from "../parts/dialogs.js";
import { go } from "../router.js";

export const FAMILIES = {
  queues: { place: "queues", noun: "queue" },
  "topic-endpoints": { place: "topic-endpoints", noun: "topic endpoint", isEndpoint: true },
};

const [LIMITS, FAILURES, MORE] = ["Limits", "Retries and dead letters", "Order, pauses and rights"];

export const SETTINGS = [
  {
    key: "access",
    label: "Access",
    options: [
      ["exclusive", "Exclusive"],
      ["non-exclusive", "Non-exclusive"],
    ],
    hint: "One consumer at a time, or all in turn.",
  },
  {
    key: "selector",
    label: "Selector",
    code: true,
    placeholder: "region = 'uk'",
    codes: ["invalid-selector"],
    hint: "Takes only what matches.",
  },
  {
    key: "max_bytes",
    label: "Size limit",
    kind: "size",
    initial: 5e9,
    placeholder: "None",
    group: LIMITS,
  },
  {
    key: "max_messages",
    label: "Message limit",
    kind: "number",
    placeholder: "None",
    group: LIMITS,
  },
  {
    key: "overflow",
    label: "When full",
    options: [
      ["refuse", "Refuse new messages"],
      ["drop-oldest", "Drop the oldest"],
    ],
    group: LIMITS,
  },
  {
    key: "ttl_ms",
    label: "Time to live",
    kind: "span",
    placeholder: "For ever, or such as 1h30m",
    group: LIMITS,
  },
  {
    key: "max_redeliveries",
    label: "Redelivery limit",
    kind: "number",
    placeholder: "None",
    group: FAILURES,
  },
  {
    key: "ack_timeout_ms",
    label: "Acknowledgement time-out",
    kind: "span",
    placeholder: "None, or such as 30s",
    group: FAILURES,
  },
  {
    key: "redelivery_delay_ms",
    label: "First redelivery delay",
    kind: "span",
    placeholder: "100ms from the third failure, or such as 1s",
    group: FAILURES,
  },
  {
    key: "redelivery_delay_max_ms",
    label: "Longest redelivery delay",
    kind: "span",
    initial: 64_000,
    required: true,
    group: FAILURES,
  },
  {
    key: "dead_letter_queue",
    label: "Dead-letter queue",
    initial: "#DEAD_MSG_QUEUE",
    hint: "With none, dead letters are discarded.",
    codes: ["queue-not-found", "invalid-queue-name"],
    wide: true,
    group: FAILURES,
  },
  {
    key: "last_value",
    label: "Keeps",
    options: [
      ["none", "Every message"],
      ["one", "The last value"],
      ["per-key", "The last of each key"],
    ],
    group: MORE,
  },
  { key: "owner", label: "Owner", placeholder: "A user who may consume it", group: MORE },
  { key: "order_by_key", label: "Order by key", kind: "check", group: MORE },
  { key: "open_to_all", label: "Any user may consume it", kind: "check", group: MORE },
  { key: "publishing_paused", label: "Publishing paused", kind: "check", group: MORE },
  { key: "delivery_paused", label: "Delivery paused", kind: "check", group: MORE },
  { ...LOCAL, group: MORE },
];

const ONE = {
  key: "subscription",
  label: "Subscription",
  code: true,
  wide: true,
  placeholder: "orders/>",
  codes: SUBSCRIPTION_CODES,
};
const MANY = {
  key: "subscriptions",
  label: "Subscriptions",
  kind: "lines",
  rows: 2,
  placeholder: "orders/>",
  hint: "One on each line. You can add them later.",
  codes: SUBSCRIPTION_CODES,
};

export function createQueue({ place, noun, isEndpoint }) {
  const fields = [isEndpoint ? { ...ONE, required: true } : MANY, ...SETTINGS];
  openNew(`New ${noun}`, place, fields, (name) => go([place, name]));
}

export function editQueue({ place, isEndpoint }, queue) {
  openEdit(place, queue, isEndpoint ? [ONE, ...SETTINGS] : SETTINGS);
}

export function deleteQueue({ place, noun }, { name }) {
  const text = (count) => `It holds ${format.plural(count, "message")}, which will be deleted with it.`;
  const weigh = ({ depth }) => ({ count: depth, text });
  openDelete(place, name, { noun, weigh, onDeleted: () => go([place]) });
}

export function purgeQueue({ place }, { name }) {
  const [title, target] = [`Purge ${name}?`, targetOf(place, name)];
  const stake = (count) =>
    `It holds ${format.plural(count, "message")}, which will be deleted. This cannot be undone.`;
  async function onSubmit(_, __, { discard }) {
    const answer = await api("DELETE", `${target}/messages`, undefined, { query: { discard } });
    return `Deleted ${format.plural(answer.deleted_messages, "message")}.`;
  }
  const open = ({ depth }) =>
    openForm(title, { discard: depth, stake, submit: "Purge", danger: true, onSubmit });
  withLatest(title, () => get(target), open);
}
