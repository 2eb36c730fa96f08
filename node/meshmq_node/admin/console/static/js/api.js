// Requests to the node that served the page.

import { base64Of } from "./base64.js";
import * as exact from "./exact-json.js";
import { Store } from "./ui.js";

const ANSWER_MS_MAX = 30_000;

const ETAG = Symbol("The entity tag of an answer. A copy keeps it, and JSON leaves it out.");
const ending = new AbortController();

/**
 * `login` is the answer of /whoami. `lostAt` is when the node stopped answering, if it has.
 * `elsewhere` is the browser's session, if that is of another tenant than the page. `markName` is
 * the name of the cookie which says that the user has logged out.
 */
export const session = new Store({
  login: null,
  needsLogin: false,
  hasCookie: false,
  lostAt: null,
  elsewhere: null,
  markName: null,
});
export const tenantInUrl = new URLSearchParams(location.search).get("tenant");
export const mayChange = () => session.state.login?.role === "admin";
export const isOperator = () => Boolean(session.state.login?.operator);

export class Problem extends Error {
  constructor({ code, message, remedy = "", messages }, status = 0) {
    super(message);
    Object.assign(this, { code, remedy, status, messages });
  }
}

/** Aborts this page's requests and refuses new ones, for a logout that cannot reload the page. */
export function endRequests() {
  ending.abort(new Problem({ code: "login-failed", message: "You have logged out." }, 401));
}

/** Whether the error is a 4xx, so that repeating the request would not help. */
export const isRefusal = (error) => error.status >= 400 && error.status < 500;

/** A template tag that percent-encodes each value, so that it stays one level of the path. */
export function path(texts, ...names) {
  const levels = names.map((name) => encodeURIComponent(name.toWellFormed()));
  return String.raw({ raw: texts }, ...levels);
}

/** HTTP Basic ends a name at its first colon, so a name that holds one is percent-encoded. */
export function authorization(user, password) {
  const name = user.includes(":") ? path`${user}` : user;
  return `Basic ${base64Of(`${name}:${password}`)}`;
}

/** Resolves to a response that succeeded, and else throws a Problem, or an abort's reason. */
export async function send(method, target, options = {}) {
  const { query = {}, headers = {}, timeoutMs = ANSWER_MS_MAX, signal, ...rest } = options;
  if (/\/\.\.?(\/|$)/.test(target)) {
    const message = "A browser cannot put the name '.' or '..' in a URL.";
    throw new Problem({ code: "invalid-name", message });
  }
  const parameters = new URLSearchParams();
  for (const [name, values] of Object.entries({ tenant: tenantInUrl, ...query })) {
    for (const value of [values].flat()) {
      if (value != null && value !== "") parameters.append(name, value);
    }
  }
  const stops = [signal, target !== "/session" && ending.signal].filter(Boolean);
  const signals = [...stops, timeoutMs && AbortSignal.timeout(timeoutMs)].filter(Boolean);
  let response;
  try {
    response = await fetch(parameters.size ? `${target}?${parameters}` : target, {
      ...rest,
      method,
      cache: "no-store",
      headers: { "X-Requested-With": "MeshMQ", ...headers },
      signal: AbortSignal.any(signals),
    });
  } catch (error) {
    throw stops.some((each) => each.aborted) ? error : unreachable(method);
  }
  if (response.ok) return response;
  const plain = { code: "http", message: `The node answered with status ${response.status}.` };
  throw new Problem(await response.json().catch(() => plain), response.status);
}

function unreachable(method) {
  const remedy = method === "GET" ? "" : "It may have taken effect, so look before you repeat it.";
  return new Problem({ code: "unreachable", message: "The node did not answer.", remedy });
}

/** A request to /api/v1, with JSON both ways. With `isExact`, no number in the answer is rounded. */
export async function api(method, target, document, { isExact, ...options } = {}) {
  const body = document === undefined ? undefined : exact.stringify(document);
  const response = await send(method, `/api/v1/${target}`, { ...options, body });
  const reading = isExact ? response.text().then(exact.parse) : response.json();
  const answer = await reading.catch(() => Promise.reject(unreachable(method)));
  // A proxy that compresses answers may have marked the tag as weak.
  return Object.assign(answer, { [ETAG]: response.headers.get("ETag")?.replace(/^W\//, "") });
}

export const get = (target, query, options) => api("GET", target, undefined, { query, ...options });

export const targetOf = (collection, name) => `${collection}/${path`${name}`}`;
export const rowsOf = (collection, page) => page[collection.replace("-", "_")];

/**
 * Changes an object only if it still has the settings of `base`, an earlier answer. If it has
 * others, the Problem has them as `latest`.
 */
export async function change(method, target, base, document, query) {
  const headers = base[ETAG] ? { "If-Match": base[ETAG] } : {};
  try {
    return await api(method, target, document, { headers, query });
  } catch (error) {
    if (error.status === 412) error.latest = await get(target).catch(() => null);
    throw error;
  }
}

/** Creates an object only if none has its name. A plain PUT would replace an existing one. */
export const putNew = (target, settings) =>
  api("PUT", target, settings, { headers: { "If-None-Match": "*" } });

export async function create(collection, name, settings) {
  try {
    return await putNew(targetOf(collection, name), settings);
  } catch (error) {
    const taken = { code: "invalid-name", message: "That name is taken.", remedy: "Choose another." };
    throw error.status === 412 ? new Problem(taken) : error;
  }
}
