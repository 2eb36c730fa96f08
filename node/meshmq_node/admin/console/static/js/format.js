// Formats numbers, sizes and times for display.

export const NONE = "–";

const SIZES = [
  ["TB", 1e12],
  ["GB", 1e9],
  ["MB", 1e6],
  ["kB", 1e3],
  ["B", 1],
];
const SPANS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["m", 60_000],
  ["s", 1000],
  ["ms", 1],
];
const whole = new Intl.NumberFormat("en");
const rough = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const compact = new Intl.NumberFormat("en", { notation: "compact" });
const orNone = (format) => (value) => (value == null ? NONE : format(value));

function scaled(value, units) {
  const [unit, size] = units.find(([, each]) => value >= each) ?? units.at(-1);
  return `${rough.format(value / size)} ${unit === "m" ? "min" : unit}`;
}

/** Formats a value with no rounding, so that a form can send it back unchanged. */
function exact(value, units) {
  const [unit, size] =
    units.find(([, each]) => value >= each && value % each === 0) ?? units.at(-1);
  return `${value / size}${unit}`;
}

export const count = orNone(whole.format);
export const brief = orNone(compact.format);
export const rate = orNone((value) => `${rough.format(value < 100 ? value : Math.round(value))}/s`);
export const size = orNone((bytes) => scaled(bytes, SIZES));
export const span = orNone((ms) => scaled(ms, SPANS));
export const exactSize = (bytes) => exact(bytes, SIZES);
export const exactSpan = (ms) => exact(ms, SPANS);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => name[0].toUpperCase() + name.slice(1).replace(/[_-]/g, " ");

// Swedish happens to write times as ISO 8601 does.
const clockFormat = new Intl.DateTimeFormat("sv", { timeStyle: "medium" });
const dayFormat = new Intl.DateTimeFormat("sv", { dateStyle: "short" });

export const clock = orNone((when) => clockFormat.format(new Date(when)));
export const time = orNone((when) => `${dayFormat.format(new Date(when))} ${clock(when)}`);
