// One queue or topic endpoint, and its tabs.

import { LOCAL_SETTINGS } from "../../generated/settings.js";
import { mayChange, targetOf } from "../api.js";
import * as format from "../format.js";
import {
  Badge,
  Button,
  Card,
  Empty,
  Facts,
  Loaded,
  Page,
  Patterns,
  Stats,
  Table,
  Tabs,
} from "../parts/basics.js";
import { Plot } from "../parts/plots.js";
import { usePoll } from "../polling.js";
import { link } from "../router.js";
import { recordQueue } from "../samples.js";
import { html } from "../ui.js";
import { Bindings } from "./bindings.js";
import { Messages } from "./queue-messages.js";
import { deleteQueue, editQueue, isReadOnly, purgeQueue, SETTINGS } from "./queue-settings.js";
import { Subscriptions, subscriptionsOf } from "./queue-subscriptions.js";
import { ReplayProgress, startReplay } from "./replay-start.js";

const isOrdinary = (queue) => ["queue", "topic-endpoint"].includes(queue.kind);

export function QueueBadges({ queue }) {
  const kind = queue.home
    ? `Remote, at ${queue.home}`
    : format.words(isOrdinary(queue) ? queue.access : queue.kind);
  const names = {
    "Non exclusive": "Non-exclusive",
    "Mqtt session": "MQTT session",
    "Mqtt group": "MQTT group",
    "Dead letter": "Dead letters",
    "Pending dead letters": "Dead letters for exchanges",
  };
  return html`
    <${Badge} tone=${isOrdinary(queue) ? "info" : null}>${names[kind] ?? kind}<//>
    ${queue.exclusive && html`<${Badge}>One connection's<//>`}
    ${queue.auto_delete && html`<${Badge}>Auto-delete<//>`}
    ${(queue.publishing_paused || queue.delivery_paused) && html`<${Badge} tone="warn">Paused<//>`}
    ${["active", "pending"].includes(queue.replay_state) && html`<${Badge} tone="warn">Replaying<//>`}
    ${queue.missed > 0 && html`<${Badge} tone="bad">Missed ${format.count(queue.missed)}<//>`}
    ${queue.failing > 0 && html`<${Badge} tone="bad">${format.count(queue.failing)} failing<//>`}
  `;
}

function settingText({ kind, options, show }, value) {
  if (kind === "check") return value && "Yes";
  if (value == null) return null;
  if (show) return show(value);
  if (kind === "lines") return value.join(", ") || null;
  if (options) return options.find(([each]) => each === value)[1];
  return ({ size: format.size, span: format.span, number: format.count }[kind] ?? String)(value);
}

function declarationText({ type, durable, arguments: given }) {
  const pairs = Object.entries(given).map((pair) => pair.join("="));
  return [format.words(type), durable ? "durable" : "transient", ...pairs].join(", ");
}

function Summary({ queue, samples }) {
  // These settings have no effect without another.
  const isIdle = {
    redelivery_delay_max_ms: !queue.redelivery_delay_ms,
    waiting_overflow: queue.max_waiting_messages === null && queue.max_waiting_bytes === null,
  };
  const facts = [
    ["Subscriptions", html`<${Patterns} list=${subscriptionsOf(queue)} none="None" most=${6} />`],
    ...SETTINGS.filter(({ key }) => !isIdle[key]).map((field) => [
      field.label,
      settingText(field, queue[field.key]),
    ]),
    ["Declared as", queue.declared && declarationText(queue.declared)],
    ["Restrictions", queue.restrictions?.join(" ")],
  ];
  return html`<div class="columns">
    <${Card} title="Settings"><${Facts} items=${facts} /><//>
    <${Card} title="Backlog"><${Plot} samples=${samples} lines=${[["depth", "Depth"]]} /><//>
  </div>`;
}

function Consumers({ queue }) {
  const columns = [
    ["Client", (each) => each.client_id, "name"],
    [
      "State",
      (each) =>
        each.passive
          ? html`<${Badge}>Only holding<//>`
          : html`<${Badge} tone=${each.active && "good"}>${each.active ? "Active" : "Standing by"}<//>`,
    ],
    ["Node", (each) => (each.site ? `At site ${each.site}` : (each.node ?? format.NONE))],
    ["Selector", (each) => (each.selector ? html`<code>${each.selector}</code>` : format.NONE)],
    ["In flight", (each) => format.count(each.in_flight), "number"],
    ["Credit", (each) => format.count(each.credit), "number"],
  ];
  const empty = html`<${Empty} icon="clients" title="No consumers">
    Messages wait until one binds. You can consume them in <a href=${link(["try-me"])}>Try Me</a>.
  <//>`;
  return html`<${Card} flush>
    <${Table} label="Consumers" columns=${columns} rows=${queue.consumers} rowKey=${(_, at) => at}
      empty=${empty} />
  <//>`;
}

function Statistics({ queue, samples }) {
  const counters = Object.entries(queue.counters ?? {}).map(([name, value]) => [
    format.words(name),
    format.count(value),
  ]);
  return html`
    <div class="columns">
      <${Card} title="Backlog"><${Plot} samples=${samples} lines=${[
        ["depth", "Depth"],
        ["in_flight", "In flight"],
      ]} /><//>
      <${Card} title="Messages a second">
        <${Plot} samples=${samples} lines=${[
          ["received", "Received"],
          ["acknowledged", "Acknowledged"],
        ]} />
      <//>
    </div>
    ${counters.length > 0 && html`<${Card} title="Since it was created"><${Stats} small
      items=${counters} /><//>`}
  `;
}

/** A remote queue holds nothing, so its page shows what its home says. */
function AtHome({ queue }) {
  const status = queue.home_status;
  const settings = SETTINGS.filter(({ key }) => LOCAL_SETTINGS.includes(key));
  const facts = settings.map((field) => [field.label, settingText(field, queue[field.key])]);
  return html`
    ${
      status
        ? html`<${Stats} items=${[
            ["Depth", format.count(status.depth), `At site ${queue.home}`],
            [
              "In flight",
              format.count(status.in_flight),
              `With ${format.plural(status.consumers, "consumer")}`,
            ],
            ["Size", format.size(status.bytes), format.words(status.access)],
            ["Oldest", format.span(status.oldest_age_ms), "Since it arrived"],
            ["Active at", status.active_sites.join(", ") || format.NONE, `Epoch ${status.epoch}`],
          ]} />`
        : html`<${Card}><${Empty} icon="queue" title=${queue.home_problem.message}>
            ${queue.home_problem.remedy}
          <//><//>`
    }
    <${Card} title="Settings"><${Facts} items=${facts} /><//>
  `;
}

const QueueBindings = ({ queue, query }) =>
  html`<${Bindings} end=${{ queue: queue.name }} search=${query.search} />`;

const TABS = {
  summary: Summary,
  subscriptions: Subscriptions,
  bindings: QueueBindings,
  consumers: Consumers,
  messages: Messages,
  statistics: Statistics,
};

function Actions({ family, queue }) {
  const on = (action) => () => action(family, queue);
  return html`
    ${isOrdinary(queue) && !queue.home && html`<${Button} icon="replay"
      onClick=${on(startReplay)}>Replay<//>`}
    <${Button} onClick=${on(editQueue)}>Edit<//>
    ${!queue.home && html`<${Button} kind="danger" onClick=${on(purgeQueue)}>Purge<//>`}
    ${isOrdinary(queue) && html`<${Button} kind="danger"
      onClick=${on(deleteQueue)}>Delete ${family.noun}<//>`}
  `;
}

export function Queue({ family, name, tab, query }) {
  const poll = usePoll(targetOf(family.place, name), {}, 1000);
  const queue = poll.data;
  const lacks = { messages: family.isEndpoint, bindings: queue?.kind !== "queue" };
  const tabs = Object.keys(TABS).filter((each) => !lacks[each]);
  const current = tabs.includes(tab) ? tab : "summary";
  const draw = () => html`
    <${Stats} items=${[
      [
        "Depth",
        format.count(queue.depth),
        queue.scheduled ? `${format.count(queue.scheduled)} scheduled` : "Not yet acknowledged",
      ],
      [
        "In flight",
        format.count(queue.in_flight),
        `With ${format.plural(queue.consumers.length, "consumer")}`,
      ],
      [
        "Size",
        format.size(queue.bytes),
        queue.max_bytes ? `Of ${format.size(queue.max_bytes)}` : "No limit",
      ],
      ["Oldest", format.span(queue.oldest_age_ms), "Since it arrived"],
      [
        "Coming in",
        format.rate(queue.rates?.received),
        `${format.rate(queue.rates?.acknowledged)} going out`,
      ],
    ]} />
    ${queue.replay && html`<${ReplayProgress} family=${family} queue=${queue} />`}
    <${Tabs} current=${format.words(current)}
      tabs=${tabs.map((each) => [format.words(each), link([family.place, name, each])])} />
    <${TABS[current]} family=${family} queue=${queue} query=${query}
      samples=${recordQueue(queue, poll.at)} />
  `;
  return html`<${Page} title=${name} isStale=${poll.isStale}
    parent=${{ label: `All ${family.noun}s`, href: link([family.place]) }}
    badges=${queue && html`<${QueueBadges} queue=${queue} />`}
    actions=${queue && !isReadOnly(queue) && mayChange() && html`<${Actions} family=${family}
      queue=${queue} />`}>
    <${Loaded} poll=${poll}>${queue?.home ? () => html`<${AtHome} queue=${queue} />` : draw}<//>
  <//>`;
}
