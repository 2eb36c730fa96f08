// The fields of rules, topic templates and receivers. A key such as `auth.token` is nested.

import { Button } from "../parts/basics.js";
import { html } from "../ui.js";

const DESCRIPTION = { key: "description", label: "Description", blank: "", wide: true };
const LOCAL = { key: "local", label: "Local to this site", kind: "check", hint: "An export leaves it out." };
const SECRET = "A saved secret shows as (secret), and stays if you leave that.";

export function flattened(part) {
  const inner = (key) => Object.entries(part[key] ?? {}).map(([name, value]) => [`${key}.${name}`, value]);
  return { ...part, ...Object.fromEntries([...inner("auth"), ...inner("lookup")]) };
}

/** An inner object whose first field is empty is null. */
export function nested(settings) {
  const whole = {};
  for (const [key, value] of Object.entries(settings)) {
    const [outer, inner] = key.split(".");
    if (!inner) whole[outer] = value;
    else if (!(outer in whole)) whole[outer] = value === null ? null : { [inner]: value };
    else if (whole[outer]) whole[outer][inner] = value;
  }
  return whole;
}

const namesOf = (parts) => [["", "None"], ...parts.map(({ name }) => [name])];

export function ruleFields({ templates, receivers }) {
  const outputIs = (...outputs) => (draft) => outputs.includes(draft.output);
  const posts = { group: "Posting", when: (draft) => Boolean(draft.receiver) };
  const looksUp = { group: "Fetching the full record", when: (draft) => Boolean(draft["lookup.receiver"]) };
  return [
    DESCRIPTION,
    { key: "subscriptions", label: "Subscriptions", kind: "lines", rows: 2, placeholder: "orders/>", hint: "The events that it handles, one pattern on each line." },
    { key: "event_filter", label: "Event filter", code: true, placeholder: "region = 'uk'", hint: "A selector, on properties and headers." },
    { key: "payload_filter", label: "Payload filter", code: true, placeholder: "total > `100`", hint: "JMESPath, on the body or the record." },
    { key: "output", label: "Output", options: [["payload", "The payload"], ["metadata", "The values before and after"], ["id", "The id alone"]] },
    { key: "keys", label: "Keys", code: true, hint: "JMESPath.", when: outputIs("id", "metadata") },
    { key: "before", label: "Values before", code: true, hint: "JMESPath.", when: outputIs("metadata") },
    { key: "after", label: "Values after", code: true, hint: "JMESPath.", when: outputIs("metadata") },
    { key: "fields", label: "Only these fields", kind: "json", rows: 1, wide: false, placeholder: '["id", "total"]', when: outputIs("payload") },
    { key: "topic_template", label: "Topic template", options: namesOf(templates), hint: "The topic that it publishes to." },
    { key: "receiver", label: "Receiver", options: namesOf(receivers), hint: "Or where it posts to." },
    { key: "enabled", label: "Enabled", kind: "check", initial: true },
    { key: "lookup.receiver", label: "Fetch from", options: namesOf(receivers), group: looksUp.group },
    { key: "lookup.path", label: "Path of the record", code: true, blank: "", ...looksUp },
    { key: "lookup.select", label: "Part of the answer", code: true, hint: "JMESPath.", ...looksUp },
    { key: "path", label: "Path", code: true, blank: "", wide: true, hint: "Added to the receiver's URL.", ...posts },
    { key: "bundle_size", label: "Bundle size", kind: "number", initial: 1, blank: 1, ...posts },
    { key: "bundle_wait_ms", label: "Wait for a bundle", kind: "span", initial: 1000, blank: 0, ...posts },
    { key: "headers", label: "Headers", kind: "pairs", rows: 2, ...posts },
    { key: "secret_headers", label: "Secret headers", kind: "pairs", rows: 2, hint: SECRET, ...posts },
    { key: "queue", label: "Drain a queue", hint: "In place of subscriptions.", group: "More" },
    { ...LOCAL, group: "More" },
  ];
}

const authIs = (type) => ({ required: true, when: (draft) => draft["auth.type"] === type });
const [RETRIES, SAFETY] = ["Time-outs and retries", "Headers, signing and trust"];

export const RECEIVER_FIELDS = [
  DESCRIPTION,
  { key: "url", label: "URL", code: true, required: true, wide: true, placeholder: "https://example.com/events" },
  { key: "method", label: "Method", options: [["POST"], ["PUT"]] },
  { key: "auth.type", label: "Authentication", options: [["", "None"], ["basic", "Basic"], ["bearer", "Bearer token"], ["oauth", "OAuth client credentials"]] },
  { key: "auth.username", label: "User name", ...authIs("basic") },
  { key: "auth.password", label: "Password", kind: "password", autocomplete: "new-password", ...authIs("basic") },
  { key: "auth.token", label: "Token", kind: "password", autocomplete: "new-password", wide: true, ...authIs("bearer") },
  { key: "auth.token_url", label: "Token URL", code: true, wide: true, ...authIs("oauth") },
  { key: "auth.client_id", label: "Client id", ...authIs("oauth") },
  { key: "auth.client_secret", label: "Client secret", kind: "password", autocomplete: "new-password", ...authIs("oauth") },
  { key: "auth.scope", label: "Scope", ...authIs("oauth"), required: false },
  { key: "auth.audience", label: "Audience", ...authIs("oauth"), required: false },
  { key: "auth.credentials_in", label: "Send them in", options: [["header", "A header"], ["body", "The body"]], ...authIs("oauth") },
  { key: "timeout_ms", label: "Time-out", kind: "span", initial: 30_000, required: true, group: RETRIES },
  { key: "max_attempts", label: "Most attempts", kind: "number", placeholder: "No limit", group: RETRIES },
  { key: "retry_delay_ms", label: "First retry delay", kind: "span", initial: 500, required: true, group: RETRIES },
  { key: "retry_delay_max_ms", label: "Longest retry delay", kind: "span", initial: 60_000, required: true, group: RETRIES },
  { key: "dead_letter_statuses", label: "Statuses that dead-letter", kind: "json", rows: 1, blank: [], placeholder: "[400, 422]", group: RETRIES },
  { key: "headers", label: "Headers", kind: "pairs", rows: 2, placeholder: "X-Source: meshmq", group: SAFETY },
  { key: "secret_headers", label: "Secret headers", kind: "pairs", rows: 2, hint: SECRET, group: SAFETY },
  { key: "signing_secret", label: "Signing secret", kind: "password", autocomplete: "new-password", wide: true, group: SAFETY },
  { key: "ca", label: "Certificate authority", kind: "area", placeholder: "-----BEGIN CERTIFICATE-----", group: SAFETY },
  LOCAL,
];

const SOURCES = { text: "Fixed text", value: "From the body", property: "A property", level: "Source level", system: "System field" };
const EXAMPLES = { text: "orders", value: "data.country", property: "region", level: "2" };
const SYSTEM_FIELDS = ["site", "tenant", "user", "date", "time", "year", "month", "day", "id", "key", "topic"];
const sourceOf = (level) => Object.keys(SOURCES).find((each) => level[each] != null);

export const levelsText = (levels) =>
  levels.map((each) => each.text ?? `{${each.level ? "level " : ""}${each[sourceOf(each)]}}`).join("/");

function Levels({ id, value: levels, onChange }) {
  function row(level, at) {
    const source = sourceOf(level);
    const put = (changed) => onChange(levels.with(at, changed));
    const setSource = ({ target }) => put({ [target.value]: { system: "site", level: 1 }[target.value] ?? "" });
    const setValue = ({ target }) => put({ ...level, [source]: source === "level" && target.value ? Number(target.value) : target.value });
    const own = { "aria-label": `Value of level ${at + 1}`, value: level[source], onInput: setValue };
    return html`<div class="level">
      <select aria-label="Source of level ${at + 1}" value=${source} onInput=${setSource}>
        ${Object.entries(SOURCES).map(([each, text]) => html`<option value=${each}>${text}</option>`)}
      </select>
      ${source === "system"
        ? html`<select ...${own}>${SYSTEM_FIELDS.map((each) => html`<option value=${each}>${each}</option>`)}</select>`
        : html`<input class="code" type=${source === "level" ? "number" : "text"} placeholder=${EXAMPLES[source]} ...${own} />`}
      <input aria-label="Default of level ${at + 1}" placeholder="If missing" class=${source === "text" ? "fixed" : ""}
        value=${level.default ?? ""} onInput=${({ target }) => put({ ...level, default: target.value || undefined })} />
      <${Button} kind="quiet" icon="close" aria-label="Remove level ${at + 1}" onClick=${() => onChange(levels.toSpliced(at, 1))} />
    </div>`;
  }
  return html`<div class="stack tight" role="group" aria-labelledby="${id}-label">
    ${levels.map(row)}
    <div><${Button} kind="small" icon="plus" onClick=${() => onChange([...levels, { text: "" }])}>Add a level<//></div>
  </div>`;
}

export const TEMPLATE_FIELDS = [
  DESCRIPTION,
  { key: "levels", label: "Levels", Editor: Levels, initial: [{ text: "events" }], wide: true, hint: "A level whose value is missing, and that has no default, is left out." },
  LOCAL,
];
