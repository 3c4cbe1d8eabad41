//! What each agent has used.

use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};
use tidegate_policy::{Charge, FastHashMap, PoolId, Rolling, Time};

use crate::Monitor;
use crate::timeline::CallTimeline;

/// At this many, the half that was seen longest ago is forgotten.
const MOST_AGENTS: usize = 10_000;
const POOLS_AN_AGENT: usize = 8;
/// Seconds for which tokens count toward who uses a pool.
const LATELY: f64 = 60.0;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub calls: u64,
    pub failed: u64,
    pub retries: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub usd: f64,
    /// The part of `usd` for which the usage or the price was not known.
    pub estimated_usd: f64,
    /// Attempts that were counted at a cautious price, for want of their model's own.
    pub unpriced: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Agent {
    pub name: Option<Box<str>>,
    pub key: Option<Box<str>>,
    #[serde(flatten)]
    pub used: Totals,
    pub last_seen: Time,
    /// Its tokens in the pools that it has used last.
    #[serde(skip)]
    lately: Vec<(PoolId, Rolling)>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ranking {
    #[default]
    Tokens,
    Usd,
}

#[derive(Default)]
pub(crate) struct Agents {
    /// By a hash of the key's name and the agent's.
    each: FastHashMap<u64, Agent>,
    hasher: RandomState,
    all: Totals,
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
    }

    pub fn tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

impl Agents {
    fn of(&mut self, timeline: &CallTimeline, now: Time) -> &mut Agent {
        if self.each.len() >= MOST_AGENTS {
            let mut seen: Vec<Time> = self.each.values().map(|agent| agent.last_seen).collect();
            let median = *seen.select_nth_unstable(MOST_AGENTS / 2).1;
            self.each.retain(|_, agent| agent.last_seen > median);
        }
        let (key, name) = (&timeline.names.key, &timeline.names.agent);
        let new = || Agent {
            name: name.clone(),
            key: key.clone(),
            used: Totals::default(),
            last_seen: now,
            lately: Vec::new(),
        };
        let agent = self.each.entry(self.hasher.hash_one((key, name))).or_insert_with(new);
        agent.last_seen = now;
        agent
    }

    pub fn add_call(&mut self, timeline: &CallTimeline, now: Time) {
        self.all.add_call(timeline);
        self.of(timeline, now).used.add_call(timeline);
    }

    pub fn add_charge(&mut self, timeline: &CallTimeline, charge: &Charge, now: Time) {
        self.all.add_charge(charge);
        let agent = self.of(timeline, now);
        agent.used.add_charge(charge);
        if let Some(pool) = timeline.pool {
            let known = agent.lately.iter().position(|(own, _)| *own == pool);
            let oldest = (agent.lately.len() == POOLS_AN_AGENT).then_some(0);
            let removed = known.or(oldest).map(|index| agent.lately.remove(index).1);
            let mut tokens = removed.filter(|_| known.is_some()).unwrap_or_default();
            tokens.add(charge.amount().tokens, LATELY, now);
            agent.lately.push((pool, tokens));
        }
    }

    /// About how many tokens each agent has had from each pool in the last minute.
    pub fn lately(&self, now: Time) -> impl Iterator<Item = (PoolId, &Agent, u64)> {
        let each =
            self.each.values().flat_map(|agent| agent.lately.iter().map(move |(pool, tokens)| (*pool, agent, tokens)));
        each.map(move |(pool, agent, tokens)| (pool, agent, tokens.sum(LATELY, now) as u64))
            .filter(|(.., tokens)| *tokens > 0)
    }
}

impl Monitor {
    pub fn totals(&self) -> Totals {
        self.agents.lock().all
    }

    /// The `limit` that have used most, and how many there are.
    pub fn agents(&self, ranking: Ranking, limit: usize) -> (Vec<Agent>, usize) {
        let agents = self.agents.lock();
        let use_of = |agent: &Agent| match ranking {
            Ranking::Tokens => agent.used.tokens() as f64,
            Ranking::Usd => agent.used.usd,
        };
        let mut ranked: Vec<_> = agents.each.values().collect();
        ranked.sort_unstable_by(|a, b| use_of(b).total_cmp(&use_of(a)).then_with(|| a.name.cmp(&b.name)));
        (ranked.iter().take(limit).copied().cloned().collect(), ranked.len())
    }
}
