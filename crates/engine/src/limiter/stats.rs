//! Lists pools and guard stops for monitoring, and resets them.

use std::cmp::Reverse;

use tidegate_policy::{Blocker, BreakerState, FastHashMap, Gauge, Pool, PoolId, PoolUsage, Source, Stop};

use super::Limiter;

/// The state of one pool. The counts cover the whole fleet's calls.
#[derive(Clone, Debug)]
pub struct PoolStats {
    pub id: PoolId,
    pub name: String,
    /// The hash of the API key, if the pool has only one.
    pub credential: Option<u64>,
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
        let mut held = FastHashMap::default();
        let schedule = self.schedule.lock();
        for (pool, hold) in schedule.held.values() {
            held.entry(*pool).or_insert((0, Blocker::Held(*hold))).0 += 1;
        }
        let (state, now) = (self.lock(), self.now());
        let ranked = state.limiter_state.pools().map(|(id, pool)| {
            let waiting = pool.waiting() + held.get(&id).map_or(0, |(calls, _)| *calls);
            (Reverse((waiting, pool.last_used(), id)), pool)
        });
        let mut ranked: Vec<_> = ranked.collect();
        let count = ranked.len();
        if count > max_pools {
            ranked.select_nth_unstable_by_key(max_pools, |(rank, _)| *rank);
            ranked.truncate(max_pools);
        }
        ranked.sort_unstable_by_key(|(rank, _)| *rank);
        let usage = |pool: &Pool| {
            let mut usage = pool.usage(now);
            let slots = pool.circuits().find_map(|circuit| schedule.scheduler.slots(circuit));
            usage
                .gauges
                .extend(slots.map(|(slots, calls)| Gauge::for_concurrency(slots, Source::Latency, calls as f64)));
            usage
        };
        let pools = ranked.into_iter().map(|(Reverse((waiting, _, id)), pool)| PoolStats {
            id,
            name: pool.spec().name.clone(),
            credential: pool.credential(),
            waiting,
            in_flight: pool.in_flight(),
            blocker: state.next_dispatch.get(&id).map(|next| next.blocker).or(held.get(&id).map(|(_, hold)| *hold)),
            breaker: state.limiter_state.breaker_state(pool, now),
            stalled: state.limiter_state.has_stall(pool, now),
            usage: usage(pool),
        });
        PoolListing { pools: pools.collect(), count }
    }

    pub fn reset_pools(&self, name: Option<&str>) -> Vec<String> {
        let is_selected = |pool_name: &str| {
            let is_suffix = |rest: &str| rest.is_empty() || rest.starts_with('/') || rest.starts_with(" (");
            name.is_none_or(|name| pool_name.strip_prefix(name).is_some_and(is_suffix))
        };
        let (names, circuits) = self.change(|state, now| {
            let selected = state.limiter_state.pools().filter(|(_, pool)| is_selected(&pool.spec().name));
            let (ids, mut names): (Vec<_>, Vec<_>) = selected.map(|(id, pool)| (id, pool.spec().name.clone())).unzip();
            let circuits: Vec<_> =
                ids.iter().filter_map(|id| state.limiter_state.pool(*id)).flat_map(Pool::circuits).collect();
            ids.into_iter().for_each(|id| state.limiter_state.reset_pool(id, now));
            state.dispatch_all(now);
            names.sort_unstable();
            names.dedup();
            (names, circuits)
        });
        self.change_schedule(|state, now| circuits.into_iter().for_each(|circuit| state.scheduler.reset(circuit, now)));
        names
    }

    /// The guards' stops on named callers, each with the seconds until it ends.
    pub fn stops(&self) -> Vec<(Stop, f64)> {
        self.with_state(|limiter_state, now| {
            let named = limiter_state.guards().stops(now).filter(|stop| stop.subject.name.is_some());
            named.map(|stop| (stop.clone(), stop.until - now)).collect()
        })
    }

    pub fn reset_guards(&self, name: &str, only: Option<u64>) -> bool {
        self.with_state(|limiter_state, now| {
            let subjects = limiter_state.guards().stops(now).map(|stop| &stop.subject);
            let named = subjects.filter(|subject| match &subject.name {
                Some((_, subject_name)) => subject_name == name || subject.under.as_deref() == Some(name),
                None => false,
            });
            let ids: Vec<u64> =
                named.map(|subject| subject.id).filter(|id| only.is_none_or(|only| only == *id)).collect();
            ids.iter().for_each(|id| limiter_state.reset(*id, now));
            !ids.is_empty()
        })
    }
}
