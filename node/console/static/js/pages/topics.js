// The Topics page: the catalogue as a tree, declared events, and what a subscription would match.

import { api, create, mayChange, path } from "../api.js";
import * as format from "../format.js";
import {
  Badge,
  Button,
  Card,
  Empty,
  Facts,
  Failure,
  Loaded,
  Notice,
  Page,
  Patterns,
  Search,
  Table,
} from "../parts/basics.js";
import { confirm, openForm } from "../parts/dialogs.js";
import { usePoll } from "../polling.js";
import { link, queueLink } from "../router.js";
import { classes, html, useMemo, useState } from "../ui.js";

const EVERY_MS = 5000;
const TOPICS_MAX = 1000;
const MATCHES_MAX = 20;
const LINES_AT_FIRST = 40; // About so many are open to begin with.

function treeOf(topics, chosen) {
  const branch = () => ({ children: new Map(), count: 0, topics: 0, entry: null });
  const root = { ...branch(), topics: topics.length };
  for (const entry of topics) {
    let at = root;
    for (const level of entry.topic.split("/")) {
      if (!at.children.has(level)) at.children.set(level, branch());
      at = at.children.get(level);
      at.count += entry.count;
      at.topics++;
      at.hasChosen ||= entry.topic === chosen;
    }
    at.entry = entry;
  }
  return root;
}

function Branch({ name, branch, query, room }) {
  // Levels that do not fork share a line.
  while (branch.children.size === 1 && !branch.entry) {
    const [[level, only]] = branch.children;
    [name, branch] = [`${name}/${level}`, only];
  }
  const [choice, setChoice] = useState(null);
  // Decided once, so that nothing closes by itself while it is being read.
  const [fits] = useState(branch.children.size <= room);
  const isOpen = choice ?? Boolean(fits || branch.hasChosen);
  const { entry, children } = branch;
  const label = html`<code>${name || "(empty)"}</code>`;
  return html`<li>
    <div class=${classes("branch", entry && entry.topic === query.topic && "chosen")}>
      ${
        children.size
          ? html`<${Button} kind="quiet" icon="chevron" aria-label="Below ${name}"
            aria-expanded=${isOpen} onClick=${() => setChoice(!isOpen)} />`
          : html`<span class="leaf" />`
      }
      ${entry ? html`<a href=${link(["topics"], { ...query, topic: entry.topic })}>
        ${label}</a>` : label}
      <span class="tally">${children.size > 0 && `${format.plural(branch.topics, "topic")} · `}${format.plural(branch.count, "message")}</span>
    </div>
    ${isOpen && children.size > 0 && html`<${Branches} branch=${branch} query=${query} room=${room} />`}
  </li>`;
}

function Branches({ branch, query, room }) {
  const sorted = [...branch.children].sort(([one], [other]) => one.localeCompare(other));
  const share = (each) => ((room - sorted.length) * each.topics) / branch.topics;
  return html`<ul>
    ${sorted.map(
      ([name, each]) => html`
      <${Branch} key=${name} name=${name} branch=${each} query=${query} room=${share(each)} />
    `,
    )}
  </ul>`;
}

function Tree({ catalogue, query, search }) {
  const root = useMemo(() => treeOf(catalogue.topics, query.topic), [catalogue, query.topic]);
  if (!catalogue.topics.length) {
    return query.search
      ? html`<${Empty} icon="search" title="No topic has those words">Try fewer.<//>`
      : html`<${Empty} icon="topics" title="No topics yet">
          Topics appear here as they are used. Publish to one in <a href=${link(["try-me"])}>Try Me</a>.
        <//>`;
  }
  return html`
    ${catalogue.more && html`
      <${Notice}>These are the ${format.count(TOPICS_MAX)} busiest. Search to find others.<//>`}
    <div class="tree"><${Branches} key=${search} branch=${root} query=${query}
      room=${LINES_AT_FIRST} /></div>
  `;
}

function Matcher({ query }) {
  const { data, error } = usePoll(
    query.match ? "catalogue" : null,
    { matching: query.match, limit: MATCHES_MAX },
    EVERY_MS,
  );
  const tally =
    data &&
    (data.topics.length === MATCHES_MAX && data.more
      ? `${MATCHES_MAX} or more topics`
      : format.plural(data.topics.length, "topic"));
  return html`<${Card} title="What would a subscription match?">
    <div class="stack tight">
      <div class="row"><${Search} name="match" label="Subscription"
        placeholder="orders/*/created/>" /></div>
      <${Failure} error=${error} />
      <p class="hint" role="status">
        ${data ? `It matches ${tally} in the catalogue.` : "* is one level, u* is a level that starts with u, and > is all the rest."}
      </p>
      ${
        data?.topics.length > 0 &&
        html`<ul class="matches" aria-label="Matches">
        ${data.topics.map(({ topic }) => html`<li><a class="code"
          href=${link(["topics"], { ...query, topic })}>${topic}</a></li>`)}
      </ul>`
      }
    </div>
  <//>`;
}

function Chosen({ topic, entry }) {
  const poll = usePoll(path`routes/${topic}`, {}, EVERY_MS);
  function taker({ queue, node, site, path: way, delivered, why }) {
    const name =
      queue && way?.length === 0
        ? html`<a href=${queueLink(queue)}>${queue}</a>`
        : (queue ?? `A subscriber on ${node}`);
    return html`<li class="place">
      <div class="row spread"><strong>${name}</strong><${Badge} tone=${delivered ? "good" : "warn"}>
        ${delivered ? "At" : "Kept from"} ${site}<//></div>
      <span class="muted">${why}</span>
    </li>`;
  }
  const facts = [
    ["Topic", html`<code>${topic}</code>`],
    ["Last seen", entry && format.time(entry.last_time)],
    ["Event", entry?.events.join(", ")],
  ];
  return html`<${Card} title="Who would get it">
    <div class="stack tight">
      <${Facts} items=${facts} />
      <${Loaded} poll=${poll}>
        ${({ queues, subscribers, refusal }) => html`
          ${refusal && html`<${Notice} tone="warn">${refusal}<//>`}
          ${
            queues.length + subscribers.length
              ? html`<ul>${[...queues, ...subscribers].slice(0, 50).map(taker)}</ul>`
              : html`<p class="muted">No queue or subscriber takes this topic now.</p>`
          }
        `}
      <//>
    </div>
  <//>`;
}

const EVENT_FIELDS = [
  { key: "topic", label: "Topic or pattern", code: true, required: true, wide: true },
  { key: "description", label: "Description", blank: "", wide: true },
  {
    key: "terms",
    label: "Business terms",
    kind: "lines",
    hint: "More words to find it by, one on each line.",
  },
  { key: "example", label: "Example", kind: "area" },
];

function editEvent(event) {
  openForm(event ? `Edit ${event.name}` : "Declare an event", {
    fields: event
      ? EVENT_FIELDS
      : [{ key: "name", label: "Name", required: true, wide: true }, ...EVENT_FIELDS],
    settings: event,
    submit: "Save",
    async onSubmit(_, { name, ...changed }) {
      await (event
        ? api("PATCH", path`events/${event.name}`, changed)
        : create("events", name, changed));
      return "Saved.";
    },
  });
}

function deleteEvent({ name }) {
  confirm(
    `Delete ${name}?`,
    "Only its entry in the catalogue goes. No message is affected.",
    "Delete",
    async () => {
      await api("DELETE", path`events/${name}`);
      return `Deleted ${name}.`;
    },
  );
}

function Events({ events }) {
  const columns = [
    ["Event", (each) => html`${each.name}<span class="muted">${each.description}</span>`, "name"],
    [
      "Topic",
      (each) =>
        html`<a class="code" href=${link(["topics"], { match: each.topic })}>${each.topic}</a>`,
    ],
    ["Terms", (each) => html`<${Patterns} list=${each.terms} />`],
    ["Messages", (each) => format.count(each.count), "number"],
    mayChange() && [
      "",
      (each) => html`
      <${Button} kind="small" onClick=${() => editEvent(each)}>Edit<//>
      <${Button} kind="small danger" onClick=${() => deleteEvent(each)}>Delete<//>
    `,
      "actions",
    ],
  ];
  return html`<${Card} flush title="Declared events"><${Table} label="Events" columns=${columns}
    rows=${events} /><//>`;
}

export function Topics({ query }) {
  const poll = usePoll("catalogue", { search: query.search, limit: TOPICS_MAX }, EVERY_MS);
  const entry = poll.data?.topics.find((each) => each.topic === query.topic);
  const actions =
    mayChange() && html`<${Button} icon="plus" onClick=${() => editEvent()}>Declare an event<//>`;
  return html`<${Page} title="Topics" about="The catalogue of what is published, and who takes it."
    actions=${actions}>
    <div class="columns leaning">
      <${Card} actions=${html`<${Search} label="Search topics and business terms" />`}>
        <${Loaded} poll=${poll}>${(catalogue) => html`<${Tree} search=${poll.asked}
          catalogue=${catalogue} query=${query} />`}<//>
      <//>
      <div class="stack beside">
        ${query.topic && html`<${Chosen} topic=${query.topic} entry=${entry} />`}
        <${Matcher} query=${query} />
      </div>
    </div>
    ${poll.data?.events.length > 0 && html`<${Events} events=${poll.data.events} />`}
  <//>`;
}
