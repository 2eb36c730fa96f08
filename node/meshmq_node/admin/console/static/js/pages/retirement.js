// Takes this site out of the mesh, and shows what that waits for. Only the operator may.

import { api, get } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Loaded, Notice, Table } from "../parts/basics.js";
import { confirm, withLatest } from "../parts/dialogs.js";
import { usePoll } from "../polling.js";
import { html } from "../ui.js";

const TARGET = "site/retirement";

const SITE_COLUMNS = [
  ["Site", (site) => site.name, "unbroken"],
  ["Waiting for it", (site) => format.count(site.outgoing), "number"],
  ["Waiting there", (site) => format.count(site.incoming), "number"],
  ["State", (site) => site.waiting_for ?? html`<${Badge} tone="good">Drained<//>`],
];

const QUEUE_COLUMNS = [
  ["Tenant", (queue) => queue.tenant, "unbroken"],
  ["Queue", (queue) => queue.name, "name"],
  ["Messages", (queue) => format.count(queue.depth), "number"],
  ["Consumers", (queue) => format.count(queue.consumers), "number"],
];

function retire() {
  withLatest("Retire this site?", () => get(TARGET), ({ name, warnings, queued_messages: held }) => {
    const text = `It will refuse all publishers, and its queues will get nothing that is published at
      other sites from now on. They hold ${format.plural(held, "message")}. ${warnings.join(" ")}`;
    confirm(`Retire ${name}?`, text, "Retire", async () => {
      await api("POST", TARGET, undefined, { query: { confirm: warnings.length > 0 } });
      return `Site ${name} is retiring.`;
    });
  });
}

function callOff(name) {
  const text = "It will take messages again, and the other sites will learn its subscriptions.";
  confirm(`Call off the retirement of ${name}?`, text, "Call off", async () => {
    await api("DELETE", TARGET);
    return `Site ${name} takes messages again.`;
  });
}

export function RetirementButton({ site }) {
  if (site.stage === "active") return html`<${Button} kind="danger" onClick=${retire}>Retire site<//>`;
  return html`<${Button} onClick=${() => callOff(site.name)}>Call off retirement<//>`;
}

export function Retirement() {
  const draw = (site) => html`
    <p>
      ${site.finished ? "The site is retired, and no other site lists it." : "The site is retiring."}
      ${" "}Its queues hold ${format.plural(site.queued_messages, "message")}.
    </p>
    ${site.warnings.map((each) => html`<${Notice} tone="warn">${each}<//>`)}
    ${!site.finished && html`<${Table} label="Outboxes" columns=${SITE_COLUMNS} rows=${site.sites} />`}
    <${Table} label="Queues with messages" columns=${QUEUE_COLUMNS} rows=${site.queues}
      rowKey=${(_, at) => at} />
  `;
  return html`<${Card} title="Retirement"><${Loaded} poll=${usePoll(TARGET, {}, 1000)}>${draw}<//><//>`;
}
