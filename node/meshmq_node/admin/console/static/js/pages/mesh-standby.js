// Puts the state of this site's standby into words, for the map and for a card of its own.

import * as format from "../format.js";
import { Badge, Card, Stats } from "../parts/basics.js";
import { html } from "../ui.js";

const TONES = { following: "good", joining: "warn", promoting: "warn" };
const MODES = {
  sync: "A message is accepted once both regions have it",
  async: "Accepted messages may not have reached the standby",
};

export const hasStandby = (standby) => Boolean(standby) && standby.state !== "none";

const entries = (count) => `${format.count(count)} ${count === 1 ? "entry" : "entries"}`;
const spanOf = (seconds) => format.span(seconds == null ? null : Math.round(seconds * 1000));

/** The map's two lines, such as "Standby: sync, following" and "Lag: 3 entries, 80 ms". */
export function standbyLines({ mode, state, lag_entries, lag_seconds }) {
  const lag = lag_entries == null ? "not known" : `${entries(lag_entries)}, ${spanOf(lag_seconds)}`;
  return [`Standby: ${mode}, ${format.words(state).toLowerCase()}`, `Lag: ${lag}`];
}

function adviceOf({ mode, state, nodes }) {
  if (state === "out-of-reach" && mode === "sync" && nodes.some((each) => each.caught_up)) {
    return html`Publishers are refused until it returns. If you are sure that it has not been promoted,
      <code>meshmq standby mode async</code> goes on without it.`;
  }
  if (state === "no-leader") return html`See <code>meshmq standby status</code>`;
  return `${nodes.filter((each) => each.reachable).length} of ${format.plural(nodes.length, "node")} in reach`;
}

export function StandbyCard({ standby }) {
  const { mode, state, lag_entries, lag_seconds } = standby;
  return html`<${Card} title="Standby"><${Stats} small items=${[
    ["State", html`<${Badge} tone=${TONES[state] ?? "bad"}>${format.words(state)}<//>`, adviceOf(standby)],
    ["Mode", mode, MODES[mode]],
    ["Lag", spanOf(lag_seconds), lag_entries == null ? "Not known at this node" : entries(lag_entries)],
  ]} /><//>`;
}
