//! Usage totals for each agent.

use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};
use tidegate_policy::{Charge, FastHashMap, PoolId, Rolling, Time};

use crate::PromptCacheUse;
use crate::timeline::CallTimeline;

/// When this many agents are tracked, the least recently seen half is evicted.
const MAX_AGENTS: usize = 10_000;
const MAX_POOLS_PER_AGENT: usize = 8;
const RECENT_WINDOW_SECS: f64 = 60.0;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub calls: u64,
    pub failed: u64,
    pub retries: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub usd: f64,
    /// The part of `usd` for which the usage or the price was not known.
    pub estimated_usd: f64,
    /// Attempts charged at a conservative default price, because the model's price is unknown.
    pub unpriced: u64,
    #[serde(default)]
    pub prompt_cache: PromptCacheUse,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Agent {
    pub name: Option<Box<str>>,
    /// The name of the agent's Tidegate key.
    pub key: Option<Box<str>>,
    #[serde(flatten)]
    pub used: Totals,
    pub last_seen: Time,
    /// Rolling token counts for the pools that the agent used most recently, oldest first.
    #[serde(skip)]
    recent_usage: Vec<(PoolId, Rolling)>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ranking {
    Tokens,
    Usd,
}

#[derive(Default)]
pub(crate) struct Agents {
    /// Keyed by a hash of the Tidegate key's name and the agent's name.
    by_name: FastHashMap<u64, Agent>,
    hasher: RandomState,
    pub totals: Totals,
}

impl Totals {
    fn add_call(&mut self, timeline: &CallTimeline) {
        self.calls += 1;
        self.failed += u64::from(timeline.error.is_some());
        self.retries += u64::from(timeline.attempts.saturating_sub(1));
    }

    fn add_charge(&mut self, charge: &Charge) {
        self.input_tokens = self.input_tokens.saturating_add(charge.usage.input);
        self.output_tokens = self.output_tokens.saturating_add(charge.usage.output);
        self.usd += charge.usd;
        self.estimated_usd += if charge.is_estimated() { charge.usd } else { 0.0 };
        self.unpriced += u64::from(charge.lacks_price);
        self.prompt_cache = self.prompt_cache.plus(charge, self.input_tokens);
    }

    pub fn tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

impl Agents {
    pub fn top(&self, ranking: Ranking, limit: usize) -> (Vec<Agent>, usize) {
        let usage = |agent: &Agent| match ranking {
            Ranking::Tokens => agent.used.tokens() as f64,
            Ranking::Usd => agent.used.usd,
        };
        let mut ranked: Vec<_> = self.by_name.values().collect();
        ranked.sort_unstable_by(|a, b| usage(b).total_cmp(&usage(a)).then_with(|| a.name.cmp(&b.name)));
        (ranked.iter().take(limit).copied().cloned().collect(), ranked.len())
    }

    /// Returns the call's agent, which is added if it is new, and updates its `last_seen`.
    fn mark_seen(&mut self, timeline: &CallTimeline, now: Time) -> &mut Agent {
        if self.by_name.len() >= MAX_AGENTS {
            let mut times: Vec<Time> = self.by_name.values().map(|agent| agent.last_seen).collect();
            let median = *times.select_nth_unstable(MAX_AGENTS / 2).1;
            self.by_name.retain(|_, agent| agent.last_seen > median);
        }
        let (key, name) = (&timeline.labels.key, &timeline.labels.agent);
        let create = || Agent { name: name.clone(), key: key.clone(), ..Agent::default() };
        let agent = self.by_name.entry(self.hasher.hash_one((key, name))).or_insert_with(create);
        agent.last_seen = now;
        agent
    }

    pub fn add_call(&mut self, timeline: &CallTimeline, now: Time) {
        self.totals.add_call(timeline);
        self.mark_seen(timeline, now).used.add_call(timeline);
    }

    pub fn add_charge(&mut self, timeline: &CallTimeline, charge: &Charge, now: Time) {
        self.totals.add_charge(charge);
        let agent = self.mark_seen(timeline, now);
        agent.used.add_charge(charge);
        if let Some(pool) = timeline.pool {
            let existing_index = agent.recent_usage.iter().position(|(id, _)| *id == pool);
            let oldest_if_full = (agent.recent_usage.len() == MAX_POOLS_PER_AGENT).then_some(0);
            let removed = existing_index.or(oldest_if_full).map(|index| agent.recent_usage.remove(index).1);
            let mut tokens = removed.filter(|_| existing_index.is_some()).unwrap_or_default();
            tokens.add(charge.amount().tokens, RECENT_WINDOW_SECS, now);
            agent.recent_usage.push((pool, tokens));
        }
    }

    /// Approximately how many tokens each agent has used in each pool in the last minute.
    pub fn recent_tokens(&self, now: Time) -> impl Iterator<Item = (PoolId, &Agent, u64)> {
        let by_pool = self.by_name.values().flat_map(move |agent| {
            let usage = agent.recent_usage.iter();
            usage.map(move |(pool, tokens)| (*pool, agent, tokens.sum(RECENT_WINDOW_SECS, now) as u64))
        });
        by_pool.filter(|(.., tokens)| *tokens > 0)
    }
}
