//! One replica's copy of the state that all replicas share: pools, budgets, breakers and guards.
//!
//! Each replica updates its own copy at once and records the change in a journal. Journals are appended to one shared
//! log, from which each replica applies the others' changes. Far from a limit, a call is sent without waiting. Near
//! one, it waits until its own entry is read back from the log, and is sent only if no earlier entry took the capacity.

mod breakers;
mod guards;

use serde::{Deserialize, Serialize};

use crate::calibration::Calibration;
pub use breakers::Affinity;

use crate::breaker::Breaker;
use crate::budgets::SpendChange;
use crate::circuits::{Circuits, Transition};
use crate::guards::Evidence;
use crate::kept_positions::SavedPositions;
use crate::recent::Recent;
use crate::{
    Account, Amount, BudgetError, BudgetLedger, BudgetRequest, CallId, Demand, Estimate, FastHashMap, Job, Pool,
    PoolChange, PoolSnapshot, PoolSpec, Replica, Spender, Time,
};
use crate::{CallEnd, CircuitId, Guards, Stop};

/// Above this many pools, idle ones with no configured rate limit are evicted, least recently used first and up to half
/// of all. Their limits are learned again on next use.
const MAX_POOLS: usize = 10_000;
/// Pools unused for this long are left out of snapshots.
const POOL_RETENTION_SECS: f64 = 30.0 * 86_400.0;

/// A hash of the fields that identify a quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PoolId(pub u64);

/// A change that other replicas must apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Mutation {
    Opened(PoolId, PoolSpec),
    Pool(PoolId, PoolChange),
    Spend(SpendChange),
    /// A rejected call's queue position was saved for its retry.
    PlaceKept {
        fingerprint: u64,
        since: Time,
    },
    PlaceClaimed {
        fingerprint: u64,
        since: Time,
    },
    Tripped(CircuitId),
    Probing(CircuitId, CallId),
    /// A conversation's affinity was set.
    Settled {
        conversation: u64,
        home: Affinity,
    },
    /// A call ended, which is evidence for the guards.
    #[serde(rename = "Behaved")]
    CallEnded(CallEnd),
    /// The loop guard no longer counts a conversation's first `forgiven` repeated turns.
    #[serde(rename = "InRut")]
    RepeatsReset {
        conversation: u64,
        forgiven: Option<u32>,
    },
    Stopped(Stop),
    Reset(u64),
}

/// One journal entry: a change and its time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry(Time, Mutation);

impl Entry {
    /// Shifts an entry written before the clock jumped `seconds` ahead to `at`, so that it does not look old.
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
    /// The flag is set once this replica has opened the pool, after which its own configuration applies.
    pools: FastHashMap<PoolId, (Pool, bool)>,
    spend: BudgetLedger,
    saved_positions: SavedPositions,
    tasks: Recent<Time, 50_000>,
    affinities: Recent<Affinity, 50_000>,
    hidden_inputs: Recent<u64, 50_000>,
    circuits: Circuits,
    guards: Guards,
    /// `None` if the state is not shared.
    journal: Option<Vec<Entry>>,
    urgent: bool,
    /// Calls admitted here since the journal was last taken.
    admitted: usize,
    /// While partitioned: the number of replicas that split each limit.
    partition_replicas: Option<u32>,
}

impl LimiterState {
    pub fn new(me: Replica, snapshot: Snapshot, shared: bool) -> LimiterState {
        let mut spend = snapshot.spend;
        spend.set_share(None);
        LimiterState {
            me,
            pools: snapshot
                .pools
                .into_iter()
                .map(|(id, pool_snapshot)| (id, (Pool::restore(me, pool_snapshot), false)))
                .collect(),
            spend,
            saved_positions: SavedPositions::default(),
            tasks: Recent::default(),
            affinities: Recent::default(),
            hidden_inputs: Recent::default(),
            circuits: Circuits::restore(snapshot.open_circuits),
            guards: Guards::restore(snapshot.stops, snapshot.evidence),
            journal: shared.then(Vec::new),
            urgent: false,
            admitted: 0,
            partition_replicas: None,
        }
    }

    pub fn snapshot(&self, now: Time) -> Snapshot {
        let recent = self.pools.iter().filter(|(_, (pool, _))| now - pool.last_used() < POOL_RETENTION_SECS);
        Snapshot {
            pools: recent.map(|(id, (pool, _))| (*id, pool.snapshot())).collect(),
            spend: self.spend.clone(),
            open_circuits: self.circuits.open_breakers(),
            stops: self.guards.stops(now).cloned().collect(),
            evidence: self.guards.evidence(now),
        }
    }

    /// Merges a newer snapshot, which partly makes up for missed journal entries.
    pub fn absorb(&mut self, snapshot: Snapshot, now: Time) {
        for (id, pool_snapshot) in snapshot.pools {
            match self.pools.get_mut(&id) {
                Some((pool, _)) => pool.absorb(&pool_snapshot, now),
                None => drop(self.pools.insert(id, (Pool::restore(self.me, pool_snapshot), false))),
            }
        }
        self.spend.absorb(snapshot.spend);
    }

    fn write(&mut self, mutation: Mutation, urgent: bool, now: Time) {
        if let Some(journal) = &mut self.journal {
            journal.push(Entry(now, mutation));
            self.urgent |= urgent;
        }
    }

    /// Whether the journal has entries, and whether they should be flushed at once.
    pub fn unwritten(&self) -> (bool, bool) {
        (self.journal.as_ref().is_some_and(|journal| !journal.is_empty()), self.urgent)
    }

    /// Marks the journal as urgent, unless it is empty.
    pub fn mark_urgent(&mut self) {
        self.urgent |= self.unwritten().0;
    }

    pub fn admitted_since_journal(&self) -> usize {
        self.admitted
    }

    pub fn take_journal(&mut self) -> Vec<Entry> {
        (self.urgent, self.admitted) = (false, 0);
        self.journal
            .as_mut()
            .map(|journal| std::mem::replace(journal, Vec::with_capacity(journal.len())))
            .unwrap_or_default()
    }

    fn insert(&mut self, id: PoolId, spec: PoolSpec, now: Time) {
        if self.pools.len() >= MAX_POOLS && self.pools.len().is_multiple_of(MAX_POOLS / 4) {
            let is_evictable =
                |pool: &Pool| pool.waiting() + pool.in_flight() == 0 && pool.spec().ceiling.rates.is_empty();
            let idle = self.pools.iter().filter(|(_, (pool, _))| is_evictable(pool));
            let mut idle: Vec<_> = idle.map(|(id, (pool, _))| (pool.last_used(), *id)).collect();
            idle.sort_unstable();
            for (_, id) in idle.iter().take(self.pools.len() / 2) {
                self.pools.remove(id);
            }
        }
        let mut pool = Pool::new(self.me, spec, now);
        pool.set_share(self.partition_replicas);
        self.pools.insert(id, (pool, false));
    }

    /// Creates the pool if needed, and applies this replica's configuration on first use.
    pub fn open(&mut self, id: PoolId, spec: impl FnOnce() -> PoolSpec, now: Time) {
        if self.pools.get(&id).is_some_and(|(_, is_configured_here)| *is_configured_here) {
            return;
        }
        let spec = spec();
        if !self.pools.contains_key(&id) {
            self.insert(id, spec.clone(), now);
        }
        if let Some((pool, is_configured_here)) = self.pools.get_mut(&id) {
            pool.configure(spec.clone(), now);
            *is_configured_here = true;
        }
        self.write(Mutation::Opened(id, spec), false, now);
    }

    /// Updates a pool's limits if `spec` differs. Usage so far is kept.
    pub fn configure(&mut self, id: PoolId, spec: &PoolSpec, now: Time) {
        if let Some((pool, is_configured_here)) = self.pools.get_mut(&id) {
            *is_configured_here &= pool.spec() == spec;
        }
        self.open(id, || spec.clone(), now);
    }

    /// The pools that use this replica's configuration.
    pub fn own_specs(&self) -> Vec<(PoolId, PoolSpec)> {
        self.pools
            .iter()
            .filter(|(_, (_, is_configured_here))| *is_configured_here)
            .map(|(id, (pool, _))| (*id, pool.spec().clone()))
            .collect()
    }

    pub fn pool(&self, id: PoolId) -> Option<&Pool> {
        self.pools.get(&id).map(|(pool, _)| pool)
    }

    pub fn pools(&self) -> impl Iterator<Item = (PoolId, &Pool)> {
        self.pools.iter().map(|(id, (pool, _))| (*id, pool))
    }

    /// Runs `action` on a pool, then journals its changes and passes them to the breakers.
    pub fn with_pool<T>(&mut self, id: PoolId, now: Time, action: impl FnOnce(&mut Pool) -> T) -> Option<T> {
        let (pool, _) = self.pools.get_mut(&id)?;
        let (contended, result) = (pool.waiting() > 0, action(pool));
        let mut transition = None;
        for change in pool.take_changes() {
            transition = self.circuits.observe(&change, now).or(transition);
            self.admitted += usize::from(matches!(change, PoolChange::Admitted { .. }));
            if let Some(journal) = &mut self.journal {
                self.urgent |= contended || change.is_urgent();
                journal.push(Entry(now, Mutation::Pool(id, change)));
            }
        }
        match transition {
            Some(Transition::Opened(circuit)) => self.write(Mutation::Tripped(circuit), true, now),
            Some(Transition::Closed) => {
                pool.start_cold();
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

    /// The input tokens that the provider added for `references` when this replica last sent them.
    pub fn hidden_input(&self, references: u64) -> Option<u64> {
        self.hidden_inputs.get(references).copied()
    }

    pub fn note_hidden_input(&mut self, references: u64, tokens: u64) {
        *self.hidden_inputs.entry(references, || tokens) = tokens;
    }

    /// Releases a task's reservations. Returns whether it had any.
    pub fn release(&mut self, task: u64, now: Time) -> bool {
        let mut released =
            self.spend.release(task).map(|change| self.write(Mutation::Spend(change), true, now)).is_some();
        for id in self.pools.keys().copied().collect::<Vec<_>>() {
            released |= self.with_pool(id, now, |pool| pool.release(task, now)) == Some(true);
        }
        released
    }

    pub fn estimate(&self, id: PoolId, account: Account, demand: &Demand) -> Estimate {
        self.pool(id)
            .and_then(|pool| pool.estimate(account, demand))
            .unwrap_or_else(|| Calibration::default().estimate(demand))
    }

    /// When a task was first seen.
    pub fn task_started(&mut self, task: u64, seen: Time) -> Time {
        let started = self.tasks.entry(task, || seen);
        *started = seen.min(*started);
        *started
    }

    pub fn keep_place(&mut self, fingerprint: u64, since: Time, now: Time) {
        self.saved_positions.keep(fingerprint, since, now);
        self.write(Mutation::PlaceKept { fingerprint, since }, true, now);
    }

    pub fn keeps_places(&mut self, now: Time) -> bool {
        self.saved_positions.prune_and_has_any(now)
    }

    /// Claims a retried call's saved queue position. Returns when the call first arrived.
    pub fn claim_place(&mut self, fingerprint: u64, now: Time) -> Option<Time> {
        let since = self.saved_positions.claim(fingerprint)?;
        self.write(Mutation::PlaceClaimed { fingerprint, since }, true, now);
        Some(since)
    }

    /// Applies another replica's journal entry.
    pub fn apply(&mut self, Entry(at, mutation): &Entry, applied: &mut Applied, now: Time) {
        let at = now.min(*at);
        match mutation {
            Mutation::Opened(id, spec) => match self.pools.get_mut(id) {
                Some((pool, false)) => pool.configure(spec.clone(), at),
                Some((_, true)) => {}
                None => self.insert(*id, spec.clone(), at),
            },
            Mutation::Pool(id, change) => {
                if let PoolChange::Queued { request, .. } | PoolChange::Admitted { request, .. } = change
                    && request.task != 0
                {
                    self.task_started(request.task, request.order.started);
                }
                let transition = self.circuits.observe(change, at);
                if let Some((pool, _)) = self.pools.get_mut(id) {
                    pool.apply(change, at);
                    if transition == Some(Transition::Closed) {
                        pool.start_cold();
                    }
                    applied.pools.extend((applied.pools.last() != Some(id)).then_some(*id));
                }
            }
            Mutation::Spend(change) => {
                self.spend.apply(change, true, at);
                applied.spenders.extend_from_slice(BudgetLedger::freed_by(change));
            }
            Mutation::PlaceKept { fingerprint, since } => self.saved_positions.keep(*fingerprint, *since, at),
            Mutation::PlaceClaimed { fingerprint, since } => self.saved_positions.remove(*fingerprint, *since),
            Mutation::Tripped(circuit) => self.circuits.trip(*circuit, at),
            Mutation::Probing(circuit, call) => self.circuits.claim(*circuit, *call, false, at),
            Mutation::Settled { conversation, home } => self.set_affinity(*conversation, *home),
            Mutation::CallEnded(call_end) => drop(self.guards.observe(call_end, at)),
            Mutation::RepeatsReset { conversation, forgiven: Some(turns) } => {
                self.guards.reset_repeat_count(*conversation, *turns, at)
            }
            Mutation::RepeatsReset { forgiven: None, .. } => {}
            Mutation::Stopped(stop) => self.guards.stop(stop.clone(), at),
            Mutation::Reset(subject) => self.guards.reset(*subject),
        }
    }

    /// Journals this replica's pools and calls again, for replicas that missed them.
    pub fn announce(&mut self, now: Time) {
        for (id, spec) in self.own_specs() {
            self.write(Mutation::Opened(id, spec), true, now);
            self.with_pool(id, now, Pool::announce);
        }
    }

    pub fn postpone_leases(&mut self, seconds: f64) {
        self.pools.values_mut().for_each(|(pool, _)| pool.postpone_leases(seconds));
    }

    /// Frees a dead replica's slots and queue positions, and charges its budget holds at their estimates.
    pub fn forget(&mut self, replica: Replica, now: Time) {
        self.pools.values_mut().for_each(|(pool, _)| pool.forget(replica, now));
        self.spend.forget(replica, now);
        self.circuits.forget(replica, now);
    }

    pub fn forget_waiters_of(&mut self, replica: Replica) {
        self.pools.values_mut().for_each(|(pool, _)| pool.forget_waiters_of(replica));
    }

    /// Restricts this replica to an equal share of every limit and budget, because `others` are unreachable.
    pub fn enter_partition(&mut self, others: &[Replica]) {
        others.iter().for_each(|replica| self.forget_waiters_of(*replica));
        if self.partition_replicas.is_none() {
            self.set_share(Some(others.len() as u32 + 1));
        }
    }

    pub fn is_alone(&self) -> bool {
        self.partition_replicas.is_some()
    }

    pub fn rejoin(&mut self) {
        self.set_share(None);
    }

    fn set_share(&mut self, replicas: Option<u32>) {
        self.partition_replicas = replicas;
        self.pools.values_mut().for_each(|(pool, _)| pool.set_share(replicas));
        self.spend.set_share(replicas);
    }
}
