//! Replicates a pool's changes between replicas.

use serde::{Deserialize, Serialize};

use super::derived::DerivedMeters;
use super::queue::{QueueAdvance, VirtualTime};
use super::{CallId, Pool, PoolSnapshot, ProviderFeedback, Replica, Request, Settlement, Verdict};
use crate::metering::Charges;
use crate::{CircuitId, Time};

/// An admission reported this late may already be included in the provider's headers.
const LATE_SECS: f64 = 1.0;
/// If a replica loses a race for capacity, it withdraws its admission within this time: its longest wait for the store.
const WITHDRAW_TIMEOUT_SECS: f64 = 1.0;

/// A change that a replica made to a pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PoolChange {
    /// A call joined the queue, with `tag` as its agent's fair-queueing tag.
    Queued { request: Request, tag: VirtualTime },
    /// A call left the queue without being admitted.
    Left { call: CallId },
    /// A call was charged and leased, after `waited` seconds in the queue.
    Admitted { request: Request, waited: f64, turn: QueueAdvance },
    /// Announces a call that is already charged, for replicas that missed its admission.
    Running { request: Request, expires: Time },
    /// The provider responded to a call that is still running.
    Answered { call: CallId, answer: ProviderFeedback },
    /// A call ended. `answer` is `None` if there was no response, or if it was reported already.
    Finished { call: CallId, answer: Option<ProviderFeedback>, ending: Settlement },
    /// A call's lease was extended.
    Renewed { call: CallId, expires: Time },
    /// A task gave up its reservation.
    Released { task: u64 },
    /// The pool's learned limits and pauses were cleared, and the breakers of `circuits` closed.
    Reset { circuits: Vec<CircuitId> },
}

impl PoolChange {
    /// Whether to publish the change at once, even if no call is queued.
    pub(crate) fn is_urgent(&self) -> bool {
        let refused = |answer: &ProviderFeedback| !matches!(answer.verdict, Verdict::Accepted | Verdict::Pending);
        match self {
            PoolChange::Finished { answer, .. } => answer.as_ref().is_some_and(refused),
            PoolChange::Admitted { request, .. } => request.need.is_some(),
            PoolChange::Queued { .. }
            | PoolChange::Left { .. }
            | PoolChange::Released { .. }
            | PoolChange::Reset { .. } => true,
            PoolChange::Running { .. } | PoolChange::Answered { .. } | PoolChange::Renewed { .. } => false,
        }
    }
}

impl Pool {
    pub fn take_changes(&mut self) -> impl Iterator<Item = PoolChange> {
        self.changes.drain(..)
    }

    /// Applies a change that another replica made at `at`.
    pub fn apply(&mut self, change: &PoolChange, at: Time) {
        let applied_at = at.max(self.last_admission);
        match change {
            PoolChange::Queued { request, tag } => {
                let charges = self.open_account(request.account).charges(&request.demand);
                self.queue.push(*request, *tag, charges, at);
            }
            PoolChange::Left { call } => drop(self.queue.remove(*call)),
            PoolChange::Admitted { request, waited, turn } => {
                self.end_lease(request.call, None, &Settlement::Unknown, applied_at);
                self.queue.apply_advance(request, *turn);
                let is_late = applied_at - at >= LATE_SECS;
                self.start_call(request, (!is_late).then_some(*waited), applied_at);
                if is_late {
                    self.open_account(request.account).charge_unless_in_headers(&request.demand, at, applied_at);
                }
                self.contested_until = self.contested_until.max(at + WITHDRAW_TIMEOUT_SECS);
                self.admissions_by_others += 1;
                self.peer_turn_since = None;
            }
            PoolChange::Running { request, expires } => {
                if !self.leases.contains_key(&request.call) {
                    self.queue.remove(request.call);
                    let account_call = self.open_account(request.account).adopt(request.demand, at);
                    self.grant_lease(request, account_call, false, at);
                }
                self.extend_lease(request.call, *expires);
            }
            PoolChange::Answered { call, answer } => drop(self.apply_feedback(*call, answer, at)),
            PoolChange::Finished { call, answer, ending } => drop(self.end_lease(*call, answer.as_ref(), ending, at)),
            PoolChange::Renewed { call, expires } => self.extend_lease(*call, *expires),
            PoolChange::Released { task } => drop(self.reservations.release(*task, applied_at)),
            PoolChange::Reset { .. } => self.accounts.values_mut().for_each(|state| state.reset()),
        }
    }

    /// Publishes all of this replica's queued and running calls again.
    pub fn announce(&mut self) {
        for waiter in self.queue.in_range(self.me.calls()) {
            self.changes.push(PoolChange::Queued { request: waiter.request, tag: self.queue.tag_for(&waiter.request) });
        }
        for (_, lease) in self.leases.range(self.me.calls()) {
            self.changes.push(PoolChange::Running { request: lease.request, expires: lease.expires });
        }
    }

    /// Merges usage of configured limits from another replica's snapshot, to recover from missed changes.
    pub fn absorb(&mut self, snapshot: &PoolSnapshot, now: Time) {
        self.configured.absorb(&snapshot.configured, now);
    }

    pub fn forget_waiters_of(&mut self, replica: Replica) {
        for call in self.queue.in_range(replica.calls()).map(|waiter| waiter.request.call).collect::<Vec<_>>() {
            self.queue.remove(call);
        }
    }

    /// Frees a dead replica's slots and queue positions. Its calls in flight stay charged.
    pub fn forget(&mut self, replica: Replica, now: Time) {
        self.forget_waiters_of(replica);
        for call in self.leases.range(replica.calls()).map(|(call, _)| *call).collect::<Vec<_>>() {
            self.end_lease(call, None, &Settlement::Unknown, now);
        }
    }

    /// Restricts this replica to one of `replicas` equal shares of every limit. `None` lifts the restriction.
    pub fn set_share(&mut self, replicas: Option<u32>) {
        if self.partition.is_some() {
            let estimators = self.accounts.values_mut().flat_map(|state| &mut state.learned.estimators);
            estimators.for_each(|estimator| estimator.clear_foreign_usage());
        }
        self.partition = replicas.filter(|replicas| *replicas > 1).map(|replicas| (replicas, DerivedMeters::default()));
    }

    /// Whether a newly admitted call could exceed a limit if other replicas have admitted `unseen` similar calls.
    pub fn is_near_limit(&self, call: CallId, unseen: usize, now: Time) -> bool {
        self.leases.get(&call).is_some_and(|lease| {
            let amount = Charges::from_fn(|resource| lease.account_call.charges[resource] * unseen as f64);
            let starts_task = lease.request.need.is_some() && !lease.request.order.continuing;
            starts_task || !self.has_room(&lease.request, &amount, unseen, now)
        })
    }

    /// Whether an admission is still valid, once all earlier log entries from other replicas are applied.
    pub fn is_still_valid(&self, call: CallId, now: Time) -> bool {
        self.leases.get(&call).is_none_or(|lease| {
            lease.peer_admissions == self.admissions_by_others
                || self.has_room(&lease.request, &Charges::default(), 0, now)
        })
    }
}
