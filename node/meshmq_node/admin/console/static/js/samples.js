// Recent figures, gathered while the console is open, for trends and plots.

const SERIES_MAX = 400;
const SAMPLES_MAX = 600;
const GAP_MS = 10_000;

const series = new Map(); // In order of last use, so that the stalest series is dropped first.

/** Adds a sample, unless it has one for that time, and returns them all. A gap is a null sample. */
export function record(key, at, values) {
  const samples = series.get(key) ?? [];
  const last = samples.at(-1);
  if (last && at <= last.at) return samples;
  if (last && at - last.at > GAP_MS) samples.push({ at: last.at + 1, isGap: true });
  samples.push({ at, ...values });
  samples.splice(0, samples.length - SAMPLES_MAX);
  series.delete(key);
  series.set(key, samples);
  if (series.size > SERIES_MAX) series.delete(series.keys().next().value);
  return samples;
}

export function recordQueue(queue, at) {
  const values = { depth: queue.depth, in_flight: queue.in_flight, ...queue.rates };
  return record(`${queue.kind} ${queue.name}`, at, values);
}

/** How fast a counter has risen over the last few samples, or null if that is not yet known. */
export function rateOf(key, at, count) {
  const recent = record(key, at, { count }).filter((each) => at - each.at < 6000 && !each.isGap);
  const seconds = (at - recent[0].at) / 1000;
  return seconds > 0 ? Math.max(count - recent[0].count, 0) / seconds : null;
}
