// The list of queues, or of topic endpoints.

import { rowsOf } from "../api.js";
import * as format from "../format.js";
import { Empty, Table } from "../parts/basics.js";
import { ListPage, nounsOf } from "../parts/collections.js";
import { Trend } from "../parts/plots.js";
import { usePages } from "../polling.js";
import { link } from "../router.js";
import { recordQueue } from "../samples.js";
import { html } from "../ui.js";
import { Queue, QueueBadges } from "./queue.js";
import { createQueue, FAMILIES } from "./queue-settings.js";

function List({ family, search }) {
  const pages = usePages(family.place, { search });
  const { noun, place } = family;
  const columns = [
    ["Name", (each) => html`<a href=${link([family.place, each.name])}>${each.name}</a>`, "name"],
    ["Kind", (each) => html`<span class="chips"><${QueueBadges} queue=${each} /></span>`],
    ["Depth", (each) => format.count(each.depth), "number"],
    ["Trend", (each) => html`<${Trend} samples=${recordQueue(each, pages.at)} of="depth" />`],
    ["In", (each) => format.rate(each.rates?.received), "number"],
    ["Out", (each) => format.rate(each.rates?.acknowledged), "number"],
    ["Consumers", (each) => format.count(each.consumers.length), "number"],
    ["Size", (each) => format.size(each.bytes), "number"],
    ["Oldest", (each) => format.span(each.oldest_age_ms), "number"],
  ];
  const empty = search
    ? html`<${Empty} icon="search" title="No ${noun} has that in its name">Try fewer letters.<//>`
    : html`<${Empty} icon="queue" title="No ${noun}s${family.isEndpoint ? "" : " of your own"} yet">
        A ${noun} keeps each message until a consumer acknowledges it. Create one, and subscribe it to a topic.
      <//>`;
  const hasOnlyOwn = (rows) =>
    !search &&
    pages.number === 1 &&
    !pages.next &&
    rows.length > 0 &&
    rows.every((each) => each.name[0] === "#");
  function draw(page) {
    const rows = rowsOf(place, page);
    return html`
      <${Table} label=${format.words(place)} columns=${columns} rows=${rows} empty=${empty} />
      ${hasOnlyOwn(rows) && empty}
    `;
  }
  return html`<${ListPage} title="Queues" about="What waits at this site, and who is taking it."
    nouns=${nounsOf(FAMILIES)} place=${place} poll=${pages} onNew=${() => createQueue(family)}>
    ${draw}
  <//>`;
}

export function Queues({ levels: [place, name, tab], query }) {
  const family = FAMILIES[place];
  if (name === undefined) return html`<${List} family=${family} search=${query.search} />`;
  return html`<${Queue} family=${family} name=${name} tab=${tab} query=${query} />`;
}
