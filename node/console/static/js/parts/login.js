import { authorization, send, session, tenantInUrl } from "../api.js";
import { html } from "../ui.js";
import { Form } from "./forms.js";

export const CREDENTIALS = [
  { key: "user", label: "User name", blank: "", autocomplete: "username" },
  {
    key: "password",
    label: "Password",
    kind: "password",
    blank: "",
    autocomplete: "current-password",
    codes: ["login-failed"],
  },
];

const FIELDS = [
  ...CREDENTIALS.map((field) => ({ ...field, wide: true })),
  {
    key: "tenant",
    label: "Tenant",
    initial: tenantInUrl,
    placeholder: "default",
    wide: true,
    codes: ["invalid-tenant-name"],
  },
];

async function logIn({ user, password, tenant }) {
  const headers = { Authorization: authorization(user, password) };
  const login = await (await send("POST", "/session", { headers, query: { tenant } })).json();
  const search =
    login.tenant === "default" ? "" : `?${new URLSearchParams({ tenant: login.tenant })}`;
  history.replaceState(null, "", `/${search}${location.hash}`);
  location.reload();
}

export async function logOut() {
  await send("DELETE", "/session");
  location.reload();
}

export function Login() {
  const goBack = session.state.login && (() => location.reload());
  return html`<main class="gate">
    <div class="card card-body stack">
      <div class="brand"><img src="/console/icon.svg" alt="" />MeshMQ</div>
      <h1>Log in</h1>
      <p class="muted">
        The operator is <code>admin</code>, with the node's <code>MESHMQ_ADMIN_PASSWORD</code>.
      </p>
      <${Form} fields=${FIELDS} submit="Log in" onSubmit=${logIn} onCancel=${goBack} />
    </div>
  </main>`;
}
