// Moves a whole backlog, from a queue or an outbox, and shows how far that has got.

import { api, path, Problem } from "../api.js";
import * as format from "../format.js";
import { closeDialog, done, openDialog } from "../parts/dialogs.js";
import { Form } from "../parts/forms.js";
import { html, useEffect, useRef, useState } from "../ui.js";

export const TO_QUEUE = {
  key: "to",
  label: "To queue",
  required: true,
  wide: true,
  codes: ["queue-not-found", "invalid-queue-name", "queue-full"],
};

function BacklogMove({ queue }) {
  const [progress, setProgress] = useState(null);
  const isOpen = useRef(true);
  useEffect(() => () => (isOpen.current = false), []);
  async function move({ to }) {
    let [moved, answer] = [0, { more: true }];
    while (answer.more && isOpen.current) {
      answer = await api("POST", path`queues/${queue.name}/move`, { to, cursor: answer.cursor });
      moved += answer.moved;
      setProgress({ moved, total: moved + answer.left });
    }
    if (answer.problem) throw new Problem(answer.problem);
    const stayed = answer.passed_over + answer.arrived;
    const rest = stayed ? ` ${format.count(stayed)} stayed.` : "";
    if (isOpen.current) done(`Moved ${format.plural(moved, "message")} to ${to}.${rest}`);
  }
  const drawProgress = () =>
    progress &&
    html`<p>Moved ${format.count(progress.moved)} of ${format.count(progress.total)}.</p>
      <progress aria-label="Progress of the move" value=${progress.moved} max=${progress.total || 1} />`;
  const exception =
    queue.kind === "outbox"
      ? "They will not be forwarded, but any that were on their way when a link broke may have arrived."
      : "Those that consumers hold stay with them.";
  return html`
    <p>The messages that are here now go to the end of the other queue, in order. ${exception}
      Closing this dialog stops the move.</p>
    <${Form} fields=${[TO_QUEUE]} submit="Move all" onSubmit=${move} onCancel=${closeDialog}
      children=${drawProgress} />
  `;
}

export const moveAll = (queue) =>
  openDialog("Move every message", html`<${BacklogMove} queue=${queue} />`);
