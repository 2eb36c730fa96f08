// The Tenants page. Only the operator sees more than one, or changes any.

import { api, isOperator, path, session } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Loaded, Page, Pager, Table } from "../parts/basics.js";
import { openDelete, openEdit, openNew } from "../parts/collections.js";
import { LOCAL } from "../parts/common-fields.js";
import { usePages } from "../polling.js";
import { html } from "../ui.js";

const unlimited = { kind: "number", placeholder: "None" };
const FIELDS = [
  {
    key: "max_bytes",
    label: "Size limit",
    kind: "size",
    initial: 20e9,
    placeholder: "None",
    hint: "Of all its queues and outboxes.",
  },
  { key: "replay_max_bytes", label: "Replay log limit", kind: "size", placeholder: "None" },
  { key: "max_subscriptions", label: "Subscription limit", ...unlimited },
  { key: "max_connections", label: "Connection limit", hint: "On each node.", ...unlimited },
  {
    key: "max_publish_rate",
    label: "Publishing limit",
    hint: "Messages a second, on each node.",
    ...unlimited,
  },
  {
    key: "clients_paused",
    label: "Clients paused",
    kind: "check",
    wide: true,
    hint: "It can be managed, but nobody sends or receives, and its rules wait.",
  },
  { ...LOCAL, wide: true },
  {
    key: "mqtt_session_expiry_ms",
    label: "Sessions last",
    kind: "span",
    initial: 604_800_000,
    required: true,
    group: "MQTT",
  },
  {
    key: "mqtt_session_max_bytes",
    label: "Size of a session",
    kind: "size",
    initial: 250e6,
    required: true,
    group: "MQTT",
  },
  {
    key: "retained_max_messages",
    label: "Retained messages",
    kind: "number",
    initial: 100_000,
    required: true,
    group: "MQTT",
  },
  {
    key: "retained_max_bytes",
    label: "Size of retained messages",
    kind: "size",
    initial: 1e9,
    required: true,
    group: "MQTT",
  },
  {
    key: "oauth",
    label: "OAuth settings",
    kind: "json",
    placeholder: '{"audience": "meshmq", "jwks_url": "https://…"}',
    group: "Tokens",
  },
];

function otherLimits(tenant) {
  const limits = [
    tenant.max_connections && format.plural(tenant.max_connections, "connection"),
    tenant.max_publish_rate && format.rate(tenant.max_publish_rate),
    tenant.max_subscriptions && format.plural(tenant.max_subscriptions, "subscription"),
    tenant.replay_max_bytes && `${format.size(tenant.replay_max_bytes)} of replay`,
  ];
  return limits.filter(Boolean).join(" · ") || format.NONE;
}

async function countLoss({ name }) {
  const query = { dry_run: true };
  const { queues, users, deleted_messages: count } = await api("DELETE", path`tenants/${name}`, undefined, { query });
  const others = `${format.plural(queues, "queue")}, ${format.plural(users, "user")}`;
  return { count, text: (now) => `${others} and ${format.plural(now, "message")} will be deleted with it.` };
}

const remove = ({ name }) => openDelete("tenants", name, { noun: "tenant", countLoss });

export function Tenants() {
  const pages = usePages("tenants", {}, 5000);
  const isCurrent = (each) => each.name === session.state.login.tenant;
  const columns = [
    [
      "Name",
      (each) => html`<span class="chips">
      ${each.name}
      ${isCurrent(each) && html`<${Badge} tone="info">Current<//>`}
      ${each.clients_paused && html`<${Badge} tone="warn">Paused<//>`}
    </span>`,
      "name",
    ],
    ["Queues", (each) => format.count(each.queues), "number"],
    ["Size", (each) => format.size(each.bytes), "number"],
    ["Limit", (each) => format.size(each.max_bytes), "number"],
    ["Other limits", otherLimits],
    ["MQTT sessions", (each) => format.count(each.mqtt.sessions), "number"],
    ["Retained", (each) => format.count(each.mqtt.retained_messages), "number"],
    isOperator() && [
      "",
      (each) => html`
      ${!isCurrent(each) && html`<a class="button small"
        href="/?${new URLSearchParams({ tenant: each.name })}#/queues">Switch to</a>`}
      <${Button} kind="small" onClick=${() => openEdit("tenants", each, FIELDS)}>Edit<//>
      <${Button} kind="small danger" disabled=${each.name === "default" || isCurrent(each)}
        onClick=${() => remove(each)}>Delete<//>
    `,
      "actions",
    ],
  ];
  const actions =
    isOperator() &&
    html`<${Button} kind="primary" icon="plus" onClick=${() => openNew("New tenant", "tenants", FIELDS)}>New tenant<//>`;
  return html`<${Page} title="Tenants"
    about="Each has topics, queues and users of its own, and sees no other's." actions=${actions}>
    <${Card} flush>
      <${Loaded} poll=${pages}>${({ tenants }) => html`<${Table} label="Tenants" columns=${columns}
        rows=${tenants} />`}<//>
      <${Pager} pages=${pages} />
    <//>
  <//>`;
}
