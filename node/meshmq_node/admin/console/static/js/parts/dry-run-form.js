// A form whose effect is first counted by a dry run, and again after each edit.

import { api } from "../api.js";
import { refresh, useAnswer } from "../polling.js";
import { html, useState } from "../ui.js";
import { Failure, Notice } from "./basics.js";
import { closeDialog, done } from "./dialogs.js";
import { settingsOf } from "./fields.js";
import { Form } from "./forms.js";

const COUNT_MS_MAX = 300_000;

/** `describe(answer)` says what would happen, and `summarise(answer)` what did. */
export function DryRunForm({ fields, target, requestOf, describe, summarise, submit }) {
  const [draft, setDraft] = useState(null);
  const forecast = useAnswer(draft && JSON.stringify(draft), async (signal) => {
    const request = { ...requestOf(settingsOf(fields, draft)), dry_run: true };
    return api("POST", target, request, { signal, timeoutMs: COUNT_MS_MAX });
  });
  const { answer, error } = forecast.isCurrent ? forecast : {};
  const isDestructive = answer?.deleted_messages > 0;
  function outlook() {
    if (answer) return html`<${Notice} tone=${isDestructive ? "warn" : "info"}>${describe(answer)}<//>`;
    if (error && !error.field) return html`<${Failure} error=${error} fields=${fields} />`;
    const label = fields.find(({ key }) => key === error?.field)?.label;
    return html`<${Notice}>${error ? `In ${label}: ${error.message}` : "Counting…"}<//>`;
  }
  async function submitted(settings, _, { discard }) {
    try {
      done(summarise(await api("POST", target, requestOf(settings), { query: { discard } })));
    } catch (problem) {
      if (problem.messages) refresh();
      throw problem;
    }
  }
  return html`<${Form} fields=${fields} submit=${submit} danger=${isDestructive} blocked=${!answer}
    discard=${answer?.deleted_messages} onDraft=${setDraft} onSubmit=${submitted} onCancel=${closeDialog}>${outlook}<//>`;
}
