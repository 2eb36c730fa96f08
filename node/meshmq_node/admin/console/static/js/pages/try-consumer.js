// Try Me's consumer: one pull after another, over REST.

import { isRefusal, path, send } from "../api.js";
import { sleep } from "../ui.js";
import {
  asProblem,
  counts,
  draw,
  isUnsettled,
  keep,
  pin,
  report,
  RETRY_MS,
  subscriber,
  unpin,
} from "./try-inbox.js";

// A pull is never aborted, since that could leave messages held with no receipt to release them.
// Each pull waits only briefly instead, so that stopping is still quick.
const WAIT = "1s";
const HOLD_S = { auto: 30, hand: 120 };
const BATCH = { auto: 1000, hand: 20 };
const FATES = { ACK: "acknowledged", NACK: "failed", REJECT: "rejected", RELEASE: "released" };

let current = null;

class Consumer {
  #headers = subscriber.state.login.headers; // Copied, to release messages after a disconnection.
  #binding;
  #held = null; // The batch that awaits the user's acknowledgements: { receipt, messages, end }.
  #isStopping = false;

  constructor(binding) {
    this.#binding = binding;
  }

  #post(target, options) {
    return send("POST", target, { headers: this.#headers, ...options });
  }

  #show(state) {
    if (!this.#isStopping && subscriber.state.binding?.state !== state)
      subscriber.set({ binding: { ...this.#binding, state } });
  }

  async pull(wait) {
    const { queue, mode } = this.#binding;
    const query = { wait, max: BATCH[mode], hold: `${HOLD_S[mode]}s`, release: true };
    const response = await this.#post(path`/PULL/${queue}`, { query });
    this.#show(response.headers.get("MeshMQ-Active") === "false" ? "standby" : "active");
    return response.status === 204 ? null : response.json();
  }

  /** Messages show as acknowledged, rejected and so on only once the site has confirmed it. */
  async #settle(verb, receipt, messages, options) {
    const mark = (fate) => {
      for (const message of messages) message.fate = fate;
      subscriber.set();
    };
    mark("settling");
    try {
      const { settled } = await (await this.#post(path`/${verb}/${receipt}`, options)).json();
      if (verb === "ACK") counts.acknowledged += settled;
      mark(settled === messages.length ? FATES[verb] : "gone");
    } catch (error) {
      mark(error.code === "stale-receipt" ? "gone" : "unconfirmed");
      if (error.code !== "stale-receipt") throw error;
    } finally {
      draw();
    }
  }

  async settleByHand(message, verb) {
    const held = this.#held;
    if (message.fate !== "held") return;
    try {
      await this.#settle(verb, message.receipt, [message]);
      report("queue", null);
    } catch (error) {
      if (held === this.#held) message.fate = "held"; // So that it can be tried again.
      report("queue", Object.assign(asProblem(error), { isFinal: true }));
    }
    if (!held.messages.some(isUnsettled)) held.end();
  }

  /** Releases the messages that are still held. If that fails, the node does so when the hold ends. */
  #release({ receipt, messages }) {
    const left = messages.filter((each) => each.fate === "held");
    if (left.length) return this.#settle("RELEASE", receipt, left, { keepalive: true }).catch(() => {});
  }

  async #take(batch) {
    const { receipt, messages } = batch;
    for (const message of messages) message.fate = "held";
    if (this.#isStopping) return this.#release(batch);
    if (this.#binding.mode === "auto") {
      messages.forEach(keep);
      return this.#settle("ACK", receipt, messages);
    }
    pin(messages);
    let expiry;
    await new Promise((end) => {
      this.#held = { ...batch, end };
      expiry = setTimeout(end, (HOLD_S.hand - 10) * 1000);
    });
    clearTimeout(expiry);
    this.#held = null;
    await this.#release(batch);
    unpin();
  }

  async follow(batch) {
    while (batch || !this.#isStopping) {
      try {
        if (batch) await this.#take(batch);
        batch = this.#isStopping ? null : await this.pull(WAIT);
        report("queue", null);
      } catch (error) {
        batch = null;
        if (this.#isStopping) break;
        report("queue", Object.assign(asProblem(error), { isFinal: isRefusal(error) }));
        if (isRefusal(error)) break;
        this.#show("retrying");
        await sleep(RETRY_MS);
      }
    }
    current = null;
    subscriber.set({ binding: null });
  }

  stop() {
    this.#show("stopping");
    this.#isStopping = true;
    this.#held?.end();
  }
}

/** Resolves once the queue has taken the first pull. `mode` is auto or hand. */
export async function consume(binding) {
  if (current) return;
  const consumer = (current = new Consumer(binding));
  try {
    consumer.follow(await consumer.pull("0"));
  } catch (error) {
    current = null;
    subscriber.set({ binding: null });
    throw error;
  }
  report("queue", null);
}

/** `verb` is ACK, NACK or REJECT. */
export const settle = (message, verb) => current?.settleByHand(message, verb);

export function stopConsuming() {
  current?.stop();
  report("queue", null);
}
