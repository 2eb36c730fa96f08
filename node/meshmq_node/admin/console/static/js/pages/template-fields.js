// The fields of a topic template, with the editor of its levels.

import { Button } from "../parts/basics.js";
import { DESCRIPTION, LOCAL } from "../parts/common-fields.js";
import { html } from "../ui.js";

const SOURCES = {
  text: "Fixed text",
  value: "From the body",
  property: "A property",
  level: "Source level",
  system: "System field",
};
const EXAMPLES = { text: "orders", value: "data.country", property: "region", level: "2" };
const SYSTEM_FIELDS = [
  "site",
  "tenant",
  "user",
  "date",
  "time",
  "year",
  "month",
  "day",
  "id",
  "key",
  "topic",
];
const sourceOf = (level) => Object.keys(SOURCES).find((each) => level[each] != null);

export const levelsText = (levels) =>
  levels
    .map((each) => each.text ?? `{${each.level ? "level " : ""}${each[sourceOf(each)]}}`)
    .join("/");

/** A level's default is not trimmed, because it is data, like the value that it replaces. */
function readLevel(level, at) {
  const source = sourceOf(level);
  const value = typeof level[source] === "string" ? level[source].trim() : level[source];
  // Only fixed text may be empty, as a level of a topic may.
  if (value === "" && source !== "text") throw new Error(`Level ${at + 1} needs a value.`);
  return { ...level, [source]: value };
}

function Levels({ id, value: levels, onChange }) {
  function row(level, at) {
    const source = sourceOf(level);
    const put = (changed) => onChange(levels.with(at, changed));
    const setSource = ({ target }) =>
      put({ [target.value]: { system: "site", level: 1 }[target.value] ?? "" });
    const setValue = ({ target }) =>
      put({
        ...level,
        [source]: source === "level" && target.value ? Number(target.value) : target.value,
      });
    const own = {
      "aria-label": `Value of level ${at + 1}`,
      value: level[source],
      onInput: setValue,
    };
    return html`<div class="level">
      <select aria-label="Source of level ${at + 1}" value=${source} onInput=${setSource}>
        ${Object.entries(SOURCES).map(([each, text]) => html`<option value=${each}>${text}</option>`)}
      </select>
      ${
        source === "system"
          ? html`<select ...${own}>${SYSTEM_FIELDS.map((each) => html`<option value=${each}>
            ${each}</option>`)}</select>`
          : html`<input class="code" type=${source === "level" ? "number" : "text"}
            placeholder=${EXAMPLES[source]} ...${own} />`
      }
      <input aria-label="Default of level ${at + 1}" placeholder="If missing"
        class=${source === "text" ? "fixed" : ""}
        value=${level.default ?? ""}
          onInput=${({ target }) => put({ ...level, default: target.value || undefined })} />
      <${Button} kind="quiet" icon="close" aria-label="Remove level ${at + 1}"
        onClick=${() => onChange(levels.toSpliced(at, 1))} />
    </div>`;
  }
  return html`<div class="stack tight" role="group" aria-labelledby="${id}-label">
    ${levels.map(row)}
    <div><${Button} kind="small" icon="plus"
      onClick=${() => onChange([...levels, { text: "" }])}>Add a level<//></div>
  </div>`;
}

export const TEMPLATE_FIELDS = [
  DESCRIPTION,
  {
    key: "levels",
    label: "Levels",
    Editor: Levels,
    read: (levels) => levels.map(readLevel),
    initial: [{ text: "events" }],
    wide: true,
    hint: "A level whose value is missing, and that has no default, is left out.",
  },
  LOCAL,
];
