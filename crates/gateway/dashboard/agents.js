// Lists agents by tokens or spend, with the guards and budgets that apply to them.

import { get } from "./api.js";
import { budgetKey, budgetsSection } from "./budgets.js";
import { h } from "./dom.js";
import { NONE, ago, compact, counted, promptCache, usd, whole } from "./format.js";
import { guardsPanel } from "./guards.js";
import { SteadyList } from "./steady.js";
import { agentLink, button, code, empty, field, heading, href, loading, meter, section, table } from "./widgets.js";

const PAGE = 100;

const keyOf = (agent) => JSON.stringify([agent.name, agent.key]);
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
    {
      title: "Agent",
      class: "lead",
      cell: (agent) => [agentLink(agent.name), agent.key && h("small.muted.below", null, `key ${agent.key}`)],
    },
    {
      title: sort === "usd" ? "Spend, compared" : "Tokens, compared",
      class: "bar",
      cell: (agent) => meter(weight(agent) / most),
    },
    { title: "Tokens in", class: "number", cell: (agent) => compact(agent.input_tokens) },
    { title: "Tokens out", class: "number", cell: (agent) => compact(agent.output_tokens) },
    { title: "Spend", class: "number", cell: spend },
    { title: "Prompt cache", class: "number", cell: cached },
    { title: "Calls", class: "number", cell: (agent) => whole(agent.calls) },
    { title: "Failed", class: "number", cell: (agent) => whole(agent.failed) },
    { title: "Last seen", class: "number", cell: (agent) => ago(agent.last_seen, now) },
  ];
  return table(columns, agents, keyOf, "agents");
}

/** @type {import("./main.js").ViewMaker} */
export function agents(page) {
  const sort = page.params.get("sort") === "usd" ? "usd" : "tokens";
  const guards = guardsPanel(page);
  const list = new SteadyList("agents", keyOf);
  const budgets = new SteadyList("budgets", budgetKey);
  let limit = PAGE;
  let counts;

  function showMore() {
    limit += PAGE;
    page.refresh();
  }

  const sorter = h(
    "select",
    { value: sort, onchange: (event) => page.go(href("agents", { sort: event.target.value })) },
    h("option", { value: "tokens" }, "Tokens"),
    h("option", { value: "usd" }, "Spend"),
  );

  return {
    title: "Agents",
    async load() {
      const stopped = await guards.load(limit);
      const spending = await get("budgets", { limit });
      const answer = await get("agents", { limit, sort });
      budgets.update(spending.budgets);
      list.update(answer.agents);
      counts = { stopped, budgets: spending.count, agents: answer.count };
    },
    render(status) {
      const top = heading("Agents", "Who uses what, and what restrains them.", field("Sort agents by", sorter));
      if (!counts) return [top, loading()];
      return [
        top,
        guards.render(status),
        budgetsSection(budgets.rows, counts.budgets, status.now),
        section(
          "Usage",
          `${counted(counts.agents, "agent")} on this replica, since it started`,
          list.rows.length
            ? agentsTable(list.rows, sort, status.now)
            : empty(
                "No agent has called yet",
                "Name each caller with the ",
                code("x-tidegate-agent"),
                " header to tell them apart here.",
              ),
        ),
        Math.max(...Object.values(counts)) > limit && h("div.controls", null, button("Show more", showMore)),
      ];
    },
  };
}
