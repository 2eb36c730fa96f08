// One message in full, and pages of those that a queue or the replay log holds.

import * as format from "../format.js";
import { refresh, usePages } from "../polling.js";
import { link } from "../router.js";
import { html } from "../ui.js";
import { Badge, Button, Card, Empty, Facts, Loaded, Pager, Search, Table } from "./basics.js";
import { Body, glimpse, SHOWN_BYTES } from "./bodies.js";
import { openDialog } from "./dialogs.js";

const PAGE_SIZE = 25;
const TONES = { ready: "good", "in-flight": "info", retrying: "warn", blocked: "warn" };

const TraceLink = ({ id }) =>
  html`<a class="code" href=${link(["trace", id])} title="Trace this message">${id}</a>`;

export function Message({ message, fetchWhole }) {
  const { dead_letter: letter } = message;
  const properties = Object.entries(message.properties).map(([name, value]) => [
    name,
    html`<code>${typeof value === "string" ? value : JSON.stringify(value)}</code>`,
  ]);
  const facts = [
    ["Topic", html`<code>${message.topic}</code>`],
    ["Id", message.id && html`<${TraceLink} id=${message.id} />`],
    ["Published", format.time(message.time)],
    ["By", [message.user, message.client_id].filter(Boolean).join(" · ")],
    ["Content type", message.content_type],
    ["Key", message.key],
    ["Priority", message.priority !== 4 && String(message.priority)],
    ["Correlation id", message.correlation_id],
    ["Reply to", message.reply_to],
    ["Due", message.deliver_at && format.time(message.deliver_at)],
    ["Expires", message.expires_at && format.time(message.expires_at)],
    ["Redelivered", message.redelivered && `After ${format.plural(message.failures, "failure")}`],
    ["Dead letter", letter && `${letter.reason}${letter.queue ? `, from ${letter.queue}` : ""}`],
  ];
  return html`<div class="stack tight">
    <${Facts} items=${facts} />
    ${properties.length > 0 && html`<strong>Properties</strong><${Facts} items=${properties} />`}
    <${Body} message=${message} fetchWhole=${fetchWhole} />
  </div>`;
}

function State({ message: { dead_letter: letter, state } }) {
  if (letter) {
    return html`<${Badge} tone="bad">${format.words(letter.reason)}<//>
      ${letter.queue && html`<div class="muted">from ${letter.queue}</div>`}`;
  }
  return html`<${Badge} tone=${TONES[state]}>${format.words(state)}<//>`;
}

/** `actionsFor(message)` draws its buttons. `fetchWhole(message, query)` gets all of its body. */
export function Browser({ target, query, hasStates, tools, actionsFor, fetchWhole, empty }) {
  const filter = { selector: query.selector, state: query.state };
  const isFiltered = Boolean(filter.selector || filter.state);
  // A selector may have to read the whole queue, so a list with a selector is not polled.
  const pages = usePages(
    target,
    { ...filter, body_bytes: SHOWN_BYTES },
    filter.selector ? 0 : 3000,
    { limit: PAGE_SIZE },
  );
  const peek = (message) => () => {
    const whole = () => fetchWhole(message, JSON.parse(pages.asked));
    openDialog("Message", html`<${Message} message=${message} fetchWhole=${whole} />`, {
      wide: true,
    });
  };
  const columns = [
    [
      "Published",
      (each) => html`${format.time(each.time)}<br /><${TraceLink} id=${each.id} />`,
      "unbroken",
    ],
    [
      "Message",
      (each) =>
        html`<code class="topic">${each.topic}</code><code class="clip muted">${glimpse(each)}</code>`,
      "fill",
    ],
    hasStates && ["State", (each) => html`<${State} message=${each} />`],
    ["Size", (each) => format.size(each.body_bytes), "number"],
    [
      "",
      (each) => html`<${Button} kind="small" onClick=${peek(each)}>Peek<//>${actionsFor?.(each)}`,
      "actions",
    ],
  ];
  const advice = pages.next
    ? "There may be some on the next page."
    : "Change the filter, or clear it.";
  const none =
    isFiltered || pages.next
      ? html`<${Empty} icon="search" title="No message matches">${advice}<//>`
      : empty;
  const head = html`
    <${Search} name="selector" label="Selector" placeholder="Selector, such as region = 'uk'" />
    <div class="row">
      ${
        filter.selector &&
        pages.data &&
        html`<span class="muted">As of ${format.clock(pages.at)}</span>
          <${Button} onClick=${refresh}>Search again<//>`
      }
      ${tools}
    </div>
  `;
  return html`<${Card} flush actions=${head}>
    <${Loaded} poll=${pages}>
      ${({ messages }) => html`<${Table} label="Messages" columns=${columns} rows=${messages}
        rowKey=${(each, at) => `${each.id} ${at}`} empty=${none} />`}
    <//>
    <${Pager} pages=${pages} />
  <//>`;
}
