// The settings of a queue or a topic endpoint, and the dialogs that make, change and delete one.

import { LOCAL_SETTINGS, QUEUE_FIELDS } from "../../generated/settings.js";
import { api, get, targetOf } from "../api.js";
import * as format from "../format.js";
import { openDelete, openEdit, openNew } from "../parts/collections.js";
import { openForm, withLatest } from "../parts/dialogs.js";
import { go } from "../router.js";

export const FAMILIES = {
  queues: { place: "queues", noun: "queue" },
  "topic-endpoints": { place: "topic-endpoints", noun: "topic endpoint", isEndpoint: true },
};

export const isReadOnly = (queue) => ["outbox", "pending-dead-letters"].includes(queue.kind);

// An empty field means no value, so an empty name or key is typed as a pair of quotes.
const EMPTY = '""';
const mayBeEmpty = (text) => (text === EMPTY ? "" : text);

// The node declares the settings. Only how a few of them are laid out is decided here.
const LAYOUT = {
  subscriptions: { rows: 2, hint: "One on each line. You can add them later." },
  selector: { code: true },
  dead_letter_queue: { wide: true },
  dead_letter_exchange: {
    read: mayBeEmpty,
    show: (name) => name || EMPTY,
    hint: `Publish failed messages to this exchange instead. ${EMPTY} is the default exchange.`,
  },
  dead_letter_routing_key: { read: mayBeEmpty, show: (key) => key || EMPTY },
  remote_sites: { rows: 2 },
};
const FIELDS = QUEUE_FIELDS.map((field) => ({ ...field, ...LAYOUT[field.key] }));

/** Every setting but the subscriptions, which have a tab of their own once the queue exists. */
export const SETTINGS = FIELDS.filter(({ key }) => key !== "subscriptions");

const SUBSCRIPTIONS = FIELDS.find(({ key }) => key === "subscriptions");
const SUBSCRIPTION = {
  key: "subscription",
  label: "Subscription",
  code: true,
  wide: true,
  placeholder: SUBSCRIPTIONS.placeholder,
  codes: SUBSCRIPTIONS.codes,
};

const ENDPOINT_SETTINGS = SETTINGS.filter(
  ({ key }) => !["home", "home_queue", "remote_sites"].includes(key),
);

export function createQueue({ place, noun, isEndpoint }) {
  const fields = isEndpoint
    ? [{ ...SUBSCRIPTION, required: true }, ...ENDPOINT_SETTINGS]
    : [SUBSCRIPTIONS, ...SETTINGS];
  openNew(`New ${noun}`, place, fields, (name) => go([place, name]));
}

export function editQueue({ place, isEndpoint }, queue) {
  const own = SETTINGS.filter(({ key }) => !queue.home || LOCAL_SETTINGS.includes(key));
  openEdit(place, queue, isEndpoint ? [SUBSCRIPTION, ...ENDPOINT_SETTINGS] : own);
}

export function deleteQueue({ place, noun }, { name }) {
  const text = (count) => `It holds ${format.plural(count, "message")}, which will be deleted with it.`;
  const countLoss = ({ depth }) => ({ count: depth, text });
  openDelete(place, name, { noun, countLoss, onDeleted: () => go([place]) });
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
