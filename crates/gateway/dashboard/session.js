// The user's identity: their Tidegate key, stored for this tab only, or else the name that they enter.

import { moment } from "./format.js";

/** Falls back to memory where the browser blocks storage. */
function stored(storage, name) {
  let value = "";
  try {
    value = window[storage].getItem(name) ?? "";
  } catch {}
  return {
    get: () => value,
    /** @param {string} next */
    set(next) {
      value = next;
      try {
        if (next) window[storage].setItem(name, next);
        else window[storage].removeItem(name);
      } catch {}
    },
  };
}

export const key = stored("sessionStorage", "tidegate.key");
export const givenName = stored("localStorage", "tidegate.by");
export const DEFAULT_NAME = "dashboard";

/** @param {import("./api.js").Status} status */
export const canAct = (status) => status.you?.role !== "viewer";

/** Runs and pools belong to no team, so a viewer that is confined to one does not see them. */
export const isConfined = (status) => Boolean(status?.you?.team);

/** Whose figures the page shows. */
export const extent = (status) => (isConfined(status) ? `team ${status.you.team}` : "the fleet");

/** The time that the totals in memory cover. A gateway that has restarted took its earlier calls with it. */
export const totalsPeriod = ({ health, last_started_at: at }) =>
  health.replicas > 1 ? `since each running gateway started, the last at ${moment(at)}` : `since ${moment(at)}`;

/**
 * Who decided and why. With a key, the gateway fills in the name.
 * @param {import("./api.js").Status} status
 * @param {string} why
 */
export function signature(status, why) {
  return { by: status.you ? undefined : givenName.get().trim() || DEFAULT_NAME, why: why.trim() || undefined };
}
