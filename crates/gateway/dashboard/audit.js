// A run's audit trail, a page at a time.

import { get, segment } from "./api.js";
import { h } from "./dom.js";
import { moment, usd, whole, words } from "./format.js";
import { stringify } from "./json.js";
import { button, code, folded, jsonValue, muted, section, table } from "./widgets.js";

const PAGE = 100;
// Fields that only replay needs, so they are not shown.
const INTERNAL = ["type", "step", "digest", "delta", "kind", "undo"];
const TIMES = ["due", "deadline"];

function particulars({ entry: { event, value, stored } }) {
  function show(name, value) {
    if (TIMES.includes(name)) return moment(value);
    if (name === "cost") return usd(value);
    if (name === "traceback") return folded("Show", value);
    return typeof value === "string" ? value : stringify(value);
  }
  const fields = Object.entries(event).filter(([name, value]) => value != null && !INTERNAL.includes(name));
  return [
    fields.map(([name, value]) => [
      h("span.pair", null, muted(name.replaceAll("_", " ")), " ", show(name, value)),
      " ",
    ]),
    value !== undefined && jsonValue(value),
    stored != null && value === undefined && muted("A large value; ", code("tidegate audit export"), " has it."),
  ];
}

const COLUMNS = [
  {
    title: "Event",
    class: "lead",
    cell: ({ entry }) => h("span.unbroken", null, muted(`${entry.entry}. `), words(entry.event.type)),
  },
  { title: "Step", cell: ({ entry }) => entry.event.step },
  { title: "Details", class: "wide", cell: particulars },
  { title: "Time", class: "number", cell: ({ entry }) => moment(entry.at) },
  { title: "Hash", class: "number", cell: ({ hash }) => h("code", { title: hash }, hash.slice(0, 8)) },
];

/**
 * @param {import("./main.js").Page} page
 * @param {string} id the run's id
 */
export function auditPanel(page, id) {
  let offset = 0;
  let trail, loaded;

  function turnTo(next) {
    offset = next;
    page.refresh();
  }

  return {
    /** Fetches only if the run or the page has changed. */
    async load(run) {
      const version = `${offset} ${Number(run.updated_at)} ${run.state} ${run.pruned}`;
      if (version === loaded) return;
      trail = { offset, ...(await get(`tasks/${segment(id)}/audit`, { offset, limit: PAGE })) };
      loaded = version;
    },
    render() {
      const { count, entries } = trail;
      const last = Math.floor((count - 1) / PAGE) * PAGE;
      return section(
        "Audit trail",
        `Entries ${whole(trail.offset + 1)} to ${whole(trail.offset + entries.length)} of ${whole(count)}`,
        (count > PAGE || offset > 0) &&
          h(
            "nav.controls",
            { "aria-label": "Pages of the audit trail" },
            button("Earlier", () => turnTo(Math.max(offset - PAGE, 0)), { off: !offset }),
            button("Later", () => turnTo(Math.min(offset + PAGE, last)), { off: offset >= last }),
            button("Latest", () => turnTo(last), { off: offset === last }),
          ),
        table(COLUMNS, entries, ({ hash }) => hash),
      );
    },
  };
}
