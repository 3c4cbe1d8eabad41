//! The data that the monitor holds, and the queries behind the admin API's lists of agents, calls and pools.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tidegate_engine::{Engine, PoolStats};
use tidegate_policy::{PoolId, Time};

use crate::agents::{Agent, Agents, Ranking, Totals};
use crate::calls::{CallFilter, Calls};
use crate::metrics::Metrics;
use crate::pools::{History, LongestWaits, MAX_POOLS, PoolView, UsageByAgent};
use crate::timeline::{CallTimeline, CallView, State};
use crate::traces::Traces;

#[derive(Default)]
pub struct Options {
    /// Keeps each recent call's request in memory.
    pub record_prompts: bool,
    pub log_calls: bool,
    pub traces: Option<Traces>,
}

/// Collects what the admin API, the dashboard and `/metrics` show.
pub struct Monitor {
    pub(crate) engine: Arc<Engine>,
    pub options: Options,
    pub started_at: Time,
    pub(crate) calls: Mutex<Calls>,
    pub(crate) agents: Mutex<Agents>,
    pub(crate) history: Mutex<History>,
    pub(crate) metrics: Metrics,
}

impl Monitor {
    pub fn totals(&self) -> Totals {
        self.agents.lock().totals
    }

    /// Returns the top `limit` agents by `ranking`, and the total number of agents.
    pub fn agents(&self, ranking: Ranking, limit: usize) -> (Vec<Agent>, usize) {
        self.agents.lock().top(ranking, limit)
    }

    /// Returns the calls that match `filter`, newest first.
    pub fn calls(&self, filter: &CallFilter) -> Vec<CallView> {
        let all: BTreeMap<_, _> = self.calls.lock().all().map(|(id, timeline)| (id, timeline.clone())).collect();
        let now = self.engine.now();
        let matches_filter = |timeline: &CallTimeline| {
            let names = [timeline.labels.agent.as_deref(), timeline.labels.key.as_deref()];
            (!filter.troubled || timeline.is_troubled(now)) && (filter.agent.is_none() || names.contains(&filter.agent))
        };
        let matching = all.values().rev().map(|timeline| timeline.lock()).filter(|timeline| matches_filter(timeline));
        matching.take(filter.limit).map(|timeline| timeline.view(now)).collect()
    }

    pub fn call(&self, id: u64) -> Option<CallView> {
        let timeline = self.calls.lock().all().find(|(call_id, _)| *call_id == id)?.1.clone();
        let timeline = timeline.lock();
        let mut view = timeline.view(self.engine.now());
        view.prompt = Some(timeline.prompt.clone());
        Some(view)
    }

    pub(crate) fn longest_waits(&self) -> LongestWaits {
        let active = self.calls.lock().active_timelines();
        let now = self.engine.now();
        let mut waits = LongestWaits::new();
        for timeline in active.iter().map(|timeline| timeline.lock()) {
            if let (State::Waiting, Some(pool)) = (timeline.state, timeline.pool) {
                let longest = waits.entry(pool).or_default();
                *longest = longest.max(timeline.waited(now));
            }
        }
        waits
    }

    fn usage_by_agent(&self, pools: &[PoolStats]) -> HashMap<PoolId, UsageByAgent> {
        let mut by_pool: HashMap<_, _> = pools.iter().map(|pool| (pool.id, UsageByAgent::new())).collect();
        let active = self.calls.lock().active_timelines();
        for timeline in active.iter().map(|timeline| timeline.lock()) {
            if let Some(by_agent) = timeline.pool.and_then(|pool| by_pool.get_mut(&pool)) {
                let usage = by_agent.entry(timeline.labels.agent.clone()).or_default();
                usage.waiting += u64::from(timeline.state == State::Waiting);
            }
        }
        for (pool, agent, tokens) in self.agents.lock().recent_tokens(self.engine.now()) {
            if let Some(by_agent) = by_pool.get_mut(&pool) {
                let usage = by_agent.entry(agent.name.clone()).or_default();
                usage.tokens = usage.tokens.saturating_add(tokens);
            }
        }
        by_pool
    }

    /// Returns the `limit` busiest pools, and the total number of pools.
    pub fn pools(&self, limit: usize, with_history: bool) -> (Vec<PoolView>, usize) {
        let listing = self.engine.list_pools(limit.min(MAX_POOLS));
        let (waits, mut users) = (self.longest_waits(), self.usage_by_agent(&listing.pools));
        let history = self.history.lock();
        let view = |pool: PoolStats| {
            let wait_seconds = waits.get(&pool.id).copied().unwrap_or(0.0);
            let users = users.remove(&pool.id).unwrap_or_default();
            history.view(pool, wait_seconds, users, with_history)
        };
        (listing.pools.into_iter().map(view).collect(), listing.count)
    }
}
