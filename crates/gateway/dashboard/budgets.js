// Spending against each budget.

import { get } from "./api.js";
import { h } from "./dom.js";
import { capital, compact, duration, percent, usd } from "./format.js";
import { extent } from "./session.js";
import { SteadyList } from "./steady.js";
import { badge, code, empty, listSize, meter, section, showMore, table } from "./widgets.js";

const UNITS = { usd, tokens: (tokens) => `${compact(tokens)} tokens` };
const NEARLY_SPENT = 0.9;

const unitsOf = (budget) => Object.keys(UNITS).filter((unit) => budget.limit[unit] != null);
const isNearlySpent = (budget) =>
  unitsOf(budget).some((unit) => budget.spent[unit] > NEARLY_SPENT * budget.limit[unit]);
const nameOf = ({ scope, name }) => (scope === "fleet" ? "Whole fleet" : `${capital(scope)} ${name}`);
const keyOf = ({ scope, period, name }) => `${scope} ${period} ${name}`;

function use({ limit, spent, set_aside, refusing }, unit) {
  const [share, show] = [spent[unit] / limit[unit], UNITS[unit]];
  const held = set_aside[unit] > 0 && `, and ${show(set_aside[unit])} set aside`;
  return h(
    "div.budget",
    null,
    h(
      "div.spread",
      null,
      h("span", null, `${show(spent[unit])} of ${show(limit[unit])}`, held),
      h("strong", null, percent(share)),
    ),
    meter(share, share >= NEARLY_SPENT && (refusing ? "bad" : "warn"), set_aside[unit] / limit[unit]),
  );
}

function budgetsTable(budgets, now) {
  const mark = (budget) => budget.refusing && badge(isNearlySpent(budget) ? "Spent" : "Refusing calls", "bad");
  const columns = [
    { title: "Budget", class: "lead", cell: (budget) => [nameOf(budget), " ", mark(budget)] },
    { title: "Used", class: "wide", cell: (budget) => unitsOf(budget).map((unit) => use(budget, unit)) },
    { title: "Period", cell: (budget) => capital(budget.period) },
    { title: "Resets in", class: "number", cell: (budget) => duration(budget.resets_at - now) },
  ];
  return table(columns, budgets, keyOf, "budgets");
}

/** @param {import("./main.js").Page} page */
export function budgetsPanel(page) {
  const [list, size] = [new SteadyList("budgets", keyOf), listSize(20)];
  let count = 0;
  return {
    async load() {
      const answer = await get("budgets", { limit: size.limit });
      list.update(answer.budgets);
      count = answer.count;
    },
    render(status) {
      // A budget that has left the listing has stale figures, and no button that must stay in place.
      const budgets = list.rows.filter((budget) => !budget.gone);
      return section(
        "Budgets",
        `Across ${extent(status)}`,
        budgets.length
          ? budgetsTable(budgets, status.now)
          : empty(
              "No budget is in use",
              "Add ",
              code("[[budgets]]"),
              " to the configuration to cap dollars or tokens. One appears here with its first call.",
            ),
        showMore("Show more budgets", count, size, page),
      );
    },
  };
}
