// Rewords the node's errors for a page, since the node writes them for programs and the command line.

import { QUEUE_FIELDS } from "../../generated/settings.js";

const REMEDIES = {
  "queue-not-found": "Check the name, or create it on the Queues page.",
  "tenant-not-found": "Check the name. The operator creates tenants on the Tenants page.",
  "replay-log-not-found": "Set one up on the Replay page. It keeps what is published from then on.",
  "queue-paused": "Try again later, or edit the queue to resume it.",
  "message-not-found": "The Trace page shows what became of it.",
};
const ABOUT_OTHER_TOOLS = /`meshmq |\/api\/v1|\b(PUT|PATCH)\b|discard=|"\w+": /;
const queueLabel = (key) => QUEUE_FIELDS.find((field) => field.key === key).label;
// The labels of settings that an error may name, though they belong to another form.
const LABELS = {
  max_subscriptions: "Subscription limit",
  replay_max_bytes: "Replay log limit",
  clients_paused: "Clients paused",
  max_messages: queueLabel("max_messages"),
  max_bytes: queueLabel("max_bytes"),
};
// Quoted text is a user's own value, so a setting's key inside it is not replaced.
const KEY_OR_QUOTED = /(?<!\w)'[^']*'|"[^"]*"|\b([a-z]+(?:[_.][a-z]+)+|ca)\b/g;

/** Returns an error's text, with each setting's key replaced by its label in `beside` or `fields`. */
export function errorText({ code, message, remedy = "" }, fields = [], beside = null) {
  const labelOf = (key) =>
    (fields.find((each) => each.key === key) ?? fields.find((each) => each.key.startsWith(`${key}.`)))
      ?.label ?? LABELS[key];
  const sentences = (remedy ?? "").split(/(?<=\.) (?=[A-Z`])/);
  const usable = sentences.filter((each) => !ABOUT_OTHER_TOOLS.test(each));
  const advice = (usable.length < sentences.length && REMEDIES[code]) || usable.join(" ");
  return `${message} ${advice}`
    .replace(/^In '(\w+)': /, (whole, key) => (beside ? "" : `In ${labelOf(key) ?? key}: `))
    .replace(/^The setting '(\w+)'/, (whole, key) => beside?.label ?? labelOf(key) ?? whole)
    .replace(KEY_OR_QUOTED, (whole, key) => (key && labelOf(key) ? `“${labelOf(key)}”` : whole))
    .replace(/a whole number of milliseconds above 0, or a duration such as "30s"/, "a duration above 0, such as 30s")
    .replace(/cannot be null\./, "cannot be empty.")
    .replace(/[,;] or null\./, ", or empty.")
    .trim();
}
