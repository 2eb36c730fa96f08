// The Topics page: the catalogue, who would get a topic, and what a subscription would match.

import { mayChange } from "../api.js";
import * as format from "../format.js";
import { Button, Card, Loaded, Page, Search } from "../parts/basics.js";
import { usePoll } from "../polling.js";
import { link } from "../router.js";
import { html, useEffect, useRef } from "../ui.js";
import { declareEvent, Events } from "./topic-events.js";
import { Forecast } from "./topic-forecast.js";
import { Tree } from "./topic-tree.js";

const EVERY_MS = 5000;
const TOPICS_MAX = 1000;
const MATCHES_MAX = 20;

function Matcher({ query }) {
  const matching = query.match?.trim();
  const poll = usePoll(matching ? "catalogue" : null, { matching, limit: MATCHES_MAX }, EVERY_MS);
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
        matching
          ? html`<${Loaded} poll=${poll}>${draw}<//>`
          : html`<p class="hint">* is one level, u* is a level that starts with u, and > is all the rest.</p>`
      }
    </div>
  <//>`;
}

export function Topics({ query }) {
  const poll = usePoll("catalogue", { search: query.search, limit: TOPICS_MAX }, EVERY_MS);
  const entry = poll.data?.topics.find((each) => each.topic === query.topic);
  const beside = useRef();
  useEffect(() => {
    // In a narrow window the details are below the tree, so a click would seem to do nothing.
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
        <${Forecast} query=${query} entry=${entry} />
        <${Matcher} query=${query} />
      </div>
    </div>
    ${poll.data?.events.length > 0 && html`<${Events} events=${poll.data.events} />`}
  <//>`;
}
