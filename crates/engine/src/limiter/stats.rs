//! The pools as they are now, for people, and starting them afresh.

use std::cmp::Reverse;

use tidegate_policy::{Blocker, BreakerState, PoolId, PoolUsage};

use super::Limiter;
use crate::Engine;

/// Its counts are of the whole fleet's calls.
#[derive(Clone, Debug)]
pub struct PoolStats {
    pub id: PoolId,
    pub name: String,
    pub waiting: usize,
    pub in_flight: usize,
    /// What this replica's calls wait for.
    pub blocker: Option<Blocker>,
    pub breaker: BreakerState,
    /// A model of its takes calls and answers none.
    pub stalled: bool,
    pub outlook: PoolUsage,
}

pub struct PoolListing {
    /// Those with the longest queues, and then those used last.
    pub pools: Vec<PoolStats>,
    /// How many there are in all.
    pub count: usize,
}

impl Limiter {
    pub fn survey(&self, most: usize) -> PoolListing {
        let (state, now) = (self.lock(), self.now());
        let ranked =
            state.limiter_state.pools().map(|(id, pool)| (Reverse((pool.waiting(), pool.last_used(), id)), pool));
        let mut ranked: Vec<_> = ranked.collect();
        let count = ranked.len();
        if count > most {
            ranked.select_nth_unstable_by_key(most, |(rank, _)| *rank);
            ranked.truncate(most);
        }
        ranked.sort_unstable_by_key(|(rank, _)| *rank);
        let pools = ranked.into_iter().map(|(Reverse((waiting, _, id)), pool)| PoolStats {
            id,
            name: pool.spec().name.clone(),
            waiting,
            in_flight: pool.in_flight(),
            blocker: state.due.get(&id).map(|due| due.blocker),
            breaker: state.limiter_state.breaker_state(pool, now),
            stalled: state.limiter_state.has_stall(pool, now),
            outlook: pool.outlook(now),
        });
        PoolListing { pools: pools.collect(), count }
    }
}

impl Engine {
    /// Forgets what was learned, and lifts pauses, breakers and stalls, on every replica. Spending stays. `name` is a
    /// pool's or a provider's, and left out means all. Returns the names of the pools.
    pub fn reset_pools(&self, name: Option<&str>) -> Vec<String> {
        let is_meant = |pool: &str, name: &str| {
            pool.strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/') || rest.starts_with(" ("))
        };
        self.fleet.change(|state, now| {
            let meant = state
                .limiter_state
                .pools()
                .filter(|(_, pool)| name.is_none_or(|name| is_meant(&pool.spec().name, name)));
            let (ids, mut names): (Vec<_>, Vec<_>) = meant.map(|(id, pool)| (id, pool.spec().name.clone())).unzip();
            ids.into_iter().for_each(|id| state.limiter_state.reset_pool(id, now));
            state.dispatch_all(now);
            names.sort_unstable();
            names.dedup();
            names
        })
    }
}
