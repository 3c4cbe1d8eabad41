//! One replica's copy of the state that all replicas share: pools, budgets, breakers and guards.
//!
//! A replica changes its own copy at once, and marks the rows that the change belongs to. `renewal` exchanges those
//! rows with the store. See [`Row`](crate::Row) for the protocol.

mod breakers;
mod budgets;
mod fleet;
mod format_1;
mod guards;
mod positions;
mod renewal;

pub use breakers::Affinity;
use fleet::Fleet;
use hashlink::LruCache;
pub use renewal::{Renewal, Renewed};

use crate::calibration::Calibration;
use crate::circuits::Circuits;
use crate::pool::PoolChange;
use crate::saved_positions::SavedPositions;
use crate::sharing::{Links, Urgency};
use crate::{
    Account, BudgetLedger, Demand, Estimate, FastHashMap, Guards, Pool, PoolId, PoolSpec, Replica, RowId, Time,
};

/// At this many pools, up to half are evicted: the least recently used of those that are idle and have no configured
/// rate limit. Their limits are learned again on next use.
const MAX_POOLS: usize = 10_000;
/// The capacity of each map that remembers something per task, conversation or set of stored inputs.
const MAX_REMEMBERED: usize = 100_000;

/// One replica's view of all pools, budgets, breakers and guards.
pub struct LimiterState {
    me: Replica,
    pools: FastHashMap<PoolId, Pool>,
    spend: BudgetLedger,
    saved_positions: SavedPositions,
    task_starts: LruCache<u64, Time>,
    affinities: LruCache<u64, Affinity>,
    hidden_inputs: LruCache<u64, u64>,
    circuits: Circuits,
    guards: Guards,
    /// `None` if there is no store.
    links: Option<Links>,
    fleet: Fleet,
}

impl LimiterState {
    pub fn new(me: Replica, has_store: bool) -> LimiterState {
        LimiterState {
            me,
            pools: FastHashMap::default(),
            spend: BudgetLedger::new(me),
            saved_positions: SavedPositions::default(),
            task_starts: LruCache::new(MAX_REMEMBERED),
            affinities: LruCache::new(MAX_REMEMBERED),
            hidden_inputs: LruCache::new(MAX_REMEMBERED),
            circuits: Circuits::default(),
            guards: Guards::default(),
            links: has_store.then(|| Links::new(me)),
            fleet: Fleet::default(),
        }
    }

    fn touch(&mut self, row: &RowId, urgency: Urgency, now: Time) {
        if let Some(links) = &mut self.links {
            links.touch(row, urgency, now);
        }
    }

    /// Records that this replica has set a row's value.
    fn set_value(&mut self, row: &RowId, now: Time) {
        if let Some(links) = &mut self.links {
            links.set(row, now);
        }
    }

    fn insert_pool(&mut self, id: PoolId, mut pool: Pool) {
        if self.pools.len() >= MAX_POOLS && self.pools.len().is_multiple_of(MAX_POOLS / 4) {
            let is_evictable = |pool: &Pool| pool.is_idle() && pool.spec().limits.rates.is_empty();
            let idle = self.pools.iter().filter(|(_, pool)| is_evictable(pool));
            let mut idle: Vec<_> = idle.map(|(id, pool)| (pool.last_used(), *id)).collect();
            idle.sort_unstable();
            for (_, id) in idle.iter().take(self.pools.len() / 2) {
                self.pools.remove(id);
            }
        }
        pool.set_share(self.fleet.partition);
        self.pools.insert(id, pool);
    }

    /// Creates the pool if needed, and applies this replica's configuration on first use.
    pub fn open(&mut self, id: PoolId, spec: impl FnOnce() -> PoolSpec, now: Time) {
        if self.pools.get(&id).is_some_and(|pool| pool.is_configured_here) {
            return;
        }
        let spec = spec();
        if !self.pools.contains_key(&id) {
            self.insert_pool(id, Pool::new(self.me, spec.clone(), now));
        }
        if let Some(pool) = self.pools.get_mut(&id) {
            pool.configure(spec, now);
            pool.is_configured_here = true;
        }
        self.touch(&RowId::Pool(id), Urgency::Soon, now);
    }

    /// Updates a pool's limits if `spec` differs. Usage so far is kept.
    pub fn configure(&mut self, id: PoolId, spec: &PoolSpec, now: Time) {
        if let Some(pool) = self.pools.get_mut(&id) {
            pool.is_configured_here &= pool.spec() == spec;
        }
        self.open(id, || spec.clone(), now);
    }

    /// The pools that use this replica's configuration.
    pub fn own_specs(&self) -> Vec<(PoolId, PoolSpec)> {
        let configured_here = self.pools().filter(|(_, pool)| pool.is_configured_here);
        configured_here.map(|(id, pool)| (id, pool.spec().clone())).collect()
    }

    pub fn pool(&self, id: PoolId) -> Option<&Pool> {
        self.pools.get(&id)
    }

    pub fn pools(&self) -> impl Iterator<Item = (PoolId, &Pool)> {
        self.pools.iter().map(|(id, pool)| (*id, pool))
    }

    /// Runs `action` on a pool, then passes its changes to the breakers and marks the rows that they belong to.
    pub fn with_pool<T>(&mut self, id: PoolId, now: Time, action: impl FnOnce(&mut Pool) -> T) -> Option<T> {
        let pool = self.pools.get_mut(&id)?;
        let result = action(pool);
        let mut has_closed = false;
        for change in pool.take_changes() {
            let reset = if let PoolChange::Reset { circuits } = &change { &circuits[..] } else { &[] };
            for circuit in self.circuits.observe(&change, now).into_iter().chain(reset.iter().copied()) {
                let change = self.circuits.take_change(circuit);
                has_closed |= change == Some(true);
                let Some(links) = &mut self.links else { continue };
                let is_urgent = self.circuits.is_open(circuit) || self.circuits.is_failing(circuit, now);
                links.touch(&RowId::Circuit(circuit), Urgency::now_if(is_urgent), now);
                if change.is_some() || !reset.is_empty() {
                    links.set(&RowId::Circuit(circuit), now);
                }
            }
        }
        if has_closed {
            pool.restart_ramp_up();
        }
        let (reservations, is_limited) = (pool.take_changed_reservations(), pool.has_configured_limits());
        let touched = pool.take_touched();
        let Some(links) = &mut self.links else { return Some(result) };
        for (account, urgency) in touched {
            let urgency = if reservations.is_empty() { urgency } else { Urgency::Now };
            links.touch(&RowId::Account(id, account), urgency, now);
            links.touch(&RowId::Pool(id), if is_limited { urgency } else { Urgency::Soon }, now);
        }
        for task in reservations {
            links.touch(&RowId::Reservation(id, task), Urgency::Now, now);
            links.set(&RowId::Reservation(id, task), now);
        }
        Some(result)
    }

    /// The input tokens that the provider last added for the stored or fetched input whose hash is `references`.
    pub fn hidden_input(&self, references: u64) -> Option<u64> {
        self.hidden_inputs.peek(&references).copied()
    }

    pub fn note_hidden_input(&mut self, references: u64, tokens: u64) {
        self.hidden_inputs.insert(references, tokens);
    }

    /// Releases a task's reservations. Returns whether it had any.
    pub fn release(&mut self, task: u64, now: Time) -> bool {
        let mut released = self.with_ledger(Urgency::Now, now, |ledger| ledger.release(task));
        for id in self.pools.keys().copied().collect::<Vec<_>>() {
            released |= self.with_pool(id, now, |pool| pool.release(task, now)) == Some(true);
        }
        released
    }

    pub fn estimate(&self, id: PoolId, account: Account, demand: &Demand) -> Estimate {
        let learned = self.pool(id).and_then(|pool| pool.estimate(account, demand));
        learned.unwrap_or_else(|| Calibration::default().estimate(demand))
    }

    /// Records that a task was running at `seen_at`. Returns the earliest time at which it was seen.
    pub fn task_started(&mut self, task: u64, seen_at: Time) -> Time {
        let started = self.task_starts.entry(task).or_insert_with(|| seen_at);
        *started = seen_at.min(*started);
        *started
    }
}
