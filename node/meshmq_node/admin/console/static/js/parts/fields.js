// The kinds of form field: how each shows a setting, and reads it back.
//
// A field is { key, label, kind, hint, placeholder, options, initial, required, wide, wraps, group,
// when, blank, read, show, codes, says }. `when(draft)` says whether it applies. `blank` is what an empty
// one stands for, null by default. `read` and `show` replace those of its kind. An error is shown
// beside the field if the error has one of the `codes`, or if its message matches `says`.
//
// What is typed is trimmed, except in the kinds `password`, `area` and `verbatim`.

import { Problem } from "../api.js";
import * as exact from "../exact-json.js";
import { exactSize, exactSpan } from "../format.js";

/** What the node shows in place of a secret. */
export const HIDDEN = "(secret)";

const UNTRIMMED = ["password", "area", "verbatim"];
const same = (value) => value;
const linesOf = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);

export function pairsOf(text) {
  const pairs = linesOf(text).map((line) => line.split(/:(.*)/s, 2).map((half) => half.trim()));
  if (pairs.some((pair) => pair.length < 2)) throw new Error("Write each line as name: value.");
  return Object.fromEntries(pairs);
}

function numberOf(text) {
  if (!/^\s*-?\d+\s*$/.test(text)) throw new Error("Write a whole number.");
  if (!Number.isSafeInteger(Number(text))) throw new Error("Write a smaller number.");
  return Number(text);
}

// A browser gives no value for a date and time that is half filled in, just as for an empty one.
export const UNFINISHED = "unfinished";
export const UNFINISHED_TEXT = "Give a date that exists, and a time with its seconds.";

function timeOf(text) {
  if (text === UNFINISHED) throw new Error(UNFINISHED_TEXT);
  return new Date(text).toISOString();
}

function jsonOf(text) {
  try {
    return exact.parse(text);
  } catch (error) {
    throw new Error(`This is not JSON: ${error.message}.`);
  }
}

const KINDS = {
  text: { show: same, read: same },
  number: { show: String, read: numberOf },
  numbers: {
    show: (list) => list.join(", "),
    read: (text) => (text.match(/[^\s,[\]]+/g) ?? []).map(numberOf),
    blank: [],
  },
  size: { show: exactSize, read: (text) => (/^\d+$/.test(text) ? Number(text) : text) },
  span: { show: exactSpan, read: same },
  time: { show: same, read: timeOf },
  lines: { show: (list) => list.join("\n"), read: linesOf, blank: [] },
  pairs: {
    show: (pairs) =>
      Object.entries(pairs)
        .map((pair) => pair.join(": "))
        .join("\n"),
    read: pairsOf,
    blank: {},
  },
  json: { show: (value) => exact.stringify(value, 2), read: jsonOf },
};

const kindOf = (field) => KINDS[field.kind] ?? KINDS.text;
export const applying = (fields, draft) => fields.filter((field) => field.when?.(draft) ?? true);

/** Returns a draft: the text or state of each input for these settings. */
export function draftOf(fields, settings = {}) {
  const entries = fields.map((field) => {
    const value = field.key in settings ? settings[field.key] : field.initial;
    if (field.kind === "check") return [field.key, Boolean(value)];
    const show = field.show ?? kindOf(field).show;
    return [field.key, value == null ? (field.options?.[0][0] ?? "") : show(value)];
  });
  return Object.fromEntries(entries);
}

/** Compares by value, because a field with an editor of its own may hold a list. */
export const isEqual = (one, other) => JSON.stringify(one) === JSON.stringify(other);

/**
 * The settings that the inputs stand for. Those of `stored` that were not edited stay exactly as
 * they are. Throws a Problem that names its `field`.
 */
export function settingsOf(fields, draft, stored = {}) {
  const untouched = draftOf(fields, stored);
  const entries = applying(fields, draft).map((field) => {
    const typed = draft[field.key];
    if ((stored[field.key] ?? "") !== "" && isEqual(typed, untouched[field.key])) {
      return [field.key, stored[field.key]];
    }
    const isTrimmed = typeof typed === "string" && !UNTRIMMED.includes(field.kind);
    const text = isTrimmed ? typed.trim() : typed;
    try {
      if (text !== "") return [field.key, (field.read ?? kindOf(field).read)(text)];
      if (field.required) throw new Error("This is needed.");
      return [field.key, "blank" in field ? field.blank : (kindOf(field).blank ?? null)];
    } catch ({ message }) {
      throw Object.assign(new Problem({ code: "invalid-field", message }), { field: field.key });
    }
  });
  return Object.fromEntries(entries);
}

/** Finds the field that an error is about, by the key or line that it quotes, or by its code. */
export function fieldFor(error, fields, draft) {
  const hasLine = (text) =>
    error.code.endsWith("-subscription") &&
    linesOf(text).some((line) => error.message.includes(`'${line}'`));
  const isName = /^invalid-(.*-)?name$/.test(error.code);
  const isQuoted = (key) => new RegExp(`(setting|header|In) '${key}'`, "i").test(error.message);
  const named = fields.filter(({ says }) => says?.test(error.message));
  const coded = fields.filter(
    ({ key, codes }) => codes?.includes(error.code) || (isName && key === "name"),
  );
  return (
    fields.find(({ key }) => key === error.field) ??
    fields.find(({ key }) => error.message.startsWith(`The secret in ${key}`)) ??
    named.findLast(({ key }) => draft[key]) ??
    named[0] ??
    fields.find(({ key }) => isQuoted(key.split(".")[0])) ??
    fields.find(({ key, kind }) => kind === "lines" && hasLine(draft[key])) ??
    coded.find(({ key }) => error.message.includes(`'${String(draft[key]).trim()}'`)) ??
    coded[0]
  );
}
