// Requests to the node that served the page.

import { base64Of } from "./base64.js";
import { Store } from "./ui.js";

const ANSWER_MS_MAX = 30_000;

/** `login` is the answer of /whoami. `lostAt` is when the node stopped answering, if it has. */
export const session = new Store({
  login: null,
  needsLogin: false,
  hasCookie: false,
  lostAt: null,
});
export const tenantInUrl = new URLSearchParams(location.search).get("tenant");
export const mayChange = () => session.state.login?.role === "admin";
export const isOperator = () => Boolean(session.state.login?.operator);

export class Problem extends Error {
  constructor({ code, message, remedy = "" }, status = 0) {
    super(message);
    Object.assign(this, { code, remedy, status });
  }
}

/** Whether asking the same again would get the same answer. */
export const isRefusal = (error) => error.status >= 400 && error.status < 500;

/** A template tag that keeps each value to one level of the path. */
export function path(texts, ...names) {
  const levels = names.map((name) => encodeURIComponent(name.toWellFormed()));
  return String.raw({ raw: texts }, ...levels);
}

export const authorization = (user, password) => `Basic ${base64Of(`${user}:${password}`)}`;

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
  const signals = [signal, timeoutMs && AbortSignal.timeout(timeoutMs)].filter(Boolean);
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
    throw signal?.aborted ? error : unreachable(method);
  }
  if (response.ok) return response;
  const plain = { code: "http", message: `The node answered with status ${response.status}.` };
  throw new Problem(await response.json().catch(() => plain), response.status);
}

function unreachable(method) {
  const remedy = method === "GET" ? "" : "It may have taken effect, so look before you repeat it.";
  return new Problem({ code: "unreachable", message: "The node did not answer.", remedy });
}

/** A request to /api/v1, with JSON both ways. */
export async function api(method, target, document, options = {}) {
  const body = document === undefined ? undefined : JSON.stringify(document);
  const response = await send(method, `/api/v1/${target}`, { ...options, body });
  return response.json().catch(() => Promise.reject(unreachable(method)));
}

export const get = (target, query, options) => api("GET", target, undefined, { query, ...options });

export const targetOf = (collection, name) => `${collection}/${path`${name}`}`;
export const rowsOf = (collection, page) => page[collection.replace("-", "_")];

/** PUT would replace something of that name, which whoever asks for a new one does not expect. */
export async function create(collection, name, settings) {
  const page = await get(collection, { search: name, limit: 1000 });
  const target = targetOf(collection, name);
  const isListed = rowsOf(collection, page).some((each) => each.name === name);
  const isAbsent = (error) => (error.status === 404 ? false : Promise.reject(error));
  if (isListed || (page.next_cursor && (await get(target).catch(isAbsent)))) {
    const message = "That name is taken.";
    throw new Problem({ code: "invalid-name", message, remedy: "Choose another." });
  }
  return api("PUT", target, settings);
}
