// Runs what is being edited on a sample event, at the node. Nothing is saved, sent or fetched.

import { api, path } from "../api.js";
import { base64Of } from "../base64.js";
import * as exact from "../exact-json.js";
import * as format from "../format.js";
import { Badge, Card, Failure, Notice } from "../parts/basics.js";
import { Code, laidOut } from "../parts/bodies.js";
import { draftOf, pairsOf, settingsOf } from "../parts/fields.js";
import { Form } from "../parts/forms.js";
import { useAnswer } from "../polling.js";
import { classes, html, useState } from "../ui.js";

const JSON_SCALAR = /^(-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|true|false|"[^"\\]*")$/;
const typed = ([name, text]) => [name, JSON_SCALAR.test(text) ? exact.parse(text) : text];

const FIELDS = [
  { key: "topic", label: "Sample topic", code: true, wide: true, placeholder: "One that it takes" },
  {
    key: "body",
    label: "Sample body",
    kind: "area",
    rows: 4,
    blank: "",
    initial: '{"id": "1000042", "country": "BR", "total": 250}',
  },
  {
    key: "properties",
    label: "Sample properties",
    kind: "pairs",
    rows: 2,
    placeholder: "region: uk\ntotal: 250",
    hint: 'A number, true or false is sent as such. For text, put it in "quotes".',
    read: (text) => Object.fromEntries(Object.entries(pairsOf(text)).map(typed)),
    group: "More of the sample",
  },
  { key: "key", label: "Sample key", kind: "verbatim", wide: true, group: "More of the sample" },
  {
    key: "record",
    label: "Sample record",
    kind: "json",
    blank: undefined,
    hint: "What fetching the record would answer.",
    group: "More of the sample",
  },
];
const TONES = { published: "good", posted: "good", dropped: "warn", "dead-lettered": "bad", "not-authorized": "bad" };
const UNSAVED = "draft:unsaved";
let lastSample = draftOf(FIELDS);

function requestFor(draft, sample) {
  const { body, topic, ...rest } = settingsOf(FIELDS, sample);
  return { ...draft, ...rest, topic: topic ?? draft.topic, body_base64: base64Of(body) };
}

function Step({ step }) {
  const value = step.step === "record" ? step.record : step.body;
  const headers = step.headers && Object.entries(step.headers).map((pair) => pair.join(": "));
  const place = step.url ? `${step.method ?? "GET"} ${step.url}` : step.topic;
  return html`<li>
    <div class="row">
      <strong>${format.words(step.step)}</strong>
      ${"passed" in step && html`<${Badge} tone=${step.passed ? "good" : "warn"}>
        ${step.passed ? "Passes" : "Stops here"}<//>`}
    </div>
    ${place && html`<code>${place}</code>`}
    ${headers && html`<${Code} label="Headers">${headers.join("\n")}<//>`}
    ${value !== undefined && html`<${Code} label=${format.words(step.step)}>
      ${laidOut(exact.stringify(value))}<//>`}
  </li>`;
}

/**
 * `draft` has the `rule`, and perhaps the `levels` or `receiver` to try, or else `advice` on what it
 * lacks. With `only`, that step is shown alone. `name` is the rule's, if it has been saved.
 */
export function Preview({ draft, fields, only, name = UNSAVED }) {
  const [sample, setSample] = useState(lastSample);
  const trial = useAnswer(draft.advice ? null : JSON.stringify([draft, sample]), async (signal) =>
    api("POST", path`rules/${name}/test`, requestFor(draft, sample), { signal, isExact: true }),
  );
  const { answer, error } = draft.advice ? {} : trial;
  const steps = answer?.steps.filter((each) => !only || each.step === only);
  // A template or a receiver is previewed inside a dummy rule, whose later errors are hidden.
  const message = !(only && steps?.length) && answer?.message;
  const outcome =
    answer &&
    !only &&
    html`<${Badge} tone=${TONES[answer.outcome]}>${format.words(answer.outcome)}<//>`;
  return html`<${Card} title="Preview" actions=${outcome}>
    <div class="stack">
      <${Form} fields=${FIELDS} draft=${sample} onDraft=${(each) => setSample((lastSample = each))}
        onSubmit=${() => {}} />
      <div class=${classes("stack section", !trial.isCurrent && "stale")} aria-live="polite">
        ${draft.advice && html`<${Notice}>${draft.advice}<//>`}
        <${Failure} error=${error} fields=${[...FIELDS, ...fields]} />
        ${message && html`<${Notice} tone="bad">${message}<//>`}
        ${steps && html`<ol class="journey">${steps.map((each) => html`<${Step} step=${each} />`)}</ol>`}
      </div>
    </div>
  <//>`;
}
