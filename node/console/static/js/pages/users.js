// The Users page: users, the profiles that they share, and their rights.

import { api, create, mayChange, path } from "../api.js";
import {
  Badge,
  Button,
  Card,
  Empty,
  Loaded,
  Page,
  Pager,
  Patterns,
  Search,
  Table,
  Tabs,
} from "../parts/basics.js";
import { confirm, openForm } from "../parts/dialogs.js";
import { usePages } from "../polling.js";
import { link } from "../router.js";
import { html } from "../ui.js";

const ROLES = [
  ["none", "Client only"],
  ["viewer", "Viewer"],
  ["admin", "Administrator"],
];
const DESCRIPTION = { key: "description", label: "Description", blank: "", wide: true };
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
];
const right = (label, key) => [
  label,
  (each) =>
    each.profile && key !== "queues"
      ? html`<span class="muted">As ${each.profile}</span>`
      : html`<${Patterns} list=${each[key]} none="None" most=${3} />`,
];

function Standing({ user: { role, enabled, has_password: hasPassword } }) {
  return html`<span class="chips">
    <${Badge} tone=${role !== "none" && "info"}>${ROLES.find(([each]) => each === role)[1]}<//>
    ${!enabled && html`<${Badge} tone="bad">Disabled<//>`}
    ${!hasPassword && html`<${Badge} tone="warn">No password<//>`}
  </span>`;
}

const KINDS = {
  users: {
    label: "Users",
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
      { key: "role", label: "Role", options: ROLES, hint: "What it may do in this console." },
      ...RIGHTS,
      { key: "queues", label: "May use queues", kind: "lines", wide: false, placeholder: "orders" },
      {
        key: "profile",
        label: "Profile",
        hint: "Its topics then apply in place of the user's own.",
        codes: ["profile-not-found"],
      },
      { key: "enabled", label: "Enabled", kind: "check", initial: true },
    ],
  },
  profiles: {
    label: "Profiles",
    noun: "profile",
    advice:
      "A profile is a set of topics that many users share. Create one, and name it in each user.",
    warning: "This cannot be undone.",
    columns: [right("Publishes to", "publish"), right("Subscribes to", "subscribe")],
    fields: [DESCRIPTION, ...RIGHTS],
  },
};

function edit(place, one) {
  const { noun, fields } = KINDS[place];
  openForm(one ? `Edit ${one.name}` : `New ${noun}`, {
    fields: one
      ? fields
      : [
          { key: "name", label: "Name", required: true, wide: true },
          ...fields.map((each) =>
            each.key === "password"
              ? { ...each, hint: "Empty for a certificate or a token." }
              : each,
          ),
        ],
    settings: one,
    submit: one ? "Save" : "Create",
    async onSubmit(_, { name, ...changed }) {
      await (one
        ? api("PATCH", `${place}/${path`${one.name}`}`, changed)
        : create(place, name, changed));
      return `Saved ${name ?? one.name}.`;
    },
  });
}

function remove(place, { name }) {
  confirm(`Delete ${name}?`, KINDS[place].warning, `Delete ${KINDS[place].noun}`, async () => {
    await api("DELETE", `${place}/${path`${name}`}`);
    return `Deleted ${name}.`;
  });
}

export function Users({ levels: [place], query: { search } }) {
  const { label, noun, advice, columns } = KINDS[place];
  const pages = usePages(place, { search }, 5000);
  const all = [
    ["Name", (each) => html`${each.name}<span class="muted">${each.description}</span>`, "name"],
    ...columns,
    mayChange() && [
      "",
      (each) => html`
      <${Button} kind="small" onClick=${() => edit(place, each)}>Edit<//>
      <${Button} kind="small danger" onClick=${() => remove(place, each)}>Delete<//>
    `,
      "actions",
    ],
  ];
  const empty = html`<${Empty} icon="users"
    title=${search ? `No ${noun} matches` : `No ${noun}s yet`}>${advice}<//>`;
  const actions =
    mayChange() &&
    html`<${Button} kind="primary" icon="plus" onClick=${() => edit(place)}>New ${noun}<//>`;
  return html`<${Page} title="Users" about="Who may log in to this tenant, and what they may do."
    actions=${actions}>
    <${Tabs} current=${label}
      tabs=${Object.entries(KINDS).map(([each, kind]) => [kind.label, link([each])])} />
    <${Card} flush actions=${html`<${Search} label="Search ${noun}s" />`}>
      <${Loaded} poll=${pages}>${(data) => html`<${Table} label=${label} columns=${all}
        rows=${data[place]} empty=${empty} />`}<//>
      <${Pager} pages=${pages} />
    <//>
  <//>`;
}
