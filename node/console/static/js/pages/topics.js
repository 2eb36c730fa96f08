// The Topics page: the catalogue, who would get a topic, and what a subscription would match.

import { mayChange, path } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Facts, Loaded, Notice, Page, Search } from "../parts/basics.js";
import { usePoll } from "../polling.js";
import { link, queueLink } from "../router.js";
import { html, useEffect, useRef } from "../ui.js";
import { declareEvent, Events } from "./topic-events.js";
import { Tree } from "./topic-tree.js";

const EVERY_MS = 5000;
const TOPICS_MAX = 1000;
const MATCHES_MAX = 20;

function Matcher({ query }) {
  const asked = { matching: query.match, limit: MATCHES_MAX };
  const poll = usePoll(query.match ? "catalogue" : null, asked, EVERY_MS);
  function draw({ topics, more }) {
    const isCut = more && topics.length === MATCHES_MAX;
    const tally = isCut ? `${MATCHES_MAX} or more topics` : format.plural(topics.length, "topic");
    return html`
      <p class="hint" role="status">It matches ${tally} in the catalogue.</p>
      ${
        topics.length > 0 &&
        html`<ul class="matches" aria-label="Matches">
        ${topics.map(({ topic }) => html`<li><a class="code"
          href=${link(["topics"], { ...query, topic })}>${topic}</a></li>`)}
      </ul>`
      }
    `;
  }
  return html`<${Card} title="What would a subscription match?">
    <div class="stack tight">
      <div class="row"><${Search} name="match" label="Subscription"
        placeholder="orders/*/created/>" /></div>
      ${
        query.match
          ? html`<${Loaded} poll=${poll}>${draw}<//>`
          : html`<p class="hint">* is one level, u* is a level that starts with u, and > is all the rest.</p>`
      }
    </div>
  <//>`;
}

function Chosen({ topic, entry }) {
  const poll = usePoll(path`routes/${topic}`, {}, EVERY_MS);
  function taker({ queue, node, site, path: way, delivered, why }) {
    const name =
      queue && way?.length === 0
        ? html`<a href=${queueLink(queue)}>${queue}</a>`
        : (queue ?? `A subscriber on ${node}`);
    return html`<li class="place">
      <div class="row spread"><strong>${name}</strong><${Badge} tone=${delivered ? "good" : "warn"}>
        ${delivered ? "At" : "Kept from"} ${site}<//></div>
      <span class="muted">${why}</span>
    </li>`;
  }
  const facts = [
    ["Topic", html`<code>${topic}</code>`],
    ["Last seen", entry && format.time(entry.last_time)],
    ["Event", entry?.events.join(", ")],
  ];
  return html`<${Card} title="Who would get it">
    <div class="stack tight">
      <${Facts} items=${facts} />
      <${Loaded} poll=${poll}>
        ${({ queues, subscribers, refusal }) => html`
          ${refusal && html`<${Notice} tone="warn">${refusal}<//>`}
          ${
            queues.length + subscribers.length
              ? html`<ul>${[...queues, ...subscribers].slice(0, 50).map(taker)}</ul>`
              : html`<p class="muted">No queue or subscriber takes this topic now.</p>`
          }
        `}
      <//>
    </div>
  <//>`;
}

export function Topics({ query }) {
  const poll = usePoll("catalogue", { search: query.search, limit: TOPICS_MAX }, EVERY_MS);
  const entry = poll.data?.topics.find((each) => each.topic === query.topic);
  const beside = useRef();
  useEffect(() => {
    // In a narrow window it is below the tree, where a click would seem to have done nothing.
    if (query.topic) beside.current.firstElementChild.scrollIntoView({ block: "nearest" });
  }, [query.topic]);
  const actions =
    mayChange() && html`<${Button} icon="plus" onClick=${declareEvent}>Declare an event<//>`;
  return html`<${Page} title="Topics" about="The catalogue of what is published, and who takes it."
    actions=${actions} isStale=${poll.isStale}>
    <div class="columns leaning">
      <${Card} actions=${html`<${Search} label="Search topics and business terms" />`}>
        <${Loaded} poll=${poll}>${(catalogue) => html`<${Tree} search=${poll.asked}
          catalogue=${catalogue} query=${query} />`}<//>
      <//>
      <div class="stack beside" ref=${beside}>
        ${query.topic && html`<${Chosen} topic=${query.topic} entry=${entry} />`}
        <${Matcher} query=${query} />
      </div>
    </div>
    ${poll.data?.events.length > 0 && html`<${Events} events=${poll.data.events} />`}
  <//>`;
}
