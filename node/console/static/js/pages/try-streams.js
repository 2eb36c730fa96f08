// Try Me's subscriber, over REST: server-sent events for topics, and pulls for a queue.
// It lives outside the page, so that it goes on while other pages are open.

import { isRefusal, path, Problem, send } from "../api.js";
import { sleep, Store } from "../ui.js";

const KEPT_MAX = 100;
const KEPT_BYTES_MAX = 32_000_000;
const DRAW_MS = 250;
const RETRY_MS = 1000;
const SILENCE_MS_MAX = 35_000; // A quiet stream gets a comment every 15 s.
const HOLD_S = 120;
const BATCH = { auto: 1000, hand: 20 };

export const subscriber = new Store({
  login: null, // Once connected: { user, headers }.
  subscriptions: [],
  binding: null, // { queue, label, mode }
  troubles: {}, // By stream: why it is being opened again, or has ended.
  counts: { received: 0, acknowledged: 0, dropped: 0 },
  shown: [],
  isPaused: false,
});

// Messages may come far faster than a page can be drawn, so they gather here between drawings.
const counts = { ...subscriber.state.counts };
let kept = [];
let keptBytes = 0;
let serial = 0;
let timer = null;
let topicStream, queueStream, held;

function draw() {
  timer ??= setTimeout(() => {
    timer = null;
    const { isPaused, shown } = subscriber.state;
    subscriber.set({ counts: { ...counts }, shown: isPaused ? shown : kept.toReversed() });
  }, DRAW_MS);
}

function keep(message) {
  message.serial = ++serial;
  counts.received++;
  kept.push(message);
  keptBytes += message.body.length;
  while (kept.length > KEPT_MAX || (keptBytes > KEPT_BYTES_MAX && kept.length > 1)) {
    keptBytes -= kept.shift().body.length;
  }
  draw();
}

export function clear() {
  [kept, keptBytes] = [[], 0];
  Object.assign(counts, { received: 0, acknowledged: 0, dropped: 0 });
  subscriber.set({ counts: { ...counts }, shown: [] });
}

export function pause(isPaused) {
  subscriber.set({ isPaused });
  draw();
}

function report(stream, problem) {
  const { troubles } = subscriber.state;
  if (troubles[stream] !== problem)
    subscriber.set({ troubles: { ...troubles, [stream]: problem } });
}

const request = (method, target, options) =>
  send(method, target, { headers: subscriber.state.login.headers, ...options });
const asProblem = (error) =>
  error instanceof Problem
    ? error
    : new Problem({ code: "unreachable", message: "The connection was lost." });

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

/** Never returns: it throws when the stream ends. EventSource could not send credentials. */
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
    request("GET", path`/EVENTS/TOPIC/${first}`, {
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

const settleAt = async (verb, receipt, options) =>
  (await request("POST", path`/${verb}/${receipt}`, options)).json();

function mark(messages, fate) {
  for (const message of messages) if (message.fate === "held") message.fate = fate;
  if (held?.messages.every((each) => each.fate !== "held")) held.end();
  draw();
}

const FATES = { ACK: "acknowledged", NACK: "returned", REJECT: "rejected" };

/** `verb` is ACK, NACK or REJECT. */
export async function settle(message, verb) {
  try {
    await settleAt(verb, message.receipt);
    counts.acknowledged += verb === "ACK";
    mark([message], FATES[verb]);
  } catch (error) {
    if (error.code === "stale-receipt") mark([message], "returned");
    else report("queue", Object.assign(error, { isFinal: true }));
  }
}

/** Gives back what was not settled. A release counts as no failure, as a hold's end would. */
function release() {
  if (!held) return;
  const { receipt, messages } = held;
  mark(messages, "returned");
  return settleAt("RELEASE", receipt, { keepalive: true }).catch(() => {}); // Else the hold ends it.
}

async function takeBatch({ receipt, messages }, mode) {
  for (const message of messages)
    keep(Object.assign(message, { fate: "held", isByHand: mode === "hand" }));
  if (mode === "auto") {
    try {
      const { settled } = await settleAt("ACK", receipt);
      counts.acknowledged += settled;
      return mark(messages, "acknowledged");
    } finally {
      mark(messages, "unconfirmed");
    }
  }
  const expiry = setTimeout(release, (HOLD_S - 10) * 1000);
  await new Promise((resolve) => {
    held = { receipt, messages, end: () => resolve((held = null)) };
  });
  clearTimeout(expiry);
}

/** Resolves once the queue has taken the first pull. `mode` is auto or hand. */
export async function consume(binding) {
  const { queue, mode } = binding;
  const { signal } = (queueStream = new AbortController());
  async function pull(wait) {
    const query = { wait, max: BATCH[mode], hold: mode === "hand" ? `${HOLD_S}s` : "30s" };
    const response = await request("POST", path`/PULL/${queue}`, {
      query,
      signal,
      timeoutMs: SILENCE_MS_MAX,
    });
    return response.status === 204 ? null : response.json();
  }
  let batch = await pull("0");
  subscriber.set({ binding });
  async function follow() {
    let wait = "20s";
    while (!signal.aborted) {
      try {
        if (batch) await takeBatch(batch, mode);
        batch = await pull(wait);
        wait = "20s";
        report("queue", null);
      } catch (error) {
        if (signal.aborted) return;
        [batch, wait] = [null, "0"];
        const hasEnded = isRefusal(error) && error.code !== "stale-receipt";
        report("queue", Object.assign(asProblem(error), { isFinal: hasEnded }));
        if (hasEnded) return subscriber.set({ binding: null });
        await sleep(RETRY_MS);
      }
    }
  }
  report("queue", null);
  follow();
}

export function stopConsuming() {
  queueStream?.abort();
  release();
  subscriber.set({ binding: null });
  report("queue", null);
}

export function disconnect() {
  stopConsuming();
  topicStream?.abort();
  subscriber.set({ login: null, subscriptions: [], troubles: {} });
}

addEventListener("pagehide", disconnect);
