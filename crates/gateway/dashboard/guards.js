// Lists the agents and tasks that guards have stopped, and lets the user reset those guards.

import { get, query, segment, send } from "./api.js";
import { toast } from "./dialogs.js";
import { h } from "./dom.js";
import { capital, duration, words } from "./format.js";
import { canAct, extent } from "./session.js";
import { SteadyList } from "./steady.js";
import { badge, button, empty, href, keyNote, listSize, muted, section, showMore, table } from "./widgets.js";

const keyOf = (stop) => stop.id;

/** Links to the calls of what was stopped, or else to those of the agent that it belongs to. */
function who({ kind, name, under, key }) {
  const filter = kind === "agent" || kind === "task" ? { [kind]: name } : { agent: under, troubled: true };
  return [
    h("a", { href: href("calls", { ...filter, key }) }, name),
    " ",
    muted(under ? `${kind} of ${under}` : kind),
    keyNote(key),
  ];
}

/** @param {import("./main.js").Page} page */
export function guardsPanel(page) {
  const [stops, size] = [new SteadyList("guards", keyOf), listSize(10)];
  let count = 0;

  async function reset({ id, name }) {
    try {
      const { reset } = await send("DELETE", `guards/${segment(name)}${query({ id })}`);
      toast(reset ? `${name} can go on.` : `${name} was no longer stopped.`);
    } catch (error) {
      toast(`${name} was not reset. ${error.message}`, "bad");
    }
    page.refresh();
  }

  const resetButton = (stop) =>
    button("Reset", () => reset(stop), {
      off: stop.gone,
      "aria-label": `Reset ${stop.name}${stop.key ? ` of key ${stop.key}` : ""}`,
    });
  const columns = [
    { title: "Stopped", class: "lead", cell: who },
    { title: "Guard", cell: (stop) => badge(words(stop.guard), stop.gone ? null : "bad") },
    { title: "Why", class: "wide", cell: (stop) => capital(stop.why) },
    { title: "Ends in", class: "number", cell: (stop) => (stop.gone ? "Ended" : duration(stop.seconds_left)) },
  ];

  return {
    async load() {
      const answer = await get("guards", { limit: size.limit });
      stops.update(answer.stopped);
      count = answer.count;
    },
    render(status) {
      const action = canAct(status) ? [{ title: "Action", class: "number", cell: resetButton }] : [];
      return section(
        "Tripped guards",
        `Across ${extent(status)}`,
        stops.rows.length
          ? table([...columns, ...action], stops.rows, keyOf, "guards")
          : empty(
              "Nobody is stopped",
              "A caller that loops, keeps failing or suddenly overspends is slowed first. What is then stopped is listed here.",
            ),
        showMore("Show more guards", count, size, page),
      );
    },
  };
}
