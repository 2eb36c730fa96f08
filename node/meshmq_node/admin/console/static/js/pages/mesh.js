// The Mesh page: every site, with its nodes, its links and its traffic.

import { isOperator } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Empty, Loaded, Page, Stats, Table } from "../parts/basics.js";
import { Trend } from "../parts/plots.js";
import { usePoll, worstOf } from "../polling.js";
import { queueLink } from "../router.js";
import { record } from "../samples.js";
import { html } from "../ui.js";
import { Retirement, RetirementButton } from "./retirement.js";
import { MeshMap } from "./mesh-map.js";
import { modelOf, sumOf } from "./mesh-model.js";
import { StandbyCard } from "./mesh-standby.js";

const EVERY_MS = 1000;
const LINK_TONES = { up: "good", quiet: "warn", down: "bad", refused: "bad" };

function Totals({ overview, sites, at }) {
  const samples = record("overview", at, overview.rates);
  const nodes = sites.flatMap((each) => each.nodes);
  const share = (list) => `${list.filter((each) => each.reachable).length} of ${list.length}`;
  const trend = (key) => html`<${Trend} samples=${samples} of=${key} />`;
  const ofOthers = sumOf(sites, "ofOthers");
  return html`<${Stats} items=${[
    ["Nodes up", share(nodes), `${share(sites)} sites reachable`],
    ["Into queues", format.rate(overview.rates.received), trend("received")],
    ["Acknowledged", format.rate(overview.rates.acknowledged), trend("acknowledged")],
    [
      "Queued here",
      format.count(overview.depth),
      `${format.size(overview.bytes)} in ${format.plural(overview.queues, "queue")}`,
    ],
    [
      "In outboxes",
      format.count(sumOf(sites, "waiting")),
      ofOthers
        ? `Other tenants have ${format.count(ofOthers)} more`
        : "Waiting here for other sites",
    ],
  ]} />`;
}

function NodeState({ node }) {
  if (node.problem) return html`<${Badge} tone="bad">Refused<//><p class="hint">${node.problem}</p>`;
  if (!node.reachable) return html`<${Badge} tone="bad">Down<//>`;
  if (node.disk_full) return html`<${Badge} tone="warn">Disk full<//>`;
  return html`<${Badge} tone="good">Up<//>`;
}

function roleOf({ reachable, leader, voter, standby }) {
  if (standby) return "Standby";
  if (!reachable) return format.NONE;
  if (leader) return "Leader";
  return voter ? "Follower" : "Catching up";
}

const NODE_COLUMNS = [
  ["Node", (node) => node.name, "unbroken"],
  ["State", (node) => html`<${NodeState} node=${node} />`],
  ["Role", roleOf],
  ["Release", (node) => node.release ?? format.NONE, "unbroken"],
  ["Address", (node) => html`<code>${node.address}</code>`],
];

function Route({ site: { reachable, path, problem } }) {
  if (reachable) return html`→ ${path.join(" → ")}${problem && html`<p class="hint">${problem}</p>`}`;
  return html`<${Badge} tone="bad">${path ? "No leader" : "Unreachable"}<//>
    <p class="hint">${problem}</p>`;
}

const SITE_COLUMNS = [
  ["Site", (site) => (site.retiring ? `${site.name} (retiring)` : site.name), "unbroken"],
  ["Route", (site) => html`<${Route} site=${site} />`],
  ["Into queues", (site) => format.rate(site.report?.rates.received), "number"],
  ["Acknowledged", (site) => format.rate(site.report?.rates.acknowledged), "number"],
  ["Queued", (site) => format.count(site.report?.depth), "number"],
  ["In its outboxes", ({ report }) => format.count(report && sumOf(report.outboxes, "depth")), "number"],
  ["Sent to it", (site) => format.rate(site.rate), "number"],
  [
    "Waiting here",
    (site) =>
      site.waiting
        ? html`<a href=${queueLink(`#OUTBOX/${site.name}`)}>${format.count(site.waiting)}</a>`
        : "0",
    "number",
  ],
  ["Oldest", (site) => format.span(site.oldestMs), "number"],
  ["Missed", (site) => format.count(site.missed), "number"],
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

function aboutOf(site) {
  const waiting = site.upgrade_waits_for.join(", ");
  const skipped = site.skipped_entries.join(", ");
  const parts = [
    `Seen from node ${site.node} of site ${site.name}`,
    `release ${site.version}`,
    `site version ${site.site_version}`,
    site.generation > 1 && `generation ${site.generation}`,
    `buffers hold ${format.size(site.buffer_bytes)} of ${format.size(site.memory_budget_bytes)}`,
    waiting && `the upgrade waits for ${waiting}`,
    skipped && `skipped log entries: ${skipped}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

export function Mesh() {
  const polls = ["site", "mesh", "mesh/map", "overview"].map((each) => usePoll(each, {}, EVERY_MS));
  const [site, mesh, map, overview] = polls.map((each) => each.data);
  // This request waits for other sites, so the page is drawn without it. Stale figures are left out.
  const traffic = usePoll("mesh/traffic", {}, EVERY_MS);
  const reports = (!traffic.isStale && traffic.data?.sites) || {};
  const about = site && aboutOf(site);
  function draw() {
    const { sites, links } = modelOf({ site, mesh, map }, reports);
    const alone = html`<${Empty} title="This site stands alone">
      Link it to another with <code>meshmq link add</code>, and subscriptions spread by themselves.
    <//>`;
    return html`
      ${isOperator() && site.stage !== "active" && html`<${Retirement} />`}
      <${Totals} overview=${overview} sites=${sites} at=${polls[3].at} />
      <${Card} flush><${MeshMap} sites=${sites} links=${links} /><//>
      ${sites[0].standby && html`<${StandbyCard} standby=${sites[0].standby} />`}
      <${Card} flush title="Other sites">
        <${Table} label="Sites" columns=${SITE_COLUMNS} rows=${sites.slice(1)} empty=${alone} />
      <//>
      <${Card} flush title="Nodes of ${site.name}">
        <${Table} label="Nodes" columns=${NODE_COLUMNS} rows=${site.nodes} rowKey=${(node) => node.id} />
      <//>
      ${
        isOperator() &&
        mesh.links.length > 0 &&
        html`<${Card} flush title="Links of ${site.node}">
        <${Table} label="Links" columns=${LINK_COLUMNS} rows=${mesh.links} rowKey=${(_, at) => at} />
      <//>`
      }
    `;
  }
  const actions = site && isOperator() && html`<${RetirementButton} site=${site} />`;
  return html`<${Page} title="Mesh" about=${about} actions=${actions}>
    <${Loaded} poll=${worstOf(polls)}>${draw}<//>
  <//>`;
}
