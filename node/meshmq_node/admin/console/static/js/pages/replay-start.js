// The dialog that starts a replay, and the card that follows it.

import { api, mayChange, targetOf } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card } from "../parts/basics.js";
import { DryRunForm } from "../parts/dry-run-form.js";
import { confirm, openDialog } from "../parts/dialogs.js";
import { html } from "../ui.js";

const FIELDS = [
  {
    key: "start",
    label: "Start from",
    options: [
      ["", "The beginning"],
      ["time", "A time"],
      ["id", "After a message"],
    ],
  },
  {
    key: "from_time",
    label: "From",
    kind: "time",
    required: true,
    when: (draft) => draft.start === "time",
  },
  {
    key: "after_id",
    label: "Message id",
    code: true,
    required: true,
    when: (draft) => draft.start === "id",
  },
  { key: "until_time", label: "Until", kind: "time", hint: "Empty for up to now." },
  { key: "keep_existing", label: "Keep the messages that it holds", kind: "check", wide: true },
];
const TONES = { active: "info", pending: "warn", complete: "good", failed: "bad" };

/** A sentence about the messages that a replay does not bring back, if there are any. */
function leftOut(kept, lost) {
  if (kept) return ` The dead-letter queue gets ${format.plural(kept, "message")}.`;
  return lost ? ` With no dead-letter queue, that loses ${format.plural(lost, "message")}.` : "";
}

const leftOutOf = (answer) => leftOut(answer.dead_lettered_messages, answer.discarded_messages);

export function startReplay(family, queue) {
  const describe = (answer) =>
    `${format.plural(answer.deleted_messages, "message")} will be deleted, and ${format.count(answer.messages)} replayed.${leftOutOf(answer)}`;
  openDialog(
    `Replay into ${queue.name}`,
    html`
    <p>
      The queue is emptied, unless you say otherwise. It then gets the logged messages that match
      its subscriptions. Live messages follow. What it held and does not get back is dead-lettered.
    </p>
    <${DryRunForm} fields=${FIELDS} target="${targetOf(family.place, queue.name)}/replay"
      submit="Start replay"
      requestOf=${({ start, ...options }) => options} describe=${describe}
        summarise=${(answer) => `The replay has started.${leftOutOf(answer)}`} />
  `,
  );
}

function cancel(family, queue) {
  const text =
    "The replayed messages that no consumer holds will be removed. Live messages stay. " +
    "What the queue held before the replay, and nobody has consumed, is dead-lettered.";
  confirm("Stop this replay?", text, "Stop replay", async () => {
    const answer = await api("DELETE", `${targetOf(family.place, queue.name)}/replay`);
    return `Stopped the replay.${leftOutOf(answer)}`;
  });
}

export function ReplayProgress({ family, queue }) {
  const {
    state,
    scanned,
    total,
    replayed,
    remaining,
    reason,
    started_at: startedAt,
  } = queue.replay;
  const isRunning = state === "active" || state === "pending";
  const [value, most] = state === "active" ? [scanned, total] : [replayed - remaining, replayed];
  const text = {
    active: `Read ${format.count(scanned)} of ${format.plural(total, "logged message")}, and replayed ${format.count(replayed)}.`,
    pending: `${format.count(remaining)} of ${format.plural(replayed, "replayed message")} still to be consumed.`,
    complete: `${format.plural(replayed, "message")} replayed, and none left in the queue.`,
    failed: reason,
  };
  return html`<${Card}>
    <div class="stack tight" role="group" aria-label="Replay">
      <div class="row spread">
        <div class="row">
          <strong>Replay</strong>
          <${Badge} tone=${TONES[state]}>${format.words(state)}<//>
          <span>${text[state]}${leftOut(queue.replay.dead_lettered, queue.replay.discarded)}</span>
          <span class="muted">Started ${format.time(startedAt)}</span>
        </div>
        ${isRunning && mayChange() && html`<${Button} kind="small"
          onClick=${() => cancel(family, queue)}>Stop replay<//>`}
      </div>
      ${isRunning && html`<progress aria-label="Progress of the replay" value=${value}
        max=${most || 1} />`}
    </div>
  <//>`;
}
