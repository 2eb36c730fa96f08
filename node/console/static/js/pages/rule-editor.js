// One rule, topic template or receiver: its settings beside their preview.

import { api, create, mayChange, targetOf } from "../api.js";
import * as format from "../format.js";
import { Badge, Button, Card, Loaded, Notice, Page, Stats } from "../parts/basics.js";
import { openDelete, saved } from "../parts/collections.js";
import { NAME } from "../parts/common-fields.js";
import { done } from "../parts/dialogs.js";
import { settingsOf } from "../parts/fields.js";
import { Form } from "../parts/forms.js";
import { usePoll, worstOf } from "../polling.js";
import { go, link, queueLink } from "../router.js";
import { html, useState } from "../ui.js";
import { Preview } from "./rule-preview.js";

export const NEW = "~new"; // No name may start so.
const TONES = { running: "good", waiting: "warn", retrying: "warn", "not-authorized": "bad" };

export const State = ({ rule }) =>
  html`<${Badge} tone=${TONES[rule.state]}>${format.words(rule.state)}<//>`;

/** A form has no inner objects, so its keys are such as `auth.token`. */
function flattened(part) {
  const inner = (key) =>
    Object.entries(part[key] ?? {}).map(([name, value]) => [`${key}.${name}`, value]);
  return { ...part, ...Object.fromEntries([...inner("auth"), ...inner("lookup")]) };
}

/** An inner object whose first field is empty is null. */
function nested(settings) {
  const whole = {};
  for (const [key, value] of Object.entries(settings)) {
    const [outer, inner] = key.split(".");
    if (!inner) whole[outer] = value;
    else if (!(outer in whole)) whole[outer] = value === null ? null : { [inner]: value };
    else if (whole[outer]) whole[outer][inner] = value;
  }
  return whole;
}

function Progress({ rule: { counters, depth, problem, source_queue: queue } }) {
  return html`
    <${Stats} items=${[
      ["Waiting", html`<a href=${queueLink(queue, "messages")}>${format.count(depth)}</a>`],
      ["Filtered out", format.count(counters.event_filtered + counters.payload_filtered)],
      ["Published", format.count(counters.published)],
      ["Posted", format.count(counters.posted)],
      ["Dead letters", format.count(counters.dead_lettered)],
    ]} />
    ${problem && html`<${Notice} tone="warn">At ${format.time(problem.time)}: ${problem.message}<//>`}
  `;
}

function Editor({ place, kind, part, choices }) {
  const [draft, setDraft] = useState(null);
  const fields = kind.fields(choices);
  async function save({ name, ...flat }) {
    const settings = nested(flat);
    // Left out, it stays. To name it would be refused where the node must choose another.
    if (settings.owner === part?.owner) delete settings.owner;
    const answer = await (part
      ? api("PUT", targetOf(place, part.name), settings)
      : create(place, name, settings));
    done(saved(`Saved ${answer.name}.`, answer));
    if (!part) go([place]);
  }
  function tried() {
    try {
      return kind.draftFrom(nested(settingsOf(fields, draft)));
    } catch ({ field, message }) {
      return { advice: `In ${fields.find(({ key }) => key === field)?.label}: ${message}` };
    }
  }
  return html`<div class="columns leaning">
    <${Card} title="Settings">
      <${Form} key=${part?.owner} fields=${part ? fields : [NAME, ...fields]}
        settings=${part && flattened(part)} readOnly=${!mayChange()}
        submit=${mayChange() && "Save"} onSubmit=${save} onDraft=${setDraft} />
    <//>
    ${draft && html`<${Preview} draft=${tried()} only=${kind.previewOnly} />`}
  </div>`;
}

function remove(place, noun, { name, depth, queue }) {
  const text =
    depth && !queue ? `${format.plural(depth, "waiting message")} will be deleted with it.` : "";
  openDelete(place, name, { noun, text, onDeleted: () => go([place]) });
}

export function Part({ place, kind, name }) {
  const { noun } = kind;
  const poll = usePoll(name === NEW ? null : targetOf(place, name));
  const lists = ["topic-templates", "receivers"].map((each) => usePoll(each, {}, 0));
  const [templates, receivers] = lists.map((each) => each.data);
  const part = poll.data;
  const draw = () => html`
    ${part?.counters && html`<${Progress} rule=${part} />`}
    <${Editor} place=${place} kind=${kind} part=${part}
      choices=${{ templates: templates.topic_templates, receivers: receivers.receivers }} />
  `;
  return html`<${Page} title=${name === NEW ? `New ${noun}` : name} isStale=${poll.isStale}
    parent=${{ label: `All ${noun}s`, href: link([place]) }}
    badges=${part?.state && html`<${State} rule=${part} />`}
    actions=${part && mayChange() && html`<${Button} kind="danger"
      onClick=${() => remove(place, noun, part)}>Delete ${noun}<//>`}>
    <${Loaded} poll=${worstOf(name === NEW ? lists : [poll, ...lists])}>${draw}<//>
  <//>`;
}
