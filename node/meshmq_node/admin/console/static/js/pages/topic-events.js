// The events that are declared in the catalogue.

import * as format from "../format.js";
import { Card, Patterns, Table } from "../parts/basics.js";
import { Described, editColumn, openDelete, openEdit, openNew } from "../parts/collections.js";
import { DESCRIPTION, LOCAL } from "../parts/common-fields.js";
import { link } from "../router.js";
import { html } from "../ui.js";

const FIELDS = [
  { key: "topic", label: "Topic or pattern", code: true, required: true, wide: true },
  DESCRIPTION,
  {
    key: "terms",
    label: "Business terms",
    kind: "lines",
    hint: "More words to find it by, one on each line.",
  },
  { key: "example", label: "Example", kind: "area" },
  LOCAL,
];
const LOSS = { noun: "event", text: "Only its entry in the catalogue goes, and no message." };

export const declareEvent = () => openNew("Declare an event", "events", FIELDS);

export function Events({ events }) {
  const columns = [
    ["Event", (each) => html`<${Described} ...${each} />`, "name"],
    [
      "Topic",
      (each) =>
        html`<a class="code" href=${link(["topics"], { match: each.topic })}>${each.topic}</a>`,
    ],
    ["Terms", (each) => html`<${Patterns} list=${each.terms} />`],
    ["Messages", (each) => format.count(each.count), "number"],
    editColumn(
      (each) => openEdit("events", each, FIELDS),
      (each) => openDelete("events", each.name, LOSS),
    ),
  ];
  return html`<${Card} flush title="Declared events">
    <${Table} label="Events" columns=${columns} rows=${events} />
  <//>`;
}
