// The first screen: which limit is the bottleneck, who is using it, and what needs a person.

import { get } from "./api.js";
import { budgetName, isSpent } from "./budgets.js";
import { h } from "./dom.js";
import { compact, counted, duration, limitName, moment, percent, promptCache, usd, whole } from "./format.js";
import { bindingLimit, poolCard, shareOf } from "./pool.js";
import { SteadyList } from "./steady.js";
import { agentLink, button, code, empty, facts, href, loading } from "./widgets.js";

const POOLS = 20;
const ITEMS = 20;
const NEARLY_FULL = 0.9;

function verdictCard(tone, title, ...lines) {
  return h(
    "section.card.verdict",
    { class: tone, "aria-label": "What binds" },
    h("h2.eyebrow", null, "What binds"),
    h("p.headline", null, title),
    lines.map((line) => line && h("p", null, line)),
  );
}

function heaviest({ users: [user] }) {
  return (
    user?.tokens > 0 && [
      "Heaviest user: ",
      agentLink(user.name),
      `, with ${compact(user.tokens)} tokens in the last minute.`,
    ]
  );
}

/** Users tend to watch the request limit, so point out when it is not the bottleneck. */
function contrast(pool, limit) {
  const requests = pool.limits.find((other) => other.resource === "requests" && other.period === limit?.period);
  const misleads = requests && limit.resource !== "requests" && shareOf(requests) < 0.8;
  return misleads && ` ${limitName(requests)} is at ${percent(shareOf(requests))}.`;
}

/** @param {import("./api.js").Status} status */
function verdict({ pools, waiting }) {
  const held = pools.filter((pool) => pool.binding?.holding).sort((one, other) => other.waiting - one.waiting);
  if (held.length) {
    const [pool] = held;
    const limit = bindingLimit(pool);
    return verdictCard(
      "warn",
      limit ? `${limitName(limit)} is holding calls back` : `Calls wait for: ${pool.binding.text}`,
      [
        `${counted(pool.waiting, "call")} waiting on `,
        h("strong", null, pool.name),
        `, the longest for ${duration(pool.wait_seconds)}.`,
        contrast(pool, limit),
      ],
      heaviest(pool),
      held.length > 1 && `Calls also wait in ${counted(held.length - 1, "other pool")}.`,
    );
  }
  const use = (pool) => shareOf(bindingLimit(pool));
  const [pool] = pools.filter(bindingLimit).sort((one, other) => use(other) - use(one));
  // The queue of a nearly full limit is sometimes empty, so warn even if no call is waiting.
  if (pool && use(pool) >= NEARLY_FULL) {
    const limit = bindingLimit(pool);
    return verdictCard(
      "warn",
      `${limitName(limit)} is ${use(pool) >= 0.995 ? "at" : "near"} its limit`,
      [
        h("strong", null, pool.name),
        ` is at ${percent(use(pool))}, and no call waits for it now.`,
        contrast(pool, limit),
      ],
      heaviest(pool),
    );
  }
  const closest = pool && [
    `The closest is ${limitName(bindingLimit(pool)).toLowerCase()} on `,
    h("strong", null, pool.name),
    `, at ${percent(use(pool))}.`,
  ];
  return verdictCard(
    waiting ? null : "good",
    pools.length ? "No limit is holding calls back" : "No calls yet",
    closest ?? "Limits are learned from the provider's replies.",
    pool && heaviest(pool),
    waiting > 0 && [
      h("a", { href: href("calls", { troubled: true }) }, counted(waiting, "call")),
      " waiting for something else.",
    ],
  );
}

function attention(status, { inbox, guards, budgets }) {
  const matter = (key, tone, title, link, detail) =>
    h("li", { key, class: tone }, h("a", { href: link }, title), " ", h("span.muted", null, detail));
  const items = inbox.items ?? [];
  const spent = budgets.budgets.filter(isSpent);
  const down = status.pools.filter(
    (pool) => pool.exhausted || pool.key_rejected || pool.stalled || pool.breaker !== "closed",
  );
  const inboxTitle = counted(inbox.count ?? 0, "inbox item");
  const names = (list, name) => list.slice(0, 3).map(name).join(", ") + (list.length > 3 ? ", …" : "");
  const matters = [
    inbox.error && matter("unread", "bad", "The inbox cannot be read", href("inbox"), inbox.error.message),
    items.length > 0 &&
      matter(
        "inbox",
        "warn",
        inboxTitle,
        href("inbox"),
        names(items, (item) => item.run),
      ),
    guards.count > 0 &&
      matter(
        "guards",
        "bad",
        counted(guards.count, "tripped guard"),
        href("agents"),
        names(guards.stopped, (stop) => stop.name),
      ),
    spent.length > 0 &&
      matter("budgets", "bad", counted(spent.length, "spent budget"), href("agents"), names(spent, budgetName)),
    down.length > 0 &&
      matter(
        "down",
        "bad",
        `${counted(down.length, "pool")} unavailable`,
        href("calls", { troubled: true }),
        names(down, (pool) => pool.name),
      ),
  ].filter(Boolean);
  return h(
    "section.card.attention",
    { "aria-label": "Needs a person" },
    h("h2.eyebrow", null, "Needs a person"),
    matters.length
      ? h("ul", null, matters)
      : [h("p.headline", null, "Nothing"), h("p.muted", null, "The inbox is empty, and no guard has tripped.")],
  );
}

function totals({ totals, waiting, in_flight, started_at }) {
  return h(
    "section.totals",
    { "aria-label": "Totals" },
    facts([
      ["Waiting", whole(waiting)],
      ["In flight", whole(in_flight)],
      ["Calls", compact(totals.calls)],
      ["Failed", compact(totals.failed)],
      ["Retries", compact(totals.retries)],
      ["Tokens", compact(totals.input_tokens + totals.output_tokens)],
      ["Spend", usd(totals.usd)],
      ["Prompt cache", promptCache(totals.prompt_cache)?.join(", ")],
    ]),
    h("small.muted", null, `This replica, since ${moment(started_at)}`),
  );
}

function firstSteps() {
  const base = new URL(".", location.href).href;
  return empty(
    "No pools yet",
    "A pool appears with the first call to a model. Point a program here with ",
    code(`OPENAI_BASE_URL=${base}v1`),
    ", or see simulated traffic with ",
    code("tidegate demo --dashboard"),
    ".",
  );
}

/** @type {import("./main.js").ViewMaker} */
export function overview(page) {
  const pools = new SteadyList("pools", (pool) => pool.id);
  const statusQuery = { limit: POOLS, history: true };
  let matters;

  function showMore() {
    statusQuery.limit += POOLS;
    page.refresh();
  }

  return {
    title: "Overview",
    statusQuery,
    async load(status) {
      const guards = await get("guards", { limit: 4 });
      const budgets = await get("budgets", { limit: 100 });
      // A failure of the task store must not hide the pools.
      const inbox = await get("inbox", { limit: ITEMS + 1 }).catch((error) => ({ error }));
      matters = { inbox, guards, budgets };
      pools.update(status.pools);
    },
    render(status) {
      const title = h("h1.unseen", { tabindex: -1 }, "Overview");
      if (!matters) return [title, loading()];
      const more = status.pool_count - status.pools.length;
      return [
        title,
        h("div.summary", null, verdict(status), attention(status, matters)),
        totals(status),
        h("h2.unseen", null, "Pools"),
        h("div.stack", { id: "pools" }, pools.rows.filter((pool) => !pool.gone).map(poolCard)),
        !status.pool_count && h("div.card", null, firstSteps()),
        more > 0 && h("div.controls", null, button(`Show more pools (${whole(more)} left)`, showMore)),
      ];
    },
  };
}
