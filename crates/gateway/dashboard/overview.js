// The first screen: which limit is the bottleneck, who is using it, and what needs a person.

import { attentionCard, loadAttention } from "./attention.js";
import { h } from "./dom.js";
import { compact, counted, duration, limitName, percent, promptCache, usd, whole } from "./format.js";
import { amountOf, bindingLimit, measureOf, poolCard, shareOf, titleOf, userName } from "./pool.js";
import { extent, isConfined, totalsPeriod } from "./session.js";
import { SteadyList } from "./steady.js";
import { code, empty, facts, href, listSize, loading, showMore } from "./widgets.js";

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

function heaviest(pool) {
  const amount = pool.users.length && amountOf(pool, pool.users[0]);
  if (pool.used_by_others > amount) {
    return `Most of it is used by libraries or batches, with ${compact(pool.used_by_others)} ${measureOf(pool)}.`;
  }
  return amount > 0 && ["Heaviest user: ", userName(pool.users[0]), `, with ${compact(amount)} ${measureOf(pool)}.`];
}

/** Users tend to watch the request limit, so point out when it is not the bottleneck. */
function contrast(pool, limit) {
  const requests = pool.limits.find((other) => other.resource === "requests" && other.period === limit?.period);
  const misleads = requests && limit.resource !== "requests" && shareOf(requests) < 0.8;
  return misleads && ` ${limitName(requests)} is at ${percent(shareOf(requests))}.`;
}

/** A team sees no pools, since other teams use them too. */
function teamVerdict({ waiting }, isFailing) {
  if (!waiting) return verdictCard(isFailing ? null : "good", "No call of this team is waiting");
  const link = h("a", { href: href("calls", { outcome: "waiting" }) }, "See what they wait for.");
  return verdictCard("warn", `${counted(waiting, "call")} waiting`, link);
}

/** @param {import("./api.js").Status} status */
function verdict({ pools, waiting, totals }, isFailing) {
  const held = pools.filter((pool) => pool.binding?.holding).sort((one, other) => other.waiting - one.waiting);
  if (held.length) {
    const [pool] = held;
    const limit = bindingLimit(pool);
    return verdictCard(
      "warn",
      limit ? `${limitName(limit)} is holding calls back` : `Calls wait for: ${pool.binding.text}`,
      [
        `${counted(pool.waiting, "call")} waiting on `,
        h("strong", null, titleOf(pool, pools)),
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
        h("strong", null, titleOf(pool, pools)),
        ` is at ${percent(use(pool))}, and no call waits for it now.`,
        contrast(pool, limit),
      ],
      heaviest(pool),
    );
  }
  const closest = pool && [
    `The closest is ${limitName(bindingLimit(pool)).toLowerCase()} on `,
    h("strong", null, titleOf(pool, pools)),
    `, at ${percent(use(pool))}.`,
  ];
  return verdictCard(
    waiting || isFailing ? null : "good",
    pools.length || totals.calls ? "No rate limit is holding calls back" : "No calls yet",
    closest ?? "Limits are learned from the provider's replies.",
    pool && heaviest(pool),
    waiting > 0 && [
      h("a", { href: href("calls", { outcome: "waiting" }) }, counted(waiting, "call")),
      " waiting for something else.",
    ],
  );
}

function totals(status) {
  const { totals, waiting, in_flight } = status;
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
      ["Spend", (totals.estimated_usd > 0 ? "≈" : "") + usd(totals.usd)],
      ["Prompt cache", promptCache(totals.prompt_cache)?.join(", ")],
    ]),
    h("small.muted", null, `Across ${extent(status)}, ${totalsPeriod(status)}`),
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
  const size = listSize(20);
  let matters;

  return {
    title: "Overview",
    get statusQuery() {
      return { limit: size.limit, history: true };
    },
    async load(status) {
      matters = await loadAttention(status);
      pools.update(status.pools);
    },
    render(status) {
      const title = h("h1.unseen", { tabindex: -1 }, "Overview");
      if (!matters) return [title, loading()];
      const isFailing = matters.some((item) => !item.isMild);
      const shown = pools.rows.filter((pool) => !pool.gone);
      return [
        title,
        h("div.summary", null, (isConfined(status) ? teamVerdict : verdict)(status, isFailing), attentionCard(matters)),
        totals(status),
        !isConfined(status) && [
          h("h2.unseen", null, "Pools"),
          h(
            "div.stack",
            { id: "pools" },
            shown.map((pool) => poolCard(pool, titleOf(pool, shown))),
          ),
          !status.pool_count && h("div.card", null, firstSteps()),
          showMore("Show more pools", status.pool_count, size, page),
        ],
      ];
    },
  };
}
