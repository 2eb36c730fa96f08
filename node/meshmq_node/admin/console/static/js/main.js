// Starts the console, and keeps checking that the login is valid and that the node answers.

import { get, isRefusal, send, session } from "./api.js";
import { isLoggedOut, Login, showLoggedOut } from "./parts/login.js";
import { Shell } from "./parts/shell.js";
import { refresh } from "./polling.js";
import { html, render, sleep } from "./ui.js";

const HEARTBEAT_MS = 1500;
const PATIENCE = { timeoutMs: 4000 };

async function look() {
  if (!session.state.login) {
    const found = await (await send("GET", "/session", PATIENCE)).json();
    const { needs_login: needsLogin, active: hasCookie, logout_cookie: markName, elsewhere } = found;
    session.set({ needsLogin, hasCookie, markName, elsewhere, lostAt: null });
    if (needsLogin) return;
  }
  const { login: before, lostAt } = session.state;
  const login = await get("whoami", {}, PATIENCE);
  // Another tab may have logged in as someone else.
  if (before && (before.user !== login.user || before.tenant !== login.tenant)) location.reload();
  if (lostAt || JSON.stringify(login) !== JSON.stringify(before))
    session.set({ login, lostAt: null });
  if (lostAt) refresh();
}

async function watch() {
  while (!session.state.needsLogin) {
    if (isLoggedOut()) {
      showLoggedOut(); // The user logged out in another tab.
      break;
    }
    try {
      await look();
    } catch (error) {
      // A reload clears the last user's data from the page, and ends its streams.
      if (error.status === 401 && session.state.login) return location.reload();
      if (isRefusal(error)) session.set({ needsLogin: true });
      else session.set({ lostAt: session.state.lostAt ?? Date.now() });
    }
    await sleep(HEARTBEAT_MS);
  }
  while (isLoggedOut()) {
    // A DELETE could race with a new login and end it. This GET ends the session only if the
    // logout cookie is still set.
    await send("GET", "/session", PATIENCE).catch(() => {});
    await sleep(HEARTBEAT_MS);
  }
}

function App() {
  const { login, needsLogin, lostAt } = session.use();
  if (needsLogin) return html`<${Login} />`;
  if (login) return html`<${Shell} />`;
  return html`<main class="gate">
    <p role="status">${lostAt ? "The node does not answer. Trying again…" : "Loading…"}</p>
  </main>`;
}

render(html`<${App} />`, document.getElementById("app"));
watch();
