// The fields of a rule.

import { DESCRIPTION, LOCAL, SECRET } from "../parts/common-fields.js";

const namesOf = (parts) => [["", "None"], ...parts.map(({ name }) => [name])];

export function ruleFields({ templates, receivers }) {
  const outputIs =
    (...outputs) =>
    (draft) =>
      outputs.includes(draft.output);
  const posts = { group: "Posting", when: (draft) => Boolean(draft.receiver) };
  const looksUp = {
    group: "Fetching the full record",
    when: (draft) => Boolean(draft["lookup.receiver"]),
  };
  return [
    DESCRIPTION,
    {
      key: "subscriptions",
      label: "Subscriptions",
      kind: "lines",
      rows: 2,
      placeholder: "orders/>",
      hint: "The events that it handles, one pattern on each line.",
      says: /subscriptions or a queue/,
    },
    {
      key: "event_filter",
      label: "Event filter",
      code: true,
      placeholder: "region = 'uk'",
      hint: "A selector, on properties and headers.",
    },
    {
      key: "payload_filter",
      label: "Payload filter",
      code: true,
      placeholder: "total > `100`",
      hint: "JMESPath, on the body or the record.",
    },
    {
      key: "output",
      label: "Output",
      options: [
        ["payload", "The payload"],
        ["metadata", "The values before and after"],
        ["id", "The id alone"],
      ],
    },
    { key: "keys", label: "Keys", code: true, hint: "JMESPath.", when: outputIs("id", "metadata") },
    {
      key: "before",
      label: "Values before",
      code: true,
      hint: "JMESPath.",
      when: outputIs("metadata"),
    },
    {
      key: "after",
      label: "Values after",
      code: true,
      hint: "JMESPath.",
      when: outputIs("metadata"),
    },
    {
      key: "fields",
      label: "Only these fields",
      kind: "json",
      rows: 1,
      wide: false,
      placeholder: '["id", "total"]',
      when: outputIs("payload"),
    },
    {
      key: "topic_template",
      label: "Topic template",
      options: namesOf(templates),
      hint: "The topic that it publishes to.",
    },
    {
      key: "receiver",
      label: "Receiver",
      options: namesOf(receivers),
      hint: "Or where it posts to.",
    },
    { key: "enabled", label: "Enabled", kind: "check", initial: true },
    {
      key: "lookup.receiver",
      label: "Fetch from",
      options: namesOf(receivers),
      group: looksUp.group,
    },
    { key: "lookup.path", label: "Path of the record", code: true, blank: "", ...looksUp },
    {
      key: "lookup.select",
      label: "Part of the answer",
      code: true,
      hint: "JMESPath.",
      ...looksUp,
    },
    {
      key: "path",
      label: "Path",
      code: true,
      blank: "",
      wide: true,
      hint: "Added to the receiver's URL.",
      ...posts,
    },
    { key: "bundle_size", label: "Bundle size", kind: "number", initial: 1, blank: 1, ...posts },
    {
      key: "bundle_wait_ms",
      label: "Wait for a bundle",
      kind: "span",
      initial: 1000,
      blank: 0,
      ...posts,
    },
    { key: "headers", label: "Headers", kind: "pairs", rows: 2, ...posts },
    {
      key: "secret_headers",
      label: "Secret headers",
      kind: "pairs",
      rows: 2,
      hint: SECRET,
      ...posts,
    },
    {
      key: "queue",
      label: "Drain a queue",
      hint: "In place of subscriptions.",
      says: /subscriptions or a queue|names the queue/,
      codes: ["invalid-queue-name", "queue-not-found"],
      group: "More",
    },
    {
      key: "owner",
      label: "Owner",
      placeholder: "Whoever makes it",
      hint: "The user whose rights it runs with.",
      says: /names the user|run as/,
      group: "More",
    },
    { ...LOCAL, group: "More" },
  ];
}
