// What the API's collections of named things share: a searchable list, and dialogs to change one.

import { change, create, get, mayChange, targetOf } from "../api.js";
import * as format from "../format.js";
import { link } from "../router.js";
import { html } from "../ui.js";
import { Button, Card, Loaded, Notice, Page, Pager, Search, Tabs } from "./basics.js";
import { NAME } from "./common-fields.js";
import { openForm, withLatest } from "./dialogs.js";

/** `nouns` has the noun of each collection on the page's tabs, and `place` is the one shown. */
export function ListPage({ title, about, nouns, place, poll, onNew, children }) {
  const labelOf = (each) => format.words(`${nouns[each]}s`);
  const tabs = Object.keys(nouns).map((each) => [labelOf(each), link([each])]);
  const actions =
    mayChange() && html`<${Button} kind="primary" icon="plus" onClick=${onNew}>New ${nouns[place]}<//>`;
  return html`<${Page} title=${title} about=${about} actions=${actions}>
    ${tabs.length > 1 && html`<${Tabs} current=${labelOf(place)} tabs=${tabs} />`}
    <${Card} flush actions=${html`<${Search} label="Search ${nouns[place]}s" />`}>
      <${Loaded} poll=${poll}>${children}<//>
      <${Pager} pages=${poll} />
    <//>
  <//>`;
}

export const nounsOf = (kinds) =>
  Object.fromEntries(Object.entries(kinds).map(([place, { noun }]) => [place, noun]));

export const Described = ({ name, description }) =>
  html`${name}<span class="muted">${description}</span>`;

/** A table's column of Edit and Delete buttons, if the user may make changes. */
export const editColumn = (edit, remove) =>
  mayChange() && [
    "",
    (row) => html`
      <${Button} kind="small" onClick=${() => edit(row)}>Edit<//>
      <${Button} kind="small danger" onClick=${() => remove(row)}>Delete<//>
    `,
    "actions",
  ];

export function saved(text, { pending_sites: pending = [] }) {
  return pending.length ? `${text} Not yet in effect at ${pending.join(", ")}.` : text;
}

export function openNew(title, place, fields, onCreated) {
  openForm(title, {
    fields: [NAME, ...fields],
    submit: "Create",
    async onSubmit(_, { name, ...settings }) {
      const answer = await create(place, name, settings);
      onCreated?.(name);
      return saved(`Created ${name}.`, answer);
    },
  });
}

// These have messages that a change of settings, or a deletion, can destroy.
const QUEUES = ["queues", "topic-endpoints"];
const HOLDERS = [...QUEUES, "rules", "tenants"];
const NEEDED_BY_NOTHING = ["rules", "events"];

export function openEdit(place, { name }, fields) {
  const [title, target] = [`Edit ${name}`, targetOf(place, name)];
  async function onSubmit(_, changed, { base, discard }) {
    const query = QUEUES.includes(place) ? { discard } : {};
    return saved(`Saved ${name}.`, await change("PATCH", target, base, changed, query));
  }
  const open = (settings) => openForm(title, { fields, settings, submit: "Save", onSubmit });
  withLatest(title, () => get(target), open);
}

function Dependents({ groups }) {
  const blocking = groups.filter((each) => each.blocks);
  return html`<${Notice} tone=${blocking.length ? "bad" : "warn"}>
    ${(blocking.length ? blocking : groups).map(({ message }) => html`<p>${message}</p>`)}
  <//>`;
}

/**
 * `text` says what else happens. For an object that holds messages, `countLoss(object)` resolves to
 * their `count`, and to a function `text(count)` that is used instead of `text`.
 */
export function openDelete(place, name, { noun, text = "", countLoss, onDeleted }) {
  const [title, target] = [`Delete ${name}?`, targetOf(place, name)];
  async function load() {
    const [object, { dependents }] = await Promise.all([
      get(target),
      NEEDED_BY_NOTHING.includes(place) ? { dependents: [] } : get(`${target}/dependents`),
    ]);
    return { object, dependents, loss: (await countLoss?.(object)) ?? { text: () => text } };
  }
  async function onSubmit(_, __, { base, discard }) {
    await change("DELETE", target, base, undefined, HOLDERS.includes(place) ? { discard } : {});
    onDeleted?.();
    return `Deleted ${name}.`;
  }
  withLatest(title, load, ({ object, dependents, loss }) =>
    openForm(title, {
      settings: object,
      discard: loss.count,
      stake: (count) => `${loss.text(count)} This cannot be undone.`,
      children: () => dependents.length > 0 && html`<${Dependents} groups=${dependents} />`,
      blocked: dependents.some((each) => each.blocks),
      submit: `Delete ${noun}`,
      danger: true,
      onSubmit,
    }),
  );
}
