// What the API's collections of named things share: a searchable list, and dialogs to change one.

import { api, create, mayChange, targetOf } from "../api.js";
import * as format from "../format.js";
import { link } from "../router.js";
import { html } from "../ui.js";
import { Button, Card, Loaded, Page, Pager, Search, Tabs } from "./basics.js";
import { NAME } from "./common-fields.js";
import { confirm, openForm } from "./dialogs.js";

/** `nouns` has the noun of each collection on the page's tabs, and `place` is the one shown. */
export function ListPage({ title, about, nouns, place, poll, onNew, children }) {
  const labelOf = (each) => format.words(`${nouns[each]}s`);
  const actions =
    mayChange() && html`<${Button} kind="primary" icon="plus" onClick=${onNew}>New ${nouns[place]}<//>`;
  return html`<${Page} title=${title} about=${about} actions=${actions}>
    <${Tabs} current=${labelOf(place)}
      tabs=${Object.keys(nouns).map((each) => [labelOf(each), link([each])])} />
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

/** A table's last column, for whoever may change its rows. */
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

/** Only what was edited is sent, so what someone else has changed meanwhile stays. */
export function openEdit(place, one, fields) {
  openForm(`Edit ${one.name}`, {
    fields,
    settings: one,
    submit: "Save",
    onSubmit: async (_, changed) =>
      saved(`Saved ${one.name}.`, await api("PATCH", targetOf(place, one.name), changed)),
  });
}

export function openDelete(place, name, { noun, text, query, onDeleted }) {
  confirm(`Delete ${name}?`, `${text} This cannot be undone.`, `Delete ${noun}`, async () => {
    await api("DELETE", targetOf(place, name), undefined, { query });
    onDeleted?.();
    return `Deleted ${name}.`;
  });
}
