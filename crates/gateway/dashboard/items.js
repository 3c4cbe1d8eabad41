// Inbox items. A refresh never moves one: a closed item keeps its place and its size until the person clears it, and
// new ones join at the end.

import { decide, showRun } from "./decisions.js";
import { toast } from "./dialogs.js";
import { h } from "./dom.js";
import { capital, moment, words } from "./format.js";
import { stringify } from "./json.js";
import { canAct } from "./session.js";
import { merge } from "./steady.js";
import { badge, button, field, folded, muted, nameField, runLink, textBlock } from "./widgets.js";

const ADVICE = {
  failed: "Retry the step, or answer with its result.",
  in_doubt: "Find out whether it took effect before you decide.",
  undo_approval: "Approve to run the undo, or reject to leave the effect in place.",
  undo_failed: "Retry the undo, answer if it has been done, or skip it.",
  parked: "It goes on by itself once a worker starts with code that agrees with it.",
  damaged: "Retry once the store has been repaired. Aborting undoes nothing.",
};
const IN_DOUBT_LABELS = { answer: "It happened…", retry: "It did not happen" };
const CLOSED = { answer: "answered", approve: "approved", retry: "retried", skip: "skipped" };
const pastOf = (how) => CLOSED[how] ?? (["reject", "abort"].includes(how) ? `${how}ed` : how);

/** @param {{how: string, by: string | null, why: string | null}} closed */
export const howClosed = ({ how, by, why }) => pastOf(how) + (by ? ` by ${by}` : "") + (why ? ` (${why})` : "");

const keyOf = (item) => JSON.stringify([item.run, item.step, item.entry]);

/**
 * Each item's draft input, which is kept when the view changes.
 * @type {Map<string, {why: string, value: string, answering?: boolean, busy?: boolean, decided?: string, elsewhere?: string, error?: string}>}
 */
export const drafts = new Map();

function draftOf(item) {
  if (!drafts.has(keyOf(item))) drafts.set(keyOf(item), { why: "", value: "" });
  return drafts.get(keyOf(item));
}

const isClosed = (item) => Boolean(item.gone || draftOf(item).decided);

function standing(item) {
  const { decided, busy, elsewhere } = draftOf(item);
  if (decided) return badge(decided, "good");
  if (item.gone && !busy) return badge(elsewhere ? `Closed elsewhere: ${elsewhere}` : "Closed elsewhere");
  return badge(words(item.reason), item.reason === "question" ? "busy" : "warn");
}

function details(item) {
  const hasType = item.schema && item.schema.type !== "boolean" && Object.keys(item.schema).length > 0;
  return [
    item.value != null && textBlock(typeof item.value === "string" ? item.value : stringify(item.value, 2)),
    item.excerpt && [textBlock(`${item.excerpt}…`), h("small.muted", null, "It has over 64 KB. This is its start.")],
    item.diff && [h("small.muted", null, "Recorded (-), and in the code now (+)"), textBlock(item.diff)],
    item.traceback && (item.reason === "parked" ? textBlock(item.traceback) : folded("Traceback", item.traceback)),
    hasType && folded("What the answer has to fit", stringify(item.schema, 2)),
  ];
}

/** @param {import("./main.js").Page} page */
export function itemsPanel(page) {
  let items = [];

  async function choose(item, choice, status) {
    const draft = draftOf(item);
    Object.assign(draft, { busy: true, error: null });
    page.draw();
    try {
      const receipt = await decide(item, choice, draft, status);
      if (receipt) {
        draft.decided = capital(pastOf(choice)) + (receipt.waiting_for_worker ? ", and waiting for a worker" : "");
        toast(`${draft.decided}: ${item.run}`);
      }
    } catch (error) {
      if (error.unreachable) draft.error = "The gateway did not reply. It is safe to try again: a decision applies once.";
      else draft.error = capital(error.message.replace(/^`value`: /, ""));
    }
    draft.busy = false;
    page.draw();
    page.refresh();
  }

  function form(item, status) {
    const draft = draftOf(item);
    const readonly = isClosed(item);
    const off = readonly || draft.busy;
    const bind = (name) => ({ readonly, value: draft[name], oninput: (event) => (draft[name] = event.target.value) });
    const labels = item.reason === "in_doubt" ? IN_DOUBT_LABELS : { answer: "Answer…" };
    const toggleAnswer = ({ target }) => {
      draft.answering = !draft.answering || Boolean(draft.value);
      page.draw();
      target.closest("article").querySelector(".answer:not([hidden]) textarea")?.focus();
    };
    const choiceButton = (choice) =>
      choice === "answer"
        ? button(labels.answer, toggleAnswer, { off, "aria-expanded": Boolean(draft.answering) })
        : button(labels[choice] ?? words(choice), () => choose(item, choice, status), {
            off,
            class: { approve: "primary", abort: "danger" }[choice],
          });
    const asked = item.reason === "question" ? "Answer, as text or JSON" : "Its result, as text or JSON";
    return [
      h(
        "div.decision",
        null,
        field("Reason (optional)", h("input", { maxlength: 1000, ...bind("why") })),
        h("div.controls", null, item.choices.map(choiceButton)),
      ),
      h(
        "div.decision.answer",
        { hidden: !draft.answering },
        field(asked, h("textarea", { rows: 3, spellcheck: "false", ...bind("value") })),
        button("Send answer", () => choose(item, "answer", status), { off, class: "primary" }),
      ),
      ADVICE[item.reason] && h("small.muted", null, ADVICE[item.reason]),
      draft.error && h("p.error", { role: "alert" }, draft.error),
    ];
  }

  function card(item, status) {
    const when = `Opened ${moment(item.opened_at)}${item.deadline == null ? "" : ` · deadline ${moment(item.deadline)}`}`;
    return h(
      "article.card.item",
      { key: keyOf(item), class: isClosed(item) && "closed", "aria-label": `${item.run} ${item.step}`.trim() },
      h("div.standing", { title: draftOf(item).elsewhere }, standing(item)),
      h("h2", null, runLink(item.run), item.step && [muted(" at "), item.step]),
      h("small.muted", null, `${item.task} · ${when}`),
      h("p", null, capital(item.message)),
      details(item),
      canAct(status) && form(item, status),
    );
  }

  /** Fetches how an item was closed by someone else, once for each item. */
  async function findOutHowClosed(item) {
    const draft = draftOf(item);
    if (draft.decided || draft.busy || draft.elsewhere !== undefined) return;
    draft.elsewhere = "";
    const run = await showRun(item.run).catch(() => null);
    const closed = run?.closed_items.find(({ entry }) => entry === item.entry);
    if (closed) draft.elsewhere = howClosed(closed);
    page.draw();
  }

  function clearClosed() {
    items.filter((item) => item.gone).forEach((item) => drafts.delete(keyOf(item)));
    items = items.filter((item) => !item.gone);
    page.draw();
    page.refresh();
  }

  return {
    get length() {
      return items.length;
    },
    get open() {
      return items.filter((item) => !isClosed(item));
    },
    /** Closed items count toward the cap set by `room`, so a page that is left open cannot grow without bound. */
    update(fresh, room) {
      const { kept, added } = merge(items, fresh, keyOf);
      items = [...kept, ...added].slice(0, Math.max(2 * room, kept.length));
      items.filter((item) => item.gone).forEach(findOutHowClosed);
      return items.length < kept.length + added.length;
    },
    render(status) {
      const clear = button("Clear closed", clearClosed, { off: !items.some((item) => item.gone) });
      return h(
        "div.stack",
        null,
        h("div.controls.toolbar", null, status.you ? h("span") : nameField(), clear),
        items.map((item) => card(item, status)),
      );
    },
  };
}
