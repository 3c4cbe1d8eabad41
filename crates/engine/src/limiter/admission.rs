//! Queues calls until their pool admits them.
//!
//! A pool has no background task. Any code that changes a pool also dispatches it (admits the waiting calls that fit).
//! One waiting call runs the timer for the pool's next dispatch.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use tidegate_policy::{
    Amount, BreakerError, Budget, BudgetRequest, CallId, Decision, Denial, PoolId, PoolSpec, Request, RowId,
    Settlement, Spender, Time,
};
use tokio::sync::oneshot;
use tokio::time::sleep_until;

use super::budget_queue::Waiter;
use super::store_waits::TentativeAdmission;
use super::{Lease, Limiter, State, WaitSlot};
use crate::{Event, Observer, Refusal};

/// Why a call got no lease.
#[derive(Debug)]
pub(crate) enum AdmissionError {
    /// The call's pool will not admit it.
    Denied(Denial),
    /// The target's breaker is open, or allows no more retries.
    Breaker(BreakerError),
    /// Any other reason, with the reply for the caller.
    Refused(Refusal),
    /// Waiting calls already use all the memory that the `max_queue` setting allows, which is `cap` bytes.
    QueueFull { cap: usize },
    /// The call needs more than is left of `budget`.
    OverBudget { budget: Budget, left: Amount, need: Amount },
    /// The call's deadline passed while calls in flight held all that was left of a budget.
    BudgetHeld(Spender),
}

pub(crate) struct AdmissionRequest<'a> {
    pub label: &'a Arc<str>,
    pub observers: &'a dyn Observer,
    pub pool: PoolId,
    /// Called only if the pool is new.
    pub spec: &'a (dyn Fn() -> PoolSpec + Sync),
    pub request: Request,
    /// The budgets that apply to the call, and the amount to hold against them.
    pub claim: Option<BudgetRequest>,
    /// Recomputes `claim` after a wait.
    pub recompute_claim: &'a (dyn Fn() -> Option<BudgetRequest> + Sync),
    pub body_bytes: usize,
}

impl State {
    pub(super) fn check_not_closed(&self) -> Result<(), AdmissionError> {
        if self.is_closed { Err(AdmissionError::Refused(Refusal::shutting_down())) } else { Ok(()) }
    }

    /// Dispatches the pool if the call's timer is due, and takes the decision on the call. If there is no decision yet,
    /// registers `waker` and returns the time to check again as `Err`.
    fn poll_decision(&mut self, pool: PoolId, call: CallId, waker: &Waker, now: Time) -> Result<Decision, Time> {
        let deadline = |state: &State| state.limiter_state.pool(pool).and_then(|pool| pool.deadline(call));
        let wake_at = |state: &State| {
            let own_timer = state.next_dispatch.get(&pool).filter(|next| next.timer_owner == call).map(|next| next.at);
            own_timer.into_iter().chain(deadline(state)).min()
        };
        if wake_at(self).is_some_and(|at| at <= now) {
            self.dispatch(pool, now);
        }
        if deadline(self).is_some_and(|deadline| deadline <= now)
            && let Some(Some(decision)) = self.limiter_state.with_pool(pool, now, |pool| pool.give_up(call, now))
        {
            self.wait_slots.insert(call, WaitSlot::Decided(decision));
            self.dispatch(pool, now);
        }
        if let Some(WaitSlot::Decided(decision)) = self.wait_slots.remove(&call) {
            return Ok(decision);
        }
        self.wait_slots.insert(call, WaitSlot::Waiting(Some(waker.clone())));
        Err(wake_at(self).unwrap_or(now + 1.0))
    }

    /// Holds the call's estimated cost against its budgets, and checks the breaker. If this replica's leases do not
    /// cover the call, returns a receiver for the store's confirmation.
    fn reserve(&mut self, admission: &AdmissionRequest, now: Time) -> Result<Option<oneshot::Receiver<bool>>, ()> {
        let (pool, request, claim) = (admission.pool, &admission.request, admission.claim.as_ref());
        claim.map(|claim| self.limiter_state.hold(request.call, claim, now)).transpose().map_err(drop)?;
        let probed = self.limiter_state.pass_circuit(request, now).map_err(drop)?.then_some(request.circuit);
        let mut rows = self.limiter_state.use_leases(request.call, Some((pool, request)), claim, now);
        rows.extend(probed.filter(|_| self.limiter_state.has_peers(now)).map(RowId::Circuit));
        let admission =
            || Some(TentativeAdmission { call: request.call, pool: Some(pool), probed, claim: claim.cloned() });
        Ok(self.wait_for_rows(rows, admission, now))
    }
}

impl Limiter {
    /// Waits until the call may be sent. Dropping the future takes the call out of the queue.
    pub async fn admit(self: &Arc<Self>, mut admission: AdmissionRequest<'_>) -> Result<Lease, AdmissionError> {
        loop {
            let check = |state: &mut State, now| {
                state.check_not_closed()?;
                state.limiter_state.check_circuit(&admission.request, now).map_err(AdmissionError::Breaker)
            };
            let checked_alone = self.change(|state, now| {
                state.limiter_state.open(admission.pool, admission.spec, now);
                (!state.limiter_state.has_peers(now)).then(|| check(state, now))
            });
            if checked_alone.transpose()?.is_none() {
                let (call, claim) = (Some((admission.pool, &admission.request)), admission.claim.as_ref());
                Box::pin(self.catch_up(call, claim, admission.request.deadline)).await?;
                self.change(check)?;
            }
            if let Some(claim) = &mut admission.claim {
                let (Request { call, order, deadline, .. }, observers) = (admission.request, admission.observers);
                let waiter = Waiter { call, order, deadline, observers, body_bytes: admission.body_bytes };
                Box::pin(self.wait_for_budgets(claim, admission.recompute_claim, &waiter)).await?;
            }
            if let Decision::Deny(denial) = self.enter_pool(&mut admission).await? {
                return Err(AdmissionError::Denied(denial));
            }
            let mut lease = Lease::new(self, &admission);
            match self.change(|state, now| state.reserve(&admission, now)) {
                Ok(None) => return Ok(lease),
                Ok(Some(confirmation)) => {
                    lease.near_limit = true;
                    if self.await_renewal(confirmation, admission.request.deadline).await? {
                        return Ok(lease);
                    }
                }
                // The next iteration finds out which budget or breaker blocks the call.
                Err(()) => {}
            }
            admission.request.order.ahead = true;
        }
    }

    async fn enter_pool(&self, admission: &mut AdmissionRequest<'_>) -> Result<Decision, AdmissionError> {
        let (pool, request) = (admission.pool, admission.request);
        let immediate = self.change(|state, now| {
            state.limiter_state.open(pool, admission.spec, now);
            let decision = state.limiter_state.with_pool(pool, now, |pool| pool.request(request, now)).flatten();
            if decision.is_none() {
                state.wait_slots.insert(request.call, WaitSlot::Waiting(None));
                state.dispatch(pool, now);
            }
            decision
        });
        if let Some(decision) = immediate {
            return Ok(decision);
        }
        let decision = Box::pin(self.wait_in_queue(admission)).await;
        admission.claim = (admission.recompute_claim)();
        decision
    }

    async fn wait_in_queue(&self, admission: &AdmissionRequest<'_>) -> Result<Decision, AdmissionError> {
        let (pool, call) = (admission.pool, admission.request.call);
        let (queued, _waiting) = (self.count_queued(admission.body_bytes), WaitGuard { limiter: self, pool, call });
        let mut timer = pin!(sleep_until(self.instant(self.now())));
        let mut reported_queued = false;
        poll_fn(|cx| {
            loop {
                let polled = self.change(|state, now| {
                    state.check_not_closed().map(|()| state.poll_decision(pool, call, cx.waker(), now))
                })?;
                let recheck_at = match polled {
                    Ok(decision) => return Poll::Ready(Ok(decision)),
                    Err(_) if queued.over_cap => return Poll::Ready(Err(self.queue_full())),
                    Err(recheck_at) => recheck_at,
                };
                if !std::mem::replace(&mut reported_queued, true) {
                    let blocker = self.lock().next_dispatch.get(&pool).map(|next| next.blocker);
                    admission.observers.observe(&Event::Queued { target: admission.label, pool, blocker });
                }
                timer.as_mut().reset(self.instant(recheck_at));
                ready!(timer.as_mut().poll(cx));
            }
        })
        .await
    }
}

/// Removes a waiter from its pool, however the wait ends.
struct WaitGuard<'a> {
    limiter: &'a Limiter,
    pool: PoolId,
    call: CallId,
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.limiter.change(|state, now| {
            let Some(slot) = state.wait_slots.remove(&self.call) else { return };
            state.limiter_state.with_pool(self.pool, now, |pool| match slot {
                // The call was admitted, but dropped before it saw the decision.
                WaitSlot::Decided(Decision::Go) => drop(pool.finish(self.call, None, Settlement::NotSent, now)),
                _ => pool.cancel(self.call),
            });
            state.dispatch(self.pool, now);
        });
    }
}
