// Recent calls, each with its timeline.

import { get, segment } from "./api.js";
import { h } from "./dom.js";
import { NONE, compact, counted, duration, moment, promptCache, usd, whole, words } from "./format.js";
import { SteadyList } from "./steady.js";
import * as ui from "./widgets.js";

const COLUMNS = ["Started", "Agent", "Model", "State", "Waited", "Took", "Tokens"];

// Includes the start time, because ids are reused after the gateway restarts.
const keyOf = (call) => `${call.id} ${call.started_at}`;
const isOver = (call) => call.state !== "waiting" && call.state !== "running";

function moments({ timeline }) {
  const row = ({ at, kind, target, text }) =>
    h(
      "li",
      { class: ui.toneOf(kind) },
      h("span.at", null, `+${duration(at)}`),
      h("div", null, h("strong", null, words(kind)), " ", target && ui.code(target), " ", h("span", null, text)),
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
  if (detail.prompt == null) return h("p.muted", null, "This call's prompt is not available.");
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
      ["Agent", ui.agentLink(call.agent)],
      ["Task", call.task],
      ["Key", call.key],
      ["Profile", call.profile],
      ["Target", call.target],
      ["Attempts", call.attempts],
      ["Error", call.error],
      ["Tokens", tokens],
      ["Cost", call.usd == null ? null : usd(call.usd)],
      ["Prompt cache", promptCache(call.prompt_cache)?.join(", ")],
      ["Call", call.id],
    ]),
    detail?.forgotten ? h("p.muted", null, "The gateway no longer remembers this call.") : prompt(detail, status),
  );
}

/** Why the call waits, or else what was unusual about it. */
function remark({ state, error, attempts, timeline }) {
  const latest = timeline.at(-1);
  if (state === "waiting" && latest?.kind === "held") return latest.text.replace(/^waiting /, "");
  if (error) return error;
  if (attempts > 1) return counted(attempts, "attempt");
  return timeline.some((moment) => moment.kind === "passed_over") && "fell back";
}

function summary(call) {
  const note = remark(call);
  const cells = [
    moment(call.started_at),
    call.agent ?? ui.muted("No name"),
    call.model,
    [ui.stateBadge(call.state), " ", note && h("small.muted", null, note)],
    duration(call.waited_seconds),
    duration(call.seconds),
    call.input_tokens == null ? NONE : (call.estimated ? "≈" : "") + compact(call.input_tokens + (call.output_tokens ?? 0)),
  ];
  return h(
    "summary.call-row",
    null,
    cells.map((cell, index) => h("span", { "data-title": COLUMNS[index] }, cell)),
  );
}

/** @type {import("./main.js").ViewMaker} */
export function calls(page) {
  const filter = { agent: page.params.get("agent") ?? "", troubled: page.params.has("troubled") };
  const list = new SteadyList("calls", keyOf, { newestFirst: true });
  /** The expanded calls, with the details fetched for each. */
  const opened = new Map();
  const narrow = (change) => page.go(ui.href("calls", { ...filter, ...change }));

  /** Polls an expanded call until it ends, even after newer calls have pushed it out of the listing. */
  async function follow(call) {
    const known = opened.get(keyOf(call));
    if (known && (known.forgotten || isOver(known))) return;
    const found = await get(`calls/${segment(call.id)}`).catch((error) => {
      if (error.status !== 404) throw error;
    });
    const detail = found && keyOf(found) === keyOf(call) ? found : { ...(known ?? call), forgotten: true };
    if (opened.has(keyOf(call))) opened.set(keyOf(call), detail);
  }

  function row(listed, status) {
    const key = keyOf(listed);
    const detail = opened.get(key);
    const call = (listed.gone && detail) || listed;
    const ontoggle = ({ target }) => {
      if (target.open) opened.set(key, null);
      else opened.delete(key);
      page.draw();
      if (target.open) page.refresh();
    };
    return h("details.call", { key, ontoggle }, summary(call), opened.has(key) && explanation(call, detail, status));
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
    return filter.agent || filter.troubled
      ? ui.empty(
          "No recent call matches",
          "An agent's name has to match in full. ",
          h("a", { href: ui.href("calls") }, "Show all calls"),
        )
      : ui.empty(
          "No calls yet",
          "Send one through this gateway, and it appears here with the reason for each wait, retry and fallback.",
        );
  }

  const agentBox = h("input", {
    type: "search",
    value: filter.agent,
    placeholder: "Name, then Enter",
    onchange: (event) => narrow({ agent: event.target.value.trim() }),
    oninput: (event) => event.target.value || narrow({ agent: "" }),
  });
  const troubledBox = h("input", {
    type: "checkbox",
    checked: filter.troubled,
    onchange: (event) => narrow({ troubled: event.target.checked }),
  });

  return {
    title: "Calls",
    async load() {
      list.update((await get("calls", { limit: 100, ...filter })).calls);
      for (const call of list.rows) if (opened.has(keyOf(call))) await follow(call);
    },
    render: (status) => [
      ui.heading(
        "Calls",
        "This replica's latest. Open one to see why it went as it did.",
        ui.field("Agent", agentBox),
        h("label.check", null, troubledBox, "Only troubled"),
      ),
      h("div.card", null, listing(status)),
    ],
  };
}
