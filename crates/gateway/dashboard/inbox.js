// Everything that waits for a person, oldest first.

import { get } from "./api.js";
import { decideAll } from "./decisions.js";
import { toast } from "./dialogs.js";
import { h } from "./dom.js";
import { filters } from "./filters.js";
import { counted } from "./format.js";
import { itemsPanel } from "./items.js";
import { canAct } from "./session.js";
import { button, code, empty, heading, href, loading } from "./widgets.js";

const PAGE = 25;
const REASONS = ["question", "failed", "in_doubt", "undo_approval", "undo_failed", "parked", "damaged"];
const TOGETHER = [
  { label: "Retry all parked", reason: "parked", action: "Retry" },
  { label: "Skip all parked", reason: "parked", action: "Skip" },
  { label: "Cancel all parked", reason: "parked", action: "Cancel" },
  { label: "Retry all failed", reason: "failed", action: "Retry" },
];

/** @type {import("./main.js").ViewMaker} */
export function inbox(page) {
  const items = itemsPanel(page);
  const filter = filters(page, "inbox", { search: null, task: null, reason: REASONS });
  // The list grows instead of paginating, because an item that moved to another page would look closed.
  let limit = PAGE;
  let hasMore, count;
  /** The bulk actions on offer. Chosen once, because adding or removing a button would shift the items. */
  let offered;

  function showMore() {
    limit += PAGE;
    page.refresh();
  }

  const canTake = ({ reason, action }) =>
    items.open.filter((item) => item.reason === reason && (action !== "Skip" || item.choices.includes("skip"))).length;

  function together(status) {
    const all = (way) => async () => {
      const matching = { ...filter.values, reason: way.reason };
      await decideAll(matching, way.action, status).catch((error) => toast(error.message, "bad"));
      page.refresh();
    };
    const buttons = offered.map((way) => button(way.label, all(way), { off: !canTake(way) }));
    return buttons.length > 0 && h("div.controls", null, buttons);
  }

  function listing(status) {
    if (hasMore === undefined) return loading();
    if (items.length) return [canAct(status) && together(status), items.render(status)];
    const advice = [
      "An item appears when a task calls ",
      code("ctx.ask"),
      ", has a programming error, runs out of retries, or cannot tell whether a step took effect.",
    ];
    const nothing = filter.isSet
      ? empty("No item matches", h("a", { href: href("inbox") }, "Show all items"))
      : empty("Nothing needs a person", advice);
    return h("div.card", { key: "empty" }, nothing);
  }

  return {
    title: "Inbox",
    get inboxCount() {
      return filter.isSet ? undefined : count;
    },
    async load() {
      const fresh = await get("inbox", { ...filter.values, limit });
      count = Number(fresh.count);
      hasMore = items.update(fresh.items, limit) || count > limit;
      if (!offered?.length) offered = TOGETHER.filter((way) => canTake(way) > 1);
    },
    render: (status) => [
      heading(
        "Inbox",
        `${count === undefined ? "Items" : counted(count, "item")}, ${canAct(status) ? "oldest first." : "for an admin to decide."}`,
        filter.control("search", "Search by id"),
        filter.control("task", "Task"),
        filter.control("reason", "Kind"),
      ),
      listing(status),
      hasMore && h("div.controls", null, button("Show more", showMore)),
    ],
  };
}
