// The small parts that views share.

import { query } from "./api.js";
import { h } from "./dom.js";
import { whole, words } from "./format.js";
import { stringify } from "./json.js";
import { DEFAULT_NAME, givenName } from "./session.js";

/** @typedef {import("./dom.js").Child} Child */

const MAX_TEXT_CHARS = 70_000;
const TONES = {
  good: ["answered", "completed"],
  busy: ["running", "queued", "sent"],
  warn: [
    "waiting",
    "needs_person",
    "in_doubt",
    "interrupted",
    "compensating",
    "unanswered",
    "held",
    "backoff",
    "passed_over",
  ],
  bad: ["failed", "refused"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state));
export const badge = (text, tone) => h("span.badge", { class: tone }, text);
export const stateBadge = (state) => badge(words(state), toneOf(state));
export const runState = (run) =>
  run.waiting_for_worker && run.state !== "needs_person"
    ? badge("Waiting for a worker", "warn")
    : stateBadge(run.state);
export const href = (view, values = {}) => `#/${view}${query(values)}`;
export const muted = (...text) => h("span.muted", null, text);
export const code = (text) => h("code", null, text);
export const loading = () => h("p.empty", { key: "loading" }, "Loading…");
export const runLink = (id) => h("a", { href: href("run", { id }) }, id);
export const agentLink = (agent, key) =>
  agent ? h("a", { href: href("calls", { agent, key }) }, agent) : muted("No name");
/** Agents of different Tidegate keys can have the same name. */
export const keyNote = (key) => key && h("small.muted.below", null, `key ${key}`);

/** `off` keeps the button focusable, which `disabled` would not, so the keyboard does not lose its place. */
export function button(label, onclick, { off = false, ...props } = {}) {
  return h("button", { type: "button", ...props, "aria-disabled": off || null, onclick: off ? null : onclick }, label);
}

export const field = (label, control) => h("label.field", null, h("span", null, label), control);

export function nameField() {
  const oninput = (event) => givenName.set(event.target.value);
  return field("Your name", h("input", { value: givenName.get(), placeholder: DEFAULT_NAME, maxlength: 100, oninput }));
}

export function heading(title, note, ...controls) {
  return h(
    "div.heading",
    null,
    h("div", null, h("h1", { tabindex: -1 }, title), h("p.muted", null, note)),
    h("div.controls", null, controls),
  );
}

export function section(title, note, ...content) {
  return h(
    "section.card",
    { "aria-label": title },
    h("header", null, h("h2", null, title), note && h("p.muted", null, note)),
    content,
  );
}

export function empty(title, ...advice) {
  return h("div.empty", { key: "empty" }, h("strong", null, title), h("p", null, advice));
}

/** @param {[string, Child][]} pairs those with no value are left out */
export function facts(pairs) {
  const fact = ([name, value]) => value != null && h("div", null, h("dt", null, name), h("dd", null, value));
  return h("dl.facts", null, pairs.map(fact));
}

/** A bar that is `share` full, with `more` in a lighter shade after it. */
export function meter(share, tone, more = 0) {
  const bar = (name, part) => h(name, { width: `${Math.min(Math.max(part || 0, 0), 1) * 100}%`, height: "100%" });
  return h("svg.meter", { class: tone, "aria-hidden": true }, bar("rect.more", share + more), bar("rect", share));
}

/**
 * @template Row
 * @param {{title: string, cell: (row: Row) => Child, class?: string}[]} columns
 * @param {Row[]} rows
 * @param {(row: Row) => unknown} keyOf
 */
export function table(columns, rows, keyOf, id) {
  const title = (column) => h("th", { scope: "col", class: column.class }, column.title);
  const cell = (row) => (column) => h("td", { class: column.class, "data-title": column.title }, column.cell(row));
  const line = (row) => h("tr", { key: keyOf(row) }, columns.map(cell(row)));
  return h("table", null, h("thead", null, h("tr", null, columns.map(title))), h("tbody", { id }, rows.map(line)));
}

export function textBlock(text) {
  const cut = text.length - MAX_TEXT_CHARS;
  return h(
    "pre",
    { tabindex: 0 },
    text.slice(0, MAX_TEXT_CHARS),
    cut > 0 && muted(`\n… ${whole(cut)} more characters`),
  );
}

export const folded = (summary, text) => h("details", null, h("summary", null, summary), textBlock(text));

/** A button that lengthens a listing, if `count` rows exist and it shows only `size.limit`. */
export function showMore(label, count, size, page) {
  const grow = () => {
    size.limit += size.step;
    page.refresh();
  };
  return count > size.limit && h("div.controls", null, button(`${label} (${whole(count - size.limit)} left)`, grow));
}

/** The length of a listing, for `showMore`. */
export const listSize = (step) => ({ limit: step, step });

/** Shows a short value inline, and a long one collapsed. */
export function jsonValue(value) {
  const text = stringify(value);
  if (text.length <= 80) return code(text);
  return folded(code(`${text.slice(0, 60)}…`), stringify(value, 2));
}

/** Says that a `SteadyList` is holding its rows in place. It always takes its space, so no row shifts. */
export function heldNote(list, draw) {
  const show = () => {
    list.catchUp();
    draw();
  };
  return h(
    "div.held",
    null,
    muted(list.isHeld ? "Paused while you read" : list.newestFirst ? "Newest first" : "Heaviest first"),
    button(list.newestFirst ? "Show newer" : "Sort again", show, { off: !list.isHeld, class: "small" }),
  );
}
