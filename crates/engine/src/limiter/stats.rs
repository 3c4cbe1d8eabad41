//! Lists pools for monitoring, and resets them.

use std::cmp::Reverse;

use tidegate_policy::{Blocker, BreakerState, PoolId, PoolUsage};

use super::Limiter;
use tidegate_policy::Stop;

/// The state of one pool. The counts cover the whole fleet's calls.
#[derive(Clone, Debug)]
pub struct PoolStats {
    pub id: PoolId,
    pub name: String,
    pub waiting: usize,
    pub in_flight: usize,
    /// The limit or pause that blocks this replica's waiting calls.
    pub blocker: Option<Blocker>,
    pub breaker: BreakerState,
    /// One of the pool's models accepts calls but answers none.
    pub stalled: bool,
    pub usage: PoolUsage,
}

pub struct PoolListing {
    /// Sorted by queue length, and then by most recent use.
    pub pools: Vec<PoolStats>,
    /// The total number of pools, listed or not.
    pub count: usize,
}

impl Limiter {
    pub fn list_pools(&self, max_pools: usize) -> PoolListing {
        let (state, now) = (self.lock(), self.now());
        let ranked =
            state.limiter_state.pools().map(|(id, pool)| (Reverse((pool.waiting(), pool.last_used(), id)), pool));
        let mut ranked: Vec<_> = ranked.collect();
        let count = ranked.len();
        if count > max_pools {
            ranked.select_nth_unstable_by_key(max_pools, |(rank, _)| *rank);
            ranked.truncate(max_pools);
        }
        ranked.sort_unstable_by_key(|(rank, _)| *rank);
        let pools = ranked.into_iter().map(|(Reverse((waiting, _, id)), pool)| PoolStats {
            id,
            name: pool.spec().name.clone(),
            waiting,
            in_flight: pool.in_flight(),
            blocker: state.next_dispatch.get(&id).map(|due| due.blocker),
            breaker: state.limiter_state.breaker_state(pool, now),
            stalled: state.limiter_state.has_stall(pool, now),
            usage: pool.usage(now),
        });
        PoolListing { pools: pools.collect(), count }
    }
}

impl Limiter {
    pub fn reset_pools(&self, name: Option<&str>) -> Vec<String> {
        let is_match = |pool: &str, name: &str| {
            pool.strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/') || rest.starts_with(" ("))
        };
        self.change(|state, now| {
            let matching = state
                .limiter_state
                .pools()
                .filter(|(_, pool)| name.is_none_or(|name| is_match(&pool.spec().name, name)));
            let (ids, mut names): (Vec<_>, Vec<_>) = matching.map(|(id, pool)| (id, pool.spec().name.clone())).unzip();
            ids.into_iter().for_each(|id| state.limiter_state.reset_pool(id, now));
            state.dispatch_all(now);
            names.sort_unstable();
            names.dedup();
            names
        })
    }

    pub fn stops(&self) -> Vec<(Stop, f64)> {
        self.with_state(|limiter_state, now| {
            let named = limiter_state.guards().stops(now).filter(|stop| stop.subject.name.is_some());
            named.map(|stop| (stop.clone(), stop.until - now)).collect()
        })
    }

    pub fn reset_guards(&self, name: &str) -> bool {
        self.with_state(|limiter_state, now| {
            let subjects = limiter_state.guards().stops(now).map(|stop| &stop.subject);
            let named = subjects.filter(|subject| {
                subject
                    .name
                    .as_ref()
                    .is_some_and(|(_, subject_name)| subject_name == name || subject.under.as_deref() == Some(name))
            });
            let ids: Vec<u64> = named.map(|subject| subject.id).collect();
            ids.iter().for_each(|id| limiter_state.reset(*id, now));
            !ids.is_empty()
        })
    }
}
