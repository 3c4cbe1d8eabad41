// Lists the agents and tasks that guards have stopped, and lets the user reset those guards.

import { get, segment, send } from "./api.js";
import { toast } from "./dialogs.js";
import { capital, duration, whole, words } from "./format.js";
import { canAct } from "./session.js";
import { SteadyList } from "./steady.js";
import { agentLink, badge, button, empty, muted, section, table } from "./widgets.js";

const keyOf = (stop) => `${stop.kind} ${stop.name}`;

/** @param {import("./main.js").Page} page */
export function guardsPanel(page) {
  const stops = new SteadyList("guards", keyOf);
  let count = 0;

  async function reset({ name }) {
    try {
      const { reset } = await send("DELETE", `guards/${segment(name)}`);
      toast(reset ? `${name} can go on.` : `${name} was no longer stopped.`);
    } catch (error) {
      toast(`${name} was not reset. ${error.message}`, "bad");
    }
    page.refresh();
  }

  const who = ({ kind, name }) => [kind === "agent" ? agentLink(name) : name, " ", muted(kind)];
  const resetButton = (stop) =>
    button("Reset", () => reset(stop), { off: stop.gone, "aria-label": `Reset ${stop.name}` });
  const columns = [
    { title: "Stopped", class: "lead", cell: who },
    { title: "Guard", cell: (stop) => badge(words(stop.guard), stop.gone ? null : "bad") },
    { title: "Why", class: "wide", cell: (stop) => capital(stop.why) },
    { title: "Ends in", class: "number", cell: (stop) => (stop.gone ? "Ended" : duration(stop.seconds_left)) },
  ];

  return {
    async load(limit) {
      const answer = await get("guards", { limit });
      stops.update(answer.stopped);
      return (count = answer.count);
    },
    render(status) {
      const action = canAct(status) ? [{ title: "Action", class: "number", cell: resetButton }] : [];
      return section(
        "Tripped guards",
        count > stops.rows.length
          ? `${whole(stops.rows.length)} of ${whole(count)}, across the fleet`
          : "Across the fleet",
        stops.rows.length
          ? table([...columns, ...action], stops.rows, keyOf, "guards")
          : empty(
              "Nobody is stopped",
              "A caller that loops, keeps failing or suddenly overspends is slowed first. What is then stopped is listed here.",
            ),
      );
    },
  };
}
