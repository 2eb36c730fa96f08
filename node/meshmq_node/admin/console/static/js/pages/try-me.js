import { Page } from "../parts/basics.js";
import { html } from "../ui.js";
import { Publisher } from "./try-publisher.js";
import { Subscriber } from "./try-subscriber.js";

export function TryMe() {
  return html`<${Page} title="Try Me" about="Publish and receive real messages, from this page.">
    <div class="columns"><${Publisher} /><${Subscriber} /></div>
  <//>`;
}
