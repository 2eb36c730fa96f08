// Joins the API's answers about the mesh into one list of sites, and one of links.

import { session } from "../api.js";
import { rateOf } from "../samples.js";
import { hasStandby } from "./mesh-standby.js";

const keyOf = (...pair) => pair.sort().join(" ");
export const sumOf = (list, key) => list.reduce((sum, each) => sum + (each[key] ?? 0), 0);

/** Every outbox of the sites that answered. `reports` is what each told of its traffic. */
function flowsOf(reports) {
  return Object.entries(reports).flatMap(([from, report]) =>
    report.outboxes.map((each) => ({
      ...each,
      from,
      rate: rateOf(`forwarded ${from} ${each.site}`, report.time_ms, each.forwarded),
    })),
  );
}

/** Separates this tenant's outbox from those of other tenants, which the operator also sees. */
function waitingFor({ outboxes = [] }) {
  const own = outboxes.find((each) => each.tenant === session.state.login.tenant);
  const waiting = own?.depth ?? 0;
  return { waiting, oldestMs: own?.oldest_age_ms, ofOthers: sumOf(outboxes, "depth") - waiting };
}

/** Lists the sites in the order of their routes, so that linked sites tend to be neighbours. */
function sitesOf({ site, mesh, map }, reports, flows) {
  const own = { name: site.name, isOwn: true, reachable: Boolean(site.leader), nodes: site.nodes };
  if (hasStandby(site.standby)) own.standby = site.standby;
  const routeOf = (each) => (each.path ?? [each.name]).join(" ");
  const others = mesh.sites
    .map((each) => ({ ...each, nodes: map.nodes.filter((node) => node.site === each.name) }))
    .sort((one, other) => routeOf(one).localeCompare(routeOf(other)));
  return [own, ...others].map((each) => {
    const inbound = flows.filter((flow) => flow.site === each.name);
    const elsewhere = inbound.filter((flow) => flow.from !== own.name);
    return {
      ...each,
      ...waitingFor(each),
      report: each.reachable ? reports[each.name] : undefined,
      rate: inbound.find((flow) => flow.from === own.name)?.rate,
      waitingElsewhere: sumOf(elsewhere, "depth"),
    };
  });
}

function linksOf({ mesh, map }, sites, flows) {
  const byName = new Map(sites.map((each) => [each.name, each]));
  const states = new Map(map.links.map((each) => [keyOf(...each.sites), each.state]));
  const own = mesh.links.filter((each) => each.site).map((each) => keyOf(mesh.site, each.site));
  const links = new Map();
  for (const key of new Set([...states.keys(), ...own])) {
    const ends = key.split(" ");
    if (!ends.every((name) => byName.has(name))) continue;
    const tripFrom = (near, far) => byName.get(near).report?.round_trips_ms[far];
    const tripMs = tripFrom(...ends) ?? tripFrom(...ends.toReversed());
    links.set(key, { ends, state: states.get(key) ?? "down", tripMs, rate: 0, busiest: 0 });
  }
  for (const { from, path, rate } of flows.filter((each) => each.path && each.rate)) {
    path.forEach((to, step) => {
      const ends = [path[step - 1] ?? from, to];
      const link = links.get(keyOf(...ends));
      if (!link) return;
      link.rate += rate;
      if (rate > link.busiest) Object.assign(link, { ends, busiest: rate }); // It is drawn the busier way.
    });
  }
  return [...links.values()];
}

export function modelOf(answers, reports) {
  const flows = flowsOf(reports);
  const sites = sitesOf(answers, reports, flows);
  return { sites, links: linksOf(answers, sites, flows) };
}
