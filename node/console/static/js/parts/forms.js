// Forms drawn from a list of fields. See fields.js for what a field is.

import { classes, html, useEffect, useId, useRef, useState } from "../ui.js";
import { Button, Failure } from "./basics.js";
import { applying, draftOf, fieldFor, settingsOf, UNFINISHED, UNFINISHED_TEXT } from "./fields.js";

const AREAS = ["lines", "pairs", "json", "area"];
const INPUT_TYPES = { password: "password", check: "checkbox" };

export function Field({ field, value, onChange, error }) {
  const id = useId();
  const { kind, label, hint, options, placeholder, rows = 3 } = field;
  const isUnfinished = kind === "time" && value === UNFINISHED;
  if (isUnfinished) error = { message: UNFINISHED_TEXT };
  const common = {
    id,
    "aria-invalid": error ? "true" : null,
    "aria-describedby": error || hint ? `${id}-note` : null,
    onInput: ({ target }) => onChange(kind === "check" ? target.checked : target.value),
  };
  const typed = { ...common, value, placeholder, spellcheck: false, autocapitalize: "off" };
  let input;
  if (field.Editor) input = html`<${field.Editor} id=${id} value=${value} onChange=${onChange} />`;
  else if (kind === "check") input = html`<input type="checkbox" checked=${value} ...${common} />`;
  else if (AREAS.includes(kind)) input = html`<textarea rows=${rows} ...${typed} />`;
  else if (kind === "time") {
    // There is no input event until the value changes, which a part of one does not do.
    const read = ({ target }) => onChange(target.validity.badInput ? UNFINISHED : target.value);
    input = html`<input type="datetime-local" step="1" ...${typed} value=${isUnfinished ? "" : value}
      onInput=${read} onKeyUp=${read} onBlur=${read} />`;
  } else if (options) {
    input = html`<select value=${value} ...${common}>
      ${options.map(([each, text]) => html`<option value=${each}>${text ?? each}</option>`)}
    </select>`;
  } else {
    input = html`<input type=${INPUT_TYPES[kind] ?? "text"}
      class=${field.code && "code"} autocomplete=${field.autocomplete ?? "off"} ...${typed} />`;
  }
  const isWide = field.wide ?? AREAS.includes(kind);
  return html`<div class=${classes("field", kind === "check" && "check", isWide && "wide")}>
    <label id="${id}-label" for=${id}>${label}</label>
    ${input}
    ${
      error
        ? html`<p id="${id}-note" class="error" role="alert">${error.message} ${error.remedy}</p>`
        : hint && html`<p id="${id}-note" class="hint">${hint}</p>`
    }
  </div>`;
}

/**
 * `onSubmit(settings, changed)` gets every setting, and those that were edited. What it throws is
 * shown beside its field. `children(draft)` may draw more below the fields.
 */
export function Form(props) {
  const { fields, settings, submit, danger, blocked, onSubmit, onCancel, onDraft, inline } = props;
  const [first] = useState(() => props.draft ?? draftOf(fields, settings));
  const [draft, setDraft] = useState(first);
  const [error, setError] = useState(null);
  const [isBusy, setBusy] = useState(false);
  const element = useRef();
  const shown = applying(fields, draft);
  const faulty = error && shown.find(({ key }) => key === error.field);

  useEffect(() => void onDraft?.(draft), [draft]);
  useEffect(() => {
    const input = element.current.querySelector("[aria-invalid]");
    input?.closest("details")?.setAttribute("open", "");
    input?.focus();
  }, [error]);

  async function submitted(event) {
    event.preventDefault();
    if (isBusy || blocked) return;
    setBusy(true);
    setError(null);
    try {
      const all = settingsOf(fields, draft);
      const changed = Object.entries(all).filter(([key]) => draft[key] !== first[key]);
      await onSubmit(all, Object.fromEntries(changed));
      if (props.clears) setDraft((now) => (now === draft ? first : now));
    } catch (problem) {
      setError(Object.assign(problem, { field: fieldFor(problem, shown, draft)?.key }));
    }
    setBusy(false);
  }

  const group = (name) => html`<fieldset class="fields" disabled=${props.readOnly}>
    ${shown
      .filter((field) => field.group === name)
      .map(
        (field) => html`<${Field} key=${field.key} field=${field} value=${draft[field.key]}
        error=${field === faulty ? error : field.error}
        onChange=${(value) => setDraft((old) => ({ ...old, [field.key]: value }))} />`,
      )}
  </fieldset>`;
  const groups = [...new Set(shown.map((field) => field.group).filter(Boolean))];
  return html`<form ref=${element} class=${inline ? "inline" : "stack"} novalidate
    onSubmit=${submitted}>
    ${shown.length > 0 && group(undefined)}
    ${groups.map((name) => html`<details key=${name}><summary>${name}</summary>
      ${group(name)}</details>`)}
    ${props.children?.(draft)}
    ${!faulty && html`<${Failure} error=${error} />`}
    ${
      submit &&
      html`<div class="form-actions">
      ${onCancel && html`<${Button} onClick=${onCancel}>Cancel<//>`}
      <${Button} type="submit" kind=${danger ? "danger solid" : "primary"} disabled=${blocked}
        aria-disabled=${isBusy}>${submit}<//>
    </div>`
    }
  </form>`;
}
