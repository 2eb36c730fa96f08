// Modal dialogs, and the short notes that say what was done.

import { refresh } from "../polling.js";
import { classes, html, Store, useLayoutEffect, useRef } from "../ui.js";
import { Button, Failure } from "./basics.js";
import { Form } from "./forms.js";
import { Icon } from "./icons.js";

const NOTE_MS = 5000;
const overlays = new Store({ dialog: null, note: null });
let opened = 0;

export function openDialog(title, content, { wide } = {}) {
  overlays.set({ dialog: { title, content, wide, key: ++opened } });
}

export const closeDialog = () => overlays.set({ dialog: null });
addEventListener("hashchange", closeDialog);

/** Closes the dialog, says what was done, and makes every view poll again. */
export function done(text) {
  const note = { text };
  overlays.set({ dialog: null, note });
  setTimeout(() => overlays.state.note === note && overlays.set({ note: null }), NOTE_MS);
  refresh();
}

/** `onSubmit` resolves to the note. The other options are those of Form. */
export function openForm(title, { text, onSubmit, wide, fields = [], ...rest }) {
  const submitted = async (...settings) => done(await onSubmit(...settings));
  const content = html`
    ${text && html`<p>${text}</p>`}
    <${Form} fields=${fields} onSubmit=${submitted} onCancel=${closeDialog} ...${rest} />
  `;
  openDialog(title, content, { wide });
}

/** Opens a dialog on freshly loaded data. If `load` fails, a dialog shows the error instead. */
export async function withLatest(title, load, open) {
  const before = location.hash;
  const { answer, error } = await load().then(
    (answer) => ({ answer }),
    (error) => ({ error }),
  );
  if (location.hash !== before) return;
  if (error) openDialog(title, html`<${Failure} error=${error} />`);
  else open(answer);
}

/** Asks before anything destructive. */
export function confirm(title, text, submit, onSubmit) {
  openForm(title, { text, submit, onSubmit, danger: true });
}

function Dialog({ title, content, wide }) {
  const element = useRef();
  useLayoutEffect(() => {
    const dialog = element.current;
    dialog.showModal();
    dialog.querySelector("input, select, textarea, .form-actions button")?.focus();
    return () => dialog.close(); // This gives the focus back to where it was.
  }, []);
  return html`<dialog ref=${element} class=${classes(wide && "wide")} aria-labelledby="dialog-title"
    onCancel=${closeDialog}>
    <div class="card-head">
      <h2 id="dialog-title">${title}</h2>
      <${Button} kind="quiet" icon="close" aria-label="Close" onClick=${closeDialog} />
    </div>
    <div class="card-body stack">${content}</div>
  </dialog>`;
}

export function Overlays() {
  const { dialog, note } = overlays.use();
  return html`
    ${dialog && html`<${Dialog} ...${dialog} />`}
    <div role="status">${note && html`<p class="note"><${Icon} name="check" />${note.text}</p>`}</div>
  `;
}
