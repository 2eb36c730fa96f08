// Try Me's subscriber, and what it has received.

import * as format from "../format.js";
import { Badge, Button, Card, Empty, Failure, Notice, Stats } from "../parts/basics.js";
import { glimpse } from "../parts/bodies.js";
import { SUBSCRIPTION_CODES } from "../parts/common-fields.js";
import { Form } from "../parts/forms.js";
import { Message } from "../parts/messages.js";
import { asQueue } from "../router.js";
import { html, useState } from "../ui.js";
import { Connect, Status } from "./try-connect.js";
import { consume, settle, stopConsuming } from "./try-consumer.js";
import { clear, isUnsettled, pause, subscriber } from "./try-inbox.js";
import { subscribe, unsubscribe } from "./try-streams.js";

// For each state of a message: its badge's tone, its label, and perhaps an explanation.
const FATES = {
  held: ["warn", "Held"],
  settling: ["warn", "Held"],
  acknowledged: ["good", "Acknowledged"],
  rejected: ["bad", "Rejected"],
  released: ["", "Released"],
  failed: ["", "Attempt failed", "It comes again, unless that was its last attempt."],
  gone: ["warn", "No longer held", "The queue may have taken it back, or it may have been removed."],
  unconfirmed: ["warn", "Unconfirmed", "The node did not confirm it, so it may come again."],
};
const STATES = {
  active: ["Consuming"],
  standby: ["Standing by for", "Another consumer has this exclusive queue."],
  retrying: ["Reconnecting to", "Its messages wait meanwhile."],
  stopping: ["Leaving", "What was not settled goes back, with no failure counted."],
};
const MODES = {
  auto: "Acknowledging automatically.",
  hand: "More arrive once you have settled these.",
};
const PATTERN = {
  key: "pattern",
  label: "Topic or pattern",
  initial: "try-me/>",
  wraps: true,
  required: true,
  codes: [...SUBSCRIPTION_CODES, "invalid-name", "not-authorized"],
};
const BINDING = [
  {
    key: "kind",
    label: "Bind to",
    options: [
      ["queue", "A queue"],
      ["endpoint", "A topic endpoint"],
    ],
  },
  {
    key: "name",
    label: "Name",
    required: true,
    codes: ["queue-not-found", "queue-protected", "not-authorized"],
  },
  {
    key: "mode",
    label: "Acknowledge",
    options: [
      ["auto", "Automatically"],
      ["hand", "By hand"],
    ],
  },
];
let lastBinding;

function disconnect() {
  stopConsuming();
  unsubscribe();
  subscriber.set({ login: null, troubles: {} });
}

addEventListener("pagehide", disconnect);

function Topics({ subscriptions, blocked }) {
  const [error, setError] = useState(null);
  const add = ({ pattern }) => subscribe([...new Set([...subscriptions, pattern])]);
  const remove = (pattern) => () =>
    subscribe(subscriptions.filter((each) => each !== pattern)).then(
      () => setError(null),
      setError,
    );
  return html`<div class="stack tight">
    <${Form} inline fields=${[PATTERN]} submit="Subscribe" blocked=${blocked} onSubmit=${add} />
    ${
      subscriptions.length > 0 &&
      html`<ul class="chips" aria-label="Subscriptions">
      ${subscriptions.map(
        (each) => html`<li class="chip">
        <code>${each}</code>
        <${Button} kind="quiet" icon="close" aria-label="Unsubscribe from ${each}"
          onClick=${remove(each)} />
      </li>`,
      )}
    </ul>`
    }
    <${Failure} error=${error} />
  </div>`;
}

function Binding({ binding, blocked }) {
  if (binding) {
    const [verb, hint = MODES[binding.mode]] = STATES[binding.state];
    return html`<div class="row spread">
      <div role="status">${verb} <strong>${binding.name}</strong><p class="hint">${hint}</p></div>
      <${Button} disabled=${binding.state === "stopping"} onClick=${stopConsuming}>Stop consuming<//>
    </div>`;
  }
  const start = ({ kind, name, mode }) =>
    consume({ name, mode, queue: kind === "queue" ? name : asQueue(name) });
  const warning = ({ name, mode }) =>
    name &&
    mode === "auto" &&
    html`<${Notice} tone="warn">This takes its messages for good. To keep them, acknowledge by hand.<//>`;
  return html`<div class="binding">
    <${Form} fields=${BINDING} draft=${lastBinding} onDraft=${(draft) => (lastBinding = draft)}
      submit="Start consuming" blocked=${blocked} onSubmit=${start}>${warning}<//>
  </div>`;
}

function Received({ message, isNewest, isPinned }) {
  const [choice, setChoice] = useState(null);
  const isOpen = choice ?? isNewest;
  const [tone, fate, meaning] = FATES[message.fate] ?? ["info", "From a topic"];
  function toggle(event) {
    event.preventDefault();
    setChoice(!isOpen);
  }
  const verdict = (verb, label, kind = "") =>
    html`<${Button} kind="small ${kind}" aria-disabled=${message.fate === "settling"}
      onClick=${() => settle(message, verb)}>${label}<//>`;
  return html`<li>
    <details open=${isOpen}>
      <summary onClick=${toggle}>
        <code class="topic">${message.topic}</code>
        <${Badge} tone=${tone}>${fate}<//>
        <code class="clip muted">${glimpse(message)}</code>
        <span class="muted">${format.clock(message.time)}</span>
      </summary>
      ${isOpen && html`<${Message} message=${message} />`}
    </details>
    ${meaning && html`<p class="hint">${meaning}</p>`}
    ${
      isPinned &&
      isUnsettled(message) &&
      html`<div class="row verdicts">
      ${verdict("ACK", "Acknowledge", "primary")}${verdict("NACK", "Return")}${verdict("REJECT", "Reject", "danger")}
    </div>`
    }
  </li>`;
}

function Inbox({ pinned, shown, isPaused, received }) {
  const listed = [...pinned, ...shown];
  const about = received > listed.length && `The latest ${format.count(shown.length)}`;
  return html`<div class="stack tight section">
    <div class="row spread">
      <div class="row"><strong>Messages</strong><span class="muted">
        ${isPaused ? "Paused, but still receiving" : about}</span></div>
      <div class="row">
        <${Button} kind="small" onClick=${() => pause(!isPaused)}>${isPaused ? "Resume" : "Pause"}<//>
        <${Button} kind="small" onClick=${clear}>Clear<//>
      </div>
    </div>
    ${
      listed.length
        ? html`<ol class="inbox" aria-label="Messages received">
          ${listed.map((each, at) => html`<${Received} key=${each.serial} message=${each}
            isNewest=${at === 0} isPinned=${at < pinned.length} />`)}
        </ol>`
        : html`<${Empty} title="Nothing yet">Connect, subscribe to a topic, and then publish to it.<//>`
    }
  </div>`;
}

export function Subscriber() {
  const { login, subscriptions, binding, troubles, counts, ...inbox } = subscriber.use();
  const problems = Object.values(troubles).filter(Boolean);
  const isRetrying = problems.some((each) => !each.isFinal);
  const counters = [
    ["Received", counts.received],
    ["Acknowledged", counts.acknowledged],
    ["Dropped", counts.dropped],
  ];
  return html`<${Card} title="Subscriber"
    actions=${html`<${Status} login=${login} isRetrying=${isRetrying} onDisconnect=${disconnect} />`}>
    <div class="stack">
      ${!login && html`<${Connect} store=${subscriber} />`}
      <${Stats} small items=${counters.map(([label, value]) => [label, format.count(value)])} />
      ${problems.map((each) =>
        each.isFinal
          ? html`<${Failure} error=${each} />`
          : html`<${Notice} tone="warn">
            ${each.message} Trying again. Direct messages are missed meanwhile.<//>`,
      )}
      <${Topics} subscriptions=${subscriptions} blocked=${!login} />
      <div class="section"><${Binding} binding=${binding} blocked=${!login} /></div>
      <${Inbox} ...${inbox} received=${counts.received} />
    </div>
  <//>`;
}
