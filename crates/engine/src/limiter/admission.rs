//! Waiting for a turn in a pool.
//!
//! No task runs on a pool's behalf. Whoever changes it dispatches it, and one of its waiters holds the timer.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use tidegate_policy::{
    Amount, BreakerError, Budget, BudgetRequest, CallId, Class, Decision, Denial, PoolId, PoolSpec, Request,
    Settlement, Spender, Time,
};
use tokio::sync::oneshot;
use tokio::time::{sleep_until, timeout};

use super::budget_queue::Waiter;
use super::{Lease, Limiter, PendingConfirmation, State, WaitSlot};
use crate::{Event, Observer, Refusal};

/// A limit is near when it has room for fewer calls than this, however quiet the fleet is.
const LEAST_MARGIN: usize = 32;
/// How long an admission waits for the store's confirmation. It is longer than the link waits for the store.
pub(super) const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a call got no lease.
#[derive(Debug)]
pub(crate) enum AdmissionError {
    Denied(Denial),
    Barred(BreakerError),
    Refused(Refusal),
    QueueFull {
        cap: usize,
    },
    OverBudget {
        budget: Budget,
        left: Amount,
        need: Amount,
    },
    /// Calls in flight held all that is left of a budget for as long as this one could wait.
    BudgetHeld(Spender),
}

pub(crate) struct AdmissionRequest<'a> {
    pub label: &'a Arc<str>,
    pub observers: &'a dyn Observer,
    pub pool: PoolId,
    /// Asked for only if the pool is new.
    pub spec: &'a (dyn Fn() -> PoolSpec + Sync),
    pub request: Request,
    pub claim: Option<BudgetRequest>,
    /// Gives the claim again, after a wait.
    pub renewed_claim: &'a (dyn Fn() -> Option<BudgetRequest> + Sync),
    pub body_bytes: usize,
}

impl State {
    pub(super) fn check_open(&self) -> Result<(), AdmissionError> {
        if self.is_closed { Err(AdmissionError::Refused(Refusal::shutting_down())) } else { Ok(()) }
    }

    /// The decision on a queued call, or else when it has to look again.
    fn check(&mut self, pool: PoolId, call: CallId, waker: &Waker, now: Time) -> Result<Decision, Time> {
        let deadline = |state: &State| state.limiter_state.pool(pool).and_then(|pool| pool.deadline(call));
        let due = |state: &State| {
            let own_turn = state.due.get(&pool).filter(|due| due.keeper == call).map(|due| due.at);
            own_turn.into_iter().chain(deadline(state)).min()
        };
        if due(self).is_some_and(|at| at <= now) {
            self.dispatch(pool, now);
        }
        if deadline(self).is_some_and(|deadline| deadline <= now)
            && let Some(Some(decision)) = self.limiter_state.with_pool(pool, now, |pool| pool.give_up(call, now))
        {
            self.seats.insert(call, WaitSlot::Decided(decision));
            self.dispatch(pool, now);
        }
        if let Some(WaitSlot::Decided(decision)) = self.seats.remove(&call) {
            return Ok(decision);
        }
        self.seats.insert(call, WaitSlot::Waiting(Some(waker.clone())));
        Err(due(self).unwrap_or(now + 1.0))
    }

    /// Holds the call's cost and passes its breaker. Asks the log to confirm that, if others could take the same room.
    fn secure(&mut self, ticket: &AdmissionRequest, now: Time) -> Result<Option<oneshot::Receiver<bool>>, ()> {
        let (pool, call, claim) = (ticket.pool, ticket.request.call, ticket.claim.as_ref());
        claim.map(|claim| self.limiter_state.hold(call, claim, now)).transpose().map_err(drop)?;
        let contested = self.health.replicas > 1 && self.health.store_reachable;
        let probes = self.limiter_state.pass_circuit(&ticket.request, contested, now).map_err(drop)?;
        if !contested {
            return Ok(None);
        }
        // Each of the others may have admitted as many as this replica has without being heard. Twice that is safe.
        let unheard =
            2 * (self.health.replicas - 1) * (self.unechoed + self.limiter_state.admitted_since_journal()).max(1);
        let unheard = unheard.max(LEAST_MARGIN);
        let near = probes
            || self.limiter_state.pool(pool).is_some_and(|pool| pool.is_near_limit(call, unheard, now))
            || claim.is_some_and(|claim| self.limiter_state.spend().is_near_limit(claim, unheard));
        Ok(near.then(|| {
            let (stands, verdict) = oneshot::channel();
            self.doubts.push(PendingConfirmation {
                seat: Some((pool, ticket.request.circuit)),
                call,
                claim: claim.cloned(),
                stands,
            });
            verdict
        }))
    }
}

impl Limiter {
    /// Waits until the call may be sent. Dropping the future takes it out of the queue.
    pub async fn admit(self: &Arc<Self>, mut ticket: AdmissionRequest<'_>) -> Result<Lease, AdmissionError> {
        loop {
            self.change(|state, now| {
                state.check_open()?;
                state.limiter_state.check_circuit(&ticket.request, now).map_err(AdmissionError::Barred)
            })?;
            if let Some(claim) = &mut ticket.claim {
                let (Request { call, order, deadline, .. }, observers) = (ticket.request, ticket.observers);
                let waiter = Waiter { call, order, deadline, observers, body_bytes: ticket.body_bytes };
                Box::pin(self.wait_for_budgets(claim, ticket.renewed_claim, &waiter)).await?;
            }
            if let Decision::Deny(denial) = self.take_turn(&mut ticket).await? {
                return Err(AdmissionError::Denied(denial));
            }
            let mut lease = Lease::new(self, &ticket);
            match self.change(|state, now| state.secure(&ticket, now)) {
                Ok(None) => return Ok(lease),
                Ok(Some(verdict)) => {
                    lease.near_limit = true;
                    self.written.notify_one();
                    // The link drops the question if it loses the store, and the call asks again within this replica's share.
                    match Box::pin(timeout(CONFIRMATION_TIMEOUT, verdict)).await {
                        Ok(Ok(true)) => return Ok(lease),
                        Err(_) if self.now() >= ticket.request.deadline => {
                            let message = "the store did not confirm in time that there is room for this call";
                            return Err(AdmissionError::Refused(
                                Refusal::new(Class::Deadline, message).retry_after(1.0),
                            ));
                        }
                        _ => {}
                    }
                }
                // The next round says what is short.
                Err(()) => {}
            }
            ticket.request.order.ahead = true;
        }
    }

    async fn take_turn(&self, ticket: &mut AdmissionRequest<'_>) -> Result<Decision, AdmissionError> {
        let (pool, request) = (ticket.pool, ticket.request);
        let at_once = self.change(|state, now| {
            state.limiter_state.open(pool, ticket.spec, now);
            let decision = state.limiter_state.with_pool(pool, now, |pool| pool.request(request, now)).flatten();
            if decision.is_none() {
                state.seats.insert(request.call, WaitSlot::Waiting(None));
                state.dispatch(pool, now);
            }
            decision
        });
        if let Some(decision) = at_once {
            return Ok(decision);
        }
        let decision = Box::pin(self.wait_in_queue(ticket)).await;
        ticket.claim = (ticket.renewed_claim)();
        decision
    }

    async fn wait_in_queue(&self, ticket: &AdmissionRequest<'_>) -> Result<Decision, AdmissionError> {
        let (pool, call) = (ticket.pool, ticket.request.call);
        let (queued, _waiting) = (self.count_queued(ticket.body_bytes), WaitGuard { fleet: self, pool, call });
        let mut timer = pin!(sleep_until(self.instant(self.now())));
        let mut announced = false;
        poll_fn(|cx| {
            loop {
                let again = match self
                    .change(|state, now| state.check_open().map(|()| state.check(pool, call, cx.waker(), now)))?
                {
                    Ok(decision) => return Poll::Ready(Ok(decision)),
                    Err(_) if queued.over_cap => {
                        return Poll::Ready(Err(AdmissionError::QueueFull { cap: self.max_queue_bytes.load(Relaxed) }));
                    }
                    Err(again) => again,
                };
                if !std::mem::replace(&mut announced, true) {
                    let blocker = self.lock().due.get(&pool).map(|due| due.blocker);
                    ticket.observers.observe(&Event::Queued { target: ticket.label, blocker });
                }
                timer.as_mut().reset(self.instant(again));
                ready!(timer.as_mut().poll(cx));
            }
        })
        .await
    }
}

/// Clears up after a waiter, however its wait ends.
struct WaitGuard<'a> {
    fleet: &'a Limiter,
    pool: PoolId,
    call: CallId,
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.fleet.change(|state, now| {
            let Some(seat) = state.seats.remove(&self.call) else { return };
            state.limiter_state.with_pool(self.pool, now, |pool| match seat {
                // It left between being admitted and hearing of it.
                WaitSlot::Decided(Decision::Go) => drop(pool.finish(self.call, None, Settlement::NotSent, now)),
                _ => pool.cancel(self.call),
            });
            state.dispatch(self.pool, now);
        });
    }
}
