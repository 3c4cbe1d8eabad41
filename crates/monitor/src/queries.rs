//! The queries behind the admin API's lists of agents, calls and pools.

use std::collections::{BTreeMap, HashMap};

use tidegate_engine::PoolStats;
use tidegate_policy::PoolId;

use crate::agents::{Agent, Ranking, Totals};
use crate::calls::CallFilter;
use crate::pools::{AgentUsage, LongestWaits, MAX_POOLS, PoolView};
use crate::state::Monitor;
use crate::timeline::{CallTimeline, CallView, State};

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
        let (active, now, mut waits) = (self.calls.lock().active_timelines(), self.engine.now(), LongestWaits::new());
        for timeline in
            active.iter().map(|timeline| timeline.lock()).filter(|timeline| timeline.state == State::Waiting)
        {
            if let Some(pool) = timeline.pool {
                let longest = waits.entry(pool).or_default();
                *longest = longest.max(timeline.waited(now));
            }
        }
        waits
    }

    fn usage_by_agent(&self, pools: &[PoolStats]) -> HashMap<PoolId, HashMap<Option<Box<str>>, AgentUsage>> {
        let mut users: HashMap<_, HashMap<_, AgentUsage>> =
            pools.iter().map(|pool| (pool.id, HashMap::new())).collect();
        let active = self.calls.lock().active_timelines();
        for timeline in active.iter().map(|timeline| timeline.lock()) {
            if let Some(users) = timeline.pool.and_then(|pool| users.get_mut(&pool)) {
                users.entry(timeline.labels.agent.clone()).or_default().waiting +=
                    u64::from(timeline.state == State::Waiting);
            }
        }
        for (pool, agent, tokens) in self.agents.lock().recent_tokens(self.engine.now()) {
            if let Some(user) = users.get_mut(&pool).map(|users| users.entry(agent.name.clone()).or_default()) {
                user.tokens = user.tokens.saturating_add(tokens);
            }
        }
        users
    }

    /// Returns the `limit` busiest pools, and the total number of pools.
    pub fn pools(&self, limit: usize, with_history: bool) -> (Vec<PoolView>, usize) {
        let listing = self.engine.list_pools(limit.min(MAX_POOLS));
        let (waits, mut users) = (self.longest_waits(), self.usage_by_agent(&listing.pools));
        let history = self.history.lock();
        let view = |pool: PoolStats| {
            let (wait_seconds, users) = (waits.get(&pool.id).copied(), users.remove(&pool.id));
            history.view(pool, wait_seconds.unwrap_or(0.0), users.unwrap_or_default(), with_history)
        };
        (listing.pools.into_iter().map(view).collect(), listing.count)
    }
}
