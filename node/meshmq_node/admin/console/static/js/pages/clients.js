// The Clients page: who is connected, anywhere in the site.

import { api, mayChange, path } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Empty, Loaded, Notice, Page, Pager, Table } from "../parts/basics.js";
import { confirm } from "../parts/dialogs.js";
import { usePages } from "../polling.js";
import { link } from "../router.js";
import { html } from "../ui.js";

const PROTOCOLS = {
  native: "Native",
  mqtt: "MQTT",
  amqp: "AMQP 1.0",
  amqp091: "AMQP 0-9-1",
  rest: "REST",
};

function disconnect({ id, client_id: name }) {
  const text =
    "What it has not acknowledged will be delivered again. It may connect again at once, unless you disable its user.";
  confirm(`Disconnect ${name}?`, text, "Disconnect", async () => {
    await api("DELETE", path`clients/${id}`);
    return `Disconnected ${name}.`;
  });
}

function openTransactions({ transactions: open }) {
  if (!open) return format.NONE;
  const held = `${format.plural(open.operations, "operation")}, ${format.size(open.bytes)}`;
  return `${format.count(open.count)} open, oldest ${format.span(open.oldest_age_ms)}: ${held}`;
}

export function Clients() {
  const pages = usePages("clients");
  const columns = [
    ["Client", (each) => each.client_id, "name"],
    ["User", (each) => each.user ?? format.NONE],
    [
      "Protocol",
      (each) => html`<${Badge} tone="info">${PROTOCOLS[each.protocol] ?? each.protocol}<//>`,
    ],
    ["Node", (each) => each.node, "unbroken"],
    ["Address", (each) => html`<code>${each.address}</code>`, "unbroken"],
    ["Since", (each) => format.time(each.connected_at), "unbroken"],
    ["Transactions", openTransactions],
    mayChange() && [
      "",
      (each) =>
        html`<${Button} kind="small danger" onClick=${() => disconnect(each)}>Disconnect<//>`,
      "actions",
    ],
  ];
  const empty = html`<${Empty} icon="clients" title="Nobody is connected">
    Connect by MQTT, AMQP, REST or the Python client, or subscribe in <a
      href=${link(["try-me"])}>Try Me</a>.
  <//>`;
  return html`<${Page} title="Clients" about="Who is connected to this site, and where.">
    <${Card} flush>
      <${Loaded} poll=${pages}>
        ${({ clients, unanswered_nodes: silent }) => html`
          ${silent.length > 0 && html`<${Notice}
            tone="warn">No answer from ${silent.join(", ")}, so clients there are not listed.<//>`}
          <${Table} label="Clients" columns=${columns} rows=${clients} rowKey=${(each) => each.id}
            empty=${empty} />
        `}
      <//>
      <${Pager} pages=${pages} />
    <//>
  <//>`;
}
