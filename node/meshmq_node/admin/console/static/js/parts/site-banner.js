// Says on every page that the site is retiring, or is isolated until the operator resumes it.

import { api, isOperator } from "../api.js";
import { usePoll } from "../polling.js";
import { html } from "../ui.js";
import { Button } from "./basics.js";
import { confirm } from "./dialogs.js";
import { Icon } from "./icons.js";

const EVERY_MS = 5000;

function resume(name) {
  const text = `It will take this site's messages from the other sites, and post to real receivers.
    Do not resume a copy that was restored for a test.`;
  confirm(`Resume ${name}?`, text, "Resume", async () => {
    await api("POST", "site/resume");
    return `Resumed ${name}.`;
  });
}

const Retiring = ({ site }) => html`<div class="lost" role="status">
  <${Icon} name="alert" />
  This site is ${site.stage}, and refuses publishers. Consumers can still empty its queues.
</div>`;

function Isolated({ site }) {
  return html`<div class="lost" role="status">
    <${Icon} name="alert" />
    This site was restored from a backup. It links to no site and posts to no receiver until it is resumed.
    ${isOperator() && html`<${Button} onClick=${() => resume(site.name)}>Resume site<//>`}
  </div>`;
}

export function SiteBanner() {
  const site = usePoll("site", {}, EVERY_MS).data;
  if (!site) return null;
  return html`
    ${site.isolated && html`<${Isolated} site=${site} />`}
    ${site.stage !== "active" && html`<${Retiring} site=${site} />`}
  `;
}
