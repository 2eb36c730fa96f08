// What surrounds every page: the navigation, who is logged in, and whether the node answers.

import { session } from "../api.js";
import * as format from "../format.js";
import { Clients } from "../pages/clients.js";
import { Exchanges } from "../pages/exchanges.js";
import { Mesh } from "../pages/mesh.js";
import { Queues } from "../pages/queues.js";
import { Replay } from "../pages/replay.js";
import { Rules } from "../pages/rules.js";
import { Tenants } from "../pages/tenants.js";
import { Topics } from "../pages/topics.js";
import { Trace } from "../pages/trace.js";
import { TryMe } from "../pages/try-me.js";
import { Users } from "../pages/users.js";
import { link, route } from "../router.js";
import { classes, html, useEffect, useErrorBoundary, useRef, useState } from "../ui.js";
import { Button, Empty, Failure, Page } from "./basics.js";
import { Overlays } from "./dialogs.js";
import { Icon } from "./icons.js";
import { logOut } from "./login.js";
import { SiteBanner } from "./site-banner.js";

// A page's link goes to the first of its `places`. The other places show the same page.
const PAGES = [
  { label: "Mesh", icon: "mesh", View: Mesh, places: ["mesh"] },
  { label: "Try Me", icon: "send", View: TryMe, places: ["try-me"], needsNoRole: true },
  {
    label: "Queues",
    icon: "queue",
    View: Queues,
    places: ["queues", "topic-endpoints"],
    heading: "Messages",
  },
  { label: "Exchanges", icon: "exchange", View: Exchanges, places: ["exchanges"] },
  { label: "Replay", icon: "replay", View: Replay, places: ["replay"] },
  { label: "Trace", icon: "trace", View: Trace, places: ["trace"] },
  { label: "Topics", icon: "topics", View: Topics, places: ["topics"], heading: "Events" },
  { label: "Rules", icon: "rules", View: Rules, places: ["rules", "topic-templates", "receivers"] },
  { label: "Clients", icon: "clients", View: Clients, places: ["clients"], heading: "Access" },
  { label: "Users", icon: "users", View: Users, places: ["users", "profiles"] },
  { label: "Tenants", icon: "tenants", View: Tenants, places: ["tenants"] },
];

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";

function switchTheme() {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const wanted = (root.dataset.theme || usual) === "dark" ? "light" : "dark";
  root.dataset.theme = wanted === usual ? "" : wanted;
  localStorage.setItem("theme", root.dataset.theme);
}

const NotFound = () => html`<${Page} title="Not found">
  <${Empty} icon="search" title="There is no such page">Choose one from the menu.<//>
<//>`;

function Guarded({ children }) {
  const [error] = useErrorBoundary((fault) => console.error(fault));
  const failure = { message: "This page met an error.", remedy: String(error) };
  return error ? html`<${Failure} error=${failure} />` : children;
}

function Account() {
  const { login, hasCookie } = session.use();
  const role = login.operator ? "operator" : login.role === "none" ? "client" : login.role;
  return html`<div class="account">
    <div>
      <strong>${login.user ?? "No login"}</strong>
      <span class="muted">${login.tenant} · ${role}</span>
    </div>
    <${Button} kind="quiet" icon="theme" aria-label="Switch theme" title="Switch theme"
      onClick=${switchTheme} />
    ${
      hasCookie
        ? html`<${Button} kind="quiet" icon="leave" aria-label="Log out" title="Log out"
          onClick=${logOut} />`
        : html`<${Button} kind="quiet" icon="users" aria-label="Log in" title="Log in"
          onClick=${() => session.set({ needsLogin: true })} />`
    }
  </div>`;
}

export function Shell() {
  const { login, lostAt } = session.use();
  const { levels, query } = route.use();
  const [isMenuOpen, setMenuOpen] = useState(false);
  const main = useRef();
  const pages = PAGES.filter((each) => each.needsNoRole || login.role !== "none");
  const page = levels.length ? pages.find((each) => each.places.includes(levels[0])) : pages[0];
  const place = JSON.stringify(levels.slice(0, 2));
  useEffect(() => {
    setMenuOpen(false);
    if (document.activeElement === document.body || document.activeElement.closest("header")) {
      main.current.focus({ preventScroll: true });
    }
    scrollTo(0, 0);
  }, [place]);
  return html`<div class="shell">
    <header class=${classes("side", isMenuOpen && "open")}>
      <button class="skip button" onClick=${() => main.current.focus()}>Skip to the page</button>
      <div class="brand">
        <img src="/console/icon.svg" alt="" />MeshMQ
        <${Button} kind="quiet menu" icon="menu" aria-label="Menu" aria-expanded=${isMenuOpen}
          onClick=${() => setMenuOpen(!isMenuOpen)} />
      </div>
      <nav aria-label="Pages">
        ${pages.map(
          (each) => html`
            ${each.heading && html`<span class="heading">${each.heading}</span>`}
            <a href=${link([each.places[0]])} aria-current=${each === page ? "page" : null}>
              <${Icon} name=${each.icon} />${each.label}
            </a>
          `,
        )}
      </nav>
      <${Account} />
    </header>
    <main ref=${main} tabindex="-1">
      ${
        lostAt &&
        html`<div class="lost" role="alert">
        <${Icon} name="alert" />
        Connection lost at ${format.clock(lostAt)}. Nothing here is live. Trying again…
      </div>`
      }
      ${login.role !== "none" && !lostAt && html`<${SiteBanner} />`}
      <div class=${classes("page stack", lostAt && "stale")}>
        <${Guarded} key=${place}><${page?.View ?? NotFound} levels=${levels} query=${query} /><//>
      </div>
    </main>
    <${Overlays} />
  </div>`;
}
