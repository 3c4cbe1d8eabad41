// One pool: its limits over time, its queue, and who uses it.

import { chart, spanFor, timeAxis } from "./chart.js";
import { h } from "./dom.js";
import { capital, compact, duration, limitName, percent, whole } from "./format.js";
import { agentLink, badge, meter, muted } from "./widgets.js";

/** @typedef {import("./api.js").Pool} Pool */

const SOURCES = {
  configuration: "set in the configuration",
  headers: "from the provider's headers",
  refusals: "inferred from refusals",
  latency: "inferred from latency",
};
const BREAKERS = { closed: ["Breaker closed"], open: ["Breaker open", "bad"], probing: ["Breaker probing", "warn"] };

export const shareOf = (limit) => (limit.amount > 0 ? limit.used / limit.amount : 0);

/** @param {Pool} pool */
export const bindingLimit = (pool) => pool.limits[pool.binding?.limit ?? -1];

/** Only a limit that is delaying calls gets the warning colour. */
function colour(pool, limit) {
  return limit === bindingLimit(pool) && pool.binding.holding ? "warn" : `series-${pool.limits.indexOf(limit) % 4}`;
}

function limitRow(pool, limit) {
  const tone = colour(pool, limit);
  const mark = limit === bindingLimit(pool) && (pool.binding.holding ? badge("Binding", "warn") : badge("Closest"));
  return h(
    "li.limit",
    null,
    h(
      "div.spread",
      null,
      h("span", null, h("span.swatch", { class: tone }), limitName(limit), " ", mark),
      h("strong", null, percent(shareOf(limit))),
    ),
    meter(shareOf(limit), tone),
    h("small.muted", null, `${whole(limit.used)} of ${whole(limit.amount)} · ${SOURCES[limit.source] ?? limit.source}`),
  );
}

/** How much of the pool's bottleneck an agent uses. */
export const amountOf = ({ users_by }, user) => user[users_by === "concurrency" ? "in_flight" : users_by];
export const measureOf = ({ users_by }) =>
  users_by === "concurrency" ? "calls in flight" : `${users_by.replace("_", " ")} in the last minute`;
export const userName = ({ name, key }) => [agentLink(name, key), key && key !== name && muted(` · key ${key}`)];

/** Pools that differ only in their API key have the same name. */
export function titleOf(pool, pools) {
  const isShared = pool.api_key && pools.some((other) => other.id !== pool.id && other.name === pool.name);
  return isShared ? `${pool.name} · API key ${pool.api_key}` : pool.name;
}

function users(pool) {
  if (!pool.users.length && !pool.used_by_others) return h("p.muted", null, "Nobody in the last minute.");
  const most = Math.max(pool.used_by_others, ...pool.users.map((user) => amountOf(pool, user)));
  const amount = (value) => [meter(value / most), h("span.number", null, compact(value))];
  const row = (user) =>
    h(
      "li.user",
      { key: JSON.stringify([user.name, user.key]) },
      h(
        "span",
        null,
        userName(user),
        user.waiting > 0 && [" ", h("small.muted.unbroken", null, `${whole(user.waiting)} waiting`)],
      ),
      amount(amountOf(pool, user)),
    );
  const others = h("li.user", null, muted("Libraries and batches"), amount(pool.used_by_others));
  return h("ul", null, pool.used_by_others > 0 && others, pool.users.map(row));
}

function usage(pool, span) {
  if (!pool.limits.length) {
    return h(
      "p.empty",
      null,
      "No limit is known yet. It is learned from the provider's replies, or set in the configuration.",
    );
  }
  const binding = bindingLimit(pool);
  const series = pool.limits
    .map((limit) => ({ values: limit.history, class: colour(pool, limit), filled: limit === binding }))
    .sort((one, other) => one.filled - other.filled);
  const label = pool.limits.map((limit) => `${limitName(limit)} at ${percent(shareOf(limit))}`).join(", ");
  return h("div.tall", null, chart({ label, series, span, top: 1, ticks: ["100%", "50%", "0"] }), timeAxis(span));
}

function queueChart(title, now, values, format, span) {
  const top = Math.ceil(Math.max(1, ...values));
  const series = [{ values, class: "plain", filled: true }];
  const label = `${title}: ${format(now)} now, at most ${format(Math.max(0, ...values))} lately`;
  return h(
    "div",
    null,
    h("div.spread", null, h("h4", null, title), h("strong", null, format(now))),
    chart({ label, series, span, top, ticks: [format(top), "0"] }),
    timeAxis(span),
  );
}

/**
 * @param {Pool} pool
 * @param {string} title
 */
export function poolCard(pool, title) {
  const { binding, history } = pool;
  const span = spanFor(Math.max(history.waiting.length, ...pool.limits.map((limit) => limit.history.length)));
  return h(
    "article.card.pool",
    { key: pool.id, "aria-label": title },
    h(
      "header",
      null,
      h(
        "div",
        null,
        h("h3", null, title),
        h("p", null, binding?.holding ? ["Calls wait for: ", binding.text] : muted("No call is waiting for a limit.")),
      ),
      h(
        "div.badges",
        null,
        pool.exhausted && badge("Quota exhausted", "bad"),
        pool.key_rejected && badge("Gateway's key rejected", "bad"),
        pool.stalled && badge("Stalled", "bad"),
        pool.paused_seconds > 0 && badge(`Paused for ${duration(pool.paused_seconds)}`, "warn"),
        badge(`${whole(pool.in_flight)} in flight`),
        badge(...(BREAKERS[pool.breaker] ?? [capital(pool.breaker)])),
      ),
    ),
    h(
      "div.pool-body",
      null,
      h("div.usage", null, h("h4", null, "Use of each limit"), usage(pool, span)),
      h(
        "ul.limits",
        { "aria-label": "Limits" },
        pool.limits.map((limit) => limitRow(pool, limit)),
      ),
      h(
        "div.queue",
        null,
        queueChart("Calls waiting", pool.waiting, history.waiting, compact, span),
        queueChart("Longest wait", pool.wait_seconds, history.wait_seconds, duration, span),
      ),
      h("div", null, h("h4", null, `Who uses it · ${measureOf(pool)}`), users(pool)),
    ),
  );
}
