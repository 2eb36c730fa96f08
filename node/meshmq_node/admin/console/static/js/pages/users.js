// The Users page: users, the profiles that they share, and their rights.

import { api, mayChange, path } from "../api.js";
import { Badge, Button, Empty, Patterns, Table } from "../parts/basics.js";
import {
  Described,
  editColumn,
  ListPage,
  nounsOf,
  openDelete,
  openEdit,
  openNew,
} from "../parts/collections.js";
import { DESCRIPTION, LOCAL } from "../parts/common-fields.js";
import { confirm } from "../parts/dialogs.js";
import { usePages } from "../polling.js";
import { html } from "../ui.js";

const ROLES = [
  ["none", "Client only"],
  ["viewer", "Viewer"],
  ["admin", "Administrator"],
];
const patterns = {
  kind: "lines",
  wide: false,
  placeholder: "orders/>",
  when: (draft) => !draft.profile,
};
const RIGHTS = [
  { key: "publish", label: "May publish to", hint: "One pattern on each line.", ...patterns },
  {
    key: "subscribe",
    label: "May subscribe to",
    hint: "A leading ! makes an exception.",
    ...patterns,
  },
  {
    key: "exchanges",
    label: "May use exchanges",
    hint: "To publish to them, and to bind from them.",
    ...patterns,
    placeholder: "orders",
  },
  {
    key: "declare",
    label: "May declare",
    hint: "Queues and exchanges that its clients may make, bind and delete.",
    ...patterns,
    placeholder: "amq.gen-*",
  },
];
const right = (label, key) => [
  label,
  (each) =>
    each.profile && key !== "queues"
      ? html`<span class="muted">As ${each.profile}</span>`
      : html`<${Patterns} list=${each[key]} none="None" most=${3} />`,
];

function openRetire({ name }) {
  const text = "Connections and sessions that logged in with it will end at once.";
  confirm(`Retire the old password of ${name}?`, text, "Retire password", async () => {
    await api("DELETE", path`users/${name}/old-password`);
    return `Retired the old password of ${name}.`;
  });
}

function Standing({ user }) {
  const { role, enabled, has_password: hasPassword, has_old_password: hasOld } = user;
  return html`<span class="chips">
    <${Badge} tone=${role !== "none" && "info"}>${ROLES.find(([each]) => each === role)[1]}<//>
    ${!enabled && html`<${Badge} tone="bad">Disabled<//>`}
    ${!hasPassword && html`<${Badge} tone="warn">No password<//>`}
    ${hasOld && html`<${Badge} tone="warn">Has an old password<//>`}
    ${
      hasOld &&
      mayChange() &&
      html`<${Button} kind="small" onClick=${() => openRetire(user)}>Retire it<//>`
    }
  </span>`;
}

const KINDS = {
  users: {
    noun: "user",
    advice:
      "Give each application and each person a user of their own, with only the topics and queues that they need.",
    warning: "Its connections and sessions will end at once.",
    columns: [
      ["Role", (each) => html`<${Standing} user=${each} />`],
      right("Publishes to", "publish"),
      right("Subscribes to", "subscribe"),
      right("Queues", "queues"),
    ],
    fields: [
      DESCRIPTION,
      {
        key: "password",
        label: "Password",
        kind: "password",
        autocomplete: "new-password",
        hint: "Empty leaves it as it is.",
      },
      {
        key: "keep_old_password",
        label: "Keep the old one working",
        kind: "check",
        hint: "Its clients stay connected, and can move to the new one before you retire it.",
        when: (draft) => Boolean(draft.password),
      },
      {
        key: "old_password",
        label: "Old password",
        kind: "password",
        autocomplete: "new-password",
        hint: "One more that works, until you retire it. Empty leaves it as it is.",
        when: (draft) => !draft.keep_old_password,
      },
      { key: "role", label: "Role", options: ROLES, hint: "What it may do in this console." },
      ...RIGHTS,
      { key: "queues", label: "May use queues", kind: "lines", wide: false, placeholder: "orders" },
      {
        key: "profile",
        label: "Profile",
        hint: "Its lists then apply in place of the user's own, except for queues.",
        codes: ["profile-not-found"],
      },
      { key: "enabled", label: "Enabled", kind: "check", initial: true },
      LOCAL,
    ],
  },
  profiles: {
    noun: "profile",
    advice:
      "A profile is a set of rights that many users share. Create one, and name it in each user.",
    columns: [right("Publishes to", "publish"), right("Subscribes to", "subscribe")],
    fields: [DESCRIPTION, ...RIGHTS, LOCAL],
  },
};

function forNew(field) {
  if (field.key.endsWith("old_password")) return [];
  return field.key === "password" ? { ...field, hint: "Empty for a certificate or a token." } : field;
}

export function Users({ levels: [place], query: { search } }) {
  const { noun, advice, warning, columns, fields } = KINDS[place];
  const pages = usePages(place, { search }, 5000);
  const isUsed = (key) => pages.data?.[place]?.some((each) => each[key]?.length);
  const all = [
    ["Name", (each) => html`<${Described} ...${each} />`, "name"],
    ...columns,
    isUsed("exchanges") && right("Exchanges", "exchanges"),
    isUsed("declare") && right("Declares", "declare"),
    isUsed("restrictions") && [
      "Restrictions",
      (each) => each.restrictions.map((text) => html`<div>${text}</div>`),
    ],
    editColumn(
      (each) => openEdit(place, each, fields),
      (each) => openDelete(place, each.name, { noun, text: warning }),
    ),
  ];
  const empty = html`<${Empty} icon="users"
    title=${search ? `No ${noun} matches` : `No ${noun}s yet`}>${advice}<//>`;
  return html`<${ListPage} title="Users" about="Who may log in to this tenant, and what they may do."
    nouns=${nounsOf(KINDS)} place=${place} poll=${pages}
    onNew=${() => openNew(`New ${noun}`, place, fields.flatMap(forNew))}>
    ${(page) => html`<${Table} label="The ${noun}s" columns=${all} rows=${page[place]} empty=${empty} />`}
  <//>`;
}
