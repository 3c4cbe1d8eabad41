//! Runs the scheduler, which may hold an attempt for a prompt cache or a busy server before its pool sees it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use tidegate_policy::{
    Arrival, CacheScope, CallId, CircuitId, FastHashMap, Hold, PoolId, Priority, Prompt, Schedule, Scheduler, Time,
    Usage, WarmPrefix,
};
use tokio::time::sleep_until;

use super::Limiter;
use crate::{Event, Observer};

#[derive(Default)]
pub(super) struct ScheduleState {
    pub scheduler: Scheduler,
    wakers: FastHashMap<CallId, Waker>,
    /// The calls that are held, and the pools that they will ask for admission.
    pub held: FastHashMap<CallId, (PoolId, Hold)>,
}

/// One attempt's place in the scheduler. Dropping it ends the attempt as unanswered.
pub(crate) struct Ticket {
    limiter: Arc<Limiter>,
    call: CallId,
    /// The share of the input that is expected to be read from the prompt cache.
    pub cached_share: f64,
    can_withdraw: bool,
    /// Set once the attempt has been answered, with its usage if that is known.
    answer: Option<Option<Usage>>,
}

impl Limiter {
    /// Changes the schedule, and wakes the calls that this affects.
    pub(super) fn change_schedule<T>(&self, change: impl FnOnce(&mut ScheduleState, Time) -> T) -> T {
        let state = &mut *self.schedule.lock();
        let result = change(state, self.clock.now());
        state.scheduler.take_woken().filter_map(|call| state.wakers.remove(&call)).for_each(Waker::wake);
        result
    }

    /// Waits until the scheduler lets the attempt go. Returns `None` if it has no say in the attempt.
    pub async fn schedule(
        self: &Arc<Self>,
        arrival: Arrival,
        pool: PoolId,
        observer: &dyn Observer,
        body_bytes: usize,
    ) -> Option<Ticket> {
        if arrival.prompt.is_none() && !arrival.may_queue {
            return None;
        }
        let (call, can_withdraw) = (arrival.call, arrival.can_withdraw && arrival.priority == Priority::Batch);
        let mut ticket = Ticket { limiter: self.clone(), call, cached_share: 0.0, can_withdraw, answer: None };
        let schedule = self.change_schedule(|state, now| {
            state.scheduler.arrive(arrival, now);
            state.scheduler.poll(call, now)
        });
        ticket.cached_share = match schedule {
            Schedule::Go { cached_share } => cached_share,
            _ => {
                // The scheduler never causes a rejection, so a call for which the queue has no room goes at once.
                let _queued = Some(self.count_queued(body_bytes)).filter(|queued| !queued.over_cap)?;
                Box::pin(self.wait_for_release(call, pool, observer)).await
            }
        };
        Some(ticket)
    }

    async fn wait_for_release(&self, call: CallId, pool: PoolId, observer: &dyn Observer) -> f64 {
        let (mut timer, mut reported) = (pin!(sleep_until(self.clock.instant(self.clock.now()))), None);
        poll_fn(|cx| {
            loop {
                let schedule = self.change_schedule(|state, now| {
                    let schedule = state.scheduler.poll(call, now);
                    // The call has just seen its own changes, so only later ones need to wake it.
                    state.wakers.remove(&call);
                    state.scheduler.take_woken().filter_map(|call| state.wakers.remove(&call)).for_each(Waker::wake);
                    match schedule {
                        Schedule::Held { hold, .. } => {
                            state.wakers.insert(call, cx.waker().clone());
                            state.held.insert(call, (pool, hold))
                        }
                        _ => state.held.remove(&call),
                    };
                    schedule
                });
                let (hold, until) = match schedule {
                    Schedule::Held { hold, until } => (hold, until),
                    Schedule::Go { cached_share } => return Poll::Ready(cached_share),
                    Schedule::Withdraw => return Poll::Ready(0.0),
                };
                if reported.replace(hold).is_none() {
                    let why = match hold {
                        Hold::Cache => "waiting for the cache",
                        Hold::Server => "waiting for the server to have room",
                    };
                    observer.observe(&Event::Held { why });
                }
                timer.as_mut().reset(self.clock.instant(until + 0.001));
                ready!(timer.as_mut().poll(cx));
            }
        })
        .await
    }

    /// The longest prefix of `prompt` that is warm at a target, and the target's load if it is a server that may queue.
    pub fn warmth(
        &self,
        scope: CacheScope,
        circuit: CircuitId,
        prompt: Option<&Prompt>,
    ) -> (WarmPrefix, Option<usize>) {
        self.change_schedule(|state, now| {
            let warm = prompt.map(|prompt| state.scheduler.longest_warm(scope, prompt, now));
            (warm.unwrap_or_default(), state.scheduler.load(circuit))
        })
    }
}

impl Ticket {
    pub fn mark_sent(&self) {
        self.limiter.change_schedule(|state, now| state.scheduler.sent(self.call, now));
    }

    /// Records that the reply has begun, with the usage that it has shown so far.
    pub fn mark_started(&self, usage: Option<&Usage>) {
        self.limiter.change_schedule(|state, now| state.scheduler.started(self.call, usage, now));
    }

    pub fn finish(mut self, usage: Option<Usage>) {
        self.answer = Some(usage);
    }

    /// Completes if the attempt should be taken back from the server's queue.
    pub async fn withdrawn(&self) {
        poll_fn(|cx| {
            let is_withdrawn = self.can_withdraw
                && self.limiter.change_schedule(|state, now| {
                    state.wakers.insert(self.call, cx.waker().clone());
                    state.scheduler.poll(self.call, now) == Schedule::Withdraw
                });
            if is_withdrawn { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.limiter.change_schedule(|state, now| {
            state.wakers.remove(&self.call);
            state.held.remove(&self.call);
            state.scheduler.finish(self.call, self.answer.is_some(), self.answer.flatten().as_ref(), now);
        });
    }
}
