// The catalogue's topics, as a tree of their levels.

import * as format from "../format.js";
import { Button, Empty, Notice } from "../parts/basics.js";
import { link } from "../router.js";
import { classes, html, useMemo, useState } from "../ui.js";

const LINES_AT_FIRST = 40; // Branches start open until about this many lines show.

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
  // This is decided once, so that a growing branch does not close while it is being read.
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

export function Tree({ catalogue, query, search }) {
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
      <${Notice}>These are the ${format.count(catalogue.topics.length)} busiest. Search to find others.<//>`}
    <div class="tree"><${Branches} key=${search} branch=${root} query=${query}
      room=${LINES_AT_FIRST} /></div>
  `;
}
