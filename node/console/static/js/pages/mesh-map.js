// Draws sites on a ring, with their nodes, and the links between them.

import * as format from "../format.js";
import { useWidth } from "../parts/width.js";
import { classes, html } from "../ui.js";

const SITE_HEIGHT = 134;
const NODE_WIDTH = 52;
const MARGIN = 20;
const SCALE_MIN = 0.55;
const BACKLOG_MIN = 100; // Fewer, in the outboxes of other sites, may just be on their way.
const MARKS = {
  leader: "M-5 3.5-5.5-3-2.5 0 0-4.5 2.5 0 5.5-3 5 3.5z",
  follower: "M-1.5 0a1.5 1.5 0 1 0 3 0a1.5 1.5 0 1 0-3 0",
  down: "M-4-4 4 4M4-4-4 4",
};

const widthOf = (site) => Math.max(site.nodes.length, 3) * NODE_WIDTH + 24;
const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

/** The first site is at the left of a wide map, and at the top of a narrow one. */
function layOut(sites, room) {
  const count = sites.length;
  const widest = Math.max(...sites.map(widthOf));
  const isNarrow = room < 600;
  const angles = sites.map((_, at) => (2 * Math.PI * at) / count + Math.PI * (isNarrow ? 1.5 : 1));
  const across = Math.ceil((count + 1) / 2);
  const [rows, columns] = count > 2 ? [across, across] : isNarrow ? [across, 1] : [1, across];
  const width = Math.max(Math.min(room, 420 * columns), columns * (widest + 110) - 70);
  const height =
    rows * (SITE_HEIGHT + (isNarrow ? 90 : 60)) - (isNarrow ? 50 : 10) + (rows === 1 ? 40 : 0);
  function spread(values, length, box) {
    const [least, most] = [Math.min(...values), Math.max(...values)];
    const share = (value) => (most - least < 0.01 ? 0.5 : (value - least) / (most - least));
    return values.map((value) => MARGIN + box / 2 + share(value) * (length - box - 2 * MARGIN));
  }
  const xs = spread(angles.map(Math.cos), width, widest);
  const ys = spread(angles.map(Math.sin), height, SITE_HEIGHT);
  const places = new Map(sites.map((site, at) => [site.name, { x: xs[at], y: ys[at] }]));
  return { width, height, places };
}

function Node({ node, x }) {
  const state = !node.reachable ? "down" : node.leader ? "leader" : "follower";
  return html`<g class="node ${state}" transform="translate(${x} 55)" role="img" aria-label="${node.name}: ${state}">
    <title>${node.name}: ${state}</title>
    <circle r="12" />
    <path d=${MARKS[state]} />
    <text y="27" text-anchor="middle" class="faint">${shortened(node.name, 8)}</text>
  </g>`;
}

function Site({ site, place }) {
  const width = widthOf(site);
  const first = (width - (site.nodes.length - 1) * NODE_WIDTH) / 2;
  const tag = site.isOwn
    ? "this site"
    : site.reachable
      ? format.plural(site.hops, "hop")
      : "unreachable";
  const leader = site.nodes.find((node) => node.leader && node.reachable);
  const waiting = (site.outbox_depth ?? 0) + site.waitingElsewhere;
  const isSlow = site.oldest_waiting?.age_ms > 1000 || site.waitingElsewhere >= BACKLOG_MIN;
  const isBehind = waiting > 0 && (!site.reachable || isSlow);
  const { report } = site;
  const load = report && `${format.rate(report.rates.received)} · ${format.brief(report.depth)} queued`;
  const status = leader
    ? `Led by ${shortened(leader.name, 16)}`
    : site.reachable
      ? "No leader"
      : "Out of reach";
  return html`<g class=${classes("site", site.isOwn && "own", !site.reachable && "lost")}
    transform="translate(${place.x - width / 2} ${place.y - SITE_HEIGHT / 2})">
    <rect width=${width} height=${SITE_HEIGHT} rx="12" />
    <text x="14" y="26" class="site-name"><title>${site.name}</title>${shortened(site.name, 10)}</text>
    <text x=${width - 14} y="25" text-anchor="end" class="faint">${tag}</text>
    ${site.nodes.map((node, at) => html`<${Node} node=${node} x=${first + at * NODE_WIDTH} />`)}
    <text x=${width / 2} y="105" text-anchor="middle" class=${isBehind ? "waiting" : "faint"}>
      ${isBehind ? `${format.count(waiting)} waiting for it` : status}
    </text>
    <text x=${width / 2} y="122" text-anchor="middle">${load}</text>
  </g>`;
}

function Link({ link: { ends, state, rate, tripMs }, places }) {
  const [from, to] = ends.map((name) => places.get(name));
  const line = { x1: from.x, y1: from.y, x2: to.x, y2: to.y };
  const figures = [rate > 0 && format.rate(rate), tripMs != null && format.span(tripMs)];
  const label = (state === "up" && figures.filter(Boolean).join(" · ")) || state;
  const width = label.length * 6.6 + 20;
  return html`<g class="link ${state}" role="img" aria-label="Link ${ends.toSorted().join(" to ")}: ${state}">
    <line ...${line} />
    ${state === "up" && rate > 0 && html`<line class="flow" ...${line} />`}
    <g transform="translate(${(from.x + to.x) / 2} ${(from.y + to.y) / 2})">
      <rect x=${-width / 2} y="-12" width=${width} height="24" rx="12" />
      <text y="4" text-anchor="middle">${label}</text>
    </g>
  </g>`;
}

export function MeshMap({ sites, links }) {
  const [holder, room] = useWidth();
  const { width, height, places } = layOut(sites, room);
  const scale = Math.max(Math.min(room / width, 1.1), SCALE_MIN);
  return html`<div class="map" ref=${holder} tabindex="0" role="group" aria-label="Map of the mesh">
    <svg viewBox="0 0 ${width} ${height}" width=${Math.floor(width * scale)} height=${height * scale}>
      ${links.map((each) => html`<${Link} link=${each} places=${places} />`)}
      ${sites.map((site) => html`<${Site} site=${site} place=${places.get(site.name)} />`)}
    </svg>
  </div>`;
}
