// Draws the histogram of a tensor's absolute values, with the threshold that maps to 127. Counts are on a log scale so
// that the tail is visible.

import { h, svg } from "../ui/dom.js";
import { count, counted, number, percent } from "../ui/format.js";

const MARGIN = 1.02; // This keeps a threshold at the largest value off the chart's border.

export function histogramChart({ counts, limit, threshold, largest }) {
  const width = limit / counts.length;
  const sum = (from) => counts.slice(from).reduce((a, b) => a + b, 0);
  if (largest === null || threshold === null) return h("p.bad", "This tensor had values that are NaN or infinite.");
  if (!(width > 0 && largest > 0)) return h("p.muted", "This tensor was zero in every sample.");
  const end = Math.max(largest, threshold) * MARGIN;
  const across = (value) => `${(100 * value) / end}%`;
  const decades = Math.max(Math.ceil(Math.log10(Math.max(...counts))), 1);
  // The added 0.5 keeps a bin with a count of 1 visible.
  const height = (many) => (many ? (Math.log10(many) + 0.5) / (decades + 0.5) : 0);
  const firstClipped = threshold >= largest ? counts.length : Math.ceil(threshold / width);
  const clipped = percent(sum(firstClipped) / sum(0));

  const area = (from, to) =>
    `M${from},1${counts
      .slice(from, to)
      .map((many) => `V${(1 - height(many)).toFixed(3)}h1`)
      .join("")}V1Z`;
  const powers = Array.from({ length: decades + 1 }, (_, power) => power).filter(
    (power) => decades < 7 || power % 2 === 0,
  );
  const readout = h("small.readout", "Values by magnitude |x|, on a log scale");

  function onpointermove({ clientX, currentTarget }) {
    const box = currentTarget.getBoundingClientRect();
    const bin = Math.floor((((clientX - box.left) / box.width) * end) / width);
    if (bin in counts)
      readout.textContent = `${counted(counts[bin], "value")} from ${number(bin * width)} to ${number((bin + 1) * width)}`;
  }

  const plot = h(
    "div.plot",
    {
      role: "img",
      "aria-label": `Histogram of ${count(sum(0))} values; the threshold ${number(threshold)} clips ${clipped}`,
      onpointermove,
    },
    powers.map((power) =>
      h("span.level", { style: { bottom: `${100 * height(10 ** power)}%` } }, h("span", "10", h("sup", power))),
    ),
    svg(
      "svg",
      { viewBox: `0 0 ${end / width} 1`, preserveAspectRatio: "none", "aria-hidden": "true" },
      svg("path.kept", { d: area(0, firstClipped) }),
      svg("path.clipped", { d: area(firstClipped, counts.length) }),
    ),
    ticks(end).map((value) => h("span.tick", { style: { left: across(value) } }, number(value))),
    h(
      "span.threshold",
      { "data-side": threshold > end / 2 ? "left" : "right", style: { left: across(threshold) } },
      h("span", number(threshold)),
    ),
  );
  const figures = {
    Threshold: number(threshold),
    Scale: number(threshold / 127),
    Largest: number(largest),
    Clipped: clipped,
  };
  const figure = ([name, value]) => h("span", h("span.muted", `${name} `), h("b", value));
  return [h("p.row.figures", Object.entries(figures).map(figure)), plot, readout];
}

// Returns at most six round axis ticks from 0 to `end`.
function ticks(end) {
  const power = 10 ** Math.floor(Math.log10(end / 6));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((it) => end / it < 6) ?? end;
  return Array.from({ length: Math.floor(end / step) + 1 }, (_, index) => index * step);
}
