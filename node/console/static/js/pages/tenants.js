// The Tenants page. Only the operator sees more than one, or changes any.

import { api, create, isOperator, path, session } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Failure, Loaded, Page, Pager, Table } from "../parts/basics.js";
import { confirm, openDialog, openForm } from "../parts/dialogs.js";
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
    hint: "Its users can manage it, and do nothing else.",
  },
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

function edit(tenant) {
  openForm(tenant ? `Edit ${tenant.name}` : "New tenant", {
    fields: tenant
      ? FIELDS
      : [{ key: "name", label: "Name", required: true, wide: true }, ...FIELDS],
    settings: tenant,
    submit: tenant ? "Save" : "Create",
    async onSubmit(_, { name, ...changed }) {
      await (tenant
        ? api("PATCH", path`tenants/${tenant.name}`, changed)
        : create("tenants", name, changed));
      return `Saved ${name ?? tenant.name}.`;
    },
  });
}

async function remove({ name }) {
  const ask = (query) => api("DELETE", path`tenants/${name}`, undefined, { query });
  try {
    const { queues, users, deleted_messages: messages } = await ask({ dry_run: true });
    const losses = `${format.plural(queues, "queue")}, ${format.plural(users, "user")} and ${format.plural(messages, "message")}`;
    confirm(
      `Delete ${name}?`,
      `${losses} will be deleted with it. This cannot be undone.`,
      "Delete tenant",
      async () => {
        await ask({ discard: messages });
        return `Deleted ${name}.`;
      },
    );
  } catch (error) {
    openDialog(`Delete ${name}?`, html`<${Failure} error=${error} />`);
  }
}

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
    ["MQTT sessions", (each) => format.count(each.mqtt.sessions), "number"],
    ["Retained", (each) => format.count(each.mqtt.retained_messages), "number"],
    isOperator() && [
      "",
      (each) => html`
      ${!isCurrent(each) && html`<a class="button small"
        href="/?${new URLSearchParams({ tenant: each.name })}#/queues">Switch to</a>`}
      <${Button} kind="small" onClick=${() => edit(each)}>Edit<//>
      <${Button} kind="small danger" disabled=${each.name === "default" || isCurrent(each)}
        onClick=${() => remove(each)}>Delete<//>
    `,
      "actions",
    ],
  ];
  const actions =
    isOperator() &&
    html`<${Button} kind="primary" icon="plus" onClick=${() => edit()}>New tenant<//>`;
  return html`<${Page} title="Tenants"
    about="Each has topics, queues and users of its own, and sees no other's." actions=${actions}>
    <${Card} flush>
      <${Loaded} poll=${pages}>${({ tenants }) => html`<${Table} label="Tenants" columns=${columns}
        rows=${tenants} />`}<//>
      <${Pager} pages=${pages} />
    <//>
  <//>`;
}
