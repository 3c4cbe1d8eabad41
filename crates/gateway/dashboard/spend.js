// Spending from the usage ledger: over time, by team, key, agent or model, and against each budget.

import { download, get } from "./api.js";
import { budgetsPanel } from "./budgets.js";
import { axis, barChart } from "./chart.js";
import { toast } from "./dialogs.js";
import { h } from "./dom.js";
import { filters } from "./filters.js";
import { capital, compact, counted, percent, usd, whole } from "./format.js";
import { divide, isDay, presets, rangeOf } from "./periods.js";
import { extent } from "./session.js";
import { SteadyList } from "./steady.js";
import * as ui from "./widgets.js";

/** Choosing a row narrows the page to it, and breaks it down by the next of these. */
const NAMES = ["team", "key", "agent", "model"];
const OTHER = "(other)";
/** A report reads the whole range, so it is fetched less often than the live views are. */
const REPORT_EVERY_MS = 5000;
const PAGE = 50;

function totals(total) {
  const cached = h(
    "small.muted.below",
    null,
    `${percent(total.cached_tokens / total.input_tokens || 0)} of input cached`,
  );
  return h(
    "section.totals",
    { "aria-label": "Totals" },
    ui.facts([
      ["Spend", usd(total.usd)],
      ["Of which estimated", total.estimated_usd > 0 ? usd(total.estimated_usd) : null],
      ["Calls", compact(total.calls)],
      ["Tokens in", compact(total.input_tokens)],
      ["Tokens out", compact(total.output_tokens)],
      [total.saved_usd < 0 ? "Cache cost extra" : "Cache saved", [usd(Math.abs(total.saved_usd)), cached]],
    ]),
  );
}

function overTime({ column, periods, rows }, narrow) {
  const byPeriod = new Map(rows.map((row) => [row[column], row]));
  const bar = (period) => {
    const { usd: value = 0, calls = 0 } = byPeriod.get(period) ?? {};
    const onclick = column === "hour" ? null : () => narrow(rangeOf(period));
    return { value, title: `${period}: ${usd(value)}, ${counted(calls, "call")}`, onclick };
  };
  return ui.section(
    "Over time",
    `By ${column}, in UTC${column === "hour" ? "" : ". Choose a bar to see it alone"}`,
    h(
      "div.tall.spend",
      null,
      barChart({ label: `Spending by ${column}`, bars: periods.map(bar), format: usd }),
      axis(periods[0], periods.at(-1)),
    ),
  );
}

function breakdownTable({ by, total }, rows, linkTo) {
  const name = (row) => {
    if (row[by] === OTHER) return ui.muted("All others");
    return row[by] == null ? ui.muted(`No ${by}`) : h("a", { href: linkTo(row[by]) }, row[by]);
  };
  const spend = (row) => [
    usd(row.usd),
    row.estimated_usd > 0 && h("small.muted.below", null, `${usd(row.estimated_usd)} estimated`),
  ];
  const columns = [
    { title: capital(by), class: "lead", cell: name },
    { title: "Share", class: "bar", cell: (row) => ui.meter(row.usd / total.usd) },
    { title: "Spend", class: "number", cell: spend },
    { title: "Calls", class: "number", cell: (row) => whole(row.calls) },
    { title: "Tokens in", class: "number", cell: (row) => compact(row.input_tokens) },
    { title: "Tokens out", class: "number", cell: (row) => compact(row.output_tokens) },
    { title: "Cache saved", class: "number", cell: (row) => usd(row.saved_usd) },
  ];
  return ui.table(columns, rows, (row) => row[by], "breakdown");
}

/** @type {import("./main.js").ViewMaker} */
export function spend(page) {
  const kinds = {
    since: null,
    until: null,
    by: ["day", "month", ...NAMES],
    team: null,
    key: null,
    agent: null,
    model: null,
  };
  const filter = filters(page, "spend", kinds);
  const linkWith = (change) => ui.href("spend", { ...filter.values, ...change });
  const budgets = budgetsPanel(page);
  let [limit, loadedAt] = [PAGE, -Infinity];
  let report, list, isLoaded;

  /** What the URL asks for, with defaults for the rest. */
  function chosen(status) {
    const { since, until, by, ...names } = filter.values;
    const usual = presets(status.now)["This month"];
    const end = isDay(until) ? until : usual.until;
    const range = [isDay(since) ? since : `${end.slice(0, 7)}-01`, end].sort();
    return { query: { ...names, since: range[0], until: range[1] }, by };
  }

  /** Unless one was chosen, takes the first column that tells the rows apart. */
  async function loadBreakdown(query, by) {
    const columns = by ? [by] : NAMES.filter((name) => !query[name]);
    for (const column of columns.length ? columns : ["day"]) {
      const answer = await get("usage", { ...query, by: column, limit });
      if (answer.rows.length > 1 || column === (columns.at(-1) ?? "day")) return { ...answer, by: column };
    }
  }

  async function loadReport(status) {
    const { query, by } = chosen(status);
    const chart = divide(query);
    const [series, breakdown] = await Promise.all([
      get("usage", { ...query, by: chart.column }),
      loadBreakdown(query, by || (report?.breakdown.rows.length > 1 && report.breakdown.by)),
    ]);
    if (breakdown.by !== report?.breakdown.by) list = new SteadyList("breakdown", (row) => row[breakdown.by]);
    list.update(breakdown.rows);
    // Rows that were asked for must not be held back, or they would come after "All others".
    if (loadedAt === -Infinity) list.catchUp();
    [report, loadedAt] = [{ query, breakdown, chart: { ...chart, rows: series.rows } }, performance.now()];
  }

  async function save() {
    const { query, breakdown } = report;
    // With agents too, a long range can have millions of rows.
    const by = breakdown.by === "agent" ? "day,team,key,agent,model" : "day,team,key,model";
    await download("usage", { ...query, by, format: "csv" }, `usage-${query.since}-${query.until}.csv`).catch((error) =>
      toast(`Nothing was downloaded. ${error.message}`, "bad"),
    );
  }

  function showMore() {
    [limit, loadedAt] = [limit + PAGE, -Infinity];
    page.refresh();
  }

  function breakdown() {
    const { by, rows } = report.breakdown;
    const linkTo = (value) => linkWith({ ...(NAMES.includes(by) ? { [by]: value } : rangeOf(value)), by: "" });
    return ui.section(
      "Breakdown",
      `By ${by}`,
      rows.length
        ? [NAMES.includes(by) && ui.heldNote(list, page.draw), breakdownTable(report.breakdown, list.rows, linkTo)]
        : ui.empty("Nothing was spent", "No usage in these days matches."),
      NAMES.includes(by) && rows.length > limit && h("div.controls", null, ui.button("Show more rows", showMore)),
    );
  }

  function choices(status) {
    const { query } = chosen(status);
    const preset = ([name, range]) => {
      const isCurrent = range.since === query.since && range.until === query.until;
      return h("a.chip", { href: linkWith(range), "aria-current": isCurrent ? "true" : null }, name);
    };
    const removal = (name) =>
      filter.values[name] &&
      h(
        "a.chip.set",
        { href: linkWith({ [name]: "" }), title: "Remove this filter" },
        `${capital(name)}: ${filter.values[name]} ×`,
      );
    return h(
      "nav.controls",
      { "aria-label": "Range" },
      Object.entries(presets(status.now)).map(preset),
      NAMES.map(removal),
    );
  }

  return {
    title: "Spend",
    async load(status) {
      const isDue = performance.now() - loadedAt >= REPORT_EVERY_MS;
      await Promise.all([budgets.load(), isDue && loadReport(status)]);
      isLoaded = true;
    },
    render(status) {
      return [
        ui.heading(
          "Spend",
          `What ${extent(status)} has spent.`,
          filter.date("since", "From"),
          filter.date("until", "To"),
          filter.control("by", "Break down by", "Automatic"),
          ui.button("Download CSV", save, { off: !report }),
        ),
        choices(status),
        isLoaded
          ? [
              report.breakdown.warning && h("p.notice.warn", null, report.breakdown.warning),
              totals(report.breakdown.total),
              overTime(report.chart, (range) => page.go(linkWith(range))),
              breakdown(),
              budgets.render(status),
            ]
          : ui.loading(),
      ];
    },
  };
}
