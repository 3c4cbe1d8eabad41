// Recent calls, each with its timeline.

import { get, segment } from "./api.js";
import { h } from "./dom.js";
import { filters } from "./filters.js";
import { NONE, compact, counted, duration, moment, promptCache, usd, whole, words } from "./format.js";
import { extent } from "./session.js";
import { SteadyList } from "./steady.js";
import * as ui from "./widgets.js";

const COLUMNS = ["Started", "Agent", "Model", "State", "Waited", "Took", "Tokens"];

const OUTCOMES = `waiting running answered abandoned failed auth budget circuit_open content_filter
  context_length deadline guard invalid_request not_found overloaded quota_exhausted server_error throttled
  too_large`.split(/\s+/);

const isOver = (call) => call.state !== "waiting" && call.state !== "running";

function moments({ timeline }) {
  const row = ({ at, kind, target, text, provider_message: message }) =>
    h(
      "li",
      { class: ui.toneOf(kind) },
      h("span.at", null, `+${duration(at)}`),
      h(
        "div",
        null,
        [h("strong", null, words(kind)), " ", target && ui.code(target), " ", h("span", null, text)],
        message && h("q.below", null, message),
      ),
    );
  return h("ol.timeline", { "aria-label": "Timeline" }, timeline.map(row));
}

function prompt(detail, status) {
  if (!status.records_prompts) {
    return h(
      "p.muted",
      null,
      "Prompts are not recorded. To see them, start the gateway with ",
      ui.code("--record-prompts"),
      ".",
    );
  }
  if (!detail) return null;
  if (detail.prompt == null) return h("p.muted", null, "This replica does not have this call's prompt.");
  return [h("h2.eyebrow", null, "Prompt"), ui.textBlock(detail.prompt)];
}

function explanation(call, detail, status) {
  const mark = call.estimated ? " (estimated)" : "";
  const tokens =
    call.input_tokens == null ? null : `${whole(call.input_tokens)} in, ${whole(call.output_tokens ?? 0)} out${mark}`;
  return h(
    "div.explanation",
    null,
    moments(call),
    ui.facts([
      ["Agent", ui.agentLink(call.agent, call.key)],
      ["Task", call.task && h("a", { href: ui.href("calls", { task: call.task }) }, call.task)],
      ["Key", call.key],
      ["Team", call.team],
      ["Profile", call.profile],
      ["Target", call.target],
      ["Attempts", call.attempts],
      ["Error", call.error],
      ["Tokens", tokens],
      ["Cost", call.usd == null ? null : usd(call.usd)],
      ["Prompt cache", promptCache(call.prompt_cache)?.join(", ")],
      ["Call", call.id],
    ]),
    call.forgotten ? h("p.muted", null, "The gateway no longer remembers this call.") : prompt(detail, status),
  );
}

/** Why the call waits, or else what was unusual about it. */
function remark({ state, error, attempts, timeline }) {
  const latest = timeline.at(-1);
  if (state === "waiting" && latest?.kind === "held") return latest.text.replace(/^waiting /, "");
  if (error) return error;
  if (timeline.some((moment) => moment.kind === "passed_over")) return "fell back";
  return attempts > 1 && counted(attempts, "attempt");
}

function summary(call) {
  const note = remark(call);
  const cells = [
    moment(call.started_at),
    call.agent ?? ui.muted("No name"),
    call.model,
    [
      call.forgotten && !isOver(call) ? ui.badge("Unknown") : ui.stateBadge(call.state),
      " ",
      note && h("small.muted", null, note),
    ],
    duration(call.waited_seconds),
    duration(call.seconds),
    call.input_tokens == null
      ? NONE
      : (call.estimated ? "≈" : "") + compact(call.input_tokens + (call.output_tokens ?? 0)),
  ];
  return h(
    "summary.call-row",
    null,
    cells.map((cell, index) => h("span", { "data-title": COLUMNS[index] }, cell)),
  );
}

/** @type {import("./main.js").ViewMaker} */
export function calls(page) {
  const kinds = { agent: null, key: null, task: null, id: null, outcome: OUTCOMES, troubled: ["true"] };
  const filter = filters(page, "calls", kinds);
  const list = new SteadyList("calls", (call) => call.id, { newestFirst: true });
  /** By id: the expanded calls, with the details fetched for each. */
  const opened = new Map();

  /** Rows that are held in place must stay current, even after newer calls have pushed them out of the listing. */
  async function followUnlisted() {
    const stale = list.rows.filter((call) => call.gone && !call.forgotten && !isOver(call));
    if (!stale.length) return;
    const { calls } = await get("calls", { id: stale.map((call) => call.id).join(), limit: stale.length });
    for (const row of stale) Object.assign(row, calls.find((call) => call.id === row.id) ?? { forgotten: true });
  }

  async function loadDetail(call) {
    const detail = await get(`calls/${segment(call.id)}`).catch((error) => {
      if (error.status !== 404) throw error;
      return {};
    });
    if (opened.has(call.id)) opened.set(call.id, detail);
  }

  function row(call, status) {
    const ontoggle = ({ target }) => {
      if (target.open) opened.set(call.id, null);
      else opened.delete(call.id);
      page.draw();
      if (target.open) page.refresh();
    };
    const detail = opened.has(call.id) && explanation(call, opened.get(call.id), status);
    return h("details.call", { key: call.id, ontoggle }, summary(call), detail);
  }

  function listing(status) {
    if (!list.rows) return ui.loading();
    if (list.rows.length) {
      return [
        ui.heldNote(list, page.draw),
        h(
          "div.call-row.titles",
          { "aria-hidden": true },
          COLUMNS.map((title) => h("span", null, title)),
        ),
        h(
          "div",
          { id: "calls" },
          list.rows.map((call) => row(call, status)),
        ),
      ];
    }
    return filter.isSet
      ? ui.empty(
          "No recent call matches",
          "A name or an id has to match in full. ",
          h("a", { href: ui.href("calls") }, "Show all calls"),
        )
      : ui.empty(
          "No calls yet",
          "Send one through this gateway, and it appears here with the reason for each wait, retry and fallback.",
        );
  }

  return {
    title: "Calls",
    async load() {
      list.update((await get("calls", { limit: 100, ...filter.values })).calls);
      await followUnlisted();
      await Promise.all(list.rows.filter((call) => opened.get(call.id) === null).map(loadDetail));
    },
    render: (status) => [
      ui.heading(
        "Calls",
        `The latest across ${extent(status)}. Open one to see why it went as it did.`,
        filter.control("agent", "Agent"),
        filter.values.key && filter.control("key", "Key"),
        filter.control("task", "Task"),
        filter.control("id", "Call id"),
        filter.control("outcome", "Outcome"),
        filter.check("troubled", "Only troubled"),
      ),
      h("div.card", null, listing(status)),
    ],
  };
}
