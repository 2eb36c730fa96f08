// Draws sites on a ring, with their nodes, and the links between them.

import * as format from "../format.js";
import { useWidth } from "../parts/use-width.js";
import { classes, html } from "../ui.js";
import { placeLabels, shortNames } from "./mesh-labels.js";
import { standbyLines } from "./mesh-standby.js";

const SITE_HEIGHT = 134;
const STANDBY_HEIGHT = 46; // What a standby's lines add to its site.
const STANDBY_WIDTH = 220;
const NODE_WIDTH_MIN = 52;
const NODE_NAME_MAX = 14;
const SITE_NAME_MAX = 22;
const LETTER_WIDTH = 6.9; // This and the next two widths are estimates.
const HEADING_LETTER_WIDTH = 9.6;
const TAG_WIDTH = 112;
const MARGIN = 20;
const SCALE_MIN = 0.55;
const BACKLOG_MIN = 100; // Fewer messages in another site's outbox may just be in transit.
const MARKS = {
  leader: "M-5 3.5-5.5-3-2.5 0 0-4.5 2.5 0 5.5-3 5 3.5z",
  follower: "M-1.5 0a1.5 1.5 0 1 0 3 0a1.5 1.5 0 1 0-3 0",
  down: "M-4-4 4 4M4-4-4 4",
};

/** Adds to each site its `label`, those of its nodes, and the size that they need. */
function measure(sites) {
  const namesOf = (list) => list.map((each) => each.name);
  const labels = shortNames(namesOf(sites), SITE_NAME_MAX);
  return sites.map((site) => {
    const label = labels.get(site.name);
    const nodeLabels = shortNames(namesOf(site.nodes), NODE_NAME_MAX);
    const longest = Math.max(0, ...[...nodeLabels.values()].map((each) => each.length));
    const nodeWidth = Math.max(longest * LETTER_WIDTH + 16, NODE_WIDTH_MIN);
    const width = Math.max(
      Math.max(site.nodes.length * nodeWidth, 3 * NODE_WIDTH_MIN) + 24,
      label.length * HEADING_LETTER_WIDTH + TAG_WIDTH,
      site.standby ? STANDBY_WIDTH : 0,
    );
    const height = SITE_HEIGHT + (site.standby ? STANDBY_HEIGHT : 0);
    // Standby nodes come last, so that each region's nodes are together.
    const nodes = site.nodes.toSorted((one, other) => Number(one.standby ?? 0) - Number(other.standby ?? 0));
    return { ...site, nodes, label, nodeLabels, nodeWidth, width, height };
  });
}

/** The first site is at the left of a wide map, and at the top of a narrow one. */
function layOut(sites, room) {
  const count = sites.length;
  const widest = Math.max(...sites.map((each) => each.width));
  const tallest = Math.max(...sites.map((each) => each.height));
  const isNarrow = room < 600;
  const angles = sites.map((_, at) => (2 * Math.PI * at) / count + Math.PI * (isNarrow ? 1.5 : 1));
  const across = Math.ceil((count + 1) / 2);
  const [rows, columns] = count > 2 ? [across, across] : isNarrow ? [across, 1] : [1, across];
  const width = Math.max(Math.min(room, (widest + 240) * columns), columns * (widest + 110) - 70);
  const height =
    rows * (tallest + (isNarrow ? 90 : 60)) - (isNarrow ? 50 : 10) + (rows === 1 ? 40 : 0);
  function spread(values, length, box) {
    const [least, most] = [Math.min(...values), Math.max(...values)];
    const share = (value) => (most - least < 0.01 ? 0.5 : (value - least) / (most - least));
    return values.map((value) => MARGIN + box / 2 + share(value) * (length - box - 2 * MARGIN));
  }
  const xs = spread(angles.map(Math.cos), width, widest);
  const ys = spread(angles.map(Math.sin), height, tallest);
  const boxOf = (site, at) => ({ x: xs[at], y: ys[at], width: site.width, height: site.height });
  const places = new Map(sites.map((site, at) => [site.name, boxOf(site, at)]));
  return { width, height, places };
}

function Node({ node, label, x }) {
  const state = !node.reachable ? "down" : node.leader ? "leader" : "follower";
  const role = !node.standby ? state : node.reachable ? "standby" : "standby, down";
  return html`<g class=${classes("node", state, node.standby && "standby")} transform="translate(${x} 55)"
    role="img" aria-label="${node.name}: ${role}">
    <title>${node.name}: ${role}</title>
    <circle r="12" />
    <path d=${MARKS[state]} />
    <text y="27" text-anchor="middle" class="faint">${label}</text>
  </g>`;
}

function tagOf({ isOwn, reachable, path, hops }) {
  if (isOwn) return "this site";
  if (reachable) return format.plural(hops, "hop");
  return path ? "no leader" : "unreachable";
}

function Standby({ standby, width }) {
  const [state, lag] = standbyLines(standby);
  return html`<g transform="translate(0 ${SITE_HEIGHT})" text-anchor="middle">
    <line x2=${width} class="divider" />
    <text x=${width / 2} y="18" class=${standby.state === "following" ? "faint" : "waiting"}>${state}</text>
    <text x=${width / 2} y="35">${lag}</text>
  </g>`;
}

function Site({ site, place }) {
  const { width, height, nodeWidth, nodeLabels, report } = site;
  const first = (width - (site.nodes.length - 1) * nodeWidth) / 2;
  const leader = site.nodes.find((node) => node.leader && node.reachable);
  const waiting = site.waiting + site.waitingElsewhere;
  const isSlow = site.oldestMs > 1000 || site.waitingElsewhere >= BACKLOG_MIN;
  const isBehind = waiting > 0 && (!site.reachable || isSlow);
  const load = report && `${format.rate(report.rates.received)} · ${format.brief(report.depth)} queued`;
  const status = leader
    ? `Led by ${nodeLabels.get(leader.name)}`
    : site.isOwn || site.path
      ? "No leader"
      : "Out of reach";
  return html`<g class=${classes("site", site.isOwn && "own", !site.reachable && "lost")}
    transform="translate(${place.x - width / 2} ${place.y - height / 2})">
    <rect width=${width} height=${height} rx="12" />
    <text x="14" y="26" class="site-name"><title>${site.name}</title>${site.label}</text>
    <text x=${width - 14} y="25" text-anchor="end" class="faint">${tagOf(site)}</text>
    ${site.nodes.map((node, at) => html`<${Node} node=${node} label=${nodeLabels.get(node.name)}
      x=${first + at * nodeWidth} />`)}
    <text x=${width / 2} y="105" text-anchor="middle" class=${isBehind ? "waiting" : "faint"}>
      ${isBehind ? `${format.count(waiting)} waiting for it` : status}
    </text>
    <text x=${width / 2} y="122" text-anchor="middle">${load}</text>
    ${site.standby && html`<${Standby} standby=${site.standby} width=${width} />`}
  </g>`;
}

/** Adds to a link where it runs `from` and `to`, its `label`, and that label's size. */
function stretch(link, places) {
  const { ends, state, rate, tripMs } = link;
  const [from, to] = ends.map((name) => places.get(name));
  const figures = [rate > 0 && format.rate(rate), tripMs != null && format.span(tripMs)];
  const label = (state === "up" && figures.filter(Boolean).join(" · ")) || state;
  const name = ends.toSorted().join(" to ");
  return { ...link, name, from, to, label, width: label.length * 6.6 + 20, height: 24 };
}

function Line({ link: { state, rate, from, to } }) {
  const line = { x1: from.x, y1: from.y, x2: to.x, y2: to.y };
  return html`<g class="link ${state}">
    <line ...${line} />
    ${state === "up" && rate > 0 && html`<line class="flow" ...${line} />`}
  </g>`;
}

/** A link's label. Where there is no room it is a dot, whose figures show on hover. */
function Label({ link: { name, state, label, width, height }, spot: { x, y, fits } }) {
  return html`<g class="link ${state}" transform="translate(${x} ${y})" role="img"
    aria-label="Link ${name}: ${state}">
    <title>${name}: ${label}</title>
    ${
      fits
        ? html`<rect x=${-width / 2} y=${-height / 2} width=${width} height=${height} rx="12" />
          <text y="4" text-anchor="middle">${label}</text>`
        : html`<rect x="-4" y="-4" width="8" height="8" rx="4" />`
    }
  </g>`;
}

export function MeshMap(props) {
  const [holder, room] = useWidth();
  const sites = measure(props.sites);
  const { width, height, places } = layOut(sites, room);
  const scale = Math.max(Math.min(room / width, 1.1), SCALE_MIN);
  // Links that are not up get the first choice of a place for their label.
  const rank = ({ state, name }) => `${Number(state === "up")} ${name}`;
  const links = props.links
    .map((each) => stretch(each, places))
    .sort((one, other) => rank(one).localeCompare(rank(other)));
  const spots = placeLabels(links, [...places.values()]);
  return html`<div class="map" ref=${holder} tabindex="0" role="group" aria-label="Map of the mesh">
    <svg viewBox="0 0 ${width} ${height}" width=${Math.floor(width * scale)} height=${height * scale}>
      ${links.map((each) => html`<${Line} key="line ${each.name}" link=${each} />`)}
      ${sites.map((site) => html`<${Site} site=${site} place=${places.get(site.name)} />`)}
      ${links.map((each, at) => html`<${Label} key=${each.name} link=${each} spot=${spots[at]} />`)}
    </svg>
  </div>`;
}
