// Line charts of one value a second, and bar charts. The drawing stretches to fit; the labels are HTML, so they do not.

import { h } from "./dom.js";

/** The chart's width in seconds: the history rounded up to whole minutes, so that a short history stays readable. */
export const spanFor = (samples) => 60 * Math.max(Math.ceil(samples / 60), 1);

/** The ticks and their rules, around a drawing that is `width` by 100. */
function frame({ label, width, ticks }, drawing) {
  const level = (_, index) => h("path.rule", { d: `M0,${(100 * index) / (ticks.length - 1)}H${width}` });
  const props = { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  return h(
    "div.chart",
    null,
    h(
      "div.ticks",
      { "aria-hidden": true },
      ticks.map((tick) => h("span", null, tick)),
    ),
    h("svg", props, ticks.map(level), drawing),
  );
}

/**
 * @param {object} chart
 * @param {string} chart.label what it shows, for a screen reader
 * @param {{values: number[], class: string, filled?: boolean}[]} chart.series later ones are drawn on top
 * @param {number} chart.span seconds
 * @param {number} chart.top the value at the upper edge
 * @param {string[]} chart.ticks evenly spaced, from the top
 */
export function chart({ label, series, span, top, ticks }) {
  const line = ({ values, filled, class: name }) => {
    if (!values.length) return null;
    const first = span - values.length;
    const point = (value, index) => `${first + index},${(100 - 100 * Math.min(value / top, 1)).toFixed(1)}`;
    const d = `M${values.map(point).join(" ")}h0`;
    return h("g", { class: name }, filled && h("path.area", { d: `${d}V100H${first}Z` }), h("path.line", { d }));
  };
  return frame({ label, width: span - 1, ticks }, series.map(line));
}

export const axis = (first, last) =>
  h("div.axis", { "aria-hidden": true }, h("span", null, first), h("span", null, last));
export const timeAxis = (span) => axis(`${span / 60} min ago`, "now");

/**
 * @param {object} chart
 * @param {string} chart.label what it shows, for a screen reader
 * @param {{value: number, title: string, onclick?: () => void}[]} chart.bars
 * @param {(value: number) => string} chart.format
 */
export function barChart({ label, bars, format }) {
  const highest = Math.max(...bars.map((bar) => bar.value)) || 1;
  const unit = 10 ** Math.floor(Math.log10(highest));
  const top = Math.ceil(highest / unit) * unit;
  const column = ({ value, title, onclick }, x) => {
    const height = value && Math.max((100 * value) / top, 1);
    return h(
      "g.bar",
      { onclick },
      h("title", null, title),
      h("rect.target", { x, width: 1, height: 100 }),
      h("rect", { x: x + 0.12, width: 0.76, y: 100 - height, height }),
    );
  };
  return frame({ label, width: bars.length, ticks: [top, top / 2, 0].map(format) }, bars.map(column));
}
