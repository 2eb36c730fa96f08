// Each view's address is the part of the URL after `#`, as in #/queues/orders/messages?state=ready.

import { Store } from "./ui.js";

function decoded(level) {
  try {
    return decodeURIComponent(level);
  } catch {
    return level;
  }
}

function read() {
  const [place, query] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
  const levels = place.split("/").filter(Boolean).map(decoded);
  return { levels, query: Object.fromEntries(new URLSearchParams(query)) };
}

export const route = new Store(read());
addEventListener("hashchange", () => route.set(read()));

export function link(levels, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `#/${levels.map(encodeURIComponent).join("/")}${search.size ? `?${search}` : ""}`;
}

export function go(levels, query) {
  location.hash = link(levels, query);
}

/** For searches and filters, which should not fill the Back button's history. */
export function setQuery(changes) {
  const { levels, query } = route.state;
  history.replaceState(null, "", link(levels, { ...query, ...changes }));
  route.set(read());
}

const ENDPOINT_PREFIX = "#ENDPOINT/";

export const asQueue = (endpoint) => ENDPOINT_PREFIX + endpoint;

export function queueLink(name, ...rest) {
  return name.startsWith(ENDPOINT_PREFIX)
    ? link(["topic-endpoints", name.slice(ENDPOINT_PREFIX.length), ...rest])
    : link(["queues", name, ...rest]);
}
