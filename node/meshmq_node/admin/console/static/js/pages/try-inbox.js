// The state of Try Me's subscriber, and the messages that it has received. It is kept outside the
// page's components, so that receiving continues while other pages are open.

import { Problem } from "../api.js";
import { Store } from "../ui.js";

const KEPT_MAX = 100;
const KEPT_BYTES_MAX = 32_000_000;
const DRAW_MS = 250;

export const RETRY_MS = 1000;

export const subscriber = new Store({
  login: null, // Once connected: { user, headers }.
  subscriptions: [],
  binding: null, // { queue, name, mode, state }
  troubles: {}, // By stream: why it is being opened again, or has ended.
  counts: { received: 0, acknowledged: 0, dropped: 0 },
  pinned: [], // The batch that awaits the user's acknowledgements. It always stays in view.
  shown: [],
  isPaused: false,
});

// Messages may come far faster than a page can be drawn, so they gather here between drawings.
export const counts = { ...subscriber.state.counts };
let kept = [];
let keptBytes = 0;
let serial = 0;
let timer = null;

export function draw() {
  timer ??= setTimeout(() => {
    timer = null;
    const { isPaused, shown } = subscriber.state;
    subscriber.set({ counts: { ...counts }, shown: isPaused ? shown : kept.toReversed() });
  }, DRAW_MS);
}

function store(message) {
  kept.push(message);
  keptBytes += message.body.length;
  while (kept.length > KEPT_MAX || (keptBytes > KEPT_BYTES_MAX && kept.length > 1)) {
    keptBytes -= kept.shift().body.length;
  }
}

function count(message) {
  message.serial = ++serial;
  counts.received++;
  draw();
}

export function keep(message) {
  count(message);
  store(message);
}

export function pin(messages) {
  messages.forEach(count);
  subscriber.set({ pinned: messages.toReversed() });
}

export function unpin() {
  const { pinned, shown } = subscriber.state;
  pinned.toReversed().forEach(store);
  subscriber.set({ pinned: [], shown: [...pinned, ...shown].slice(0, KEPT_MAX) });
}

export const isUnsettled = ({ fate }) => fate === "held" || fate === "settling";

export function clear() {
  const pinned = subscriber.state.pinned.filter(isUnsettled);
  [kept, keptBytes] = [[], 0];
  Object.assign(counts, { received: pinned.length, acknowledged: 0, dropped: 0 });
  subscriber.set({ counts: { ...counts }, pinned, shown: [] });
}

export function pause(isPaused) {
  subscriber.set({ isPaused });
  draw();
}

export function report(stream, problem) {
  const { troubles } = subscriber.state;
  if (troubles[stream] !== problem)
    subscriber.set({ troubles: { ...troubles, [stream]: problem } });
}

export const asProblem = (error) =>
  error instanceof Problem
    ? error
    : new Problem({ code: "unreachable", message: "The connection was lost." });
