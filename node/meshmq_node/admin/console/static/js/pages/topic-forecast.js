// Who would get a message on a topic, whether or not one has ever been published.

import { path } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Facts, Loaded, Notice } from "../parts/basics.js";
import { Form } from "../parts/forms.js";
import { usePoll } from "../polling.js";
import { go, queueLink } from "../router.js";
import { html, useState } from "../ui.js";
import { ExchangeSteps } from "./bindings.js";

const EVERY_MS = 5000;
const SHOWN_AT_FIRST = 50;
const FIELD = { key: "topic", label: "Topic", wraps: true, placeholder: "orders/uk/created/1" };
const VERDICTS = { true: ["good", "At"], false: ["warn", "Kept from"], null: ["info", "Perhaps at"] };

function Taker({ queue, exchange, node, site, path: way, delivered, why }) {
  const [tone, verdict] = VERDICTS[delivered];
  const name =
    queue && way?.length === 0
      ? html`<a href=${queueLink(queue)}>${queue}</a>`
      : ((exchange && `Exchange ${exchange}`) ?? queue ?? `A subscriber on ${node}`);
  return html`<li class="place">
    <div class="row spread"><strong>${name}</strong><${Badge} tone=${tone}>${verdict} ${site}<//></div>
    <span class="muted">${why}</span>
  </li>`;
}

function Takers({ forecast: { queues, subscribers, exchanges, refusal, truncated } }) {
  const [showsAll, setShowsAll] = useState(false);
  const all = [...queues, ...subscribers];
  const shown = showsAll ? all : all.slice(0, SHOWN_AT_FIRST);
  const tally = [format.plural(queues.length, "queue"), format.plural(subscribers.length, "subscriber")];
  return html`
    ${refusal && html`<${Notice} tone="warn">For a persistent message: ${refusal}<//>`}
    ${truncated && html`<${Notice}>There are more than the node lists.<//>`}
    ${exchanges.length > 0 && html`<${ExchangeSteps} steps=${exchanges} />`}
    ${
      all.length
        ? html`<div class="row spread">
            <p class="hint" role="status">
              ${tally.join(" and ")}${shown.length < all.length && `, of which these are the first ${shown.length}`}.
            </p>
            ${shown.length < all.length && html`<${Button} kind="small"
              onClick=${() => setShowsAll(true)}>Show all<//>`}
          </div>
          <ul class="takers" tabindex="0" aria-label="Queues and subscribers">
            ${shown.map((each) => html`<${Taker} ...${each} />`)}
          </ul>`
        : html`<p class="muted">No queue or subscriber takes this topic now.</p>`
    }
  `;
}

/** `entry` is the topic's in the catalogue, if it has one. */
export function Forecast({ query, entry }) {
  const { topic } = query;
  const poll = usePoll(topic ? path`routes/${topic}` : null, {}, EVERY_MS);
  const refusal = poll.error?.status === 400 && poll.error;
  const facts = [
    ["Last seen", entry && format.time(entry.last_time)],
    ["Event", entry?.events.join(", ")],
  ];
  return html`<${Card} title="Who would get it">
    <div class="stack tight">
      <${Form} key=${topic} inline fields=${[{ ...FIELD, error: refusal }]} settings=${{ topic }}
        submit="Ask" onSubmit=${(given) => go(["topics"], { ...query, topic: given.topic?.trim() })} />
      ${!topic && html`<p class="hint">Type any topic, or pick one from the catalogue. Nothing is sent.</p>`}
      ${
        topic &&
        !refusal &&
        html`${entry && html`<${Facts} items=${facts} />`}
          <${Loaded} poll=${poll}>${(forecast) => html`<${Takers} key=${topic} forecast=${forecast} />`}<//>`
      }
    </div>
  <//>`;
}
