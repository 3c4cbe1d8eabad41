//! One replica's copy of the state that all replicas share: pools, budgets, breakers and guards.
//!
//! Each replica updates its own copy at once, and adds the change to a buffer, which is flushed to one shared log. From
//! that log it applies the others' changes. Far from a limit, a call is sent without waiting. Near one, it waits until
//! its own entry is read back from the log, and is sent only if no earlier entry took the capacity.

mod breakers;
mod guards;

pub use breakers::Affinity;
use hashlink::LruCache;
use serde::{Deserialize, Serialize};

use crate::breaker::Breaker;
use crate::budgets::SpendChange;
use crate::calibration::Calibration;
use crate::circuits::{Circuits, Transition};
use crate::guards::Evidence;
use crate::saved_positions::SavedPositions;
use crate::{
    Account, Amount, BudgetError, BudgetLedger, BudgetRequest, CallEnd, CallId, CircuitId, Demand, Estimate,
    FastHashMap, Guards, Job, Pool, PoolChange, PoolId, PoolSnapshot, PoolSpec, Replica, Spender, Stop, Time,
};

/// At this many pools, up to half are evicted: the least recently used of those that are idle and have no configured
/// rate limit. Their limits are learned again on next use.
const MAX_POOLS: usize = 10_000;
/// The capacity of each map that remembers something per task, conversation or set of stored inputs.
const MAX_REMEMBERED: usize = 100_000;
/// Pools unused for this long are left out of snapshots.
const POOL_RETENTION_SECS: f64 = 30.0 * 86_400.0;

/// A change that other replicas must apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Mutation {
    /// The replica created or reconfigured a pool.
    Opened(PoolId, PoolSpec),
    /// A call was queued, admitted, answered or finished, or the pool changed in some other way.
    Pool(PoolId, PoolChange),
    /// A budget was held, settled or released.
    Spend(SpendChange),
    /// A rejected call's queue position was saved for its retry.
    #[serde(rename = "PlaceKept")]
    PositionSaved { fingerprint: u64, since: Time },
    /// The retry arrived and took that position.
    #[serde(rename = "PlaceClaimed")]
    PositionClaimed { fingerprint: u64, since: Time },
    /// A breaker opened.
    Tripped(CircuitId),
    /// A call claimed the probe of an open breaker.
    Probing(CircuitId, CallId),
    #[serde(rename = "Settled")]
    AffinitySet {
        conversation: u64,
        #[serde(rename = "home")]
        affinity: Affinity,
    },
    /// A call ended, which is evidence for the guards.
    #[serde(rename = "Behaved")]
    CallEnded(CallEnd),
    /// The loop guard no longer counts a conversation's first `ignored_repeats` repeated turns.
    #[serde(rename = "InRut")]
    RepeatsReset {
        conversation: u64,
        #[serde(rename = "forgiven")]
        ignored_repeats: Option<u32>,
    },
    /// A guard stopped a subject.
    Stopped(Stop),
    /// A subject's stop was lifted and its evidence cleared.
    Reset(u64),
}

/// One log entry: a change and its time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry(Time, Mutation);

impl Entry {
    /// The clock jumped ahead by `seconds`, to `at`. If the entry was written before that, moves its time ahead too, so
    /// that it does not look old.
    pub fn follow_jump(&mut self, at: Time, seconds: f64) {
        if at - self.0 > seconds / 2.0 {
            self.0 = self.0 + seconds;
        }
    }
}

/// The pools and budgets changed by applied entries, whose waiters need waking.
#[derive(Debug, Default)]
pub struct Applied {
    pub pools: Vec<PoolId>,
    pub spenders: Vec<Spender>,
}

/// The persisted part of [`LimiterState`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pools: Vec<(PoolId, PoolSnapshot)>,
    spend: BudgetLedger,
    open_circuits: Vec<(CircuitId, Breaker)>,
    stops: Vec<Stop>,
    #[serde(default)]
    evidence: Evidence,
}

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
    /// Entries not yet written to the shared log. `None` if the state is not shared.
    buffer: Option<Vec<Entry>>,
    /// The buffer should be flushed at once.
    urgent: bool,
    /// Calls admitted here since the last flush.
    admitted: usize,
    /// While cut off from the other replicas (partitioned): the number of replicas that split each limit.
    partition_replicas: Option<u32>,
}

impl LimiterState {
    pub fn new(me: Replica, snapshot: Snapshot, shared: bool) -> LimiterState {
        let mut spend = snapshot.spend;
        spend.set_share(None);
        LimiterState {
            me,
            pools: snapshot.pools.into_iter().map(|(id, saved)| (id, Pool::restore(me, saved))).collect(),
            spend,
            saved_positions: SavedPositions::default(),
            task_starts: LruCache::new(MAX_REMEMBERED),
            affinities: LruCache::new(MAX_REMEMBERED),
            hidden_inputs: LruCache::new(MAX_REMEMBERED),
            circuits: Circuits::restore(snapshot.open_circuits),
            guards: Guards::restore(snapshot.stops, snapshot.evidence),
            buffer: shared.then(Vec::new),
            urgent: false,
            admitted: 0,
            partition_replicas: None,
        }
    }

    pub fn snapshot(&self, now: Time) -> Snapshot {
        let recent = self.pools.iter().filter(|(_, pool)| now - pool.last_used() < POOL_RETENTION_SECS);
        Snapshot {
            pools: recent.map(|(id, pool)| (*id, pool.snapshot())).collect(),
            spend: self.spend.clone(),
            open_circuits: self.circuits.open_breakers(),
            stops: self.guards.stops(now).cloned().collect(),
            evidence: self.guards.evidence(now),
        }
    }

    /// Merges a newer snapshot, which partly makes up for missed log entries.
    pub fn absorb(&mut self, snapshot: Snapshot, now: Time) {
        for (id, pool_snapshot) in snapshot.pools {
            match self.pools.get_mut(&id) {
                Some(pool) => pool.absorb(&pool_snapshot, now),
                None => drop(self.pools.insert(id, Pool::restore(self.me, pool_snapshot))),
            }
        }
        self.spend.absorb(snapshot.spend);
    }

    fn write(&mut self, mutation: Mutation, urgent: bool, now: Time) {
        if let Some(buffer) = &mut self.buffer {
            buffer.push(Entry(now, mutation));
            self.urgent |= urgent;
        }
    }

    /// Whether the buffer has entries, and whether they should be flushed at once.
    pub fn unwritten(&self) -> (bool, bool) {
        (self.buffer.as_ref().is_some_and(|buffer| !buffer.is_empty()), self.urgent)
    }

    /// Marks the buffer as urgent, unless it is empty.
    pub fn mark_urgent(&mut self) {
        self.urgent |= self.unwritten().0;
    }

    pub fn admitted_since_flush(&self) -> usize {
        self.admitted
    }

    pub fn take_unwritten(&mut self) -> Vec<Entry> {
        (self.urgent, self.admitted) = (false, 0);
        let Some(buffer) = &mut self.buffer else { return Vec::new() };
        std::mem::replace(buffer, Vec::with_capacity(buffer.len()))
    }

    fn insert_pool(&mut self, id: PoolId, spec: PoolSpec, now: Time) {
        if self.pools.len() >= MAX_POOLS && self.pools.len().is_multiple_of(MAX_POOLS / 4) {
            let is_evictable =
                |pool: &Pool| pool.waiting() + pool.in_flight() == 0 && pool.spec().limits.rates.is_empty();
            let idle = self.pools.iter().filter(|(_, pool)| is_evictable(pool));
            let mut idle: Vec<_> = idle.map(|(id, pool)| (pool.last_used(), *id)).collect();
            idle.sort_unstable();
            for (_, id) in idle.iter().take(self.pools.len() / 2) {
                self.pools.remove(id);
            }
        }
        let mut pool = Pool::new(self.me, spec, now);
        pool.set_share(self.partition_replicas);
        self.pools.insert(id, pool);
    }

    /// Creates the pool if needed, and applies this replica's configuration on first use.
    pub fn open(&mut self, id: PoolId, spec: impl FnOnce() -> PoolSpec, now: Time) {
        if self.pools.get(&id).is_some_and(|pool| pool.is_configured_here) {
            return;
        }
        let spec = spec();
        if !self.pools.contains_key(&id) {
            self.insert_pool(id, spec.clone(), now);
        }
        if let Some(pool) = self.pools.get_mut(&id) {
            pool.configure(spec.clone(), now);
            pool.is_configured_here = true;
        }
        self.write(Mutation::Opened(id, spec), false, now);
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

    /// Runs `action` on a pool, then buffers its changes for the log and passes them to the breakers.
    pub fn with_pool<T>(&mut self, id: PoolId, now: Time, action: impl FnOnce(&mut Pool) -> T) -> Option<T> {
        let pool = self.pools.get_mut(&id)?;
        let had_waiters = pool.waiting() > 0;
        let result = action(pool);
        let mut transition = None;
        for change in pool.take_changes() {
            transition = self.circuits.observe(&change, now).or(transition);
            self.admitted += usize::from(matches!(change, PoolChange::Admitted { .. }));
            if let Some(buffer) = &mut self.buffer {
                self.urgent |= had_waiters || change.is_urgent();
                buffer.push(Entry(now, Mutation::Pool(id, change)));
            }
        }
        match transition {
            Some(Transition::Opened(circuit)) => self.write(Mutation::Tripped(circuit), true, now),
            Some(Transition::Closed) => {
                pool.restart_ramp_up();
                self.urgent = true;
            }
            None => {}
        }
        Some(result)
    }

    pub fn spend(&self) -> &BudgetLedger {
        &self.spend
    }

    pub fn check(&mut self, request: &BudgetRequest, now: Time) -> Result<(), BudgetError> {
        self.spend.check(request, now)
    }

    pub fn hold(&mut self, call: CallId, request: &BudgetRequest, now: Time) -> Result<(), BudgetError> {
        let change = self.spend.hold(call, request, now)?;
        self.write(Mutation::Spend(change), false, now);
        Ok(())
    }

    /// Settles a call's budget hold. `cost` is `None` if the provider rejected the call.
    pub fn settle(&mut self, call: CallId, cost: Option<Amount>, urgent: bool, now: Time) {
        if let Some(change) = self.spend.settle(call, cost, now) {
            self.write(Mutation::Spend(change), urgent, now);
        }
    }

    pub fn record_job(&mut self, key: u64, job: Job, now: Time) {
        let change = self.spend.record_job(key, job, now);
        self.write(Mutation::Spend(change), true, now);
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
        let mut released = false;
        if let Some(change) = self.spend.release(task) {
            self.write(Mutation::Spend(change), true, now);
            released = true;
        }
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

    /// Saves a rejected call's queue position for the client's retry. The call first arrived at `since`.
    pub fn save_position(&mut self, fingerprint: u64, since: Time, now: Time) {
        self.saved_positions.keep(fingerprint, since, now);
        self.write(Mutation::PositionSaved { fingerprint, since }, true, now);
    }

    /// Drops expired queue positions, and returns whether any are still saved.
    pub fn prune_saved_positions(&mut self, now: Time) -> bool {
        self.saved_positions.prune(now);
        !self.saved_positions.is_empty()
    }

    /// Claims a retried call's saved queue position. Returns when the call first arrived.
    pub fn claim_position(&mut self, fingerprint: u64, now: Time) -> Option<Time> {
        let since = self.saved_positions.claim(fingerprint)?;
        self.write(Mutation::PositionClaimed { fingerprint, since }, true, now);
        Some(since)
    }

    /// Applies another replica's log entry.
    pub fn apply(&mut self, Entry(at, mutation): &Entry, applied: &mut Applied, now: Time) {
        let at = now.min(*at);
        match mutation {
            Mutation::Opened(id, spec) => match self.pools.get_mut(id) {
                Some(pool) if pool.is_configured_here => {}
                Some(pool) => pool.configure(spec.clone(), at),
                None => self.insert_pool(*id, spec.clone(), at),
            },
            Mutation::Pool(id, change) => {
                if let PoolChange::Queued { request, .. } | PoolChange::Admitted { request, .. } = change
                    && request.task != 0
                {
                    self.task_started(request.task, request.order.started);
                }
                let transition = self.circuits.observe(change, at);
                if let Some(pool) = self.pools.get_mut(id) {
                    pool.apply(change, at);
                    if transition == Some(Transition::Closed) {
                        pool.restart_ramp_up();
                    }
                    applied.pools.extend((applied.pools.last() != Some(id)).then_some(*id));
                }
            }
            Mutation::Spend(change) => {
                self.spend.apply(change, true, at);
                applied.spenders.extend_from_slice(BudgetLedger::freed_by(change));
            }
            Mutation::PositionSaved { fingerprint, since } => self.saved_positions.keep(*fingerprint, *since, at),
            Mutation::PositionClaimed { fingerprint, since } => self.saved_positions.remove(*fingerprint, *since),
            Mutation::Tripped(circuit) => self.circuits.trip(*circuit, at),
            Mutation::Probing(circuit, call) => self.circuits.claim_probe(*circuit, *call, false, at),
            Mutation::AffinitySet { conversation, affinity } => drop(self.affinities.insert(*conversation, *affinity)),
            Mutation::CallEnded(call_end) => drop(self.guards.observe(call_end, at)),
            Mutation::RepeatsReset { conversation, ignored_repeats: Some(turns) } => {
                self.guards.reset_repeat_count(*conversation, *turns, at)
            }
            Mutation::RepeatsReset { ignored_repeats: None, .. } => {}
            Mutation::Stopped(stop) => self.guards.stop(stop.clone(), at),
            Mutation::Reset(subject) => self.guards.reset(*subject),
        }
    }

    /// Writes this replica's pools and calls to the log again, for replicas that missed them.
    pub fn announce(&mut self, now: Time) {
        for (id, spec) in self.own_specs() {
            self.write(Mutation::Opened(id, spec), true, now);
            self.with_pool(id, now, Pool::announce);
        }
    }

    pub fn postpone_leases(&mut self, seconds: f64) {
        self.pools.values_mut().for_each(|pool| pool.postpone_leases(seconds));
    }

    /// Frees a dead replica's slots and queue positions, and charges its budget holds at their presumed cost.
    pub fn forget(&mut self, replica: Replica, now: Time) {
        self.pools.values_mut().for_each(|pool| pool.forget(replica, now));
        self.spend.forget(replica, now);
        self.circuits.forget(replica, now);
    }

    pub fn forget_waiters_of(&mut self, replica: Replica) {
        self.pools.values_mut().for_each(|pool| pool.forget_waiters_of(replica));
    }

    /// Restricts this replica to an equal share of every limit and budget, because `others` are unreachable.
    pub fn enter_partition(&mut self, others: &[Replica]) {
        others.iter().for_each(|replica| self.forget_waiters_of(*replica));
        if self.partition_replicas.is_none() {
            self.set_share(Some(others.len() as u32 + 1));
        }
    }

    pub fn is_partitioned(&self) -> bool {
        self.partition_replicas.is_some()
    }

    pub fn rejoin(&mut self) {
        self.set_share(None);
    }

    fn set_share(&mut self, replicas: Option<u32>) {
        self.partition_replicas = replicas;
        self.pools.values_mut().for_each(|pool| pool.set_share(replicas));
        self.spend.set_share(replicas);
    }
}
