// The Trace page: what became of one message, at every site.

import { path } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Empty, Loaded, Notice, Page } from "../parts/basics.js";
import { Form } from "../parts/forms.js";
import { usePoll } from "../polling.js";
import { go, queueLink } from "../router.js";
import { html } from "../ui.js";
import { ExchangeSteps } from "./bindings.js";

const OUTBOX = "#OUTBOX/";
const TONES = { waiting: "warn", delivered: "info", acknowledged: "good", "dead-lettered": "bad" };
const FIELD = {
  key: "id",
  label: "Message id",
  code: true,
  required: true,
  placeholder: "5e0c9a1b7d3f2468-12-0",
};

function Name({ queue, isHere }) {
  if (queue.startsWith(OUTBOX)) return html`<strong>Outbox → ${queue.slice(OUTBOX.length)}</strong>`;
  const name = html`<strong>${queue}</strong>`;
  return isHere ? html`<a href=${queueLink(queue)}>${name}</a>` : name;
}

function Place({ place, start, isHere }) {
  const { queue, state, deliveries, why } = place;
  const isOutbox = queue.startsWith(OUTBOX);
  const after = (when) => {
    const ms = new Date(when) - start;
    return `${ms < 0 ? "−" : "+"}${format.span(Math.abs(ms))}`;
  };
  const steps = [
    `Arrived ${after(place.arrived_at)}`,
    place.delivered_at &&
      `delivered ${after(place.delivered_at)}${deliveries > 1 ? ` (attempt ${deliveries})` : ""}`,
    place.ended_at &&
      `${isOutbox && state === "acknowledged" ? "confirmed" : state} ${after(place.ended_at)}`,
  ];
  return html`<li class="place">
    <div class="row spread">
      <${Name} queue=${queue} isHere=${isHere} />
      <${Badge} tone=${TONES[state]}>
        ${isOutbox && state === "acknowledged" ? "Forwarded" : format.words(state)}<//>
    </div>
    <span class="muted">${steps.filter(Boolean).join(" · ")}</span>
    ${why && html`<p>${why}</p>`}
  </li>`;
}

function KeptFrom({ exclusion: { queue, barrier, why }, isHere }) {
  return html`<li class="place">
    <div class="row spread">
      ${queue ? html`<${Name} queue=${queue} isHere=${isHere} />` : html`<strong>Others</strong>`}
      <${Badge}>${barrier === "selector" ? "Not selected" : "Not sent"}<//>
    </div>
    <span class="muted">${why}</span>
  </li>`;
}

/** Warnings about what may be missing from the trace. */
function gapsOf({ hidden, unanswered_sites: silent, leaderless_sites: leaderless }) {
  return [
    hidden > 0 &&
      `It has ${format.plural(hidden, "record")} in queues or outboxes that you may not see.`,
    silent.length > 0 && `No answer from ${silent.join(", ")}, so what happened there is not known.`,
    leaderless.length > 0 &&
      `${leaderless.join(", ")} answered without a leader, and may have left something out.`,
  ].filter(Boolean);
}

function Nothing({ trace }) {
  if (trace.hidden) {
    return html`<${Empty} icon="search" title="You may not see where it went">
      An administrator can trace it.
    <//>`;
  }
  const reach = Object.entries(trace.history_since).map(
    ([site, when]) =>
      `Site ${site} ${when ? `remembers back to ${format.time(when)}` : "has no history"}.`,
  );
  return gapsOf(trace).length
    ? html`<${Empty} icon="search" title="Not found so far">
      No site that answered has a record of it. ${reach.join(" ")}
    <//>`
    : html`<${Empty} icon="search" title="No site has a record of it">
      It may have matched no queue, be another tenant's, or be too old. ${reach.join(" ")}
    <//>`;
}

function Journey({ trace, here }) {
  const timeOf = (each) => each.arrived_at ?? each.at;
  const steps = [...trace.places, ...trace.kept_from].sort(
    (one, other) => new Date(timeOf(one)) - new Date(timeOf(other)),
  );
  const start = new Date(steps.length && timeOf(steps[0]));
  const step = (each) =>
    each.barrier
      ? html`<${KeptFrom} exclusion=${each} isHere=${each.site === here} />`
      : html`<${Place} place=${each} start=${start} isHere=${each.site === here} />`;
  return html`
    ${gapsOf(trace).map((gap) => html`<${Notice} tone="warn">${gap}<//>`)}
    ${
      trace.exchanges.length > 0 &&
      html`<${Card} title="Exchanges">
        <div class="stack tight">
          <p class="hint">At this site, by the bindings as they are now.</p>
          <${ExchangeSteps} steps=${trace.exchanges} />
        </div>
      <//>`
    }
    <${Card} title="Its way">
      ${
        steps.length === 0
          ? html`<${Nothing} trace=${trace} />`
          : html`<ol class="journey">
            ${[...Map.groupBy(steps, (each) => each.site)].map(
              ([site, own]) => html`<li>
              <div class="row"><strong>Site ${site}</strong><span class="muted">
                ${format.time(timeOf(own[0]))}</span></div>
              <ul>${own.map(step)}</ul>
            </li>`,
            )}
          </ol>`
      }
    <//>
  `;
}

export function Trace({ levels: [, id] }) {
  const poll = usePoll(id ? path`messages/${id}` : null, {}, 3000);
  const here = usePoll("site", {}, 0).data?.name;
  const refusal = poll.error?.status === 400 && poll.error;
  return html`<${Page} title="Trace" about="Follow a persistent message through every queue and site.">
    <${Card}>
      <${Form} inline fields=${[{ ...FIELD, error: refusal }]} settings=${{ id }} submit="Trace"
        onSubmit=${(given) => go(["trace", given.id.trim()])} />
    <//>
    ${
      id && !refusal
        ? html`<${Loaded} poll=${poll}>${(trace) => html`<${Journey} trace=${trace}
          here=${here} />`}<//>`
        : html`<${Card}>
          <${Empty} icon="trace" title="Paste a message's id">
            Or click an id in a queue, in the replay log or in Try Me. Nothing has to be turned on first.
          <//>
        <//>`
    }
  <//>`;
}
