//! A pool as the admin API shows it, and how several gateways' views of one pool are merged.

use std::cmp::Reverse;
use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use tidegate_policy::BreakerState;

const MAX_AGENTS_SHOWN: usize = 5;

/// One value a second, ending now.
pub(crate) type Series = VecDeque<f32>;

#[derive(Serialize, Deserialize)]
pub struct LimitView {
    pub resource: String,
    pub period: Option<String>,
    pub amount: f64,
    pub used: f64,
    pub source: String,
    pub(crate) history: Series,
}

/// A pool's bottleneck: what blocks its queue, or else its fullest limit.
#[derive(Serialize, Deserialize)]
pub struct Bottleneck {
    pub text: String,
    /// Whether any calls are waiting in the pool.
    pub holding: bool,
    /// The bottleneck's index in `PoolView::limits`. `None` if the bottleneck is not a limit (a pause, for example).
    pub limit: Option<usize>,
}

/// One agent's use of a pool: what was counted against its limits in about the last minute, and its calls at present.
#[derive(Default, Serialize, Deserialize)]
pub struct AgentUsage {
    pub name: Option<Box<str>>,
    pub key: Option<Box<str>>,
    pub requests: u64,
    pub tokens: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub in_flight: u64,
    pub waiting: u64,
}

#[derive(Serialize, Deserialize)]
pub struct PoolView {
    pub(crate) id: String,
    pub name: String,
    /// The start of a hash of the API key, which tells apart pools of one name.
    pub api_key: Option<String>,
    pub waiting: usize,
    pub in_flight: usize,
    pub wait_seconds: f64,
    pub binding: Option<Bottleneck>,
    pub breaker: BreakerState,
    pub paused_seconds: f64,
    pub exhausted: bool,
    pub key_rejected: bool,
    pub stalled: bool,
    pub limits: Vec<LimitView>,
    pub(crate) history: QueueHistory,
    /// The resource that `users` is ordered by: that of the bottleneck.
    pub users_by: String,
    pub users: Vec<AgentUsage>,
    /// How much of the bottleneck is used by programs that share the store but are not gateways.
    pub used_by_others: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct QueueHistory {
    pub(crate) waiting: Series,
    pub(crate) wait_seconds: Series,
}

/// Combines two series from their ends. Before the shorter one begins, the longer one's values stay.
fn combine(series: &mut Series, mut other: Series, with: fn(f32, f32) -> f32) {
    if other.len() > series.len() {
        std::mem::swap(series, &mut other);
    }
    series.iter_mut().rev().zip(other.iter().rev()).for_each(|(value, other)| *value = with(*value, *other));
}

impl AgentUsage {
    /// `resource` is named as in [`LimitView`].
    pub fn amount(&self, resource: &str) -> u64 {
        match resource {
            "requests" => self.requests,
            "input_tokens" => self.input_tokens,
            "output_tokens" => self.output_tokens,
            "concurrency" => self.in_flight,
            _ => self.tokens,
        }
    }

    fn add(&mut self, other: &AgentUsage) {
        self.requests += other.requests;
        self.tokens = self.tokens.saturating_add(other.tokens);
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.in_flight += other.in_flight;
        self.waiting += other.waiting;
    }
}

impl PoolView {
    /// A gateway knows a pool best if its own calls wait for it, and next if its own calls use it.
    fn knowledge(&self) -> (bool, bool) {
        let has_queue = self.binding.as_ref().is_some_and(|binding| binding.holding);
        (has_queue && self.users.iter().any(|user| user.waiting > 0), !self.users.is_empty())
    }

    pub(crate) fn merge(&mut self, mut other: PoolView) {
        if other.knowledge() > self.knowledge() {
            std::mem::swap(self, &mut other);
        }
        self.waiting = self.waiting.max(other.waiting);
        self.wait_seconds = self.wait_seconds.max(other.wait_seconds);
        self.stalled |= other.stalled;
        // A gateway's own count of the queue has the other gateways' calls too, so these are not added.
        combine(&mut self.history.waiting, other.history.waiting, f32::max);
        combine(&mut self.history.wait_seconds, other.history.wait_seconds, f32::max);
        for limit in other.limits {
            let kind = (&limit.resource, &limit.period, &limit.source);
            if let Some(known) =
                self.limits.iter_mut().find(|known| (&known.resource, &known.period, &known.source) == kind)
            {
                combine(&mut known.history, limit.history, f32::max);
            }
        }
        self.users.extend(other.users);
    }

    fn bottleneck(&self) -> Option<&LimitView> {
        self.limits.get(self.binding.as_ref()?.limit?)
    }

    /// Sums each agent's entries, and keeps the `limit` heaviest users of the bottleneck.
    pub(crate) fn rank_users(&mut self, limit: usize) {
        self.users_by = self.bottleneck().map_or("tokens", |limit| &limit.resource).into();
        self.users.sort_unstable_by(|a, b| (&a.name, &a.key).cmp(&(&b.name, &b.key)));
        self.users.dedup_by(|user, kept| {
            ((&user.name, &user.key) == (&kept.name, &kept.key)).then(|| kept.add(user)).is_some()
        });
        self.users.sort_by_key(|user| Reverse((user.amount(&self.users_by), user.requests, user.waiting)));
        self.users.truncate(limit);
    }

    /// Call this once all views have been merged.
    pub(crate) fn finish(&mut self, has_other_programs: bool) {
        self.rank_users(usize::MAX);
        // The users' figures cover a minute, so they do not explain a daily limit.
        let is_brief = |limit: &&LimitView| limit.period.as_deref().is_none_or(|period| period == "minute");
        if let Some(limit) = self.bottleneck().filter(is_brief).filter(|_| has_other_programs) {
            let explained = self.users.iter().map(|user| user.amount(&self.users_by)).sum();
            self.used_by_others = (limit.used as u64).saturating_sub(explained);
        }
        self.waiting = self.waiting.max(self.users.iter().map(|user| user.waiting as usize).sum());
        self.users.truncate(MAX_AGENTS_SHOWN);
    }
}
