// Keeps the map's labels apart: names that are cut still differ, and no label covers another.

// The positions that a label may take, as fractions of its line's length, the best first.
const SHARES = [0.5, ...[...Array(10).keys()].flatMap((at) => [0.46 - at * 0.04, 0.54 + at * 0.04])];
const GAP = 3;
// A label is first given this much room, so that it stays put while its figures change.
const STEADY_WIDTH = 130;

/** Maps each name to a label of about `most` characters, cut so that the labels still differ. */
export function shortNames(names, most) {
  const distinct = [...new Set(names)];
  const cutAfter = (head) => (name) =>
    name.length > most ? `${name.slice(0, head)}…${name.slice(name.length - most + head + 1)}` : name;
  const from = (start) => (name) =>
    name.length > most
      ? `…${name.slice(start, start + most - 2)}${name.length > start + most - 2 ? "…" : ""}`
      : name;
  const [first = ""] = distinct;
  const fork = [...first].findIndex((letter, at) => distinct.some((each) => each[at] !== letter));
  const cuts = [cutAfter(Math.floor(most / 3)), cutAfter(most - 1), from(Math.max(fork - 4, 0))];
  const cut = cuts.find((each) => new Set(distinct.map(each)).size === distinct.length);
  return new Map(distinct.map((name) => [name, cut ? cut(name) : name]));
}

/** A box has the `x` and `y` of its centre, a `width` and a `height`. */
const overlap = (one, other) =>
  Math.abs(one.x - other.x) < (one.width + other.width) / 2 + GAP &&
  Math.abs(one.y - other.y) < (one.height + other.height) / 2 + GAP;

function crosses({ from, to }, box) {
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  const middle = { x: from.x + dx / 2, y: from.y + dy / 2 };
  const distance = Math.abs(dx * (box.y - from.y) - dy * (box.x - from.x));
  return (
    distance < (Math.abs(dx) * box.height + Math.abs(dy) * box.width) / 2 &&
    overlap({ ...middle, width: Math.abs(dx), height: Math.abs(dy) }, box)
  );
}

/**
 * Each link has `from`, `to` and the size of its label. Returns for each a spot on its line, and
 * whether the label `fits` there. A spot that no other line crosses is preferred, as it is unambiguous.
 */
export function placeLabels(links, sites) {
  const taken = [...sites];
  return links.map((link) => {
    // The ends are sorted, so that a label stays put when the traffic changes direction.
    const [from, to] = [link.from, link.to].sort((one, other) => one.x - other.x || one.y - other.y);
    const freeBoxes = (width, height) =>
      SHARES.map((share) => ({
        x: from.x + (to.x - from.x) * share,
        y: from.y + (to.y - from.y) * share,
        width,
        height,
      })).filter((box) => !taken.some((other) => overlap(box, other)));
    const steady = freeBoxes(Math.max(link.width, STEADY_WIDTH), link.height);
    const box =
      steady.find((each) => links.every((other) => other === link || !crosses(other, each))) ??
      steady[0] ??
      freeBoxes(link.width, link.height)[0];
    const spot = box ?? freeBoxes(8, 8)[0] ?? { ...from, width: 0, height: 0 };
    taken.push(spot);
    return { ...spot, fits: Boolean(box) };
  });
}
