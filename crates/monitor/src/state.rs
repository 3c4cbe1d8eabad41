//! The data that the monitor holds, and what it says about this gateway's own calls and pools.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tidegate_engine::{Engine, PoolStats};
use tidegate_policy::{PoolId, Time};

use crate::agents::Agents;
use crate::calls::{CallFilter, Calls};
use crate::failures::Failures;
use crate::metrics::Metrics;
use crate::peers::Peers;
use crate::pool_view::{AgentUsage, PoolView};
use crate::pools::{History, MAX_POOLS, Waits};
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
    pub(crate) failures: Mutex<Failures>,
    pub(crate) metrics: Metrics,
    pub(crate) peers: Peers,
}

impl Monitor {
    fn for_each_active(&self, mut visit: impl FnMut(&CallTimeline)) {
        let active = self.calls.lock().active_timelines();
        active.iter().for_each(|timeline| visit(&timeline.lock()));
    }

    /// How many calls of a team, or of anyone, are waiting and how many are in flight.
    pub(crate) fn activity(&self, team: Option<&str>) -> (usize, usize) {
        if team.is_none() {
            let activity = self.engine.activity();
            return (activity.waiting, activity.in_flight);
        }
        let mut counts = (0, 0);
        self.for_each_active(|timeline| {
            let count = if timeline.state == State::Waiting { &mut counts.0 } else { &mut counts.1 };
            *count += usize::from(timeline.labels.team.as_deref() == team);
        });
        counts
    }

    /// Returns the calls that match `filter`, newest first.
    pub(crate) fn own_calls(&self, filter: &CallFilter) -> Vec<CallView> {
        let all: BTreeMap<_, _> = self.calls.lock().all().map(|(id, timeline)| (id, timeline.clone())).collect();
        let now = self.engine.now();
        let matching =
            all.values().rev().map(|timeline| timeline.lock()).filter(|timeline| filter.matches(timeline, now));
        matching.take(filter.limit).map(|timeline| timeline.view(now)).collect()
    }

    pub(crate) fn prompt_of(&self, id: u64) -> Option<String> {
        let timeline = self.calls.lock().all().find(|(call_id, _)| *call_id == id)?.1.clone();
        timeline.lock().prompt.clone()
    }

    pub(crate) fn waits(&self) -> HashMap<PoolId, Waits> {
        let (mut by_pool, now) = (HashMap::<_, Waits>::new(), self.engine.now());
        self.for_each_active(|timeline| {
            if let (State::Waiting, Some(pool)) = (timeline.state, timeline.pool) {
                let waits = by_pool.entry(pool).or_default();
                *waits = Waits { calls: waits.calls + 1, longest_secs: waits.longest_secs.max(timeline.waited(now)) };
            }
        });
        by_pool
    }

    /// An agent has one entry for its recent use of a pool, and one for each of its open calls.
    fn users(&self, pools: &[PoolStats]) -> HashMap<PoolId, Vec<AgentUsage>> {
        let mut by_pool: HashMap<_, _> = pools.iter().map(|pool| (pool.id, Vec::new())).collect();
        self.for_each_active(|CallTimeline { pool, labels, state, .. }| {
            if let Some(users) = pool.and_then(|pool| by_pool.get_mut(&pool)) {
                let (name, key, waiting) =
                    (labels.agent.clone(), labels.key.clone(), u64::from(*state == State::Waiting));
                users.push(AgentUsage { name, key, waiting, in_flight: 1 - waiting, ..AgentUsage::default() });
            }
        });
        for (pool, agent, amounts) in self.agents.lock().recent_usage(self.engine.now()) {
            if let Some(users) = by_pool.get_mut(&pool) {
                let (name, key, [requests, tokens, input_tokens, output_tokens]) =
                    (agent.name.clone(), agent.key.clone(), amounts);
                users.push(AgentUsage {
                    name,
                    key,
                    requests,
                    tokens,
                    input_tokens,
                    output_tokens,
                    in_flight: 0,
                    waiting: 0,
                });
            }
        }
        by_pool
    }

    /// Returns the `limit` busiest pools, and the total number of pools.
    pub(crate) fn pools(&self, limit: usize, with_history: bool) -> (Vec<PoolView>, usize) {
        let listing = self.engine.list_pools(limit.min(MAX_POOLS));
        let (waits, mut users) = (self.waits(), self.users(&listing.pools));
        let history = self.history.lock();
        let view = |pool: PoolStats| {
            let (waits, users) = (waits.get(&pool.id).copied(), users.remove(&pool.id));
            history.view(pool, waits.unwrap_or_default(), users.unwrap_or_default(), with_history)
        };
        (listing.pools.into_iter().map(view).collect(), listing.count)
    }
}
