// The dialog that starts a replay, and the card that follows it.

import { api, mayChange } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Failure, Notice } from "../parts/basics.js";
import { closeDialog, confirm, done, openDialog } from "../parts/dialogs.js";
import { settingsOf } from "../parts/fields.js";
import { Form } from "../parts/forms.js";
import { html, useEffect, useState } from "../ui.js";
import { targetOf } from "./queue-settings.js";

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

/**
 * A form whose effect is first counted by a dry run, again after each edit.
 * `describe(answer)` says what would happen, and `summarise(answer)` what did.
 */
export function CountedForm({ fields, target, requestOf, describe, summarise, submit }) {
  const [draft, setDraft] = useState(null);
  const [forecast, setForecast] = useState({});
  useEffect(() => {
    if (!draft) return;
    const stop = new AbortController();
    const timer = setTimeout(async () => {
      try {
        const request = { ...requestOf(settingsOf(fields, draft)), dry_run: true };
        setForecast({
          draft,
          answer: await api("POST", target, request, { signal: stop.signal, timeoutMs: 300_000 }),
        });
      } catch (error) {
        if (!stop.signal.aborted) setForecast({ draft, error });
      }
    }, 200);
    return () => {
      clearTimeout(timer);
      stop.abort();
    };
  }, [draft]);
  const { answer, error } = forecast.draft === draft ? forecast : {};
  function outlook() {
    if (answer)
      return html`<${Notice} tone=${answer.deleted_messages ? "warn" : "info"}>${describe(answer)}<//>`;
    if (error && !error.field) return html`<${Failure} error=${error} />`;
    return html`<${Notice}>${error ? "Fill in the fields to see what will happen." : "Counting…"}<//>`;
  }
  const submitted = async (settings) =>
    done(summarise(await api("POST", target, requestOf(settings))));
  return html`<${Form} fields=${fields} submit=${submit} danger=${answer?.deleted_messages > 0}
    blocked=${!answer}
    onDraft=${setDraft} onSubmit=${submitted} onCancel=${closeDialog}>${outlook}<//>`;
}

export function startReplay(family, queue) {
  const describe = ({ deleted_messages: deleted, messages }) =>
    `${format.plural(deleted, "message")} will be deleted, and ${format.count(messages)} replayed.`;
  openDialog(
    `Replay into ${queue.name}`,
    html`
    <p>
      The queue is emptied, unless you say otherwise. It then gets the logged messages that match
      its subscriptions. Live messages follow.
    </p>
    <${CountedForm} fields=${FIELDS} target="${targetOf(family, queue.name)}/replay"
      submit="Start replay"
      requestOf=${({ start, ...options }) => options} describe=${describe}
        summarise=${() => "The replay has started."} />
  `,
  );
}

function cancel(family, queue) {
  const text = "The replayed messages that no consumer holds will be removed. Live messages stay.";
  confirm("Stop this replay?", text, "Stop replay", async () => {
    await api("DELETE", `${targetOf(family, queue.name)}/replay`);
    return "Stopped the replay.";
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
          <span>${text[state]}</span>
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
