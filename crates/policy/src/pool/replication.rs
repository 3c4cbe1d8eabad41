//! Keeping the copies of a pool in step.

use serde::{Deserialize, Serialize};

use super::queue::{QueueAdvance, VirtualTime};
use super::scratch::ScratchMeters;
use super::{CallId, Pool, PoolSnapshot, ProviderFeedback, Replica, Request, Settlement, Verdict};
use crate::metering::Charges;
use crate::{CircuitId, Time};

/// News of a call that is older than this many seconds may have been overtaken by the provider's headers.
const LATE: f64 = 1.0;
/// Seconds within which a replica withdraws an admission that another's has beaten. It waits no longer for the store.
const WITHDRAWING: f64 = 1.0;

/// Something that a replica has done to a pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PoolChange {
    Queued {
        request: Request,
        tag: VirtualTime,
    },
    Left {
        call: CallId,
    },
    Admitted {
        request: Request,
        waited: f64,
        turn: QueueAdvance,
    },
    /// A call that has been charged already, for those who have not heard of it.
    Running {
        request: Request,
        expires: Time,
    },
    Answered {
        call: CallId,
        answer: ProviderFeedback,
    },
    Finished {
        call: CallId,
        answer: Option<ProviderFeedback>,
        ending: Settlement,
    },
    Renewed {
        call: CallId,
        expires: Time,
    },
    Released {
        task: u64,
    },
    Reset {
        circuits: Vec<CircuitId>,
    },
}

impl PoolChange {
    /// Whether the others should hear of it at once, even if nobody waits.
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

    /// Takes in what another replica did at `at`.
    pub fn apply(&mut self, change: &PoolChange, at: Time) {
        let in_order = at.max(self.latest);
        match change {
            PoolChange::Queued { request, tag } => {
                let charges = self.open_lane(request.account).charges(&request.demand);
                self.queue.push(*request, *tag, charges, at);
            }
            PoolChange::Left { call } => drop(self.queue.remove(*call)),
            PoolChange::Admitted { request, waited, turn } => {
                self.land(request.call, None, &Settlement::Unknown, in_order);
                self.queue.take_turn(request, *turn);
                let late = in_order - at >= LATE;
                self.launch(request, (!late).then_some(*waited), in_order);
                if late {
                    self.open_lane(request.account).charge_unless_shown(&request.demand, at, in_order);
                }
                self.contested_until = self.contested_until.max(at + WITHDRAWING);
                (self.admissions_by_others, self.their_turn) = (self.admissions_by_others + 1, None);
            }
            PoolChange::Running { request, expires } => {
                if !self.leases.contains_key(&request.call) {
                    self.queue.remove(request.call);
                    let flight = self.open_lane(request.account).adopt(request.demand, at);
                    self.lease(request, flight, false, at);
                }
                self.extend(request.call, *expires);
            }
            PoolChange::Answered { call, answer } => drop(self.hear(*call, answer, at)),
            PoolChange::Finished { call, answer, ending } => drop(self.land(*call, answer.as_ref(), ending, at)),
            PoolChange::Renewed { call, expires } => self.extend(*call, *expires),
            PoolChange::Released { task } => drop(self.reservations.release(*task, in_order)),
            PoolChange::Reset { .. } => self.accounts.values_mut().for_each(|account_state| account_state.reset()),
        }
    }

    /// Tells again of every call of this replica that waits or runs.
    pub fn announce(&mut self) {
        for waiter in self.queue.among(self.me.calls()) {
            self.changes.push(PoolChange::Queued { request: waiter.request, tag: self.queue.tag_for(&waiter.request) });
        }
        let running = self.leases.range(self.me.calls()).map(|(_, lease)| lease);
        self.changes
            .extend(running.map(|lease| PoolChange::Running { request: lease.request, expires: lease.expires }));
    }

    /// Makes up for changes that were missed, as far as the memory of another copy can.
    pub fn absorb(&mut self, memory: &PoolSnapshot, now: Time) {
        self.ceiling.absorb(&memory.ceiling, now);
    }

    pub fn forget_waiters_of(&mut self, replica: Replica) {
        for call in self.queue.among(replica.calls()).map(|waiter| waiter.request.call).collect::<Vec<_>>() {
            self.queue.remove(call);
        }
    }

    /// Frees all that a dead replica held. Its calls in flight stay charged.
    pub fn forget(&mut self, replica: Replica, now: Time) {
        self.forget_waiters_of(replica);
        for call in self.leases.range(replica.calls()).map(|(call, _)| *call).collect::<Vec<_>>() {
            self.land(call, None, &Settlement::Unknown, now);
        }
    }

    /// Keeps to one of `ways` equal parts of every limit, or with `None`, stops doing so.
    pub fn set_share(&mut self, ways: Option<u32>) {
        if self.alone.is_some() {
            self.accounts.values_mut().for_each(|account_state| account_state.learned.forget_others());
        }
        self.alone = ways.filter(|ways| *ways > 1).map(|ways| (ways, ScratchMeters::default()));
    }

    /// Whether a call just admitted could overdraw a limit, should others have admitted `unheard` calls like it.
    pub fn is_near_limit(&self, call: CallId, unheard: usize, now: Time) -> bool {
        self.leases.get(&call).is_some_and(|lease| {
            let amount = Charges::by(|resource| lease.flight.charges[resource] * unheard as f64);
            let starts_task = lease.request.need.is_some() && !lease.request.order.continuing;
            starts_task || !self.has_room(&lease.request, &amount, unheard, now)
        })
    }

    /// Whether an admission still holds, now that all that others did before it is known.
    pub fn stands(&self, call: CallId, now: Time) -> bool {
        self.leases.get(&call).is_none_or(|lease| {
            lease.others_before == self.admissions_by_others
                || self.has_room(&lease.request, &Charges::default(), 0, now)
        })
    }
}
