// Polls the API for what a page shows, and marks the data as stale when polling fails.

import { get, isRefusal } from "./api.js";
import { Store, useEffect, useState } from "./ui.js";

const OVERDUE_MS = 4000;
const TYPING_MS = 250;
const changes = new Store({ count: 0 });

/** Call after a change, so that every view polls again at once. */
export const refresh = () => changes.set({ count: changes.state.count + 1 });

/**
 * Fetches the target now and every `everyMs`, or only now if that is 0. A null target is skipped.
 * While requests fail or are overdue, the last answer stays and `isStale` is set. `options` are
 * those of `api`.
 */
export function usePoll(target, query = {}, everyMs = 2000, options = {}) {
  const [state, setState] = useState({});
  const { count } = changes.use();
  const asked = JSON.stringify(query);
  useEffect(() => {
    if (target === null) return;
    let timer, isOver, isAsking;
    const update = (facts) =>
      isOver || setState((old) => ({ ...(old.target === target && old), target, ...facts }));
    async function ask() {
      clearTimeout(timer);
      if (isAsking) return;
      isAsking = true;
      const overdue = setTimeout(update, OVERDUE_MS, { isStale: true });
      try {
        const data = await get(target, query, options);
        update({ data, asked, at: Date.now(), error: null, isStale: Boolean(data.stale) });
      } catch (error) {
        update({ error, isStale: true, ...(isRefusal(error) && { data: null }) });
        if (error.status === 400) return; // The same request would be refused again.
      } finally {
        isAsking = false;
        clearTimeout(overdue);
      }
      if (everyMs && !isOver && !document.hidden) timer = setTimeout(ask, everyMs);
    }
    function wake() {
      if (!everyMs) return;
      if (document.hidden) update({ isStale: true });
      else ask();
    }
    ask();
    document.addEventListener("visibilitychange", wake);
    return () => {
      isOver = true;
      clearTimeout(timer);
      document.removeEventListener("visibilitychange", wake);
    };
  }, [target, asked, count, everyMs]);
  return state.target === target ? state : {};
}

/** One page of a list, with the cursors that lead back. A new query starts from the first. */
export function usePages(target, query = {}, everyMs = 2000, { limit = 50, ...options } = {}) {
  const key = JSON.stringify([target, query]);
  const [trail, setTrail] = useState({ key, cursors: [] });
  const cursors = trail.key === key ? trail.cursors : [];
  const wanted = { ...query, limit, cursor: cursors.at(-1) };
  const poll = usePoll(target, wanted, everyMs, options);
  const next = poll.asked === JSON.stringify(wanted) ? poll.data?.next_cursor : null;
  const turn = (list) => () => setTrail({ key, cursors: list });
  return {
    ...poll,
    number: cursors.length + 1,
    next: next == null ? null : turn([...cursors, next]),
    previous: cursors.length ? turn(cursors.slice(0, -1)) : null,
  };
}

/** Of a view's polls, the one whose state to show: one with no data, or else a stale one. */
export const worstOf = (polls) =>
  polls.find((each) => !each.data) ?? polls.find((each) => each.isStale) ?? polls[0];

/**
 * Debounces a request: calls `ask(signal)` once the text `question` has stopped changing. Returns
 * the last `answer` or `error`, and whether that `isCurrent`. A null question is skipped.
 */
export function useAnswer(question, ask) {
  const [last, setLast] = useState({});
  const { count } = changes.use();
  useEffect(() => {
    if (question === null) return;
    const stop = new AbortController();
    const timer = setTimeout(async () => {
      const found = await ask(stop.signal).then(
        (answer) => ({ answer }),
        (error) => ({ error }),
      );
      if (!stop.signal.aborted) setLast({ question, ...found });
    }, TYPING_MS);
    return () => {
      clearTimeout(timer);
      stop.abort();
    };
  }, [question, count]);
  return { ...last, isCurrent: last.question === question };
}
