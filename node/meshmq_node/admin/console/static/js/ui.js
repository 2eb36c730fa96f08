// Preact with htm's templates, which put every value into the page as text.

import { h } from "preact";
import htm from "../vendor/htm/htm.module.js";
import { useEffect, useReducer } from "../vendor/preact/hooks.module.js";

export { render } from "preact";
export * from "../vendor/preact/hooks.module.js";
export const html = htm.bind(h);

/** State that outlives a page. A component that calls `use` is drawn again after each `set`. */
export class Store {
  #listeners = new Set();

  constructor(state) {
    this.state = state;
  }

  set(changes = {}) {
    this.state = { ...this.state, ...changes };
    for (const listener of this.#listeners) listener();
  }

  use() {
    const [, redraw] = useReducer((count) => count + 1, 0);
    const drawn = this.state;
    useEffect(() => {
      this.#listeners.add(redraw);
      if (this.state !== drawn) redraw();
      return () => this.#listeners.delete(redraw);
    }, []);
    return drawn;
  }
}

export const classes = (...names) => names.filter(Boolean).join(" ");
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
