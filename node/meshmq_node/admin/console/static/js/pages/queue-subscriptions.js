// A queue's Subscriptions tab.

import { api, mayChange, targetOf } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Empty, Search, Table } from "../parts/basics.js";
import { saved } from "../parts/collections.js";
import { SUBSCRIPTION_CODES } from "../parts/common-fields.js";
import { confirm, done } from "../parts/dialogs.js";
import { Form } from "../parts/forms.js";
import { html } from "../ui.js";

const SUBSCRIPTIONS_SHOWN = 200;

export const subscriptionsOf = (queue) =>
  queue.subscriptions ?? [queue.subscription].filter(Boolean);

export function Subscriptions({ family, queue, query: { search = "" } }) {
  const isEditable = mayChange() && queue.kind === "queue";
  const change = async (text, changes) =>
    saved(text, await api("PATCH", targetOf(family.place, queue.name), changes));
  const remove = (pattern) => () => {
    const text = `${pattern} will no longer apply. The messages that the queue holds will stay.`;
    confirm("Remove this subscription?", text, "Remove", () =>
      change("Removed.", { remove_subscriptions: [pattern] }),
    );
  };
  const field = {
    key: "pattern",
    label: "Topic or pattern",
    code: true,
    required: true,
    placeholder: "orders/*/created/>",
    hint: "* is one level, > is all the rest, and a leading ! makes an exception.",
    codes: SUBSCRIPTION_CODES,
  };
  const add = async ({ pattern }) =>
    done(await change("Subscribed.", { add_subscriptions: [pattern] }));
  const found = subscriptionsOf(queue).filter((each) => each.includes(search));
  const columns = [
    [
      "Subscription",
      (each) =>
        html`<code>${each}</code> ${each[0] === "!" && html`<${Badge} tone="warn">Exception<//>`}`,
      "name",
    ],
    isEditable && [
      "",
      (each) => html`<${Button} kind="small danger" onClick=${remove(each)}>Remove<//>`,
      "actions",
    ],
  ];
  const empty = html`<${Empty} icon="topics" title="No subscriptions">
    ${search ? "None holds that text." : "It gets only what is sent to it by name, until it subscribes to a topic."}
  <//>`;
  const tally = `${format.count(Math.min(found.length, SUBSCRIPTIONS_SHOWN))} of ${format.count(subscriptionsOf(queue).length)}`;
  return html`
    ${isEditable && html`<${Card}><${Form} inline clears fields=${[field]} submit="Add subscription"
      onSubmit=${add} /><//>`}
    <${Card} flush actions=${html`<${Search} label="Search subscriptions" /><span class="muted">
      ${tally}</span>`}>
      <${Table} label="Subscriptions" columns=${columns} rows=${found.slice(0, SUBSCRIPTIONS_SHOWN)}
        rowKey=${String} empty=${empty} />
    <//>
  `;
}
