//! Pool status and history on one gateway: how full each limit is, and which limit is the bottleneck.

use std::collections::HashMap;

use tidegate_engine::PoolStats;
use tidegate_policy::{Blocker, BreakerState, Gauge, Period, PoolId, Resource, Source};

use crate::pool_view::{AgentUsage, Bottleneck, LimitView, PoolView, QueueHistory, Series};

/// Only this many of the busiest pools are sampled, listed and exported as metrics.
pub(crate) const MAX_POOLS: usize = 200;

/// The length of each history, at one sample a second.
const MAX_SAMPLES: usize = 300;
/// How many of a pool's users each gateway contributes to the fleet's view.
const MAX_USERS: usize = 500;

/// This gateway's calls that wait for one pool: in its queue, at its breaker, or for their next attempt.
#[derive(Clone, Copy, Default)]
pub(crate) struct Waits {
    pub calls: usize,
    pub longest_secs: f64,
}

#[derive(Default)]
struct PoolHistory {
    queue: QueueHistory,
    limits: Vec<(Blocker, Series)>,
}

#[derive(Default)]
pub(crate) struct History(HashMap<PoolId, PoolHistory>);

fn push_sample(series: &mut Series, value: f64) {
    if series.len() == MAX_SAMPLES {
        series.pop_front();
    }
    series.push_back(((value * 1000.0).round() / 1000.0) as f32);
}

impl History {
    pub fn view(&self, pool: PoolStats, waits: Waits, users: Vec<AgentUsage>, with_history: bool) -> PoolView {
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
        let mut view = PoolView {
            id: format!("{:016x}", pool.id.0),
            api_key: pool.credential.map(|hash| format!("{:06x}", hash >> 40)),
            waiting: pool.waiting.max(waits.calls),
            in_flight: pool.in_flight,
            wait_seconds: waits.longest_secs,
            binding: bottleneck(&pool, waits),
            breaker: pool.breaker,
            paused_seconds: pool.usage.paused,
            exhausted: pool.usage.exhausted,
            key_rejected: pool.usage.key_rejected,
            stalled: pool.stalled,
            limits: pool.usage.gauges.iter().filter_map(limit_view).collect(),
            history: history.map(|history| history.queue.clone()).unwrap_or_default(),
            users_by: String::new(),
            users,
            used_by_others: 0,
            name: pool.name,
        };
        view.rank_users(MAX_USERS);
        view
    }

    /// Appends one sample for each pool. The history of any pool or limit that is not in `pools` is dropped.
    pub fn add(&mut self, pools: &[PoolStats], waits: &HashMap<PoolId, Waits>) {
        let mut previous = std::mem::take(&mut self.0);
        for pool in pools {
            let PoolHistory { mut queue, mut limits } = previous.remove(&pool.id).unwrap_or_default();
            let waits = waits.get(&pool.id).copied().unwrap_or_default();
            push_sample(&mut queue.waiting, pool.waiting.max(waits.calls) as f64);
            push_sample(&mut queue.wait_seconds, waits.longest_secs);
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

fn bottleneck(pool: &PoolStats, waits: Waits) -> Option<Bottleneck> {
    if pool.breaker != BreakerState::Closed && pool.waiting == 0 && waits.calls > 0 {
        return Some(Bottleneck { text: "the open breaker".into(), holding: true, limit: None });
    }
    let gauges = &pool.usage.gauges;
    let fullest = gauges.iter().max_by(|a, b| a.share.total_cmp(&b.share));
    let blocker = pool.blocker.or(fullest.map(|gauge| gauge.limit))?;
    let limit = gauges.iter().position(|gauge| gauge.limit.is_like(&blocker));
    Some(Bottleneck { text: blocker.to_string(), holding: pool.waiting > 0, limit })
}
