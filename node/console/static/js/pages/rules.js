// Rules, topic templates and receivers: a list and an editor for each.

import { api, create, mayChange, path } from "../api.js";
import * as format from "../format.js";
import {
  Badge,
  Button,
  Card,
  Empty,
  Loaded,
  Notice,
  Page,
  Patterns,
  Search,
  Stats,
  Table,
  Tabs,
} from "../parts/basics.js";
import { confirm, done } from "../parts/dialogs.js";
import { settingsOf } from "../parts/fields.js";
import { Form } from "../parts/forms.js";
import { usePoll } from "../polling.js";
import { go, link, queueLink } from "../router.js";
import { html, useState } from "../ui.js";
import { saved } from "./queue-settings.js";
import { RECEIVER_FIELDS } from "./receiver-fields.js";
import { flattened, nested, ruleFields } from "./rule-fields.js";
import { Preview } from "./rule-preview.js";
import { levelsText, TEMPLATE_FIELDS } from "./template-fields.js";

const NEW = "~new"; // No name may start so.
// A template or a receiver is previewed through a rule that takes everything.
const STAND_IN = { rule: { subscriptions: [">"] }, topic: "orders/uk/1" };
const TONES = { running: "good", waiting: "warn", retrying: "warn", "not-authorized": "bad" };
const State = ({ rule }) =>
  html`<${Badge} tone=${TONES[rule.state]}>${format.words(rule.state)}<//>`;
const linkTo = (place, name) => name && html`<a href=${link([place, name])}>${name}</a>`;
const usedBy = ["Used by", (each) => html`<${Patterns} list=${each.used_by} none="No rule" />`];

const KINDS = {
  rules: {
    label: "Rules",
    noun: "rule",
    advice:
      "A rule filters events, shapes them, and sends them on. Make a topic template or a receiver first, and then a rule that uses it.",
    columns: [
      ["State", (each) => html`<${State} rule=${each} />`],
      [
        "Takes",
        (each) =>
          each.queue
            ? html`<a href=${queueLink(each.queue)}>${each.queue}</a>`
            : html`<${Patterns} list=${each.subscriptions} most=${2} />`,
      ],
      [
        "Sends to",
        (each) =>
          linkTo("receivers", each.receiver) || linkTo("topic-templates", each.topic_template),
      ],
      ["Waiting", (each) => format.count(each.depth), "number"],
      ["Sent", (each) => format.count(each.counters.published + each.counters.posted), "number"],
      ["Dead letters", (each) => format.count(each.counters.dead_lettered), "number"],
    ],
    fields: ruleFields,
    draftFrom(rule) {
      if (!rule.subscriptions.length && !rule.queue)
        return { advice: "Give it a subscription to see what it does." };
      return rule.topic_template || rule.receiver
        ? { rule }
        : { advice: "Choose a topic template or a receiver." };
    },
  },
  "topic-templates": {
    label: "Topic templates",
    noun: "topic template",
    advice:
      "A template builds a topic from fixed text and the values in an event. Create one, and use it in any number of rules.",
    columns: [["Topic", (each) => html`<code>${levelsText(each.levels)}</code>`], usedBy],
    fields: () => TEMPLATE_FIELDS,
    draftFrom: ({ levels }) => ({ ...STAND_IN, levels }),
    previewOnly: "topic",
  },
  receivers: {
    label: "Receivers",
    noun: "receiver",
    advice:
      "A receiver is an HTTP service that events are posted to. Create one, and use it in any number of rules.",
    columns: [
      ["URL", (each) => html`<code>${each.method} ${each.url}</code>`],
      ["Authentication", (each) => each.auth?.type ?? "None"],
      usedBy,
    ],
    fields: () => RECEIVER_FIELDS,
    draftFrom: (receiver) => ({ ...STAND_IN, receiver }),
    previewOnly: "post",
  },
};

function List({ place, search = "" }) {
  const { label, noun, advice, columns } = KINDS[place];
  const poll = usePoll(place);
  const name = [
    "Name",
    (each) => html`${linkTo(place, each.name)}<span class="muted">${each.description}</span>`,
    "name",
  ];
  const isFound = (each) =>
    `${each.name} ${each.description}`.toLowerCase().includes(search.toLowerCase());
  const empty = html`<${Empty} icon="rules"
    title=${search ? `No ${noun} matches` : `No ${noun}s yet`}>${advice}<//>`;
  const actions =
    mayChange() &&
    html`<${Button} kind="primary" icon="plus" onClick=${() => go([place, NEW])}>New ${noun}<//>`;
  return html`<${Page} title="Rules" about="Filter, shape and send on events, with no code."
    actions=${actions}>
    <${Tabs} current=${label}
      tabs=${Object.entries(KINDS).map(([each, kind]) => [kind.label, link([each])])} />
    <${Card} flush actions=${html`<${Search} label="Search ${noun}s" />`}>
      <${Loaded} poll=${poll}>
        ${(data) => html`<${Table} label=${label} columns=${[name, ...columns]}
          rows=${data[place.replace("-", "_")].filter(isFound)} empty=${empty} />`}
      <//>
    <//>
  <//>`;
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
    ${problem && html`<${Notice} tone="warn">At ${format.time(problem.time)}: ${problem.message}<//>`}
  `;
}

function Editor({ place, part, choices }) {
  const kind = KINDS[place];
  const [draft, setDraft] = useState(null);
  const own = kind.fields(choices);
  const fields = part ? own : [{ key: "name", label: "Name", required: true, wide: true }, ...own];
  async function save({ name, ...flat }) {
    const settings = nested(flat);
    const answer = await (part
      ? api("PUT", `${place}/${path`${part.name}`}`, settings)
      : create(place, name, settings));
    done(saved(`Saved ${answer.name}.`, answer));
    if (!part) go([place]);
  }
  function tried() {
    try {
      return kind.draftFrom(nested(settingsOf(own, draft)));
    } catch (error) {
      return {
        advice: `In ${own.find(({ key }) => key === error.field)?.label}: ${error.message}`,
      };
    }
  }
  return html`<div class="columns leaning">
    <${Card} title="Settings">
      <${Form} fields=${fields} settings=${part && flattened(part)} readOnly=${!mayChange()}
        submit=${mayChange() && "Save"} onSubmit=${save} onDraft=${setDraft} />
    <//>
    ${kind.draftFrom && draft && mayChange() && html`<${Preview} draft=${tried()}
      only=${kind.previewOnly} />`}
  </div>`;
}

function remove(place, { name, depth, queue }) {
  const loss =
    depth && !queue ? `${format.plural(depth, "waiting message")} will be deleted with it. ` : "";
  confirm(
    `Delete ${name}?`,
    `${loss}This cannot be undone.`,
    `Delete ${KINDS[place].noun}`,
    async () => {
      await api("DELETE", `${place}/${path`${name}`}`);
      go([place]);
      return `Deleted ${name}.`;
    },
  );
}

function One({ place, name }) {
  const { noun } = KINDS[place];
  const poll = usePoll(name === NEW ? null : `${place}/${path`${name}`}`);
  const [templates, receivers] = ["topic-templates", "receivers"].map((each) =>
    usePoll(each, {}, 0),
  );
  const part = poll.data;
  const needed = name === NEW ? [templates, receivers] : [poll, templates, receivers];
  const draw = () => html`
    ${part?.counters && html`<${Progress} rule=${part} />`}
    <${Editor} place=${place} part=${part}
      choices=${{ templates: templates.data.topic_templates, receivers: receivers.data.receivers }} />
  `;
  return html`<${Page} title=${name === NEW ? `New ${noun}` : name}
    parent=${{ label: `All ${noun}s`, href: link([place]) }}
    badges=${part?.state && html`<${State} rule=${part} />`}
    actions=${part && mayChange() && html`<${Button} kind="danger"
      onClick=${() => remove(place, part)}>Delete ${noun}<//>`}>
    <${Loaded} poll=${needed.find((each) => !each.data) ?? needed[0]}>${draw}<//>
  <//>`;
}

export function Rules({ levels: [place, name], query }) {
  return name
    ? html`<${One} place=${place} name=${name} />`
    : html`<${List} place=${place} search=${query.search} />`;
}
