// One rule, topic template or receiver: its settings beside their preview.

import { change, create, mayChange, targetOf } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Loaded, Notice, Page, Stats, Table } from "../parts/basics.js";
import { openDelete, saved } from "../parts/collections.js";
import { NAME } from "../parts/common-fields.js";
import { done } from "../parts/dialogs.js";
import { applying, draftOf, settingsOf } from "../parts/fields.js";
import { Form } from "../parts/forms.js";
import { usePoll, worstOf } from "../polling.js";
import { go, link, queueLink } from "../router.js";
import { html, useState } from "../ui.js";
import { Preview } from "./rule-preview.js";

export const NEW = "~new"; // No real name may start with a tilde.
const TONES = {
  running: "good",
  waiting: "warn",
  retrying: "warn",
  "not-authorized": "bad",
  ok: "good",
  failing: "bad",
};

/** A badge with the state of a rule or a receiver. */
export const State = ({ of: { state } }) =>
  html`<${Badge} tone=${TONES[state]}>${state === "ok" ? "OK" : format.words(state)}<//>`;

/** Flattens inner objects into keys such as `auth.token`, because a form's fields are flat. */
function flattened(part) {
  const inner = (key) =>
    Object.entries(part[key] ?? {}).map(([name, value]) => [`${key}.${name}`, value]);
  return { ...part, ...Object.fromEntries([...inner("auth"), ...inner("lookup")]) };
}

/** Undoes `flattened`. An inner object whose first field is empty becomes null. */
function nested(settings) {
  const whole = {};
  for (const [key, value] of Object.entries(settings)) {
    const [outer, inner] = key.split(".");
    if (!inner) whole[outer] = value;
    else if (!(outer in whole)) whole[outer] = value === null ? null : { [inner]: value };
    else if (whole[outer]) whole[outer][inner] = value;
  }
  return whole;
}

/** Adds the settings of `base` that the form never showed, so that saving resets none of them. */
function whole(fields, flat, base) {
  if (!base) return nested(flat);
  const shown = applying(fields, draftOf(fields, flattened(base)));
  const unseen = fields.filter((each) => each.key in base && !shown.includes(each));
  return { ...Object.fromEntries(unseen.map(({ key }) => [key, base[key]])), ...nested(flat) };
}

const Trouble = ({ problem, tone }) =>
  problem && html`<${Notice} tone=${tone}>At ${format.time(problem.time)}: ${problem.message}<//>`;

function Deliveries({ receiver: { problem, used_by: names } }) {
  const poll = usePoll(names.length ? "rules" : null);
  const columns = [
    ["Rule", (each) => html`<a href=${link(["rules", each.name])}>${each.name}</a>`, "name"],
    ["State", (each) => html`<${State} of=${each} />`],
    ["Waiting", (each) => format.count(each.depth), "number"],
    ["Posted", (each) => format.count(each.counters.posted), "number"],
    ["Failed requests", (each) => format.count(each.counters.failed_requests), "number"],
    ["Dead letters", (each) => format.count(each.counters.dead_lettered), "number"],
  ];
  const draw = ({ rules }) => html`<${Table} label="Rules that use it" columns=${columns}
    rows=${rules.filter((each) => names.includes(each.name))} />`;
  return html`
    <${Trouble} problem=${problem} tone="bad" />
    ${names.length > 0 && html`<${Card} flush><${Loaded} poll=${poll}>${draw}<//><//>`}
  `;
}

function Progress({ rule: { counters, depth, problem, source_queue: queue } }) {
  return html`
    <${Stats} items=${[
      ["Waiting", html`<a href=${queueLink(queue, "messages")}>${format.count(depth)}</a>`],
      ["Filtered out", format.count(counters.event_filtered + counters.payload_filtered)],
      ["Published", format.count(counters.published)],
      ["Posted", format.count(counters.posted)],
      ["Dead letters", format.count(counters.dead_lettered)],
    ]} />
    <${Trouble} problem=${problem} tone="warn" />
  `;
}

function Editor({ place, kind, part, choices }) {
  const [draft, setDraft] = useState(null);
  const fields = kind.fields(choices);
  async function save({ name, ...flat }, _, { base }) {
    const answer = await (base
      ? change("PUT", targetOf(place, base.name), base, whole(fields, flat, base))
      : create(place, name, nested(flat)));
    done(saved(`Saved ${answer.name}.`, answer));
    if (!base) go([place]);
    return answer;
  }
  function tried() {
    try {
      return kind.draftFrom(whole(fields, settingsOf(fields, draft, part ? flattened(part) : {}), part));
    } catch ({ field, message }) {
      return { advice: `In ${fields.find(({ key }) => key === field)?.label}: ${message}` };
    }
  }
  return html`<div class="columns leaning">
    <${Card} title="Settings">
      <${Form} fields=${part ? fields : [NAME, ...fields]} settings=${part} flatten=${flattened}
        stays=${Boolean(part)} readOnly=${!mayChange()}
        submit=${mayChange() && "Save"} onSubmit=${save} onDraft=${setDraft} />
    <//>
    ${draft && html`<${Preview} draft=${tried()} fields=${fields} only=${kind.previewOnly}
      name=${kind.previewOnly ? undefined : part?.name} />`}
  </div>`;
}

/** A rule that drains a queue leaves its messages there. */
function countLoss({ depth, queue }) {
  const text = (count) => (count ? `${format.plural(count, "waiting message")} will be deleted with it.` : "");
  return { count: queue ? 0 : depth, text };
}

function remove(place, noun, { name }) {
  openDelete(place, name, { noun, countLoss: place === "rules" ? countLoss : null, onDeleted: () => go([place]) });
}

export function Part({ place, kind, name }) {
  const { noun } = kind;
  const poll = usePoll(name === NEW ? null : targetOf(place, name));
  const lists = ["topic-templates", "receivers"].map((each) => usePoll(each, {}, 0));
  const [templates, receivers] = lists.map((each) => each.data);
  const part = poll.data;
  const draw = () => html`
    ${part?.counters && html`<${Progress} rule=${part} />`}
    ${part && place === "receivers" && html`<${Deliveries} receiver=${part} />`}
    <${Editor} place=${place} kind=${kind} part=${part}
      choices=${{ templates: templates.topic_templates, receivers: receivers.receivers }} />
  `;
  return html`<${Page} title=${name === NEW ? `New ${noun}` : name} isStale=${poll.isStale}
    parent=${{ label: `All ${noun}s`, href: link([place]) }}
    badges=${part?.state && html`<${State} of=${part} />`}
    actions=${part && mayChange() && html`<${Button} kind="danger"
      onClick=${() => remove(place, noun, part)}>Delete ${noun}<//>`}>
    <${Loaded} poll=${worstOf(name === NEW ? lists : [poll, ...lists])}>${draw}<//>
  <//>`;
}
