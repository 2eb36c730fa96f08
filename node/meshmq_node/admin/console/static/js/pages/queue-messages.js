// A queue's Messages tab.

import { api, get, mayChange, path } from "../api.js";
import * as format from "../format.js";
import { Button, Empty } from "../parts/basics.js";
import { confirm, openForm } from "../parts/dialogs.js";
import { Browser } from "../parts/messages.js";
import { link, setQuery } from "../router.js";
import { html } from "../ui.js";
import { moveAll, TO_QUEUE } from "./backlog-move.js";
import { isReadOnly } from "./queue-settings.js";

const STATES = ["ready", "in-flight", "scheduled", "retrying", "blocked"];
const targetOf = (queue, message) => path`queues/${queue.name}/messages/${message.ref}`;

function remove(queue, message) {
  const origin = message.dead_letter?.queue ? ` and from ${message.dead_letter.queue}` : "";
  const text = `Message ${message.id}, on ${message.topic}${origin}, will be deleted. This cannot be undone.`;
  confirm("Delete this message?", text, "Delete", async () => {
    await api("DELETE", targetOf(queue, message));
    return "Deleted the message.";
  });
}

function move(queue, message) {
  openForm("Move this message", {
    fields: [TO_QUEUE, { key: "isCopy", label: "Keep a copy here", kind: "check" }],
    submit: "Move",
    async onSubmit({ to, isCopy }) {
      await api("POST", `${targetOf(queue, message)}/${isCopy ? "copy" : "move"}`, { to });
      return `${isCopy ? "Copied" : "Moved"} the message to ${to}.`;
    },
  });
}

function sendBack(queue, message) {
  openForm("Send this message back?", {
    text: `It will go to the end of ${message.dead_letter.queue}, with no failures counted.`,
    submit: "Send back",
    onSubmit: async () =>
      `Sent it back to ${(await api("POST", `${targetOf(queue, message)}/send-back`)).to}.`,
  });
}

function sendAllBack(queue) {
  openForm("Send every dead letter back?", {
    text: "Each will go to the end of the queue that it came from, with no failures counted.",
    submit: "Send all back",
    async onSubmit() {
      let [sent, answer] = [0, { more: true }];
      // Messages that fail again return to this queue, so its first depth bounds the loop.
      while (answer.more && sent < queue.depth) {
        answer = await api("POST", path`queues/${queue.name}/send-back`, {});
        sent += answer.sent_back;
      }
      const left = answer.left
        ? ` ${format.count(answer.left)} stayed. ${answer.problem ?? ""}`
        : "";
      return `Sent back ${format.plural(sent, "message")}.${left}`;
    },
  });
}

export function Messages({ queue, query }) {
  const isEditable = mayChange() && !isReadOnly(queue);
  const actionsFor = (message) => html`
    ${message.dead_letter?.queue && html`<${Button} kind="small"
      onClick=${() => sendBack(queue, message)}>Send back<//>`}
    <${Button} kind="small" onClick=${() => move(queue, message)}>Move<//>
    <${Button} kind="small danger" onClick=${() => remove(queue, message)}>Delete<//>
  `;
  const tools = html`
    <select aria-label="State" value=${query.state ?? ""}
      onInput=${(event) => setQuery({ state: event.target.value })}>
      <option value="">Any state</option>
      ${STATES.map((each) => html`<option value=${each}>${format.words(each)}</option>`)}
    </select>
    ${
      isEditable &&
      queue.kind === "dead-letter" &&
      queue.depth > 0 &&
      html`<${Button} onClick=${() => sendAllBack(queue)}>Send all back<//>`
    }
    ${mayChange() && queue.depth > 0 && html`<${Button} onClick=${() => moveAll(queue)}>Move all<//>`}
  `;
  const empty = html`<${Empty} icon="queue" title="No messages">
    Publish one in <a href=${link(["try-me"])}>Try Me</a>. Peeking here consumes nothing.
  <//>`;
  return html`<${Browser} hasStates target=${path`queues/${queue.name}/messages`} query=${query}
    tools=${tools}
    actionsFor=${isEditable ? actionsFor : null}
    fetchWhole=${(message) => get(targetOf(queue, message))} empty=${empty} />`;
}
