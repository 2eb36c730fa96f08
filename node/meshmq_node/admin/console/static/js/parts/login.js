import { authorization, endRequests, send, session, tenantInUrl } from "../api.js";
import { html } from "../ui.js";
import { Notice } from "./basics.js";
import { Form } from "./forms.js";

const LOGOUT_MS_MAX = 2000;
const MARK_S = 400 * 86_400; // The longest that browsers keep a cookie. A token may last long.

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
  history.replaceState(null, "", `/${queryFor(login.tenant)}${location.hash}`);
  location.reload();
}

/**
 * Only a node can remove the session's cookie. So a second cookie marks it as ended, which every
 * tab sees at once, and which makes the next node that answers remove both.
 */
export async function logOut() {
  document.cookie = `${session.state.markName}=1; Path=/; Max-Age=${MARK_S}; SameSite=Strict`;
  try {
    if (!session.state.lostAt) {
      await send("DELETE", "/session", { timeoutMs: LOGOUT_MS_MAX });
      return location.reload();
    }
  } catch {
    // The logout cookie ends the session anyway, once a node answers.
  }
  showLoggedOut();
}

export const isLoggedOut = () => document.cookie.split("; ").includes(`${session.state.markName}=1`);

/** Shows the login form without a reload, since the node may be down and unable to serve one. */
export function showLoggedOut() {
  endRequests();
  session.set({ login: null, needsLogin: true });
}

const queryFor = (tenant) => (tenant === "default" ? "" : `?${new URLSearchParams({ tenant })}`);

function Elsewhere({ user, tenant }) {
  return html`<${Notice}>
    This link is to another tenant. You are still logged in to ${tenant}, as ${user}, until you log in
    here. <a href="/${queryFor(tenant)}">Go back to ${tenant}</a>
  <//>`;
}

export function Login() {
  const { elsewhere } = session.state;
  const goBack = session.state.login && (() => location.reload());
  return html`<main class="gate">
    <div class="card card-body stack">
      <div class="brand"><img src="/console/icon.svg" alt="" />MeshMQ</div>
      <h1>Log in</h1>
      ${elsewhere && html`<${Elsewhere} ...${elsewhere} />`}
      <p class="muted">
        The operator is <code>admin</code>, with the node's <code>MESHMQ_ADMIN_PASSWORD</code>.
      </p>
      <${Form} fields=${FIELDS} submit="Log in" onSubmit=${logIn} onCancel=${goBack} />
    </div>
  </main>`;
}
