//! Calls that wait for others to give back what they hold of a budget. They go by class, and agents take turns.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_policy::{BudgetError, BudgetRequest, CallId, Priority, QueuePosition, Spender, Time};
use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::{AdmissionError, Limiter, State};
use crate::budgets::spender_text;
use crate::{Event, Observer};

/// Seconds after which a waiter looks again by itself. A promise lapses without a word.
const RECHECK: f64 = 1.0;

/// Lower goes first. The number is the round in which the call's agent has this turn.
type Rank = (Priority, u64, CallId);

pub(super) struct Waiter<'a> {
    pub call: CallId,
    pub order: QueuePosition,
    pub deadline: Time,
    pub observers: &'a dyn Observer,
    pub body_bytes: usize,
}

#[derive(Default)]
pub(super) struct BudgetQueue {
    waiters: BTreeMap<Rank, Arc<Notify>>,
    next_round: HashMap<u64, u64>,
}

impl BudgetQueue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn wake_first(&self) {
        self.waiters.values().take(1).for_each(|waiter| waiter.notify_one());
    }

    fn has_one_before(&self, rank: Rank) -> bool {
        self.waiters.keys().next().is_some_and(|first| *first < rank)
    }

    fn join(&mut self, waiter: &Waiter) -> (Rank, Arc<Notify>) {
        let class = waiter.order.priority;
        let current = self.waiters.keys().find(|(other, ..)| *other == class).map_or(0, |(_, round, _)| *round);
        let next = self.next_round.entry(waiter.order.agent).or_default();
        let rank = (class, current.max(*next), waiter.call);
        *next = rank.1 + 1;
        (rank, self.waiters.entry(rank).or_default().clone())
    }
}

/// A place in a line. Giving it up passes the word on.
struct BudgetQueueGuard<'a> {
    fleet: &'a Limiter,
    spender: Spender,
    rank: Rank,
    turn: Arc<Notify>,
}

impl Drop for BudgetQueueGuard<'_> {
    fn drop(&mut self) {
        let lines = &mut self.fleet.lock().budget_waits;
        let Some(line) = lines.get_mut(&self.spender) else { return };
        line.waiters.remove(&self.rank);
        line.wake_first();
        if line.waiters.is_empty() {
            lines.remove(&self.spender);
        }
    }
}

impl State {
    /// The budget at which someone has a better claim than this call.
    fn line_to_join(
        &self,
        claim: &BudgetRequest,
        waiter: &Waiter,
        place: Option<&BudgetQueueGuard>,
    ) -> Option<Spender> {
        let behind = |spender: &&Spender| {
            let own = place.filter(|place| place.spender == **spender).map(|place| place.rank);
            let rank = own.unwrap_or((waiter.order.priority, u64::MAX, waiter.call));
            self.budget_waits.get(spender).is_some_and(|line| line.has_one_before(rank))
        };
        let drawn_on = claim.budgets.iter().filter(|budget| budget.counts(claim.least.with(claim.most, f64::max)));
        let mut spenders = place.map(|place| &place.spender).into_iter().chain(drawn_on.map(|budget| &budget.spender));
        spenders.find(behind).filter(|_| !self.limiter_state.spend().has_promised(claim.task)).cloned()
    }
}

impl Limiter {
    /// `renewed` gives the claim again after a wait, since the calls before this one may have shown what it will cost.
    pub(super) async fn wait_for_budgets(
        &self,
        claim: &mut BudgetRequest,
        renewed: &(dyn Fn() -> Option<BudgetRequest> + Sync),
        waiter: &Waiter<'_>,
    ) -> Result<(), AdmissionError> {
        let mut place = None::<BudgetQueueGuard>;
        loop {
            let blocking =
                self.change(|state, now| match state.check_open().map(|()| state.limiter_state.check(claim, now))? {
                    Ok(()) => Ok(state.line_to_join(claim, waiter, place.as_ref())),
                    Err(BudgetError::Held { spender }) => Ok(Some(spender)),
                    Err(BudgetError::Spent { budget, left, need }) => {
                        Err(AdmissionError::OverBudget { budget, left, need })
                    }
                });
            let Some(spender) = blocking? else { return Ok(()) };
            let queued = self.count_queued(waiter.body_bytes);
            if queued.over_cap {
                return Err(AdmissionError::QueueFull { cap: self.max_queue_bytes.load(Relaxed) });
            } else if self.now() >= waiter.deadline {
                return Err(AdmissionError::BudgetHeld(spender));
            }
            match place.as_ref().filter(|place| place.spender == spender) {
                Some(place) => {
                    let _ = timeout_at(self.instant(waiter.deadline.min(self.now() + RECHECK)), place.turn.notified())
                        .await;
                    renewed().into_iter().for_each(|renewed| *claim = renewed);
                }
                // It looks once more before sleeping, in case a hold was settled just before it joined.
                None => {
                    let why =
                        &format!("calls in flight hold what is left of the budget for {}", spender_text(&spender));
                    waiter.observers.observe(&Event::Held { why });
                    let (rank, turn) = self.lock().budget_waits.entry(spender.clone()).or_default().join(waiter);
                    place = Some(BudgetQueueGuard { fleet: self, spender, rank, turn });
                }
            }
        }
    }
}
