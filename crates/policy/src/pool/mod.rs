//! One provider quota: a fair queue in front of its rate and concurrency limits.

mod account;
mod admission;
mod capacity;
mod configured;
mod in_flight;
mod learning;
mod pause;
mod protocol;
mod queue;
mod replication;
mod reservations;
mod scratch;
mod usage;

use std::collections::BTreeMap;

use account::{AccountState, LearnedLimits};
pub use configured::ConfiguredLimits;
use configured::ConfiguredMeters;
use in_flight::Lease;
pub use protocol::*;
use queue::Queue;
pub use replication::PoolChange;
use reservations::Reservations;
use scratch::ScratchMeters;
use serde::{Deserialize, Serialize};
pub use usage::{Gauge, PoolUsage};

use crate::meter::Meter;
use crate::{Demand, Estimate, Limit, Metering, Time};

/// Above this many accounts in one pool, the least recently used idle ones are evicted.
const MAX_ACCOUNTS: usize = 1024;

/// A pool's configuration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolSpec {
    /// A display name, such as `provider/model`.
    pub name: String,
    pub ceiling: ConfiguredLimits,
    /// The metering assumed until the provider's headers show another.
    pub preset: Metering,
}

/// The persisted part of a pool: its usage, reservations and learned limits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolSnapshot {
    spec: PoolSpec,
    ceiling: ConfiguredMeters,
    accounts: Vec<(Account, LearnedLimits)>,
    reservations: Reservations,
    latest: Time,
}

/// The state of one provider quota.
///
/// [`request`](Pool::request) decides a call at once or queues it. [`dispatch`](Pool::dispatch) decides queued calls;
/// call it after every change and at the time that it returns. A call that stops waiting leaves by
/// [`cancel`](Pool::cancel) or [`give_up`](Pool::give_up). An admitted call holds a lease until
/// [`finish`](Pool::finish). A stream reports its start earlier, by [`answer`](Pool::answer).
///
/// Each replica's copy tracks the calls of all replicas, but decides only its own. Its changes are read with
/// [`take_changes`](Pool::take_changes) and passed to the other copies with [`apply`](Pool::apply).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pool {
    me: Replica,
    spec: PoolSpec,
    ceiling: ConfiguredMeters,
    /// Boxed, like leases and waiters: a `BTreeMap` node allocates eleven slots, and most pools use one or none.
    #[serde(rename = "lanes")]
    accounts: BTreeMap<Account, Box<AccountState>>,
    queue: Queue,
    leases: BTreeMap<CallId, Box<Lease>>,
    reservations: Reservations,
    /// While partitioned: the total number of replicas, and this replica's share of each meter.
    #[serde(rename = "alone")]
    partition: Option<(u32, ScratchMeters)>,
    changes: Vec<PoolChange>,
    /// When a call was last admitted.
    latest: Time,
    admissions_by_others: u64,
    /// Until this time, another replica may withdraw an admission that raced with one earlier in the log.
    contested_until: Time,
    /// When this replica began waiting for another replica to decide the call at the head of the queue.
    #[serde(rename = "their_turn")]
    peer_turn_since: Option<Time>,
    /// No lease expires before this.
    first_expiry: Time,
    /// Some account was paused or parked since the last dispatch.
    #[serde(rename = "newly_held")]
    newly_paused: bool,
}

impl Pool {
    pub fn new(me: Replica, spec: PoolSpec, now: Time) -> Pool {
        let ceiling = ConfiguredMeters::new(&spec.ceiling, &ConfiguredMeters::default(), now);
        Pool::restore(
            me,
            PoolSnapshot { spec, ceiling, accounts: Vec::new(), reservations: Reservations::default(), latest: now },
        )
    }

    pub fn restore(me: Replica, snapshot: PoolSnapshot) -> Pool {
        let PoolSnapshot { spec, ceiling, accounts, mut reservations, latest } = snapshot;
        reservations.restart();
        Pool {
            me,
            accounts: accounts
                .into_iter()
                .map(|(account, learned)| (account, AccountState::new(spec.preset, learned).into()))
                .collect(),
            spec,
            ceiling,
            queue: Queue::default(),
            leases: BTreeMap::new(),
            reservations,
            partition: None,
            changes: Vec::new(),
            latest,
            admissions_by_others: 0,
            contested_until: Time::default(),
            peer_turn_since: None,
            first_expiry: latest,
            newly_paused: false,
        }
    }

    pub fn snapshot(&self) -> PoolSnapshot {
        PoolSnapshot {
            spec: self.spec.clone(),
            ceiling: self.ceiling.clone(),
            accounts: self.accounts.iter().map(|(account, state)| (*account, state.learned.clone())).collect(),
            reservations: self.reservations.clone(),
            latest: self.latest,
        }
    }

    pub fn spec(&self) -> &PoolSpec {
        &self.spec
    }

    /// Changes the configured limits. Usage so far is kept.
    pub fn configure(&mut self, spec: PoolSpec, now: Time) {
        self.ceiling = ConfiguredMeters::new(&spec.ceiling, &self.ceiling, now);
        self.accounts.values_mut().for_each(|state| state.preset = spec.preset);
        self.spec = spec;
    }

    /// The limits learned from the provider for `account`.
    pub fn learned_limits(&self, account: Account) -> impl Iterator<Item = Limit> {
        self.accounts.get(&account).into_iter().flat_map(|state| state.learned.meters()).map(|(limit, _)| limit)
    }

    /// Every limit on `account`, with what is left of it.
    pub fn levels(&self, account: Account, now: Time) -> impl Iterator<Item = (Limit, f64)> {
        meters(&self.ceiling, &self.accounts, account).map(move |(limit, meter)| (limit, meter.level(now)))
    }

    pub(crate) fn estimate(&self, account: Account, demand: &Demand) -> Option<Estimate> {
        Some(self.accounts.get(&account)?.learned.calibration.estimate(demand))
    }

    /// The share of the tightest limit left after serving the queue. Negative if calls have to wait.
    pub(crate) fn headroom(&self, account: Account, now: Time) -> f64 {
        let (queued, busy) = (self.queue.total(), (self.waiting() + self.in_flight()) as f64);
        let shares = meters(&self.ceiling, &self.accounts, account)
            .map(|(limit, meter)| (meter.level(now) - queued[limit.resource]) / meter.capacity());
        let slots = self.spec.ceiling.concurrency.map(|limit| 1.0 - busy / f64::from(limit));
        let paused =
            self.accounts.get(&account).map_or(0.0, |state| state.learned.pause_state.paused_until().since(now));
        // The last term breaks ties, including when no limit is known, in favour of the less busy pool.
        shares.chain(slots).fold(if paused > 0.0 { -paused / 60.0 } else { 1.0 }, f64::min) - busy * 1e-6
    }

    pub(crate) fn is_parked(&self, account: Account, now: Time) -> bool {
        self.accounts
            .get(&account)
            .is_some_and(|state| state.learned.pause_state.parked_denial(f64::MAX, 0, now).is_some())
    }

    /// Restarts the ramp-up, so that calls that waited out an outage are not all sent at once.
    pub(crate) fn start_cold(&mut self) {
        self.accounts.values_mut().for_each(|state| state.learned.pause_state.start_cold());
    }

    /// The number of queued calls. Like [`in_flight`](Pool::in_flight), it covers all replicas.
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    pub fn in_flight(&self) -> usize {
        self.leases.len()
    }

    pub fn last_used(&self) -> Time {
        self.latest
    }

    /// Releases a task's reservation early. Returns whether it had one.
    pub fn release(&mut self, task: u64, now: Time) -> bool {
        let had = self.reservations.release(task, now);
        self.changes.extend(had.then_some(PoolChange::Released { task }));
        had
    }

    /// Clears learned limits and pauses. Usage of configured limits is kept.
    pub fn reset(&mut self) {
        let change = PoolChange::Reset { circuits: self.circuits().collect() };
        self.apply(&change, self.latest);
        self.changes.push(change);
    }

    fn open_account(&mut self, account: Account) -> &mut AccountState {
        if self.accounts.len() >= MAX_ACCOUNTS
            && self.accounts.len().is_power_of_two()
            && !self.accounts.contains_key(&account)
        {
            let mut last_uses: Vec<Time> = self.accounts.values().map(|state| state.learned.last_sent).collect();
            let median = *last_uses.select_nth_unstable(self.accounts.len() / 2).1;
            self.accounts.retain(|account, state| {
                state.learned.last_sent > median || state.in_flight > 0 || self.queue.has(*account)
            });
        }
        self.accounts
            .entry(account)
            .or_insert_with(|| AccountState::new(self.spec.preset, LearnedLimits::default()).into())
    }

    /// Updates the reservation meters and the partition share to the limits known for the request's account.
    fn sync_derived_meters(&mut self, request: &Request, now: Time) {
        let (account, ceiling, accounts) = (request.account, &self.ceiling, &self.accounts);
        if request.need.is_some() || !self.reservations.is_empty() {
            self.reservations.sync(account, meters(ceiling, accounts, account), now);
        }
        if let Some((replicas, share)) = &mut self.partition {
            share.sync(account, meters(ceiling, accounts, account), |_, meter| meter.part(f64::from(*replicas), now));
        }
    }
}

fn meters<'a>(
    ceiling: &'a ConfiguredMeters,
    accounts: &'a BTreeMap<Account, Box<AccountState>>,
    account: Account,
) -> impl Iterator<Item = (Limit, &'a Meter)> {
    ceiling.meters().chain(accounts.get(&account).into_iter().flat_map(|state| state.learned.firm_meters()))
}
