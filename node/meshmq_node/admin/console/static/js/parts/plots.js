// Charts of the samples that samples.js gathers.

import uPlot from "../../vendor/uplot/uPlot.esm.js";
import * as format from "../format.js";
import { html, useEffect, useRef } from "../ui.js";
import { useWidth } from "./use-width.js";

const TREND_SAMPLES = 30;
const HEIGHT = 200;
const SECONDS_MIN = 60;
// A canvas cannot follow the theme, so these colours suit both the light and the dark one.
const COLOURS = ["#6c70f0", "#12a48a"];
const INK = "#7c8498";
const FONT = "11px Inter, system-ui, sans-serif";
const GRID = "#7c849826";

export function Trend({ samples, of }) {
  const values = samples
    .slice(-TREND_SAMPLES)
    .map((each) => each[of])
    .filter((each) => each != null);
  const most = Math.max(...values, 1);
  const drawn = values.length === 1 ? [values[0], values[0]] : values;
  const points = drawn.map(
    (value, at) => `${(at * 100) / (drawn.length - 1)},${22 - (value / most) * 20}`,
  );
  const change = values.at(-1) - values[0];
  const label = change > 0 ? "Rising" : change < 0 ? "Falling" : "Steady";
  return html`<svg class="trend" viewBox="0 0 100 24" preserveAspectRatio="none" role="img"
    aria-label=${label}>
    <polygon points="0,24 ${points.join(" ")} 100,24" />
    <polyline points=${points.join(" ")} />
  </svg>`;
}

/** A legend's entry: the value under the pointer or, with none there, the latest. */
const reading = (show) => (plot, value, series, at) =>
  show(at == null ? plot.data[series]?.at(-1) : value);

function optionsFor(lines, width) {
  const axis = {
    stroke: INK,
    font: FONT,
    gap: 8,
    grid: { stroke: GRID, width: 1 },
    ticks: { show: false },
  };
  const wholeSteps = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) =>
    [1, 2, 5].map((each) => each * 10 ** power),
  );
  return {
    width,
    height: HEIGHT,
    cursor: { drag: { x: false }, y: false },
    scales: {
      x: { range: (_, least, most) => [Math.min(least, most - SECONDS_MIN), most] },
      y: { range: (_, least, most) => [0, Math.max(most * 1.15, 2)] },
    },
    axes: [
      {
        ...axis,
        space: 90,
        size: 30,
        values: (_, ticks) => ticks.map((each) => format.clock(each * 1000)),
      },
      { ...axis, incrs: wholeSteps, values: (_, ticks) => ticks.map(format.brief) },
    ],
    series: [
      { label: "Time", value: reading((seconds) => format.clock(seconds && seconds * 1000)) },
      ...lines.map(([, label], at) => ({
        label,
        stroke: COLOURS[at],
        // The two lines often coincide, so the second is dashed to let the first show through.
        ...(at ? { dash: [5, 5] } : { fill: `${COLOURS[at]}24` }),
        width: 2,
        points: { show: false },
        value: reading(format.count),
      })),
    ],
  };
}

/** Each line is a key of the samples, and its label. */
export function Plot({ samples, lines }) {
  const [holder, width] = useWidth();
  const plot = useRef();
  useEffect(() => {
    plot.current = new uPlot(optionsFor(lines, holder.current.clientWidth), [], holder.current);
    return () => plot.current.destroy();
  }, []);
  useEffect(() => void (width && plot.current.setSize({ width, height: HEIGHT })), [width]);
  useEffect(() => {
    const columns = lines.map(([key]) => samples.map((each) => each[key] ?? null));
    plot.current.setData([samples.map((each) => each.at / 1000), ...columns]);
  }, [samples.at(-1)]);
  return html`<div class="plot" ref=${holder}></div>`;
}
