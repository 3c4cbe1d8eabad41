//! The lease that an admitted call holds while it is in flight, and the settlement of its usage and cost when it ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tidegate_policy::{
    Account, Affinity, Amount, Budget, CallId, Charge, CircuitId, CounterReading, Limit, LimiterState, Period, Pool,
    PoolId, ProviderFeedback, QueuePosition, Requeue, Settlement, Time, Verdict,
};
use tidegate_wire::UsageSeen;

use super::budget_hold::LOW_FRACTION;
use super::{AdmissionRequest, Limiter, State};
use crate::Event;

/// Prices the attempt that a lease was granted for.
pub(crate) trait Bill: Send + Sync {
    fn note_usage(&mut self, seen: UsageSeen);

    /// Returns the attempt's charge. Returns `None` if the attempt cost nothing, or if it started a job. The job then
    /// takes over the amount `held` for `call`.
    fn close(&mut self, settlement: Settlement, call: CallId, budgets: &[Budget], held: Amount) -> Option<Charge>;

    /// Reports the charge. Called after it has been applied to `budgets`.
    fn report(&self, charge: Charge, budgets: &[Budget]);
}

/// An admitted call. Dropping the lease settles the call at its estimated usage, or at no usage if it was never sent.
pub(crate) struct Lease {
    limiter: Arc<Limiter>,
    pool: PoolId,
    call: CallId,
    account: Account,
    circuit: CircuitId,
    /// The keys that identify the call's conversation, and the target that serves it.
    affinity: (Vec<u64>, Affinity),
    target: Arc<str>,
    budgets: Vec<Budget>,
    /// The amount held in `budgets`.
    held: Amount,
    /// `None` for a tool call.
    pub bill: Option<Box<dyn Bill>>,
    /// Other replicas may be waiting for the capacity that this call releases.
    pub(super) near_limit: bool,
    is_sent: AtomicBool,
    /// Another target is being tried in parallel with this one.
    pub is_hedged: AtomicBool,
    is_settled: bool,
}

/// An event that is collected while the limiter is locked, and reported after the lock is released.
enum LeaseEvent {
    Learned(Limit),
    QuotaLow(Limit, f64),
    BudgetsLow(Vec<(usize, Amount)>),
    Saturated(f64),
    BreakerChanged { open: bool },
    Stalled { stalled: bool },
}

impl Lease {
    pub(super) fn new(limiter: &Arc<Limiter>, admission: &AdmissionRequest) -> Lease {
        limiter.lock().in_flight += 1;
        Lease {
            limiter: limiter.clone(),
            pool: admission.pool,
            call: admission.request.call,
            account: admission.request.account,
            circuit: admission.request.circuit,
            affinity: (Vec::new(), Affinity::default()),
            target: admission.label.clone(),
            budgets: admission.claim.as_ref().map(|claim| claim.budgets.clone()).unwrap_or_default(),
            held: admission.claim.as_ref().map(|claim| claim.most).unwrap_or_default(),
            bill: None,
            near_limit: false,
            is_sent: AtomicBool::new(false),
            is_hedged: AtomicBool::new(false),
            is_settled: false,
        }
    }

    pub fn mark_sent(&self) {
        self.is_sent.store(true, Relaxed);
    }

    fn now(&self) -> Time {
        self.limiter.now()
    }

    pub fn has_budgets(&self) -> bool {
        !self.budgets.is_empty()
    }

    /// Records the usage that the reply reported, and returns the matching settlement for the pool.
    pub fn note_usage(&mut self, seen: UsageSeen) -> Settlement {
        let settlement = seen.usage().map_or(Settlement::Unknown, Settlement::Used);
        self.bill.iter_mut().zip([seen]).for_each(|(bill, seen)| bill.note_usage(seen));
        settlement
    }

    /// Records that the conversation identified by `keys` is served by the target in `affinity`.
    pub fn set_affinity(&mut self, keys: Vec<u64>, affinity: Affinity) {
        self.limiter.with_state(|limiter_state, now| {
            keys.iter().for_each(|key| limiter_state.record_affinity(*key, affinity, now))
        });
        self.affinity = (keys, affinity);
    }

    /// Extends the lease to `seconds` from now.
    pub fn renew(&self, seconds: f64) {
        self.limiter.with_state(|limiter_state, now| {
            limiter_state.with_pool(self.pool, now, |pool| pool.renew(self.call, now + seconds))
        });
    }

    /// Applies the provider's response status and rate-limit headers while the call is still in flight.
    pub fn answer(&self, feedback: ProviderFeedback) {
        self.update_pool(|pool, now| pool.answer(self.call, feedback, now), |_, _, _| ());
    }

    pub fn finish(mut self, feedback: Option<ProviderFeedback>, settlement: Settlement) -> Requeue {
        self.is_settled = true;
        self.settle(feedback, settlement).unwrap_or(Requeue::Unchanged)
    }

    /// Ends a failed attempt, and updates `order` to the call's queue position for a retry after `delay` seconds.
    pub fn fail(
        self,
        verdict: Verdict,
        readings: Vec<CounterReading>,
        settlement: Settlement,
        delay: f64,
        order: &mut QueuePosition,
    ) -> Requeue {
        let (now, requeue) = (self.now(), self.finish(Some(ProviderFeedback { readings, verdict }), settlement));
        order.ahead = matches!(requeue, Requeue::InPlace | Requeue::Alone { .. });
        if requeue == Requeue::AtTheBack {
            order.since = now + delay;
        }
        requeue
    }

    /// Whether the call has waited so long for a response that another target should be tried.
    pub fn is_stuck(&self, client_timeout: Option<f64>) -> bool {
        self.update_stall_state(|limiter_state, now| limiter_state.is_stuck(self.call, client_timeout, now))
    }

    /// Records that this stuck call is also being sent to another target.
    pub fn note_moved(&self) {
        self.update_stall_state(|limiter_state, now| limiter_state.note_moved(self.call, now));
    }

    fn update_stall_state<T>(&self, update: impl FnOnce(&mut LimiterState, Time) -> T) -> T {
        let (result, became_stalled) = self.limiter.with_state(|limiter_state, now| {
            let (before, result) = (limiter_state.is_stalled(self.circuit, now), update(limiter_state, now));
            (result, limiter_state.is_stalled(self.circuit, now) && !before)
        });
        if became_stalled {
            self.limiter.observer.observe(&Event::Stalled { target: &self.target });
        }
        result
    }

    fn settle(&mut self, feedback: Option<ProviderFeedback>, settlement: Settlement) -> Option<Requeue> {
        let mut bill = self.bill.take();
        let charge = bill.as_mut().and_then(|bill| bill.close(settlement, self.call, &self.budgets, self.held));
        let requeue = self.update_pool(
            |pool, now| pool.finish(self.call, feedback, settlement, now),
            |state, events, now| {
                state.in_flight -= 1;
                if matches!(settlement, Settlement::Used(usage) if usage.cache_read > 0 || usage.cache_write > 0) {
                    self.affinity.0.iter().for_each(|key| {
                        state.limiter_state.record_affinity(*key, Affinity { cached: true, ..self.affinity.1 }, now)
                    });
                }
                if self.has_budgets() {
                    let cost = charge.map(|charge| charge.amount());
                    let low = state.settle_budgets(self.call, &self.budgets, cost, self.near_limit, now);
                    events.extend((!low.is_empty()).then_some(LeaseEvent::BudgetsLow(low)));
                }
                let levels =
                    state.limiter_state.pool(self.pool).into_iter().flat_map(|pool| pool.levels(self.account, now));
                let low =
                    levels.filter(|(limit, left)| limit.period == Period::Day && *left < LOW_FRACTION * limit.amount);
                events.extend(low.map(|(limit, left)| LeaseEvent::QuotaLow(limit, left.max(0.0))));
                let saturated_secs =
                    state.saturated.get(&self.pool).map(|(since, until)| until.min(&now).since(*since));
                events.extend(
                    saturated_secs.filter(|_| state.next_dispatch.contains_key(&self.pool)).map(LeaseEvent::Saturated),
                );
            },
        );
        if let Some((bill, charge)) = bill.zip(charge) {
            bill.report(charge, &self.budgets);
        }
        requeue
    }

    /// Runs `update` on the pool, admits waiters that then fit, runs `after_dispatch`, and reports the resulting
    /// events.
    fn update_pool<T>(
        &self,
        update: impl FnOnce(&mut Pool, Time) -> T,
        after_dispatch: impl FnOnce(&mut State, &mut Vec<LeaseEvent>, Time),
    ) -> Option<T> {
        let mut events = Vec::new();
        let result = self.limiter.change(|state, now| {
            let (was_open, was_stalled) =
                (state.limiter_state.is_open(self.circuit), state.limiter_state.is_stalled(self.circuit, now));
            let result = state.limiter_state.with_pool(self.pool, now, |pool| {
                let before: Vec<_> = pool.learned_limits(self.account).collect();
                let result = update(pool, now);
                events.extend(
                    pool.learned_limits(self.account).filter(|limit| !before.contains(limit)).map(LeaseEvent::Learned),
                );
                result
            });
            events.extend(
                (state.limiter_state.is_open(self.circuit) != was_open)
                    .then_some(LeaseEvent::BreakerChanged { open: !was_open }),
            );
            let stalled = state.limiter_state.is_stalled(self.circuit, now);
            events.extend((stalled != was_stalled).then_some(LeaseEvent::Stalled { stalled }));
            state.dispatch(self.pool, now);
            after_dispatch(state, &mut events, now);
            result
        });
        if self.near_limit {
            self.limiter.flush_soon();
        }
        for event in events {
            let target = &*self.target;
            self.limiter.observer.observe(&match event {
                LeaseEvent::Learned(limit) => Event::LimitLearned { target, limit },
                LeaseEvent::QuotaLow(limit, left) => Event::QuotaLow { target, limit, left },
                LeaseEvent::BudgetsLow(low) => {
                    self.limiter.report_low_budgets(&self.budgets, low);
                    continue;
                }
                LeaseEvent::BreakerChanged { open: true } => Event::CircuitOpened { target },
                LeaseEvent::BreakerChanged { open: false } => Event::CircuitClosed { target },
                LeaseEvent::Stalled { stalled: true } => Event::Stalled { target },
                LeaseEvent::Stalled { stalled: false } => Event::StallEnded { target },
                LeaseEvent::Saturated(seconds) => Event::Saturated { target, seconds },
            });
        }
        result
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.is_settled {
            self.settle(None, if self.is_sent.load(Relaxed) { Settlement::Unknown } else { Settlement::NotSent });
        }
    }
}
