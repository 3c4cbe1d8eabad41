//! Pool status and history: how full each limit is, which limit is the bottleneck, and which agents use the pool.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};
use tidegate_engine::PoolStats;
use tidegate_policy::{Blocker, BreakerState, Gauge, Period, PoolId, Resource, Source};

use crate::timeline::State;
use crate::{MAX_POOLS, Monitor};

/// The length of each history, at one sample a second.
const MAX_SAMPLES: usize = 300;
const MAX_USERS: usize = 5;

type Series = VecDeque<f32>;
/// For each pool, the longest wait in seconds among the calls that are waiting on this replica.
type Waits = HashMap<PoolId, f64>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct QueueHistory {
    waiting: Series,
    wait_seconds: Series,
}

#[derive(Default)]
struct PoolHistory {
    queue: QueueHistory,
    limits: Vec<(Blocker, Series)>,
}

#[derive(Default)]
pub(crate) struct History(HashMap<PoolId, PoolHistory>);

#[derive(Serialize, Deserialize)]
pub struct LimitView {
    pub resource: String,
    pub period: Option<String>,
    pub amount: f64,
    pub used: f64,
    pub source: String,
    history: Series,
}

/// A pool's bottleneck: what blocks its queue, or else its fullest limit.
#[derive(Serialize, Deserialize)]
pub struct Binding {
    pub text: String,
    /// Whether calls are waiting for it. If not, it is only the fullest limit.
    pub holding: bool,
    /// Its index in the pool's limits. `None` if it is not a limit, such as a pause.
    pub limit: Option<usize>,
}

/// One agent's use of a pool.
#[derive(Default, Serialize, Deserialize)]
pub struct User {
    pub name: Option<Box<str>>,
    pub tokens: u64,
    pub waiting: u64,
}

#[derive(Serialize, Deserialize)]
pub struct PoolView {
    id: String,
    pub name: String,
    pub waiting: usize,
    pub in_flight: usize,
    pub wait_seconds: f64,
    pub binding: Option<Binding>,
    pub breaker: BreakerState,
    pub paused_seconds: f64,
    pub exhausted: bool,
    pub key_rejected: bool,
    pub stalled: bool,
    pub limits: Vec<LimitView>,
    history: QueueHistory,
    pub users: Vec<User>,
}

fn push(series: &mut Series, value: f64) {
    if series.len() == MAX_SAMPLES {
        series.pop_front();
    }
    series.push_back(((value * 1000.0).round() / 1000.0) as f32);
}

impl History {
    /// Appends one sample for each pool. The history of any pool or limit that is not in `pools` is dropped.
    pub fn add(&mut self, pools: &[PoolStats], waits: &Waits) {
        let mut before = std::mem::take(&mut self.0);
        for pool in pools {
            let PoolHistory { mut queue, mut limits } = before.remove(&pool.id).unwrap_or_default();
            push(&mut queue.waiting, pool.waiting as f64);
            push(&mut queue.wait_seconds, waits.get(&pool.id).copied().unwrap_or(0.0));
            let extend = |gauge: &Gauge| {
                let index = limits.iter().position(|(limit, _)| limit.is_like(&gauge.limit));
                let mut series = index.map(|index| limits.swap_remove(index).1).unwrap_or_default();
                push(&mut series, gauge.share);
                (gauge.limit, series)
            };
            self.0.insert(pool.id, PoolHistory { queue, limits: pool.usage.gauges.iter().map(extend).collect() });
        }
    }
}

/// Returns a limit's resource, period, amount and source, or `None` if the blocker is not a limit.
pub(crate) fn limit_parts(limit: Blocker) -> Option<(&'static str, Option<&'static str>, f64, &'static str)> {
    let (resource, period, amount, source) = match limit {
        Blocker::Limit(limit) => {
            let resource = match limit.resource {
                Resource::InputTokens => "input_tokens",
                Resource::OutputTokens => "output_tokens",
                other => other.name(),
            };
            let period = match limit.period {
                Period::Minute => "minute",
                Period::Hour => "hour",
                Period::Day => "day",
            };
            (resource, Some(period), limit.amount, limit.source)
        }
        Blocker::Concurrency { limit, source } => ("concurrency", None, f64::from(limit), source),
        Blocker::Pause | Blocker::Ramp => return None,
    };
    let source = match source {
        Source::Configuration => "configuration",
        Source::Headers => "headers",
        Source::Refusals => "refusals",
    };
    Some((resource, period, amount, source))
}

fn binding(pool: &PoolStats) -> Option<Binding> {
    let gauges = &pool.usage.gauges;
    let fullest = gauges.iter().max_by(|a, b| a.share.total_cmp(&b.share));
    let blocker = pool.blocker.or(fullest.map(|gauge| gauge.limit))?;
    let limit = gauges.iter().position(|gauge| gauge.limit.is_like(&blocker));
    Some(Binding { text: blocker.to_string(), holding: pool.waiting > 0, limit })
}

impl Monitor {
    pub(crate) fn waits(&self) -> Waits {
        let (open, now, mut waits) = (self.calls.lock().open_timelines(), self.engine.now(), Waits::new());
        for timeline in open.iter().map(|timeline| timeline.lock()).filter(|timeline| timeline.state == State::Waiting)
        {
            if let Some(pool) = timeline.pool {
                let longest = waits.entry(pool).or_default();
                *longest = longest.max(timeline.waited(now));
            }
        }
        waits
    }

    fn users(&self, pools: &[PoolStats]) -> HashMap<PoolId, HashMap<Option<Box<str>>, User>> {
        let mut users: HashMap<_, HashMap<_, User>> = pools.iter().map(|pool| (pool.id, HashMap::new())).collect();
        let open = self.calls.lock().open_timelines();
        for timeline in open.iter().map(|timeline| timeline.lock()) {
            if let Some(users) = timeline.pool.and_then(|pool| users.get_mut(&pool)) {
                users.entry(timeline.names.agent.clone()).or_default().waiting +=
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
        let (waits, mut users) = (self.waits(), self.users(&listing.pools));
        let history = self.history.lock();
        let view = |pool: PoolStats| {
            let past = history.0.get(&pool.id).filter(|_| with_history);
            let limit_view = |gauge: &Gauge| {
                let (resource, period, amount, source) = limit_parts(gauge.limit)?;
                let series = past.and_then(|past| past.limits.iter().find(|(limit, _)| limit.is_like(&gauge.limit)));
                Some(LimitView {
                    resource: resource.into(),
                    period: period.map(Into::into),
                    amount: amount.round(),
                    used: (gauge.share * amount).round(),
                    source: source.into(),
                    history: series.map(|(_, series)| series.clone()).unwrap_or_default(),
                })
            };
            let users = users.remove(&pool.id).into_iter().flatten();
            let mut users: Vec<_> = users.map(|(name, user)| User { name, ..user }).collect();
            users.sort_by(|a, b| {
                (Reverse((a.tokens, a.waiting)), &a.name).cmp(&(Reverse((b.tokens, b.waiting)), &b.name))
            });
            users.truncate(MAX_USERS);
            PoolView {
                id: format!("{:016x}", pool.id.0),
                waiting: pool.waiting,
                in_flight: pool.in_flight,
                wait_seconds: waits.get(&pool.id).copied().unwrap_or(0.0),
                binding: binding(&pool),
                breaker: pool.breaker,
                paused_seconds: pool.usage.paused,
                exhausted: pool.usage.exhausted,
                key_rejected: pool.usage.key_rejected,
                stalled: pool.stalled,
                limits: pool.usage.gauges.iter().filter_map(limit_view).collect(),
                history: past.map(|past| past.queue.clone()).unwrap_or_default(),
                users,
                name: pool.name,
            }
        };
        (listing.pools.into_iter().map(view).collect(), listing.count)
    }
}
