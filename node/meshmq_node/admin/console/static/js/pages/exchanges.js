// The Exchanges page: their list, and one exchange with its bindings.

import { mayChange, targetOf } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Empty, Facts, Loaded, Page, Table, Tabs } from "../parts/basics.js";
import { ListPage, openDelete, openEdit, openNew } from "../parts/collections.js";
import { LOCAL } from "../parts/common-fields.js";
import { usePages, usePoll } from "../polling.js";
import { go, link } from "../router.js";
import { html } from "../ui.js";
import { Bindings, ExchangeLink } from "./bindings.js";

const PLACE = "exchanges";
const EVERY_MS = 3000;
const MESH = {
  key: "mesh",
  label: "Across the mesh",
  kind: "check",
  hint: "It shares messages with the exchanges of this name at other sites.",
};
const FIELDS = [
  {
    key: "type",
    label: "Type",
    options: ["direct", "fanout", "topic", "headers"].map((each) => [each, format.words(each)]),
    hint: "Bindings match the whole key, everything, a pattern, or headers.",
    codes: ["exchange-in-use"],
  },
  {
    key: "alternate",
    label: "Alternate exchange",
    placeholder: "None",
    hint: "It gets what no binding matches.",
  },
  MESH,
  { key: "internal", label: "Internal", kind: "check", hint: "No client may publish to it." },
  { key: "auto_delete", label: "Auto-delete", kind: "check", hint: "It goes with its last binding." },
  {
    key: "durable",
    label: "Durable",
    kind: "check",
    initial: true,
    hint: "A client's declaration must say the same. Either way, it outlives restarts.",
  },
  LOCAL,
];
const MARKS = { built_in: "Built in", mesh: "Mesh", internal: "Internal", auto_delete: "Auto-delete" };
const TABS = { bindings: ["Bindings from it", "source"], incoming: ["Bindings to it", "exchange"] };

const Badges = ({ exchange }) => html`
  <${Badge} tone="info">${format.words(exchange.type)}<//>
  ${Object.entries(MARKS).map(([key, text]) => exchange[key] && html`<${Badge}>${text}<//>`)}
`;

const alternateOf = ({ alternate }) => alternate && html`<${ExchangeLink} name=${alternate} />`;

function List({ search }) {
  const pages = usePages(PLACE, { search }, EVERY_MS);
  const columns = [
    ["Name", (each) => html`<${ExchangeLink} name=${each.name} />`, "name"],
    ["Type", (each) => html`<span class="chips"><${Badges} exchange=${each} /></span>`],
    ["Alternate", (each) => alternateOf(each) || format.NONE],
    ["Bindings", (each) => format.count(each.binding_count), "number"],
  ];
  const empty = html`<${Empty} icon="search" title="No exchange has that in its name">Try fewer letters.<//>`;
  const onNew = () => openNew("New exchange", PLACE, FIELDS, (name) => go([PLACE, name]));
  return html`<${ListPage} title="Exchanges" about="What AMQP 0-9-1 clients publish to, and where it leads."
    nouns=${{ [PLACE]: "exchange" }} place=${PLACE} poll=${pages} onNew=${onNew}>
    ${({ exchanges }) => html`<${Table} label="Exchanges" columns=${columns} rows=${exchanges}
      empty=${empty} />`}
  <//>`;
}

function Actions({ exchange }) {
  const text = "Its bindings will go with it. Queues keep what they hold.";
  const remove = () =>
    openDelete(PLACE, exchange.name, { noun: "exchange", text, onDeleted: () => go([PLACE]) });
  const edit = () => openEdit(PLACE, exchange, exchange.built_in ? [MESH] : FIELDS);
  return html`
    ${exchange.name !== "amq.topic" && html`<${Button} onClick=${edit}>Edit<//>`}
    ${!exchange.built_in && html`<${Button} kind="danger" onClick=${remove}>Delete exchange<//>`}
  `;
}

function Exchange({ name, tab, search }) {
  const poll = usePoll(targetOf(PLACE, name), {}, EVERY_MS);
  const exchange = poll.data;
  const [label, end] = TABS[Object.hasOwn(TABS, tab) ? tab : "bindings"];
  const draw = () => html`
    <${Card} title="Settings"><${Facts} items=${[
      [
        "Its topics",
        exchange.topic
          ? html`<code>${exchange.topic}/…</code>, with the key's dots as slashes`
          : "All plain topics, with the key's dots as slashes",
      ],
      ["Reach", exchange.mesh ? "Every site that shares it" : "This site"],
      ["Alternate exchange", alternateOf(exchange)],
      ["Durable", exchange.durable ? "Yes" : "No"],
      [LOCAL.label, exchange.local && "Yes"],
    ]} /><//>
    <${Tabs} current=${label}
      tabs=${Object.entries(TABS).map(([each, [text]]) => [text, link([PLACE, name, each])])} />
    <${Bindings} key=${end} end=${{ [end]: name }} search=${search} />
  `;
  return html`<${Page} title=${name} parent=${{ label: "All exchanges", href: link([PLACE]) }}
    badges=${exchange && html`<${Badges} exchange=${exchange} />`}
    actions=${exchange && mayChange() && html`<${Actions} exchange=${exchange} />`}>
    <${Loaded} poll=${poll}>${draw}<//>
  <//>`;
}

export function Exchanges({ levels: [, name, tab], query: { search } }) {
  if (name === undefined) return html`<${List} search=${search} />`;
  return html`<${Exchange} name=${name} tab=${tab} search=${search} />`;
}
