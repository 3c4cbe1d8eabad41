//! Usage totals for each agent.

use std::cmp::Ordering;
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};
use tidegate_policy::{Charge, Charges, FastHashMap, PoolId, Resource, Time};

use crate::PromptCacheUse;
use crate::last_minute::LastMinute;
use crate::timeline::{CallLabels, CallTimeline};

/// When this many agents are tracked, the least recently seen half is evicted.
const MAX_AGENTS: usize = 10_000;
const MAX_POOLS_PER_AGENT: usize = 8;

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
    pub team: Option<Box<str>>,
    #[serde(flatten)]
    pub used: Totals,
    pub last_seen: Time,
    /// What was counted against each resource of the pools that the agent used most recently, oldest first.
    #[serde(skip)]
    recent_usage: Vec<(PoolId, LastMinute<4>)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ranking {
    Tokens,
    Usd,
}

#[derive(Default)]
pub(crate) struct Agents {
    /// Keyed by a hash of the names of the team, the Tidegate key and the agent.
    by_name: FastHashMap<u64, Agent>,
    hasher: RandomState,
    totals: Totals,
    by_team: FastHashMap<Box<str>, Totals>,
}

impl Totals {
    pub(crate) fn of_call(timeline: &CallTimeline) -> Totals {
        let (failed, retries) = (timeline.error.is_some().into(), timeline.attempts.saturating_sub(1).into());
        Totals { calls: 1, failed, retries, ..Totals::default() }
    }

    pub(crate) fn of_charge(charge: &Charge) -> Totals {
        Totals {
            input_tokens: charge.usage.input,
            output_tokens: charge.usage.output,
            usd: charge.usd,
            estimated_usd: if charge.is_estimated() { charge.usd } else { 0.0 },
            unpriced: charge.lacks_price.into(),
            prompt_cache: PromptCacheUse::of(charge),
            ..Totals::default()
        }
    }

    pub(crate) fn add(&mut self, other: &Totals) {
        self.calls += other.calls;
        self.failed += other.failed;
        self.retries += other.retries;
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.usd += other.usd;
        self.estimated_usd += other.estimated_usd;
        self.unpriced += other.unpriced;
        self.prompt_cache = self.prompt_cache.plus(other.prompt_cache, self.input_tokens);
    }

    pub fn tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

impl Ranking {
    /// Orders the heaviest user first.
    pub(crate) fn compare(self, a: &Agent, b: &Agent) -> Ordering {
        let usage = |agent: &Agent| match self {
            Ranking::Tokens => agent.used.tokens() as f64,
            Ranking::Usd => agent.used.usd,
        };
        usage(b).total_cmp(&usage(a)).then_with(|| (&a.name, &a.key).cmp(&(&b.name, &b.key)))
    }
}

impl Agents {
    /// The totals of one team, or of all calls.
    pub fn totals(&self, team: Option<&str>) -> Totals {
        team.map_or(self.totals, |team| self.by_team.get(team).copied().unwrap_or_default())
    }

    /// Returns the top `limit` agents of a team or of all calls, and the total number of such agents.
    pub fn top(&self, team: Option<&str>, ranking: Ranking, limit: usize) -> (Vec<Agent>, usize) {
        let in_team = self.by_name.values().filter(|agent| team.is_none() || agent.team.as_deref() == team);
        let mut ranked: Vec<_> = in_team.collect();
        ranked.sort_unstable_by(|a, b| ranking.compare(a, b));
        (ranked.iter().take(limit).copied().cloned().collect(), ranked.len())
    }

    /// Returns the call's agent, which is added if it is new, and updates its `last_seen`.
    fn mark_seen(&mut self, labels: &CallLabels, now: Time) -> &mut Agent {
        if self.by_name.len() >= MAX_AGENTS {
            let mut times: Vec<Time> = self.by_name.values().map(|agent| agent.last_seen).collect();
            let median = *times.select_nth_unstable(MAX_AGENTS / 2).1;
            self.by_name.retain(|_, agent| agent.last_seen > median);
        }
        let CallLabels { team, key, agent: name, .. } = labels;
        let create = || Agent { name: name.clone(), key: key.clone(), team: team.clone(), ..Agent::default() };
        let agent = self.by_name.entry(self.hasher.hash_one((team, key, name))).or_insert_with(create);
        agent.last_seen = now;
        agent
    }

    pub fn add(&mut self, labels: &CallLabels, totals: &Totals, now: Time) {
        self.totals.add(totals);
        if let Some(team) = &labels.team {
            self.by_team.entry(team.clone()).or_default().add(totals);
        }
        self.mark_seen(labels, now).used.add(totals);
    }

    pub fn count_against(&mut self, labels: &CallLabels, pool: PoolId, charges: &Charges, now: Time) {
        let recent_usage = &mut self.mark_seen(labels, now).recent_usage;
        let known = recent_usage.iter().position(|(id, _)| *id == pool).map(|index| recent_usage.remove(index).1);
        let mut sums = known.unwrap_or_default();
        sums.add(Resource::ALL.map(|resource| charges[resource]), now);
        if recent_usage.len() == MAX_POOLS_PER_AGENT {
            recent_usage.remove(0);
        }
        recent_usage.push((pool, sums));
    }

    /// How much each agent has had counted against each pool in the last minute, in the order of `Resource::ALL`.
    pub fn recent_usage(&self, now: Time) -> impl Iterator<Item = (PoolId, &Agent, [u64; 4])> {
        let by_pool = self
            .by_name
            .values()
            .flat_map(move |agent| agent.recent_usage.iter().map(move |(pool, sums)| (*pool, agent, sums.sums(now))));
        by_pool.filter(|(.., amounts)| *amounts != [0; 4])
    }
}
