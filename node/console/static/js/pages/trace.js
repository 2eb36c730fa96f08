// The Trace page: what became of one message, at every site.

import { path } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Empty, Loaded, Notice, Page } from "../parts/basics.js";
import { Form } from "../parts/forms.js";
import { usePoll } from "../polling.js";
import { go, queueLink } from "../router.js";
import { html } from "../ui.js";

const OUTBOX = "#OUTBOX/";
const TONES = { waiting: "warn", delivered: "info", acknowledged: "good", "dead-lettered": "bad" };
const FIELD = {
  key: "id",
  label: "Message id",
  code: true,
  required: true,
  placeholder: "5e0c9a1b7d3f2468-12-0",
};

function Place({ place, start, isHere }) {
  const { queue, state, deliveries } = place;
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
  let name = html`<strong>${queue}</strong>`;
  if (isOutbox) name = html`<strong>Outbox → ${queue.slice(OUTBOX.length)}</strong>`;
  else if (isHere) name = html`<a href=${queueLink(queue)}>${name}</a>`;
  return html`<li class="place">
    <div class="row spread">
      ${name}
      <${Badge} tone=${TONES[state]}>
        ${isOutbox && state === "acknowledged" ? "Forwarded" : format.words(state)}<//>
    </div>
    <span class="muted">${steps.filter(Boolean).join(" · ")}</span>
  </li>`;
}

function Journey({ trace, here }) {
  const { places, unanswered_sites: silent, history_since: since } = trace;
  const start = new Date(places[0]?.arrived_at);
  const sites = [...Map.groupBy(places, (each) => each.site)];
  const reach = Object.entries(since).map(
    ([site, when]) =>
      `${site} ${when ? `remembers back to ${format.time(when)}` : "has no history"}`,
  );
  return html`
    ${silent.length > 0 && html`<${Notice}
      tone="warn">No answer from ${silent.join(", ")}, so what happened there is missing.<//>`}
    <${Card} title="Its way">
      ${
        places.length === 0
          ? html`<${Empty} icon="search" title="No site knows this message">
            It matched no queue, is another tenant's, or is too old. Site ${reach.join("; ")}.
          <//>`
          : html`<ol class="journey">
            ${sites.map(
              ([site, own]) => html`<li>
              <div class="row"><strong>Site ${site}</strong><span class="muted">
                ${format.time(own[0].arrived_at)}</span></div>
              <ul>${own.map((each) => html`<${Place} place=${each} start=${start}
                isHere=${site === here} />`)}</ul>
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
