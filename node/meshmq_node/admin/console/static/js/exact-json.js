// JSON whose numbers keep their digits. A JavaScript number would round 9007199254740993.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
const BOXED = /\{\s*"\\u0000number":\s*"(-?\d[\d.eE+-]*)"\s*\}/g;

const isKept = (token) => token[0] === '"' || String(Number(token)) === token;

/** A number that would be rounded is wrapped in an object, which `stringify` unwraps. */
export function parse(text) {
  JSON.parse(text); // Parse the original first, so that an error gives a position in it.
  return JSON.parse(text.replace(TOKEN, (each) => (isKept(each) ? each : `{"\\u0000number":"${each}"}`)));
}

export const stringify = (value, indent) => JSON.stringify(value, null, indent).replace(BOXED, "$1");
