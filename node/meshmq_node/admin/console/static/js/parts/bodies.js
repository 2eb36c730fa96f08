// A message's body: laid out if it is JSON, as hex if it is binary, and cut short if it is long.

import { bytesOf } from "../base64.js";
import * as format from "../format.js";
import { html, useMemo, useState } from "../ui.js";
import { Button, Failure } from "./basics.js";

export const SHOWN_BYTES = 32_768;
const HEX_BYTES = 2048;
const DEPTH_MAX = 20;
const JSON_TOKEN = /"(?:[^"\\]|\\.)*"(?:\s*:)?|\{\s*\}|\[\s*\]|[{}[\],]|[^\s{}[\],"]+/g;

const hex = (number, digits) => number.toString(16).padStart(digits, "0");
const firstBytes = (base64, count) =>
  bytesOf(base64.slice(0, Math.ceil(count / 3) * 4)).slice(0, count);

function hexLines(bytes) {
  const lines = [];
  for (let at = 0; at < bytes.length; at += 16) {
    const row = [...bytes.slice(at, at + 16)];
    const letters = row.map((byte) => (byte > 31 && byte < 127 ? String.fromCharCode(byte) : "."));
    lines.push(
      `${hex(at, 4)}  ${row
        .map((byte) => hex(byte, 2))
        .join(" ")
        .padEnd(47)}  ${letters.join("")}`,
    );
  }
  return lines.join("\n");
}

/** Indents JSON by changing only its spacing. Parsing and printing it would round large numbers. */
export function laidOut(text) {
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const newLine = (step) => `\n${"  ".repeat(Math.min((depth += step), DEPTH_MAX))}`;
  return text.match(JSON_TOKEN).map((token) => {
    if (token === "{" || token === "[") return token + newLine(1);
    if (token === "}" || token === "]") return newLine(-1) + token;
    if (token === ",") return token + newLine(0);
    if (token.endsWith(":")) return html`<span class="json-key">${token} </span>`;
    return html`<span class=${token[0] === '"' ? "json-text" : "json-value"}>${token}</span>`;
  });
}

export function glimpse({ body, body_encoding: encoding }) {
  if (encoding !== "base64") return body.slice(0, 160);
  return [...firstBytes(body, 24)].map((byte) => hex(byte, 2)).join(" ");
}

function download({ id, body, body_encoding: encoding }) {
  const blob = new Blob([encoding === "base64" ? bytesOf(body) : body], {
    type: "application/octet-stream",
  });
  const href = URL.createObjectURL(blob);
  const name = `${id ?? "message"}.${encoding === "base64" ? "bin" : "txt"}`;
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(URL.revokeObjectURL, 10_000, href);
}

export const Code = ({ label, wraps = true, children }) =>
  html`<pre class=${wraps ? "wraps" : ""} tabindex="0" role="group" aria-label=${label}>
    ${children}</pre>`;

/** `fetchWhole` resolves to the message with all of its body, if this one was cut by the node. */
export function Body({ message, fetchWhole }) {
  const { body, body_bytes: size } = message;
  const [error, setError] = useState(null);
  const isBinary = message.body_encoding === "base64";
  const isCut = message.truncated || (isBinary ? size > HEX_BYTES : body.length > SHOWN_BYTES);
  const shown = useMemo(() => {
    if (isBinary) return hexLines(firstBytes(body, HEX_BYTES));
    return isCut ? body.slice(0, SHOWN_BYTES) : laidOut(body);
  }, [body]);
  const save = async () => download(message.truncated ? await fetchWhole() : message);
  return html`<div class="body">
    ${size > 0 && html`<${Code} label="Body" wraps=${!isBinary}>${shown}<//>`}
    <div class="row spread">
      <span class="muted">${isCut ? `Cut short. The whole body is ${format.size(size)}.` : format.size(size)}</span>
      ${size > 0 && html`<${Button} kind="small" onClick=${() => save().catch(setError)}>Download<//>`}
    </div>
    <${Failure} error=${error} />
  </div>`;
}
