// Line charts of one value a second. The drawing stretches to fit; the labels are HTML, so they do not.

import { h } from "./dom.js";

/** The chart's width in seconds: the history rounded up to whole minutes, so that a short history stays readable. */
export const spanFor = (samples) => 60 * Math.max(Math.ceil(samples / 60), 1);

/**
 * @param {object} chart
 * @param {string} chart.label what it shows, for a screen reader
 * @param {{values: number[], class: string, filled?: boolean}[]} chart.series later ones are drawn on top
 * @param {number} chart.span seconds
 * @param {number} chart.top the value at the upper edge
 * @param {string[]} chart.ticks evenly spaced, from the top
 */
export function chart({ label, series, span, top, ticks }) {
  const level = (_, index) => h("path.rule", { d: `M0,${(100 * index) / (ticks.length - 1)}H${span - 1}` });
  const line = ({ values, filled, class: name }) => {
    if (!values.length) return null;
    const first = span - values.length;
    const point = (value, index) => `${first + index},${(100 - 100 * Math.min(value / top, 1)).toFixed(1)}`;
    const d = `M${values.map(point).join(" ")}h0`;
    return h("g", { class: name }, filled && h("path.area", { d: `${d}V100H${first}Z` }), h("path.line", { d }));
  };
  const frame = { viewBox: `0 0 ${span - 1} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  return h(
    "div.chart",
    null,
    h(
      "div.ticks",
      { "aria-hidden": true },
      ticks.map((tick) => h("span", null, tick)),
    ),
    h("svg", frame, ticks.map(level), series.map(line)),
  );
}

export function timeAxis(span) {
  return h("div.axis", { "aria-hidden": true }, h("span", null, `${span / 60} min ago`), h("span", null, "now"));
}
