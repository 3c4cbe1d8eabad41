//! One provider quota: a fair queue in front of its rate and concurrency limits.

mod account;
mod account_row;
mod admission;
mod capacity;
mod changes;
mod configured;
mod derived;
mod format_1;
mod in_flight;
mod learning;
mod pause;
mod peer_calls;
mod pool_row;
mod protocol;
mod queue;
mod reservations;
mod turns;
mod usage;
mod warm_first;

use std::collections::BTreeMap;

use account::{AccountState, LearnedLimits};
pub(crate) use changes::PoolChange;
pub use configured::ConfiguredLimits;
use configured::ConfiguredMeters;
use derived::DerivedMeters;
pub(crate) use format_1::{LoggedChange, PoolSnapshot};
use in_flight::Lease;
use peer_calls::{PeerCalls, Units};
pub use protocol::*;
use queue::Queue;
use reservations::Reservations;
use serde::{Deserialize, Serialize};
use turns::Turns;
pub use usage::{Gauge, PoolUsage};

use crate::meter::Meter;
use crate::sharing::Urgency;
use crate::{Account, CallId, Demand, Estimate, Limit, Metering, Replica, Time};

/// Above this many accounts in one pool, the least recently used idle ones are evicted.
const MAX_ACCOUNTS: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolSpec {
    /// A display name, such as `provider/model`.
    pub name: String,
    #[serde(rename = "ceiling")]
    pub limits: ConfiguredLimits,
    /// How the provider is assumed to count tokens, until its headers show otherwise.
    pub preset: Metering,
}

/// The state of one provider quota.
///
/// [`request`](Pool::request) decides a call at once or queues it. [`dispatch`](Pool::dispatch) decides queued calls;
/// run it after every change, and at the time given in its result. A call that stops waiting leaves by
/// [`cancel`](Pool::cancel) or [`give_up`](Pool::give_up). An admitted call holds a lease until
/// [`finish`](Pool::finish). A stream reports its start earlier, by [`answer`](Pool::answer).
///
/// A replica's copy queues and decides only its own calls. It knows the other replicas' calls as totals.
#[derive(Debug, Default)]
pub struct Pool {
    spec: PoolSpec,
    /// This replica has opened the pool, so its own configuration applies, not another replica's.
    pub(crate) is_configured_here: bool,
    configured: ConfiguredMeters,
    /// Boxed, like leases and waiters: a `BTreeMap` node allocates eleven slots, and most pools use one or none.
    accounts: BTreeMap<Account, Box<AccountState>>,
    queue: Queue,
    leases: BTreeMap<CallId, Box<Lease>>,
    reservations: Reservations,
    /// While cut off from the other replicas: the total number of replicas, and this one's share of each meter.
    partition: Option<(u32, DerivedMeters)>,
    changes: Vec<PoolChange>,
    last_admission: Time,
    peer_calls: PeerCalls,
    turns: Turns,
    /// The accounts whose rows have changed, and the accounts whose `turns` have a head.
    touched: Vec<(Account, Urgency)>,
    ranked: Vec<Account>,
    /// By class: the calls served since the last report while other replicas had calls waiting.
    served: [u32; 3],
    needs_checkpoint: bool,
    /// What this replica's last report added.
    last_reported: Units,
    is_imported: bool,
    /// The store has lost the pool's row, and when that was last made good.
    is_restoring: bool,
    restored_at: Time,
    /// When the queue is next to be examined, and what blocks it.
    next_check: Option<(Time, Blocker)>,
    /// Until this time, another replica may still find that it lost a race for capacity, and withdraw its admission.
    contested_until: Time,
    /// No lease expires before this.
    first_expiry: Time,
    /// Some account was paused or parked since the last dispatch.
    newly_paused: bool,
}

impl Pool {
    pub fn new(me: Replica, spec: PoolSpec, now: Time) -> Pool {
        let configured = ConfiguredMeters::new(&spec.limits, &ConfiguredMeters::default(), now);
        let reservations = Reservations::new(me);
        Pool { spec, configured, reservations, last_admission: now, first_expiry: now, ..Pool::default() }
    }

    pub fn spec(&self) -> &PoolSpec {
        &self.spec
    }

    /// Changes the configured limits. Usage so far is kept.
    pub fn configure(&mut self, spec: PoolSpec, now: Time) {
        self.configured = ConfiguredMeters::new(&spec.limits, &self.configured, now);
        self.accounts.values_mut().for_each(|state| state.preset = spec.preset);
        self.needs_checkpoint |= self.spec != spec;
        self.spec = spec;
    }

    /// The limits learned from the provider for `account`.
    pub fn learned_limits(&self, account: Account) -> impl Iterator<Item = Limit> {
        self.accounts.get(&account).into_iter().flat_map(|state| state.learned.meters()).map(|(limit, _)| limit)
    }

    /// Every limit on `account`, with what is left of it.
    pub fn levels(&self, account: Account, now: Time) -> impl Iterator<Item = (Limit, f64)> {
        self.meters(account).map(move |(limit, meter)| (limit, meter.level(now)))
    }

    fn meters(&self, account: Account) -> impl Iterator<Item = (Limit, &Meter)> {
        reliable_meters(&self.configured, self.accounts.get(&account).map(Box::as_ref))
    }

    /// The account's meters, then their shadow copies, from which tasks' reservations are deducted.
    fn meters_and_shadows(&self, account: Account) -> impl Iterator<Item = (Limit, &Meter)> {
        self.meters(account).chain(self.reservations.shadow.for_account(account))
    }

    pub(crate) fn estimate(&self, account: Account, demand: &Demand) -> Option<Estimate> {
        Some(self.accounts.get(&account)?.learned.calibration.estimate(demand))
    }

    /// The share of the tightest limit that would be left after serving the queue. Negative if calls have to wait.
    pub(crate) fn headroom(&self, account: Account, now: Time) -> f64 {
        let queued = self.turns.loads.iter().fold(self.queue.total_charges(), |sum, load| sum.plus(&load.total));
        let calls = (self.waiting() + self.in_flight()) as f64;
        let shares =
            self.meters(account).map(|(limit, meter)| (meter.level(now) - queued[limit.resource]) / meter.capacity());
        let slots = self.spec.limits.concurrency.map(|limit| 1.0 - calls / f64::from(limit));
        let paused_secs =
            self.accounts.get(&account).map_or(0.0, |state| state.learned.pause_state.paused_until().since(now));
        // The last term breaks ties, including when no limit is known, in favour of the less busy pool.
        shares.chain(slots).fold(if paused_secs > 0.0 { -paused_secs / 60.0 } else { 1.0 }, f64::min) - calls * 1e-6
    }

    pub(crate) fn is_parked(&self, account: Account, now: Time) -> bool {
        let Some(state) = self.accounts.get(&account) else { return false };
        state.learned.pause_state.parked_denial(f64::MAX, 0, now).is_some()
    }

    /// Restarts the ramp-up, so that calls that waited out an outage are not all sent at once.
    pub(crate) fn restart_ramp_up(&mut self) {
        self.accounts.values_mut().for_each(|state| state.learned.pause_state.restart_ramp_up());
    }

    /// The number of queued calls. Like [`in_flight`](Pool::in_flight), it covers all replicas.
    pub fn waiting(&self) -> usize {
        self.queue.len() + self.turns.waiting()
    }

    pub fn in_flight(&self) -> usize {
        self.leases.len() + self.peer_calls.running as usize
    }

    pub fn has_own_waiters(&self) -> bool {
        self.queue.len() > 0
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.queue.len() + self.leases.len() == 0
    }

    /// When a call was last admitted.
    pub fn last_used(&self) -> Time {
        self.last_admission
    }

    /// Releases a task's reservation early. Returns whether it had one.
    pub fn release(&mut self, task: u64, now: Time) -> bool {
        self.reservations.release(task, now)
    }

    /// Clears learned limits and pauses. Usage of configured limits is kept.
    pub fn reset(&mut self, now: Time) {
        self.changes.push(PoolChange::Reset { circuits: self.circuits().collect() });
        self.accounts.values_mut().for_each(|state| state.reset(now));
        self.touched.extend(self.accounts.keys().map(|account| (*account, Urgency::Now)));
    }

    /// Restricts this replica to one of `replicas` equal shares of every limit. `None` lifts the restriction.
    pub fn set_share(&mut self, replicas: Option<u32>) {
        if self.partition.is_some() {
            let estimators = self.accounts.values_mut().flat_map(|state| &mut state.learned.estimators);
            estimators.for_each(|estimator| estimator.clear_foreign_usage());
        }
        self.partition = replicas.filter(|replicas| *replicas > 1).map(|replicas| (replicas, DerivedMeters::default()));
        if self.partition.is_some() {
            self.turns.clear();
            self.accounts.values_mut().for_each(|state| state.turns.clear());
        }
    }

    /// The account's state, which is created if needed.
    fn open_account(&mut self, account: Account) -> &mut AccountState {
        let count = self.accounts.len();
        if count >= MAX_ACCOUNTS && count.is_power_of_two() && !self.accounts.contains_key(&account) {
            let median = Time::median(self.accounts.values().map(|state| state.learned.last_sent).collect());
            self.accounts.retain(|account, state| {
                state.learned.last_sent > median
                    || state.in_flight > state.peer_calls.running
                    || self.queue.has(*account)
            });
        }
        let new_state = || AccountState::new(self.spec.preset, LearnedLimits::default()).into();
        self.accounts.entry(account).or_insert_with(new_state)
    }

    /// Gives `reservations` and `partition` a copy of each meter of the request's account, and drops stale copies.
    fn sync_derived_meters(&mut self, request: &Request, now: Time) {
        let account = request.account;
        let meters = || reliable_meters(&self.configured, self.accounts.get(&account).map(Box::as_ref));
        if request.need.is_some() || !self.reservations.is_empty() {
            self.reservations.sync(account, meters(), now);
        }
        if let Some((replicas, share)) = &mut self.partition {
            share.sync(account, meters(), |_, meter| meter.share(f64::from(*replicas), now));
        }
    }
}

/// The meters of the configured limits, and of the account's learned limits that are reliable.
fn reliable_meters<'a>(
    configured: &'a ConfiguredMeters,
    account: Option<&'a AccountState>,
) -> impl Iterator<Item = (Limit, &'a Meter)> {
    configured.meters().chain(account.into_iter().flat_map(|state| state.learned.reliable_meters()))
}
