// The notices with which a form asks for confirmation again: when more messages would be deleted
// than the user agreed to, and when someone else has edited the same object.

import * as format from "../format.js";
import { html } from "../ui.js";
import { Notice } from "./basics.js";

/** Under steady traffic the count always grows, so a check box agrees to later arrivals too. */
export function LossNotice({ count, wasAsked, takesAll, onTakeAll }) {
  const messages = format.plural(count, "message");
  return html`
    <${Notice} tone="bad">
      ${
        wasAsked
          ? `More have arrived, so nothing was deleted. This would now delete ${messages}.`
          : `This would delete ${messages}. Nothing has been changed yet.`
      }${" "}To agree, confirm again.
    <//>
    <div class="field check">
      <label for="takes-all">Also delete whatever arrives meanwhile</label>
      <input id="takes-all" type="checkbox" checked=${takesAll}
        onInput=${({ target }) => onTakeAll(target.checked)} />
    </div>
  `;
}

/** `theirs` are the fields that someone else changed. `clashes` has those that were edited here too. */
export function ConflictNotice({ theirs, clashes }) {
  const labels = theirs.map(({ label }) => label).join(", ");
  return html`<${Notice} tone="bad">
    <p>
      Someone else has changed ${labels || "it"} since you opened it, so nothing was done.
      ${labels ? " The form now has their change, with your edits on top." : ""} Check it, and confirm again.
    </p>
    ${clashes.map(
      ([{ label }, value]) => html`<p>
        In ${label}, yours would replace ${value === null ? "theirs." : html`theirs: <code>${value}</code>`}
      </p>`,
    )}
  <//>`;
}
