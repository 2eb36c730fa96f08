// Forms drawn from a list of fields. See fields.js for what a field is.

import { classes, html, useEffect, useId, useRef, useState } from "../ui.js";
import { Button, Failure } from "./basics.js";
import { applying, draftOf, fieldFor, HIDDEN, isEqual, settingsOf, UNFINISHED, UNFINISHED_TEXT } from "./fields.js";
import { ConflictNotice, LossNotice } from "./reconfirm-notices.js";
import { errorText } from "./error-text.js";

const AREAS = ["lines", "pairs", "json", "area"];
const INPUT_TYPES = { password: "password", check: "checkbox" };
// How long the submit button is disabled after a form asks for confirmation again, so that the
// second half of a double click confirms nothing.
const READING_MS = 1000;

/** A saved secret's input starts empty, since typing would otherwise append to its placeholder. */
function Secret({ value, isRequired, onChange, ...rest }) {
  const isKept = value === HIDDEN;
  return html`<div class="row">
    <input type="password" autocomplete="new-password" ...${rest} value=${isKept ? "" : value}
      placeholder=${isKept ? "Saved. Type to replace it." : value ? "" : "It will be removed."}
      onInput=${({ target }) => onChange(target.value || HIDDEN)} />
    ${!isRequired && html`<${Button} kind="small"
      onClick=${() => onChange(value ? "" : HIDDEN)}>${value ? "Remove" : "Keep"}<//>`}
  </div>`;
}

/** One line of text, such as a topic, that wraps where an input would hide its end. */
function LongLine({ onChange, ...rest }) {
  function submitOnEnter(event) {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  return html`<textarea class="long-line" rows="2" ...${rest} onKeyDown=${submitOnEnter}
    onInput=${({ target }) => onChange(target.value.replaceAll("\n", ""))} />`;
}

/** `fields` lists the whole form, so that an error can name other settings by their labels. */
export function Field({ field, fields, value, isSaved, onChange, error }) {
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
  else if (field.wraps) input = html`<${LongLine} ...${typed} onChange=${onChange} />`;
  else if (kind === "time") {
    // There is no input event until the value changes, which a part of one does not do.
    const read = ({ target }) => onChange(target.validity.badInput ? UNFINISHED : target.value);
    input = html`<input type="datetime-local" step="1" ...${typed} value=${isUnfinished ? "" : value}
      onInput=${read} onKeyUp=${read} onBlur=${read} />`;
  } else if (kind === "password" && isSaved) {
    input = html`<${Secret} ...${typed} isRequired=${field.required} onChange=${onChange} />`;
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
        ? html`<p id="${id}-note" class="error" role="alert">${errorText(error, fields, field)}</p>`
        : hint && html`<p id="${id}-note" class="hint">${hint}</p>`
    }
  </div>`;
}

/**
 * `onSubmit(settings, changed, { base, discard })` gets every setting, those that were edited, the
 * API answer that was edited, and how many messages the user has agreed to lose. What it throws
 * is shown beside its field. With `stays`, the form stays open and shows the answer it resolves to.
 *
 * `discard` is the count that the user is first shown, and `stake(count)` words it.
 * `flatten(answer)` gives an answer's settings by key. `children(draft)` may draw more.
 */
export function Form(props) {
  const { fields, submit, onSubmit, onCancel, onDraft, inline, flatten = (each) => each } = props;
  const [base, setBase] = useState(props.settings);
  const stored = base ? flatten(base) : {};
  const [first, setFirst] = useState(() => props.draft ?? draftOf(fields, stored));
  const [draft, setDraft] = useState(first);
  const [error, setError] = useState(null);
  const [conflict, setConflict] = useState(null);
  const [growth, setGrowth] = useState(null);
  const [isBusy, setBusy] = useState(false);
  const [isReading, setReading] = useState(false);
  const element = useRef();
  const shown = applying(fields, draft);
  const faulty = error && shown.find(({ key }) => key === error.field);
  const count = Math.max(props.discard ?? 0, growth?.count ?? 0);
  const [blocked, danger] = [props.blocked || isReading, props.danger || growth];

  useEffect(() => void onDraft?.(draft), [draft]);
  useEffect(() => {
    const input = element.current.querySelector("[aria-invalid]");
    input?.closest("details")?.setAttribute("open", "");
    input?.focus();
  }, [error]);

  function edit(key, value) {
    if (value === draft[key]) return;
    setGrowth(null); // The count was for the settings as they were before this edit.
    setDraft((old) => ({ ...old, [key]: value }));
  }

  /** Loads a newer answer into the form, but keeps the edits, which are what differs from `since`. */
  function rebase(answer, since) {
    const fresh = draftOf(fields, flatten(answer));
    const edits = (now) => Object.entries(now).filter(([key, each]) => !isEqual(each, since[key]));
    setBase(answer);
    setFirst(fresh);
    setDraft((now) => ({ ...fresh, ...Object.fromEntries(edits(now)) }));
    return fresh;
  }

  function askAgain({ latest, messages }) {
    setReading(true);
    setTimeout(setReading, READING_MS, false);
    if (!latest) {
      setGrowth({ count: messages, wasAsked: Boolean(growth) || props.discard !== undefined });
      return;
    }
    const fresh = rebase(latest, first);
    const theirs = fields.filter(({ key }) => !isEqual(fresh[key], first[key]));
    const clashes = theirs
      .filter(({ key }) => ![first, fresh].some((each) => isEqual(draft[key], each[key])))
      .map((field) => [field, (typeof fresh[field.key] === "string" && fresh[field.key]) || null]);
    setConflict({ theirs, clashes });
  }

  async function submitted(event) {
    event.preventDefault();
    if (isBusy || blocked) return;
    setBusy(true);
    setError(null);
    setConflict(null);
    try {
      const all = settingsOf(fields, draft, stored);
      const changed = Object.entries(all).filter(([key]) => draft[key] !== first[key]);
      const discard = growth?.takesAll ? Number.MAX_SAFE_INTEGER : count;
      const answer = await onSubmit(all, Object.fromEntries(changed), { base, discard });
      if (props.stays) rebase(answer, draft);
      if (props.clears) setDraft((now) => (now === draft ? first : now));
    } catch (problem) {
      if (problem.latest || problem.messages) askAgain(problem);
      else setError(Object.assign(problem, { field: fieldFor(problem, shown, draft)?.key }));
    }
    setBusy(false);
  }

  const group = (name) => html`<fieldset class="fields" disabled=${props.readOnly}>
    ${shown
      .filter((field) => field.group === name)
      .map(
        (field) => html`<${Field} key=${field.key} field=${field} fields=${fields}
        value=${draft[field.key]} isSaved=${stored[field.key] === HIDDEN}
        error=${field === faulty ? error : field.error}
        onChange=${(value) => edit(field.key, value)} />`,
      )}
  </fieldset>`;
  const groups = [...new Set(shown.map((field) => field.group).filter(Boolean))];
  return html`<form ref=${element} class=${inline ? "inline" : "stack"} novalidate
    onSubmit=${submitted}>
    ${props.stake && html`<p>${props.stake(count)}</p>`}
    ${shown.length > 0 && group(undefined)}
    ${groups.map((name) => html`<details key=${name}><summary>${name}</summary>
      ${group(name)}</details>`)}
    ${props.children?.(draft)}
    ${!faulty && html`<${Failure} error=${error} fields=${fields} />`}
    ${conflict && html`<${ConflictNotice} ...${conflict} />`}
    ${growth && html`<${LossNotice} ...${growth}
      onTakeAll=${(takesAll) => setGrowth({ ...growth, takesAll })} />`}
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
