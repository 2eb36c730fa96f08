// Try Me's publisher.

import { path, send } from "../api.js";
import * as format from "../format.js";
import { Card, Stats } from "../parts/basics.js";
import { draftOf } from "../parts/fields.js";
import { Form } from "../parts/forms.js";
import { link } from "../router.js";
import { html, Store } from "../ui.js";
import { Connect, Status } from "./try-connect.js";

const group = "Properties and headers";
const FIELDS = [
  {
    key: "kind",
    label: "Publish to",
    options: [
      ["TOPIC", "A topic"],
      ["QUEUE", "A queue"],
    ],
  },
  {
    key: "mode",
    label: "Delivery mode",
    options: [
      ["direct", "Direct"],
      ["persistent", "Persistent"],
    ],
  },
  {
    key: "topic",
    label: "Topic",
    initial: "try-me/hello",
    wraps: true,
    required: true,
    wide: true,
    codes: ["invalid-topic", "invalid-name", "not-authorized"],
    when: (draft) => draft.kind === "TOPIC",
  },
  {
    key: "queue",
    label: "Queue",
    required: true,
    wide: true,
    codes: ["invalid-queue-name", "invalid-name", "queue-not-found", "not-authorized"],
    when: (draft) => draft.kind === "QUEUE",
  },
  {
    key: "body",
    label: "Body",
    kind: "area",
    rows: 7,
    initial: '{"hello": "world"}',
    blank: "",
    codes: ["body-too-large"],
  },
  {
    key: "properties",
    label: "Properties",
    kind: "pairs",
    placeholder: "region: uk\ntotal: 42; type=int32",
    hint: "One on each line.",
    group,
  },
  { key: "Content-Type", label: "Content type", placeholder: "application/json", group },
  { key: "MeshMQ-Key", label: "Key", group },
  { key: "Solace-Correlation-ID", label: "Correlation id", group },
  { key: "Solace-Priority", label: "Priority", kind: "number", placeholder: "0 to 9", group },
  { key: "Solace-Time-To-Live-In-ms", label: "Time to live, in ms", kind: "number", group },
  { key: "MeshMQ-Delay-In-ms", label: "Delay, in ms", kind: "number", group },
];

const publisher = new Store({ login: null, direct: 0, persistent: 0, failed: 0, last: null });
let lastDraft = draftOf(FIELDS);

const percent = (character) =>
  Array.from(
    new TextEncoder().encode(character),
    (byte) => `%${byte.toString(16).padStart(2, "0")}`,
  ).join("");
const headerValue = (value) => String(value).replace(/[^ -$&-~]|^ | $/gu, percent);
// Capitals are escaped too, as a browser may change the case of a header's name.
const headerName = (name) => name.replace(/[^a-z0-9_.-]/gu, percent);

async function publish({ kind, mode, topic, queue, body, properties, ...others }) {
  const headers = { ...publisher.state.login.headers, "Solace-Delivery-Mode": mode };
  for (const [name, value] of Object.entries(others)) {
    // A content type is passed on as it is, so only what a header cannot hold is escaped.
    const written =
      name === "Content-Type" ? value?.replace(/[^ -~]/gu, percent) : headerValue(value);
    if (value !== null) headers[name] = written;
  }
  for (const [name, value] of Object.entries(properties)) {
    headers[`Solace-User-Property-${headerName(name)}`] = headerValue(value);
  }
  try {
    // The body is sent as bytes, since for text the browser would add its own content type.
    const options = { headers, body: new TextEncoder().encode(body) };
    const last = await (await send("POST", path`/${kind}/${topic ?? queue}`, options)).json();
    publisher.set({ last, [mode]: publisher.state[mode] + 1 });
  } catch (error) {
    publisher.set({ last: null, failed: publisher.state.failed + 1 });
    throw error;
  }
}

function Outcome({ last: { id, queues, sites } }) {
  if (!id)
    return html`<p class="muted" role="status">Sent. A direct message gets no confirmation.</p>`;
  return html`<p class="muted" role="status">
    Accepted for ${format.plural(queues, "queue")} here and ${format.plural(sites, "other site")}, as${" "}
    <a class="code" href=${link(["trace", id])}>${id}</a>
  </p>`;
}

export function Publisher() {
  const { login, direct, persistent, failed, last } = publisher.use();
  const counters = [
    ["Sent direct", direct],
    ["Sent persistent", persistent],
    ["Failed", failed],
  ];
  return html`<${Card} title="Publisher"
    actions=${html`<${Status} login=${login} onDisconnect=${() => publisher.set({ login: null })} />`}>
    <div class="stack">
      ${!login && html`<${Connect} store=${publisher} />`}
      <${Stats} small items=${counters.map(([label, value]) => [label, format.count(value)])} />
      <${Form} fields=${FIELDS} draft=${lastDraft} onDraft=${(draft) => (lastDraft = draft)}
        submit="Publish" blocked=${!login} onSubmit=${publish} />
      ${last && html`<${Outcome} last=${last} />`}
    </div>
  <//>`;
}
