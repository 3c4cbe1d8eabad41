// The runs of durable tasks, a page at a time.

import { get } from "./api.js";
import { h } from "./dom.js";
import { filters } from "./filters.js";
import { ago, moment } from "./format.js";
import { SteadyList } from "./steady.js";
import * as ui from "./widgets.js";

const PAGE = 50;
const STATES = ["running", "sleeping", "needs_person", "compensating", "completed", "failed", "cancelled"];

function runsTable(runs, now) {
  const columns = [
    {
      title: "Run",
      class: "lead",
      cell: (run) => [ui.runLink(run.id), run.error && h("small.muted.below", null, run.error.slice(0, 200))],
    },
    { title: "Task", cell: (run) => run.task },
    { title: "State", cell: (run) => (run.gone ? ui.muted("Left this list") : ui.runState(run)) },
    { title: "Started", class: "number", cell: (run) => moment(run.created_at) },
    { title: "Updated", class: "number", cell: (run) => ago(run.updated_at, now) },
  ];
  return ui.table(columns, runs, (run) => run.id, "runs");
}

/** @type {import("./main.js").ViewMaker} */
export function tasks(page) {
  const filter = filters(page, "tasks", { search: null, task: null, parent: null, state: STATES });
  const after = page.params.get("after");
  const list = new SteadyList("runs", (run) => run.id, { newestFirst: true });
  let hasOlder = false;

  function listing(now) {
    if (!list.rows) return ui.loading();
    if (list.rows.length) return [ui.heldNote(list, page.draw), runsTable(list.rows, now)];
    if (filter.isSet || after) return ui.empty("No run matches", h("a", { href: ui.href("tasks") }, "Show all runs"));
    return ui.empty(
      "No runs yet",
      "Start a durable task with ",
      ui.code("tidegate.Tasks"),
      " or ",
      ui.code("tidegate batch"),
      ", and give it the same data directory as this gateway.",
    );
  }

  return {
    title: "Tasks",
    async load() {
      const { runs } = await get("tasks", { ...filter.values, after, limit: PAGE + 1 }).catch((error) => {
        if (error.status !== 404) throw error;
        return { runs: [] };
      });
      hasOlder = runs.length > PAGE;
      list.update(runs.slice(0, PAGE));
    },
    render: (status) => [
      ui.heading(
        "Tasks",
        filter.values.parent
          ? ["The children of ", ui.runLink(filter.values.parent)]
          : "Durable runs. Open one for its steps and audit trail.",
        filter.control("search", "Search by id"),
        filter.control("task", "Task"),
        filter.control("state", "State"),
      ),
      h("div.card", null, listing(status.now)),
      (after || hasOlder) &&
        h(
          "nav.controls",
          { "aria-label": "Pages" },
          ui.button("Newest", () => page.go(ui.href("tasks", filter.values)), { off: !after }),
          ui.button("Older", () => page.go(ui.href("tasks", { ...filter.values, after: list.rows.at(-1).id })), {
            off: !hasOlder,
          }),
        ),
    ],
  };
}
