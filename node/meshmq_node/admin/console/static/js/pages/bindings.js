// The bindings of an exchange or a queue: their table, and the dialogs that add and remove one.

import { api, mayChange, path } from "../api.js";
import * as exact from "../exact-json.js";
import * as format from "../format.js";
import { Badge, Button, Card, Empty, Loaded, Pager, Patterns, Search, Table } from "../parts/basics.js";
import { saved } from "../parts/collections.js";
import { confirm, openForm } from "../parts/dialogs.js";
import { usePages } from "../polling.js";
import { link, queueLink } from "../router.js";
import { html } from "../ui.js";

const EVERY_MS = 3000;

const SOURCE = {
  key: "source",
  label: "From exchange",
  required: true,
  wide: true,
  codes: ["exchange-not-found"],
};
const DESTINATION = [
  {
    key: "kind",
    label: "To",
    options: [
      ["queue", "A queue"],
      ["exchange", "An exchange"],
    ],
  },
  {
    key: "destination",
    label: "Its name",
    required: true,
    codes: ["queue-not-found", "exchange-not-found", "invalid-queue-name", "invalid-exchange-name"],
  },
];
const KEY = {
  key: "key",
  label: "Binding key",
  blank: "",
  code: true,
  wide: true,
  placeholder: "order.created",
  hint: "In a topic exchange, * is one word and # is any number of words.",
  says: /binding key/,
};
const ARGUMENTS = {
  key: "arguments",
  label: "Arguments",
  kind: "json",
  blank: {},
  placeholder: '{"x-match": "all", "region": "eu"}',
  hint: "The headers that a headers exchange matches, as JSON.",
  says: /argument|x-match/,
};

export const ExchangeLink = ({ name }) => html`<a href=${link(["exchanges", name])}>${name}</a>`;

export const Destination = ({ binding: { queue, exchange } }) =>
  queue === null
    ? html`Exchange <${ExchangeLink} name=${exchange} />`
    : html`Queue <a href=${queueLink(queue)}>${queue}</a>`;

export const argumentsOf = (binding) =>
  Object.entries(binding.arguments).map(([name, value]) => `${name}: ${exact.stringify(value)}`);

/** `end` has the `source`, `queue` or `exchange` that the page is about. The form asks for the other. */
function openBind(end) {
  async function onSubmit({ kind, destination, ...rest }) {
    const { source, ...binding } = { ...rest, ...end, ...(kind && { [kind]: destination }) };
    const answer = await api("POST", path`exchanges/${source}/bind`, binding);
    return saved(answer.changed ? "Bound." : "That binding was there already.", answer);
  }
  const fields = [...(end.source ? DESTINATION : [SOURCE]), KEY, ARGUMENTS];
  openForm("New binding", { fields, submit: "Bind", onSubmit });
}

function openUnbind(binding) {
  const { source, queue, exchange } = binding;
  const text = `${source} will no longer pass messages to ${queue ?? exchange} by it. Queues keep what they hold.`;
  confirm("Remove this binding?", text, "Unbind", async () => {
    const answer = await api("POST", path`exchanges/${source}/unbind`, binding);
    return saved(answer.changed ? "Unbound." : "That binding had gone already.", answer);
  });
}

export function Bindings({ end, search }) {
  // Removing a binding sends its arguments back, so their numbers must not be rounded.
  const pages = usePages("bindings", { ...end, search }, EVERY_MS, { isExact: true });
  const columns = [
    end.source
      ? ["To", (each) => html`<span><${Destination} binding=${each} /></span>`, "name"]
      : ["From", (each) => html`<${ExchangeLink} name=${each.source} />`, "name"],
    ["Key", (each) => (each.key ? html`<code>${each.key}</code>` : format.NONE)],
    ["Arguments", (each) => html`<${Patterns} list=${argumentsOf(each)} most=${8} />`],
    mayChange() && [
      "",
      (each) => html`<${Button} kind="small danger" onClick=${() => openUnbind(each)}>Unbind<//>`,
      "actions",
    ],
  ];
  const advice = end.source
    ? "It passes a message on only by a binding, or to its alternate."
    : "No exchange passes messages to it by a binding.";
  const empty = html`<${Empty} icon="exchange" title="No bindings">
    ${search ? "None holds that text." : advice}
  <//>`;
  const actions = html`<${Search} label="Search bindings" />
    ${mayChange() && html`<${Button} icon="plus" onClick=${() => openBind(end)}>New binding<//>`}`;
  return html`<${Card} flush actions=${actions}>
    <${Loaded} poll=${pages}>
      ${({ bindings }) => html`<${Table} label="Bindings" columns=${columns} rows=${bindings}
        rowKey=${(_, at) => at} empty=${empty} />`}
    <//>
    <${Pager} pages=${pages} />
  <//>`;
}

/** The exchanges that a message passes, in a trace or a forecast. */
export function ExchangeSteps({ steps }) {
  const way = (binding) => html`<div class="muted">
    <${Destination} binding=${binding} />${binding.key && html`, by <code>${binding.key}</code>`}
    ${argumentsOf(binding).map((each) => html` <code>${each}</code>`)}
  </div>`;
  return html`<ul class="takers" tabindex="0" aria-label="Exchanges">
    ${steps.map(
      ({ name, type, bindings, more_bindings: more, alternate }) => html`<li class="place">
        <div class="row spread">
          <strong><${ExchangeLink} name=${name} /></strong>
          <${Badge}>${format.words(type)} exchange<//>
        </div>
        ${bindings.map(way)}
        ${more > 0 && html`<div class="muted">${format.plural(more, "binding")} not shown.</div>`}
        ${alternate !== null && html`<div class="muted">
          If no binding matches, its alternate <${ExchangeLink} name=${alternate} />.</div>`}
        ${!bindings.length && !more && alternate === null && html`<span class="muted">No binding matches.</span>`}
      </li>`,
    )}
  </ul>`;
}
