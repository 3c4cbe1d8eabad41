//! Queues calls until others release their holds on a budget. The order is by priority, then round-robin by agent.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tidegate_policy::{BudgetError, BudgetRequest, CallId, Priority, QueuePosition, Spender, Time};
use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::{AdmissionError, Limiter, State};
use crate::budget_text::spender_text;
use crate::{Event, Observer};

/// How often a waiting call checks the budget again, since nothing wakes it when a task's reservation expires.
const RECHECK_SECS: f64 = 1.0;

/// Other replicas give back their leases within this time. No call is refused sooner for want of them.
const LEASE_RETURN_SECS: f64 = 2.0;

/// Lower ranks go first. The `u64` is the call's round in the round-robin of agents.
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
    /// The round in which each agent's next call goes, by the agent's hash.
    next_round: HashMap<u64, u64>,
}

impl BudgetQueue {
    pub fn wake_first(&self) {
        self.waiters.values().take(1).for_each(|waiter| waiter.notify_one());
    }

    fn has_waiter_before(&self, rank: Rank) -> bool {
        self.waiters.keys().next().is_some_and(|first| *first < rank)
    }

    fn join(&mut self, waiter: &Waiter) -> (Rank, Arc<Notify>) {
        let priority = waiter.order.priority;
        let current = self.waiters.keys().find(|(other, ..)| *other == priority).map_or(0, |(_, round, _)| *round);
        let next = self.next_round.entry(waiter.order.agent).or_default();
        let rank = (priority, current.max(*next), waiter.call);
        *next = rank.1 + 1;
        (rank, self.waiters.entry(rank).or_default().clone())
    }
}

/// A position in a budget's queue. Dropping it wakes the next waiter.
struct BudgetQueueGuard<'a> {
    limiter: &'a Limiter,
    spender: Spender,
    rank: Rank,
    wake: Arc<Notify>,
}

impl Drop for BudgetQueueGuard<'_> {
    fn drop(&mut self) {
        let queues = &mut self.limiter.lock().budget_queues;
        let Some(queue) = queues.get_mut(&self.spender) else { return };
        queue.waiters.remove(&self.rank);
        queue.wake_first();
        if queue.waiters.is_empty() {
            queues.remove(&self.spender);
        }
    }
}

impl State {
    /// Finds a budget whose queue has a waiter ahead of this call. A task with a reservation skips the queues.
    fn queue_to_join(
        &self,
        claim: &BudgetRequest,
        waiter: &Waiter,
        guard: Option<&BudgetQueueGuard>,
    ) -> Option<Spender> {
        let has_waiter_ahead = |spender: &&Spender| {
            let own_rank = guard.filter(|guard| guard.spender == **spender).map(|guard| guard.rank);
            let rank = own_rank.unwrap_or((waiter.order.priority, u64::MAX, waiter.call));
            self.budget_queues.get(spender).is_some_and(|queue| queue.has_waiter_before(rank))
        };
        let affected =
            claim.budgets.iter().filter(|budget| budget.counts(claim.min_cost.with(claim.max_cost, f64::max)));
        let mut spenders = guard.map(|guard| &guard.spender).into_iter().chain(affected.map(|budget| &budget.spender));
        spenders.find(has_waiter_ahead).filter(|_| !self.limiter_state.spend().has_reservation(claim.task)).cloned()
    }
}

impl Limiter {
    /// Waits until the budgets have room. `recompute` gives a new claim after a wait, since earlier calls may have
    /// improved the cost estimate.
    pub(super) async fn wait_for_budgets(
        &self,
        claim: &mut BudgetRequest,
        recompute: &(dyn Fn() -> Option<BudgetRequest> + Sync),
        waiter: &Waiter<'_>,
    ) -> Result<(), AdmissionError> {
        let (mut guard, mut deadline, began) = (None::<BudgetQueueGuard>, waiter.deadline, self.now());
        loop {
            let blocking = self.change(|state, now| {
                state.check_not_closed()?;
                match state.limiter_state.check(claim, now) {
                    Ok(()) => Ok(state.queue_to_join(claim, waiter, guard.as_ref())),
                    Err(BudgetError::Held { spender }) => {
                        state.limiter_state.note_budget_waiter(&spender, now);
                        let is_leased = state.limiter_state.spend().balance(&spender).is_leased();
                        deadline =
                            if is_leased { waiter.deadline.max(began + LEASE_RETURN_SECS) } else { waiter.deadline };
                        Ok(Some(spender))
                    }
                    Err(BudgetError::Spent { budget, left, need }) => {
                        Err(AdmissionError::OverBudget { budget, left, need })
                    }
                }
            });
            let Some(spender) = blocking? else { return Ok(()) };
            let queued = self.count_queued(waiter.body_bytes);
            if queued.over_cap {
                return Err(self.queue_full());
            } else if self.now() >= deadline {
                return Err(AdmissionError::BudgetHeld(spender));
            }
            match guard.as_ref().filter(|guard| guard.spender == spender) {
                Some(guard) => {
                    let recheck_at = deadline.min(self.now() + RECHECK_SECS);
                    let _ = timeout_at(self.instant(recheck_at), guard.wake.notified()).await;
                    if let Some(renewed) = recompute() {
                        *claim = renewed;
                    }
                }
                // Join, then check again before sleeping, in case a hold was settled just before joining.
                None => {
                    let why = &format!(
                        "calls in flight or other replicas hold what is left of the budget for {}",
                        spender_text(&spender)
                    );
                    waiter.observers.observe(&Event::Held { why });
                    let (rank, wake) = self.lock().budget_queues.entry(spender.clone()).or_default().join(waiter);
                    guard = Some(BudgetQueueGuard { limiter: self, spender, rank, wake });
                }
            }
        }
    }
}
