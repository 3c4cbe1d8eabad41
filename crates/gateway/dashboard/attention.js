// What needs a person: whatever is failing calls, and the runs that wait in the inbox.

import { get } from "./api.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { isConfined } from "./session.js";
import { href } from "./widgets.js";

const NAMES = 3;

/** Where each kind of item can be looked into. */
const LINKS = {
  budgets: () => href("spend"),
  guards: () => href("agents"),
  pools: () => href("calls", { troubled: true }),
  calls: ({ outcome }) => href("calls", { outcome }),
  inbox: () => href("inbox"),
};

async function inboxItems() {
  try {
    const { count, items } = await get("inbox", { limit: NAMES });
    const detail = [...items.map((item) => item.run), ...(count > NAMES ? ["…"] : [])].join(", ");
    return count > 0 ? [{ kind: "inbox", title: counted(count, "inbox item"), detail, isMild: true }] : [];
  } catch (error) {
    // A failure of the task store must not hide the rest.
    return [{ kind: "inbox", title: "The inbox cannot be read", detail: error.message }];
  }
}

/** @param {import("./api.js").Status} status */
export async function loadAttention(status) {
  const [{ items }, inbox] = await Promise.all([get("attention"), isConfined(status) ? [] : inboxItems()]);
  return [
    ...items.map((item) => ({ ...item, isMild: item.kind === "keys" || item.outcome === "abandoned" })),
    ...inbox,
  ];
}

export function attentionCard(items) {
  const row = (item) =>
    h(
      "li",
      { class: item.isMild ? "warn" : "bad" },
      LINKS[item.kind] ? h("a", { href: LINKS[item.kind](item) }, item.title) : h("strong", null, item.title),
      " ",
      h("span.muted", { title: item.detail }, item.detail),
    );
  return h(
    "section.card.attention",
    { "aria-label": "Needs a person" },
    h("h2.eyebrow", null, "Needs a person"),
    items.length
      ? h("ul", null, items.map(row))
      : [h("p.headline", null, "Nothing"), h("p.muted", null, "No call has failed in the last minute.")],
  );
}
