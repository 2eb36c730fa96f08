// The Rules page: the lists of rules, topic templates and receivers, and what sets each apart.

import { rowsOf } from "../api.js";
import * as format from "../format.js";
import { Empty, Patterns, Table } from "../parts/basics.js";
import { Described, ListPage, nounsOf } from "../parts/collections.js";
import { usePoll } from "../polling.js";
import { go, link, queueLink } from "../router.js";
import { html } from "../ui.js";
import { RECEIVER_FIELDS } from "./receiver-fields.js";
import { NEW, Part, State } from "./rule-editor.js";
import { ruleFields } from "./rule-fields.js";
import { levelsText, TEMPLATE_FIELDS } from "./template-fields.js";

// A template or a receiver is previewed through a rule that takes everything.
const STAND_IN = { rule: { subscriptions: [">"] }, topic: "orders/uk/1" };
const linkTo = (place, name) => name && html`<a href=${link([place, name])}>${name}</a>`;
const usedBy = ["Used by", (each) => html`<${Patterns} list=${each.used_by} none="No rule" />`];

const KINDS = {
  rules: {
    noun: "rule",
    advice:
      "A rule filters events, shapes them, and sends them on. Make a topic template or a receiver first, and then a rule that uses it.",
    columns: [
      ["State", (each) => html`<${State} of=${each} />`],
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
    noun: "topic template",
    advice:
      "A template builds a topic from fixed text and the values in an event. Create one, and use it in any number of rules.",
    columns: [["Topic", (each) => html`<code>${levelsText(each.levels)}</code>`], usedBy],
    fields: () => TEMPLATE_FIELDS,
    draftFrom: ({ levels }) => ({ ...STAND_IN, levels }),
    previewOnly: "topic",
  },
  receivers: {
    noun: "receiver",
    advice:
      "A receiver is an HTTP service that events are posted to. Create one, and use it in any number of rules.",
    columns: [
      ["State", (each) => html`<${State} of=${each} />`],
      ["Waiting", (each) => format.count(each.depth), "number"],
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
  const { noun, advice, columns } = KINDS[place];
  const poll = usePoll(place);
  const name = [
    "Name",
    (each) => html`<${Described} name=${linkTo(place, each.name)} description=${each.description} />`,
    "name",
  ];
  const isFound = (each) =>
    `${each.name} ${each.description}`.toLowerCase().includes(search.toLowerCase());
  const empty = html`<${Empty} icon="rules"
    title=${search ? `No ${noun} matches` : `No ${noun}s yet`}>${advice}<//>`;
  return html`<${ListPage} title="Rules" about="Filter, shape and send on events, with no code."
    nouns=${nounsOf(KINDS)} place=${place} poll=${poll} onNew=${() => go([place, NEW])}>
    ${(page) => html`<${Table} label="The ${noun}s" columns=${[name, ...columns]}
      rows=${rowsOf(place, page).filter(isFound)} empty=${empty} />`}
  <//>`;
}

export function Rules({ levels: [place, name], query }) {
  return name
    ? html`<${Part} place=${place} kind=${KINDS[place]} name=${name} />`
    : html`<${List} place=${place} search=${query.search} />`;
}
