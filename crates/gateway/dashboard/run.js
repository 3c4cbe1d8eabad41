// One run: what it needs, its steps and its audit trail.

import { segment, send } from "./api.js";
import { auditPanel } from "./audit.js";
import { showRun } from "./decisions.js";
import { confirm, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { capital, counted, moment, sum, usd, words } from "./format.js";
import { howClosed, itemsPanel } from "./items.js";
import { canAct, signature } from "./session.js";
import * as ui from "./widgets.js";

const PAGE = 200;
const COMMANDS = {
  retry: {
    action: "Retry run",
    isPossible: (run) => !run.retry_refusal,
    text: () => "Its failed steps are tried again, but none that is in doubt.",
  },
  cancel: {
    action: "Cancel run",
    isPossible: (run) => Boolean(run.on_cancel),
    text: (run) => run.on_cancel,
    danger: true,
  },
};
const DECISIONS_SHOWN = 5;

function outcome(step) {
  if (step.status === "completed") return step.kind !== "sleep" && ui.jsonValue(step.result);
  return [
    step.error,
    step.traceback && ui.folded("Traceback", step.traceback),
    step.due != null && h("small.muted.below", null, `Due at ${moment(step.due)}`),
  ];
}

function stepName(id, step) {
  const about = [step.kind, step.function, step.effect?.replaceAll("_", " ").replace("none", "no effect")];
  const name = step.kind === "child" ? h("a", { href: ui.href("run", { id: `${id}/${step.step}` }) }, step.step) : step.step;
  return [name, h("small.muted.below", null, about.filter(Boolean).join(" · "))];
}

const columnsOf = (id) => [
  { title: "Step", class: "lead", cell: (step) => stepName(id, step) },
  { title: "Status", cell: (step) => ui.stateBadge(step.status) },
  { title: "Result or error", class: "wide", cell: outcome },
  { title: "Attempts", class: "number", cell: (step) => step.attempts },
  { title: "Cost", class: "number", cell: (step) => usd(step.cost) },
];

function about(run) {
  const queued = Object.entries(run.queued_events).map(([name, count]) => `${name} (${count})`);
  const costs = run.steps.map((step) => step.cost).filter((cost) => cost != null);
  const children = run.steps.filter((step) => step.kind === "child").length;
  const decisions = run.closed_items.filter((closed) => closed.by).slice(-DECISIONS_SHOWN);
  const decision = (closed) => h("span.below", null, `${capital(howClosed(closed))} at ${moment(closed.at)}`);
  return h(
    "section.card.stack",
    { "aria-label": "Run" },
    ui.facts([
      ["State", ui.runState(run)],
      ["Task", run.task],
      ["Parent", run.parent && ui.runLink(run.parent)],
      ["Children", children ? h("a", { href: ui.href("tasks", { parent: run.id }) }, counted(children, "run")) : null],
      ["Started", moment(run.created_at)],
      ["Updated", moment(run.updated_at)],
      ["Cost", costs.length ? usd(sum(costs)) : null],
    ]),
    decisions.length > 0 && ui.facts([["Decided", decisions.map(decision)]]),
    queued.length > 0 && ui.facts([["Events not taken", queued.join(", ")]]),
    run.stopping && ui.facts([["Being stopped", capital(run.stopping)]]),
    run.error && ui.facts([["Error", run.error]]),
    run.error && run.retry_refusal && ui.facts([["Cannot be retried", capital(run.retry_refusal)]]),
    run.pruned
      ? h("p.muted", null, "It has been pruned: only its id and its state are kept.")
      : ui.facts([["Input", ui.jsonValue(run.input)]]),
    run.state === "completed" && !run.pruned && ui.facts([["Result", ui.jsonValue(run.result)]]),
  );
}

/** @type {import("./main.js").ViewMaker} */
export function run(page) {
  const id = page.params.get("id") ?? "";
  const items = itemsPanel(page);
  const audit = auditPanel(page, id);
  let shown = PAGE;
  /** Null if there is no such run. */
  let detail;

  async function command(name, status) {
    const { action, text, danger } = COMMANDS[name];
    const title = `${action} ${id}?`;
    const agreed = await confirm({ title, text: text(detail), action, danger, askWhy: true, askName: !status.you });
    if (!agreed) return;
    try {
      const body = JSON.stringify(signature(status, agreed.why));
      const { state, waiting_for_worker } = await send("POST", `tasks/${segment(id)}/${name}`, body);
      toast(`${id}: ${waiting_for_worker ? "recorded, and waiting for a worker" : words(state).toLowerCase()}.`);
    } catch (error) {
      toast(error.message, "bad");
    }
    page.refresh();
  }

  function commands(status) {
    return Object.entries(COMMANDS).map(([name, { action, isPossible, danger }]) =>
      ui.button(action, () => command(name, status), {
        off: !isPossible(detail),
        class: danger && "danger",
      }),
    );
  }

  function showMore() {
    shown += PAGE;
    page.draw();
  }

  function steps({ steps }) {
    return ui.section(
      "Steps",
      counted(steps.length, "step"),
      steps.length
        ? ui.table(columnsOf(id), steps.slice(0, shown), (step) => step.step)
        : h("p.muted", null, "None recorded."),
      steps.length > shown && h("div.controls", null, ui.button("Show more steps", showMore)),
    );
  }

  return {
    title: id,
    tab: "tasks",
    async load() {
      try {
        const fresh = await showRun(id);
        await audit.load(fresh);
        items.update(fresh.items.slice(0, PAGE), PAGE);
        detail = fresh;
      } catch (error) {
        if (error.status !== 404) throw error;
        detail = null;
      }
    },
    render(status) {
      const back = h("a", { href: ui.href("tasks") }, "All runs");
      const top = ui.heading(id, back, detail && canAct(status) && commands(status));
      if (detail === undefined) return [top, ui.loading()];
      if (!detail)
        return [
          top,
          h("div.card", null, ui.empty("There is no such run", "Check its id, and the gateway's data directory.")),
        ];
      // Inbox items come first, so that sections that grow cannot move their buttons.
      return [top, items.length > 0 && items.render(status), about(detail), steps(detail), audit.render()];
    },
  };
}
