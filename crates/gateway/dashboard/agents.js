// Lists agents by tokens or spend, with the guards and budgets that apply to them.

import { get } from "./api.js";
import { budgetsPanel } from "./budgets.js";
import { h } from "./dom.js";
import { NONE, ago, compact, counted, promptCache, usd, whole } from "./format.js";
import { guardsPanel } from "./guards.js";
import { extent, totalsPeriod } from "./session.js";
import { SteadyList } from "./steady.js";
import * as ui from "./widgets.js";

const keyOf = (agent) => JSON.stringify([agent.name, agent.key, agent.team]);
const tokensOf = (agent) => agent.input_tokens + agent.output_tokens;

function agentsTable(agents, sort, now) {
  const weight = sort === "usd" ? (agent) => agent.usd : tokensOf;
  const most = Math.max(...agents.map(weight));
  const spend = (agent) => [
    usd(agent.usd),
    agent.estimated_usd > 0 && h("small.muted.below", null, `${usd(agent.estimated_usd)} estimated`),
  ];
  const cached = (agent) => {
    const [rate, dollars] = promptCache(agent.prompt_cache) ?? [NONE];
    return [rate, dollars && h("small.muted.below", null, dollars)];
  };
  const columns = [
    { title: "Agent", class: "lead", cell: ({ name, key }) => [ui.agentLink(name, key), ui.keyNote(key)] },
    {
      title: sort === "usd" ? "Spend, compared" : "Tokens, compared",
      class: "bar",
      cell: (agent) => ui.meter(weight(agent) / most),
    },
    { title: "Tokens in", class: "number", cell: (agent) => compact(agent.input_tokens) },
    { title: "Tokens out", class: "number", cell: (agent) => compact(agent.output_tokens) },
    { title: "Spend", class: "number", cell: spend },
    { title: "Prompt cache", class: "number", cell: cached },
    { title: "Calls", class: "number", cell: (agent) => whole(agent.calls) },
    { title: "Failed", class: "number", cell: (agent) => whole(agent.failed) },
    { title: "Last seen", class: "number", cell: (agent) => ago(agent.last_seen, now) },
  ];
  return ui.table(columns, agents, keyOf, "agents");
}

/** @type {import("./main.js").ViewMaker} */
export function agents(page) {
  const sort = page.params.get("sort") === "usd" ? "usd" : "tokens";
  const [guards, budgets] = [guardsPanel(page), budgetsPanel(page)];
  const [list, size] = [new SteadyList("agents", keyOf), ui.listSize(100)];
  let count;

  const sorter = h(
    "select",
    { value: sort, onchange: (event) => page.go(ui.href("agents", { sort: event.target.value })) },
    h("option", { value: "tokens" }, "Tokens"),
    h("option", { value: "usd" }, "Spend"),
  );

  const usage = (status) =>
    ui.section(
      "Usage",
      `${counted(count, "agent")} across ${extent(status)}, ${totalsPeriod(status)}`,
      list.rows.length
        ? [ui.heldNote(list, page.draw), agentsTable(list.rows, sort, status.now)]
        : ui.empty(
            "No agent has called yet",
            "Name each caller with the ",
            ui.code("x-tidegate-agent"),
            " header to tell them apart here.",
          ),
      ui.showMore("Show more agents", count, size, page),
    );

  return {
    title: "Agents",
    async load() {
      const [answer] = await Promise.all([get("agents", { limit: size.limit, sort }), guards.load(), budgets.load()]);
      list.update(answer.agents);
      count = answer.count;
    },
    render: (status) => [
      ui.heading("Agents", "Who uses what, and what restrains them.", ui.field("Sort agents by", sorter)),
      count === undefined ? ui.loading() : [guards.render(status), usage(status), budgets.render(status)],
    ],
  };
}
