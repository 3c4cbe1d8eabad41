//! Pool status and history: how full each limit is, which limit is the bottleneck, and which agents use the pool.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};
use tidegate_engine::PoolStats;
use tidegate_policy::{Blocker, BreakerState, Gauge, Period, PoolId, Resource, Source};

/// Only this many of the busiest pools are sampled, listed and exported as metrics.
pub(crate) const MAX_POOLS: usize = 200;

/// The length of each history, at one sample a second.
const MAX_SAMPLES: usize = 300;
const MAX_AGENTS_SHOWN: usize = 5;

type Series = VecDeque<f32>;
/// For each pool, the longest wait in seconds among the calls that are waiting on this replica.
pub(crate) type LongestWaits = HashMap<PoolId, f64>;
pub(crate) type UsageByAgent = HashMap<Option<Box<str>>, AgentUsage>;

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
pub struct Bottleneck {
    pub text: String,
    /// Whether any calls are waiting in the pool.
    pub holding: bool,
    /// The bottleneck's index in `PoolView::limits`. `None` if the bottleneck is not a limit (a pause, for example).
    pub limit: Option<usize>,
}

/// One agent's use of a pool: its tokens in about the last minute, and its calls that are waiting.
#[derive(Default, Serialize, Deserialize)]
pub struct AgentUsage {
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
    pub binding: Option<Bottleneck>,
    pub breaker: BreakerState,
    pub paused_seconds: f64,
    pub exhausted: bool,
    pub key_rejected: bool,
    pub stalled: bool,
    pub limits: Vec<LimitView>,
    history: QueueHistory,
    pub users: Vec<AgentUsage>,
}

fn push_sample(series: &mut Series, value: f64) {
    if series.len() == MAX_SAMPLES {
        series.pop_front();
    }
    series.push_back(((value * 1000.0).round() / 1000.0) as f32);
}

impl History {
    pub fn view(&self, pool: PoolStats, wait_seconds: f64, users: UsageByAgent, with_history: bool) -> PoolView {
        let history = self.0.get(&pool.id).filter(|_| with_history);
        let limit_view = |gauge: &Gauge| {
            let (resource, period, amount, source) = limit_parts(gauge.limit)?;
            let series =
                history.and_then(|history| history.limits.iter().find(|(limit, _)| limit.is_like(&gauge.limit)));
            Some(LimitView {
                resource: resource.into(),
                period: period.map(Into::into),
                amount: amount.round(),
                used: (gauge.share * amount).round(),
                source: source.into(),
                history: series.map(|(_, series)| series.clone()).unwrap_or_default(),
            })
        };
        let mut users: Vec<_> = users.into_iter().map(|(name, user)| AgentUsage { name, ..user }).collect();
        users.sort_by(|a, b| (Reverse((a.tokens, a.waiting)), &a.name).cmp(&(Reverse((b.tokens, b.waiting)), &b.name)));
        users.truncate(MAX_AGENTS_SHOWN);
        PoolView {
            id: format!("{:016x}", pool.id.0),
            waiting: pool.waiting,
            in_flight: pool.in_flight,
            wait_seconds,
            binding: bottleneck(&pool),
            breaker: pool.breaker,
            paused_seconds: pool.usage.paused,
            exhausted: pool.usage.exhausted,
            key_rejected: pool.usage.key_rejected,
            stalled: pool.stalled,
            limits: pool.usage.gauges.iter().filter_map(limit_view).collect(),
            history: history.map(|history| history.queue.clone()).unwrap_or_default(),
            users,
            name: pool.name,
        }
    }

    /// Appends one sample for each pool. The history of any pool or limit that is not in `pools` is dropped.
    pub fn add(&mut self, pools: &[PoolStats], waits: &LongestWaits) {
        let mut previous = std::mem::take(&mut self.0);
        for pool in pools {
            let PoolHistory { mut queue, mut limits } = previous.remove(&pool.id).unwrap_or_default();
            push_sample(&mut queue.waiting, pool.waiting as f64);
            push_sample(&mut queue.wait_seconds, waits.get(&pool.id).copied().unwrap_or(0.0));
            let extend = |gauge: &Gauge| {
                let index = limits.iter().position(|(limit, _)| limit.is_like(&gauge.limit));
                let mut series = index.map(|index| limits.swap_remove(index).1).unwrap_or_default();
                push_sample(&mut series, gauge.share);
                (gauge.limit, series)
            };
            self.0.insert(pool.id, PoolHistory { queue, limits: pool.usage.gauges.iter().map(extend).collect() });
        }
    }
}

/// Returns a limit's resource, period, amount and source, or `None` if the blocker is not a limit.
pub(crate) fn limit_parts(blocker: Blocker) -> Option<(&'static str, Option<&'static str>, f64, &'static str)> {
    let (resource, period, amount, source) = match blocker {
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
        Blocker::Pause | Blocker::Ramp | Blocker::Held(_) => return None,
    };
    let source = match source {
        Source::Configuration => "configuration",
        Source::Headers => "headers",
        Source::Refusals => "refusals",
        Source::Latency => "latency",
    };
    Some((resource, period, amount, source))
}

fn bottleneck(pool: &PoolStats) -> Option<Bottleneck> {
    let gauges = &pool.usage.gauges;
    let fullest = gauges.iter().max_by(|a, b| a.share.total_cmp(&b.share));
    let blocker = pool.blocker.or(fullest.map(|gauge| gauge.limit))?;
    let limit = gauges.iter().position(|gauge| gauge.limit.is_like(&blocker));
    Some(Bottleneck { text: blocker.to_string(), holding: pool.waiting > 0, limit })
}
