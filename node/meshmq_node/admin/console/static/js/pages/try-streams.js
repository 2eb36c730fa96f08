// Try Me's subscriptions to topics, as server-sent events.

import { isRefusal, path, Problem, send } from "../api.js";
import { sleep } from "../ui.js";
import { asProblem, counts, draw, keep, report, RETRY_MS, subscriber } from "./try-inbox.js";

const SILENCE_MS_MAX = 35_000; // A quiet stream gets a comment every 15 s.

let topicStream;

function takeEvent(text) {
  const start = text.indexOf("\ndata: ");
  if (start < 0) return;
  const data = JSON.parse(text.slice(start + 7));
  if (text.startsWith("event: message")) keep(data);
  else if (text.startsWith("event: ended")) throw new Problem(data);
  else {
    counts.dropped += data.messages;
    draw();
  }
}

/** Reads events until the stream ends, and then throws. EventSource cannot send credentials. */
async function readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pieces = [];
  for (;;) {
    const silence = setTimeout(() => reader.cancel(), SILENCE_MS_MAX);
    const { value, done } = await reader.read().finally(() => clearTimeout(silence));
    if (done) throw new Error("The stream ended.");
    pieces.push(value);
    if (!value.includes("\n")) continue; // Else a long message would be searched again and again.
    const events = pieces.join("").split("\n\n");
    pieces = [events.pop()];
    events.forEach(takeEvent);
  }
}

/** Resolves once the subscriptions are in effect. If they are refused, the old ones stay. */
export async function subscribe(subscriptions) {
  const [first, ...rest] = subscriptions;
  const stream = new AbortController();
  const { signal } = stream;
  const open = () =>
    send("GET", path`/EVENTS/TOPIC/${first}`, {
      headers: subscriber.state.login.headers,
      query: { subscription: rest },
      signal,
      timeoutMs: 0,
    });
  let response = subscriptions.length ? await open() : null;
  topicStream?.abort();
  topicStream = stream;
  subscriber.set({ subscriptions });
  report("topics", null);
  async function follow() {
    while (!signal.aborted) {
      try {
        response ??= await open();
        report("topics", null);
        await readEvents(response);
      } catch (error) {
        if (signal.aborted) return;
        response = null;
        report("topics", Object.assign(asProblem(error), { isFinal: isRefusal(error) }));
        if (isRefusal(error)) return subscriber.set({ subscriptions: [] });
        await sleep(RETRY_MS);
      }
    }
  }
  if (response) follow();
}

export function unsubscribe() {
  topicStream?.abort();
  subscriber.set({ subscriptions: [] });
}
