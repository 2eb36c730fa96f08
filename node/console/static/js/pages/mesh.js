// The Mesh page: the whole mesh, as the node that serves the console sees it.

import { isOperator } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Empty, Loaded, Page, Stats, Table } from "../parts/basics.js";
import { Trend } from "../parts/plots.js";
import { usePoll } from "../polling.js";
import { queueLink } from "../router.js";
import { rateOf, record } from "../samples.js";
import { html } from "../ui.js";
import { MeshMap } from "./mesh-map.js";

const EVERY_MS = 1000;
const LINK_MEMORY_MS = 3_600_000;
const LINK_TONES = { up: "good", quiet: "warn", down: "bad", refused: "bad" };

// Nodes tell only of the links that they have, so a far link is known to be cut by its absence.
const linksSeen = new Map();

function sitesOf(site, mesh, map, at) {
  const own = { name: site.name, isOwn: true, reachable: true, nodes: site.nodes };
  const others = mesh.sites.map((each) => ({
    ...each,
    nodes: map.nodes.filter((node) => node.site === each.name),
    rate: rateOf(`forwarded ${each.name}`, at, each.forwarded),
  }));
  return [own, ...others];
}

function linksOf(sites, mesh, map, at) {
  const keyOf = (...pair) => pair.sort().join(" ");
  const states = new Map(map.links.map((each) => [keyOf(...each.sites), each.state]));
  const own = mesh.links.filter((each) => each.site);
  for (const key of [...states.keys(), ...own.map((each) => keyOf(mesh.site, each.site))]) {
    linksSeen.set(key, at);
  }
  const links = new Map();
  for (const [key, seenAt] of linksSeen) {
    const ends = key.split(" ");
    if (at - seenAt > LINK_MEMORY_MS) linksSeen.delete(key);
    if (!ends.every((name) => sites.some((each) => each.name === name))) continue;
    const trips = own
      .filter((each) => keyOf(mesh.site, each.site) === key)
      .map((each) => each.round_trip_ms);
    const tripMs = trips.filter((each) => each != null).sort((one, other) => one - other)[0];
    links.set(key, { ends, state: states.get(key) ?? "down", tripMs, rate: 0 });
  }
  for (const { path, rate } of sites.filter((each) => each.path && each.rate)) {
    path.forEach((to, step) => {
      const from = path[step - 1] ?? mesh.site;
      const found = links.get(keyOf(from, to));
      if (found) Object.assign(found, { ends: [from, to], rate: found.rate + rate });
    });
  }
  return [...links.values()];
}

function Totals({ overview, sites, at }) {
  const samples = record("overview", at, overview.rates);
  const nodes = sites.flatMap((each) => each.nodes);
  const share = (list) => `${list.filter((each) => each.reachable).length} of ${list.length}`;
  const trend = (key) => html`<${Trend} samples=${samples} of=${key} />`;
  const waiting = sites.reduce((sum, each) => sum + (each.outbox_depth ?? 0), 0);
  return html`<${Stats} items=${[
    ["Nodes up", share(nodes), `${share(sites)} sites reachable`],
    ["Into queues", format.rate(overview.rates.received), trend("received")],
    ["Acknowledged", format.rate(overview.rates.acknowledged), trend("acknowledged")],
    [
      "Queued here",
      format.count(overview.depth),
      `${format.size(overview.bytes)} in ${format.plural(overview.queues, "queue")}`,
    ],
    ["In outboxes", format.count(waiting), "Waiting for other sites"],
  ]} />`;
}

function NodeState({ node }) {
  if (!node.reachable) return html`<${Badge} tone="bad">Down<//>`;
  if (node.disk_full) return html`<${Badge} tone="warn">Disk full<//>`;
  return html`<${Badge} tone="good">Up<//>`;
}

const NODE_COLUMNS = [
  ["Node", (node) => node.name, "unbroken"],
  ["State", (node) => html`<${NodeState} node=${node} />`],
  [
    "Role",
    (node) =>
      !node.reachable
        ? format.NONE
        : node.leader
          ? "Leader"
          : node.voter
            ? "Follower"
            : "Catching up",
  ],
  ["Address", (node) => html`<code>${node.address}</code>`],
];

const SITE_COLUMNS = [
  ["Site", (site) => site.name, "unbroken"],
  [
    "Route",
    (site) =>
      (site.path && `→ ${site.path.join(" → ")}`) ??
      html`<${Badge} tone="bad">Unreachable<//><p class="hint">${site.problem}</p>`,
  ],
  ["Forwarding", (site) => format.rate(site.rate), "number"],
  [
    "Outbox",
    (site) =>
      site.outbox_depth
        ? html`<a href=${queueLink(`#OUTBOX/${site.name}`)}>${format.count(site.outbox_depth)}</a>`
        : "0",
    "number",
  ],
  ["Oldest", (site) => format.span(site.oldest_waiting?.age_ms), "number"],
];

const LINK_COLUMNS = [
  ["To", (each) => (each.site ? `${each.site} · ${each.node}` : format.NONE), "unbroken"],
  [
    "State",
    (each) => html`<${Badge} tone=${LINK_TONES[each.state]}>${format.words(each.state)}<//>`,
  ],
  [
    "Address",
    (each) => (each.address ? html`<code>${each.address}</code>` : "Dialled this node"),
    "unbroken",
  ],
  ["Round trip", (each) => format.span(each.round_trip_ms), "number"],
  ["Sent", (each) => format.size(each.counters.bytes_sent), "number"],
  ["Received", (each) => format.size(each.counters.bytes_received), "number"],
  ["Problem", (each) => each.problem ?? format.NONE],
];

export function Mesh() {
  const polls = ["site", "mesh", "mesh/map", "overview"].map((each) => usePoll(each, {}, EVERY_MS));
  const [site, mesh, map, overview] = polls.map((each) => each.data);
  const worst = polls.find((each) => !each.data) ?? polls.find((each) => each.isStale) ?? polls[0];
  const about =
    site && `Seen from node ${site.node} of site ${site.name} · version ${site.version}`;
  function draw() {
    const sites = sitesOf(site, mesh, map, polls[1].at);
    const alone = html`<${Empty} title="This site stands alone">
      Link it to another with <code>meshmq link add</code>, and subscriptions spread by themselves.
    <//>`;
    return html`
      <${Totals} overview=${overview} sites=${sites} at=${polls[3].at} />
      <${Card} flush><${MeshMap} sites=${sites} links=${linksOf(sites, mesh, map, polls[1].at)} /><//>
      <div class="columns">
        <${Card} flush title="Nodes of ${site.name}">
          <${Table} label="Nodes" columns=${NODE_COLUMNS} rows=${site.nodes}
            rowKey=${(node) => node.id} />
        <//>
        <${Card} flush title="Other sites">
          <${Table} label="Sites" columns=${SITE_COLUMNS} rows=${sites.slice(1)} empty=${alone} />
        <//>
      </div>
      ${
        isOperator() &&
        mesh.links.length > 0 &&
        html`<${Card} flush title="Links of ${site.node}">
        <${Table} label="Links" columns=${LINK_COLUMNS} rows=${mesh.links} rowKey=${(_, at) => at} />
      <//>`
      }
    `;
  }
  return html`<${Page} title="Mesh" about=${about}><${Loaded} poll=${worst}>${draw}<//><//>`;
}
