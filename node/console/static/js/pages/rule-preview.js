// Runs what is being edited on a sample event, at the node. Nothing is saved, sent or fetched.

import { api } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Failure, Notice } from "../parts/basics.js";
import { Code, laidOut } from "../parts/bodies.js";
import { draftOf, settingsOf } from "../parts/fields.js";
import { Form } from "../parts/forms.js";
import { useSettled } from "../polling.js";
import { html, useEffect, useState } from "../ui.js";

const FIELDS = [
  { key: "topic", label: "Sample topic", code: true, wide: true, placeholder: "orders/uk/1" },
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
    placeholder: "region: uk",
    group: "More of the sample",
  },
  { key: "key", label: "Sample key", wide: true, group: "More of the sample" },
  {
    key: "record",
    label: "Sample record",
    kind: "json",
    blank: undefined,
    hint: "What fetching the record would answer.",
    group: "More of the sample",
  },
];
const TONES = { published: "good", posted: "good", dropped: "warn", "dead-lettered": "bad" };
let lastSample = draftOf(FIELDS);

function requestFor(draft, sample) {
  const { body, topic, ...rest } = settingsOf(FIELDS, sample);
  const bytes = Array.from(new TextEncoder().encode(body), (byte) => String.fromCharCode(byte));
  return { ...draft, ...rest, topic: topic ?? draft.topic, body_base64: btoa(bytes.join("")) };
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
      ${laidOut(JSON.stringify(value))}<//>`}
  </li>`;
}

/** `draft` has the `rule` and perhaps the `levels` or `receiver` to try, or else the `advice` on what it lacks. */
export function Preview({ draft, only }) {
  const [sample, setSample] = useState(lastSample);
  const [{ result, error }, setAnswer] = useState({});
  const asked = useSettled(JSON.stringify([draft, sample]), 500);
  useEffect(() => {
    if (draft.advice) return;
    let isOver;
    const ask = async () => api("POST", "rules/draft/test", requestFor(draft, sample));
    ask().then(
      (answer) => isOver || setAnswer({ result: answer }),
      (problem) => isOver || setAnswer({ error: problem }),
    );
    return () => (isOver = true);
  }, [asked]);
  const outcome = !draft.advice && result;
  return html`<${Card} title="Preview"
    actions=${outcome && !only && html`<${Badge} tone=${TONES[result.outcome]}>
      ${format.words(result.outcome)}<//>`}>
    <div class="stack">
      <${Form} fields=${FIELDS} draft=${sample} onDraft=${(each) => setSample((lastSample = each))}
        onSubmit=${() => {}} />
      <div class="stack section" aria-live="polite">
        ${draft.advice ? html`<${Notice}>${draft.advice}<//>` : html`<${Failure} error=${error} />`}
        ${
          outcome &&
          html`<ol class="journey">
          ${result.steps.filter((each) => !only || each.step === only).map((each) => html`<${Step}
            step=${each} />`)}
        </ol>`
        }
        ${outcome && result.message && html`<${Notice} tone="warn">${result.message}<//>`}
      </div>
    </div>
  <//>`;
}
