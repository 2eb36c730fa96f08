// The Replay page: the log, its filter and its messages.

import { change, get, mayChange, Problem, putNew } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Empty, Loaded, Page, Patterns, Stats } from "../parts/basics.js";
import { LOCAL, SUBSCRIPTION_CODES } from "../parts/common-fields.js";
import { DryRunForm } from "../parts/dry-run-form.js";
import { openDialog, openForm, withLatest } from "../parts/dialogs.js";
import { Browser } from "../parts/messages.js";
import { usePoll } from "../polling.js";
import { link } from "../router.js";
import { html } from "../ui.js";

const LOG = "replay-log";
const MESSAGES = `${LOG}/messages`;
const FIELDS = [
  {
    key: "max_bytes",
    label: "Size limit",
    kind: "size",
    initial: 1e9,
    required: true,
    hint: "A full log drops its oldest.",
  },
  { key: "max_age_ms", label: "Age limit", kind: "span", placeholder: "None, or such as 7d" },
  {
    key: "subscriptions",
    label: "Topic filter",
    kind: "lines",
    placeholder: "orders/>",
    hint: "One pattern on each line. With none, it keeps every topic.",
    codes: SUBSCRIPTION_CODES,
  },
  {
    key: "paused",
    label: "Paused",
    kind: "check",
    hint: "It keeps what it has, and takes no more.",
  },
  LOCAL,
];

function setUp() {
  openForm("Set up the replay log", {
    fields: FIELDS,
    submit: "Save",
    async onSubmit(settings) {
      await putNew(LOG, settings);
      return "Saved the replay log.";
    },
  });
}

function edit() {
  const title = "Edit the replay log";
  const text = "Lower limits delete the oldest messages at once.";
  async function onSubmit(settings, _, { base, discard }) {
    await change("PUT", LOG, base, settings, { discard });
    return "Saved the replay log.";
  }
  const open = (settings) => openForm(title, { text, fields: FIELDS, settings, submit: "Save", onSubmit });
  withLatest(title, () => get(LOG), open);
}

function trim() {
  const fields = [
    {
      key: "scope",
      label: "Delete",
      options: [
        ["before", "Messages before a time"],
        ["all", "Every message"],
      ],
    },
    {
      key: "before",
      label: "Before",
      kind: "time",
      required: true,
      when: (draft) => draft.scope === "before",
    },
  ];
  const deleted = (answer) => format.plural(answer.deleted_messages, "message");
  openDialog(
    "Trim the replay log",
    html`<${DryRunForm} fields=${fields} target="replay-log/trim" submit="Trim"
    requestOf=${({ before = null }) => ({ before_time: before })}
    describe=${(answer) => `${deleted(answer)} will be deleted from the log. No queue will change.`}
    summarise=${(answer) => `Trimmed ${deleted(answer)}.`} />`,
  );
}

function remove() {
  const title = "Delete the replay log?";
  const stake = (count) =>
    `It holds ${format.plural(count, "message")}, which can then never be replayed. No queue will change.`;
  async function onSubmit(_, __, { base, discard }) {
    await change("DELETE", LOG, base, undefined, { discard });
    return "Deleted the replay log.";
  }
  const open = (log) =>
    openForm(title, { settings: log, discard: log.depth, stake, submit: "Delete log", danger: true, onSubmit });
  withLatest(title, () => get(LOG), open);
}

/** The log has no route for one message, so its page is read again, one message at a time. */
async function fetchWhole({ id }, { cursor, selector, limit }) {
  for (let step = 0; step < 4 * limit; step++) {
    const query = { cursor, selector, limit: 1 };
    const page = await get(MESSAGES, { ...query, body_bytes: 1 });
    const whole = page.messages[0]?.id === id && (await get(MESSAGES, query)).messages[0];
    if (whole?.id === id) return whole;
    if ((cursor = page.next_cursor) == null) break;
  }
  throw new Problem({ code: "message-not-found", message: "The log no longer has that message." });
}

function Log({ log, query }) {
  const empty = html`<${Empty} icon="replay" title="Nothing is logged yet">
    It keeps the persistent messages that are published from now on.
  <//>`;
  const filter = html`<span class="muted">Keeps</span><${Patterns} list=${log.subscriptions}
    none="every topic" />`;
  return html`
    <${Stats} items=${[
      ["Messages", format.count(log.depth), `${format.count(log.trimmed)} trimmed`],
      ["Size", format.size(log.bytes), `Of ${format.size(log.max_bytes)}`],
      [
        "Reaches back",
        format.span(log.oldest_time && Math.max(Date.now() - new Date(log.oldest_time), 0)),
        log.oldest_time && `To ${format.time(log.oldest_time)}`,
      ],
      ["Age limit", log.max_age_ms ? format.span(log.max_age_ms) : "None"],
    ]} />
    <${Browser} target=${MESSAGES} query=${query} tools=${filter} fetchWhole=${fetchWhole}
      empty=${empty} />
  `;
}

export function Replay({ query }) {
  const overview = usePoll("overview");
  const hasLog = overview.data?.has_replay_log;
  const poll = usePoll(hasLog ? LOG : null);
  const log = poll.data;
  const actions =
    log &&
    mayChange() &&
    html`
    <${Button} onClick=${edit}>Edit<//>
    <${Button} kind="danger" onClick=${trim}>Trim<//>
    <${Button} kind="danger" onClick=${remove}>Delete log<//>
  `;
  const start =
    mayChange() && html`<${Button} kind="primary" onClick=${setUp}>Set up the log<//>`;
  const none = () => html`<${Card}>
    <${Empty} icon="replay" title="There is no replay log yet" action=${start}>
      The log keeps messages after they are consumed, so that a queue can be given them again.
    <//>
  <//>`;
  const about = html`To replay these messages, open a <a
    href=${link(["queues"])}>queue</a> and choose Replay.`;
  return html`<${Page} title="Replay" about=${log && about} actions=${actions} isStale=${poll.isStale}
    badges=${log?.paused && html`<${Badge} tone="warn">Paused<//>`}>
    <${Loaded} poll=${hasLog ? poll : overview}>${hasLog ? () => html`<${Log} log=${log}
      query=${query} />` : none}<//>
  <//>`;
}
