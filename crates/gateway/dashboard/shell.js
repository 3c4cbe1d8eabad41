// The frame around every view: the tabs, who is signed in, and whether the page is live.

import { h } from "./dom.js";
import { capital, compact, counted, moment } from "./format.js";
import { badge, button, href, muted } from "./widgets.js";

const TABS = ["overview", "agents", "calls", "tasks", "inbox"];

function liveness(status, trouble) {
  if (trouble) return badge(trouble.unreachable ? "Offline" : "Stale", "bad");
  return status && (status.health.status === "ok" ? badge("Live", "good") : badge("Degraded", "warn"));
}

/**
 * @param {object} shell
 * @param {string | null} shell.tab none while signed out
 * @param {import("./api.js").Status} [shell.status]
 * @param {number} [shell.inboxCount]
 * @param {Error} [shell.trouble]
 * @param {() => void} shell.signOut
 * @param {import("./dom.js").Child} content
 */
export function shell({ tab, status, inboxCount, trouble, signOut }, content) {
  const count = inboxCount > 0 && [" ", badge(compact(inboxCount), "warn")];
  const link = (name) =>
    h("a", { href: href(name), "aria-current": name === tab ? "page" : null }, capital(name), name === "inbox" && count);
  const you = status?.you;
  return [
    button("Skip to content", () => document.querySelector("main").focus(), { class: "skip" }),
    h(
      "header.top",
      null,
      h("span.brand", null, h("img", { src: "tidegate/assets/icon.svg", alt: "", width: 24, height: 24 }), "Tidegate"),
      tab && h("nav", { "aria-label": "Views" }, TABS.map(link)),
      h(
        "div.session",
        null,
        liveness(status, trouble),
        you && [
          h("span.you", null, you.name, muted(` · ${you.role}`)),
          button("Sign out", signOut, { class: "small" }),
        ],
      ),
    ),
    h("main", { tabindex: -1, class: trouble && "stale" }, content),
    status && h("footer.muted", null, `Tidegate ${status.version} · ${counted(status.health.replicas, "replica")}`),
  ];
}

/** The notice overlays the page, because pushing the page down could put another button under the pointer. */
export function troubleNotice(status, trouble, loadedAt) {
  if (!trouble) {
    const text =
      "This replica cannot reach the shared store. It keeps to its share, and the fleet's figures may be behind.";
    return status?.health.status === "degraded" && h("p.notice.warn", null, text);
  }
  return h(
    "p.notice.bad",
    null,
    h(
      "strong",
      null,
      trouble.unreachable ? "The gateway is unreachable." : `This view could not be loaded: ${trouble.message}`,
    ),
    loadedAt && ` Showing what it said at ${moment(loadedAt)}.`,
    " Trying again…",
  );
}
