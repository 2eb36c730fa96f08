// The pieces that every page is made of.

import { session } from "../api.js";
import * as format from "../format.js";
import { route, setQuery } from "../router.js";
import { classes, html, useEffect, useState } from "../ui.js";
import { Icon } from "./icons.js";
import { errorText } from "./error-text.js";

/** `isStale` greys the whole page. It is for pages that show figures outside their `Loaded`. */
export function Page({ title, about, parent, badges, actions, isStale, children }) {
  useEffect(() => {
    document.title = `${title} · MeshMQ`;
  }, [title]);
  return html`<div class=${classes("stack", isStale && "stale")}>
    <div class="page-head">
      <div>
        ${parent && html`<a class="parent" href=${parent.href}>← ${parent.label}</a>`}
        <div class="row"><h1>${title}</h1>${badges}</div>
        ${about && html`<p class="muted">${about}</p>`}
      </div>
      <div class="row">${actions}</div>
    </div>
    ${children}
  </div>`;
}

export function Card({ title, actions, flush, children }) {
  return html`<section class="card" aria-label=${title}>
    ${
      (title || actions) &&
      html`<div class="card-head">${title && html`<h2>${title}</h2>`}${actions}</div>`
    }
    <div class=${flush ? "" : "card-body"}>${children}</div>
  </section>`;
}

export function Button({ kind, icon, children, ...rest }) {
  return html`<button type="button" class=${classes("button", kind)} ...${rest}>
    ${icon && html`<${Icon} name=${icon} />`}${children}
  </button>`;
}

/** `tone` is good, warn, bad or info, or else it is plain. */
export const Badge = ({ tone, children }) =>
  html`<span class=${classes("badge", tone)}>${children}</span>`;

export function Notice({ tone = "info", children }) {
  return html`<div class="notice ${tone}" role=${tone === "bad" ? "alert" : "status"}>
    ${tone !== "info" && html`<${Icon} name=${tone === "good" ? "check" : "alert"} />`}
    <div>${children}</div>
  </div>`;
}

export const Failure = ({ error, fields }) =>
  error && html`<${Notice} tone="bad">${errorText(error, fields)}<//>`;

export function Empty({ icon, title, children, action }) {
  return html`<div class="empty">
    ${icon && html`<span class="empty-icon"><${Icon} name=${icon} /></span>`}
    <strong>${title}</strong>
    <p class="muted">${children}</p>
    ${action}
  </div>`;
}

/** Draws `children(data)` once the poll has data, with a warning while that may be out of date. */
export function Loaded({ poll, children }) {
  const { data, error, isStale, at } = poll;
  if (!data) {
    return error ? html`<${Failure} error=${error} />` : html`<p class="loading">Loading…</p>`;
  }
  const doubt = data.stale
    ? "this node cannot confirm it with its site."
    : `this is from ${format.clock(at)}. ${error?.message ?? ""}`;
  return html`<div class=${classes("stack", isStale && "stale")}>
    ${
      isStale &&
      !session.state.lostAt &&
      html`<${Notice} tone="warn">Not live: ${doubt}<//>`
    }
    ${children(data)}
  </div>`;
}

/** Each item is a label, a value, and perhaps a note or a picture. */
export function Stats({ items, small }) {
  return html`<div class=${classes("stats", small && "small")}>
    ${items.map(
      ([label, value, extra]) => html`<div role="group" aria-label=${label}>
        <div class="label">${label}</div>
        <div class="value">${value}</div>
        ${extra && html`<div class="extra">${extra}</div>`}
      </div>`,
    )}
  </div>`;
}

/** Pairs of a label and a value. Those with no value are left out. */
export function Facts({ items }) {
  const given = items.filter(([, value]) => value != null && value !== "" && value !== false);
  return html`<dl class="facts">
    ${given.map(([label, value]) => html`<dt>${label}</dt><dd>${value}</dd>`)}
  </dl>`;
}

/** A column is its heading, what draws a row's cell, and perhaps a class such as `number`. */
export function Table({ label, columns, rows, rowKey = (row) => row.name, empty }) {
  if (!rows.length) return empty;
  const shown = columns.filter(Boolean);
  const heading = (text) => text || html`<span class="unseen">Actions</span>`;
  return html`<div class="scroller" tabindex="0" role="group" aria-label=${label}>
    <table aria-label=${label}>
      <thead>
        <tr>${shown.map(([text, , kind]) => html`<th class=${kind}>${heading(text)}</th>`)}</tr>
      </thead>
      <tbody>
        ${rows.map(
          (row, at) => html`<tr key=${rowKey(row, at)}>
            ${shown.map(([text, cell, kind]) => html`<td class=${kind} data-label=${text}>
              ${cell(row)}</td>`)}
          </tr>`,
        )}
      </tbody>
    </table>
  </div>`;
}

export function Pager({ pages: { next, previous, number } }) {
  if (!next && !previous) return null;
  return html`<div class="pager">
    <span class="muted">Page ${number}</span>
    <${Button} kind="small" disabled=${!previous} onClick=${previous}>Previous<//>
    <${Button} kind="small" disabled=${!next} onClick=${next}>Next<//>
  </div>`;
}

/** Each tab is a label and an address. */
export function Tabs({ tabs, current }) {
  return html`<nav class="tabs" aria-label="Sections">
    ${tabs.map(
      ([label, href]) =>
        html`<a href=${href} aria-current=${label === current ? "page" : null}>${label}</a>`,
    )}
  </nav>`;
}

/** What is typed goes into the URL's query, under `name`, once the typing pauses. */
export function Search({ label, name = "search", placeholder = label }) {
  const inUrl = route.use().query[name] ?? "";
  const [text, setText] = useState(inUrl);
  useEffect(() => setText((typed) => (typed.trim() === inUrl ? typed : inUrl)), [inUrl]);
  useEffect(() => {
    const timer = text.trim() !== inUrl && setTimeout(setQuery, 250, { [name]: text.trim() });
    return () => clearTimeout(timer);
  }, [text]);
  return html`<div class="search">
    <${Icon} name="search" />
    <input type="search" aria-label=${label} placeholder=${placeholder} value=${text}
      spellcheck=${false} onInput=${(event) => setText(event.target.value)} />
  </div>`;
}

export function Patterns({ list, none = format.NONE, most = 4 }) {
  if (!list?.length) return html`<span class="muted">${none}</span>`;
  return html`<span class="chips">
    ${list.slice(0, most).map((each) => html`<code class="chip">${each}</code>`)}
    ${list.length > most && html`<span
      class="muted">and ${format.count(list.length - most)} more</span>`}
  </span>`;
}
