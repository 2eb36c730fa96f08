// How each half of Try Me logs in.

import { authorization, get, session } from "../api.js";
import { Badge, Button } from "../parts/basics.js";
import { Form } from "../parts/forms.js";
import { CREDENTIALS } from "../parts/login.js";
import { html, Store } from "../ui.js";

// The last credentials that worked, which the other half offers too. They are kept in memory only.
const credentials = new Store({ user: "", password: "" });

export function Connect({ store }) {
  const last = credentials.use();
  const { user: own, tenant } = session.state.login;
  async function connect({ user, password }) {
    const name = user.includes("@") ? user : `${user}@${tenant}`;
    const headers = user || password ? { Authorization: authorization(name, password) } : {};
    const login = await get("whoami", {}, { headers });
    credentials.set({ user, password });
    store.set({ login: { user: login.user, headers } });
  }
  const fields = [
    {
      ...CREDENTIALS[0],
      autocomplete: "off",
      placeholder: own ?? "None needed",
      hint: "Empty for your own login.",
    },
    { ...CREDENTIALS[1], autocomplete: "new-password" },
  ];
  return html`<${Form} key=${JSON.stringify(last)} inline fields=${fields} settings=${last}
    submit="Connect" onSubmit=${connect} />`;
}

export function Status({ login, isRetrying, onDisconnect }) {
  const isLost = session.use().lostAt || isRetrying;
  if (!login) return html`<${Badge}>Not connected<//>`;
  return html`<div class="row">
    ${
      isLost
        ? html`<${Badge} tone="warn">Reconnecting<//>`
        : html`<${Badge} tone="good"><span
          class="clip">Connected${login.user && ` as ${login.user.slice(0, 24)}`}</span><//>`
    }
    <${Button} kind="small" onClick=${onDisconnect}>Disconnect<//>
  </div>`;
}
