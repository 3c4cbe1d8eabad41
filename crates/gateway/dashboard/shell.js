// The frame around every view: the tabs, who is signed in, and whether the page is live.

import { h } from "./dom.js";
import { capital, compact, counted, moment } from "./format.js";
import { isConfined } from "./session.js";
import { badge, button, href, muted } from "./widgets.js";

const TEAM_TABS = ["overview", "spend", "agents", "calls"];
const TABS = [...TEAM_TABS, "tasks", "inbox"];

/** For each state of health but `ok`: its badge, and what it means for the page. */
const HEALTH = {
  degraded: [
    "Degraded",
    "This replica cannot reach the shared store. It keeps to its share, and shows only its own calls.",
  ],
  catching_up: ["Catching up", "This replica was paused, and is reading the shared store before it sends more calls."],
  draining: ["Draining", "This replica is shutting down. It finishes its calls in flight, and takes no new ones."],
};

function liveness(status, trouble) {
  if (trouble) return badge(trouble.unreachable ? "Offline" : "Stale", "bad");
  return (
    status && (status.health.status === "ok" ? badge("Live", "good") : badge(HEALTH[status.health.status][0], "warn"))
  );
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
    h(
      "a",
      { href: href(name), "aria-current": name === tab ? "page" : null },
      capital(name),
      name === "inbox" && count,
    );
  const you = status?.you;
  return [
    button("Skip to content", () => document.querySelector("main").focus(), { class: "skip" }),
    h(
      "header.top",
      null,
      h("span.brand", null, h("img", { src: "tidegate/assets/icon.svg", alt: "", width: 24, height: 24 }), "Tidegate"),
      tab && h("nav", { "aria-label": "Views" }, (isConfined(status) ? TEAM_TABS : TABS).map(link)),
      h(
        "div.session",
        null,
        liveness(status, trouble),
        you && [
          h("span.you", null, you.name, muted(` · ${you.role}${you.team ? ` of ${you.team}` : ""}`)),
          button("Sign out", signOut, { class: "small" }),
        ],
      ),
    ),
    h("main", { tabindex: -1, class: trouble && "stale" }, content),
    status && h("footer.muted", null, `Tidegate ${status.version} · ${counted(status.health.replicas, "replica")}`),
  ];
}

function healthText({ health, missing_gateways: missing }) {
  if (health.status === "degraded" && health.problems) return `${capital(health.problems.join("; "))}.`;
  if (health.status !== "ok") return HEALTH[health.status][1];
  return missing > 0 && `${counted(missing, "replica")} did not answer, so some calls are missing here.`;
}

/** The notice overlays the page, because pushing the page down could put another button under the pointer. */
export function troubleNotice(status, trouble, loadedAt) {
  if (!trouble) {
    const text = status && healthText(status);
    return text && h("p.notice.warn", null, text);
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
