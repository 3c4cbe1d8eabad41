//! The lease that an admitted call holds while it is in flight, and the settlement of its usage and cost when it ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tidegate_policy::{
    Account, Affinity, Amount, Budget, CallId, Charge, Charges, CircuitId, CounterReading, LimiterState, Period, Pool,
    PoolId, ProviderFeedback, QueuePosition, Requeue, Settlement, Time, Usage, Verdict,
};
use tidegate_wire::UsageSeen;

use super::budget_hold::LOW_FRACTION;
use super::{AdmissionRequest, Limiter, State, Ticket};
use crate::{CallObserver, Event};

/// Prices the attempt that a lease was granted for.
pub(crate) trait Bill: Send + Sync {
    fn note_usage(&mut self, seen: UsageSeen);

    /// Returns the attempt's charge. Returns `None` if the attempt cost nothing, or if it started a job. The job then
    /// takes over the amount `held` for `call`.
    fn close(&mut self, settlement: Settlement, call: CallId, budgets: &[Budget], held: Amount) -> Option<Charge>;

    /// Reports the charge. Called after it has been applied to `budgets`.
    fn report(&self, charge: Charge, budgets: &[Budget]);
}

const MAX_AFFINITY_KEYS: usize = 32;

/// An admitted call. Dropping the lease settles the call at its estimated usage, or at no usage if it was never sent.
pub(crate) struct Lease {
    limiter: Arc<Limiter>,
    pool: PoolId,
    call: CallId,
    account: Account,
    circuit: CircuitId,
    /// The hashes that identify the call's conversation, and the target that serves it.
    affinity: (Vec<u64>, Affinity),
    target: Arc<str>,
    budgets: Vec<Budget>,
    /// The amount held in `budgets`.
    held: Amount,
    /// `None` for a tool call.
    pub bill: Option<Box<dyn Bill>>,
    /// `None` if the scheduler has no say in the call.
    pub ticket: Option<Ticket>,
    /// The call was admitted near a limit, so other replicas may be waiting for the capacity that it releases.
    pub(super) near_limit: bool,
    is_sent: AtomicBool,
    /// Another target is being tried in parallel with this one.
    pub is_hedged: AtomicBool,
    is_settled: bool,
    is_counted_in_flight: bool,
    /// The call's observer, and what it was told that the call counts against the pool.
    observed: Option<(Arc<dyn CallObserver>, Charges)>,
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
            held: admission.claim.as_ref().map(|claim| claim.max_cost).unwrap_or_default(),
            bill: None,
            ticket: None,
            near_limit: false,
            is_sent: AtomicBool::new(false),
            is_hedged: AtomicBool::new(false),
            is_settled: false,
            is_counted_in_flight: true,
            observed: None,
        }
    }

    /// Tells the call's observer what the call counts against the pool, now and again when it is settled.
    pub fn report_charges_to(&mut self, call_observer: Option<&Arc<dyn CallObserver>>) {
        let Some(call_observer) = call_observer else { return };
        let charges = self.charges(&Settlement::Unknown).unwrap_or_default();
        call_observer.count_against(self.pool, &charges);
        self.observed = Some((call_observer.clone(), charges));
    }

    fn charges(&self, settlement: &Settlement) -> Option<Charges> {
        self.limiter.limiter_state().pool(self.pool)?.charges_of(self.call, settlement)
    }

    /// For a lease that a call holds beside that of its attempt, so that the call is not counted twice.
    pub fn leave_out_of_activity(&mut self) {
        self.limiter.lock().in_flight -= usize::from(std::mem::take(&mut self.is_counted_in_flight));
    }

    pub fn mark_sent(&self) {
        self.is_sent.store(true, Relaxed);
    }

    /// Records that a stream has begun, with the usage that it has shown so far.
    pub fn mark_started(&self, usage: Option<&Usage>) {
        let Some(ticket) = &self.ticket else { return };
        if let Some(usage) = usage {
            self.limiter
                .with_state(|state, now| state.with_pool(self.pool, now, |pool| pool.calibrate(self.call, usage)));
        }
        ticket.mark_started(usage);
    }

    pub fn has_budgets(&self) -> bool {
        !self.budgets.is_empty()
    }

    /// Records the usage that the reply reported, and returns the matching settlement for the pool.
    pub fn note_usage(&mut self, seen: UsageSeen) -> Settlement {
        let settlement = seen.usage().map_or(Settlement::Unknown, Settlement::Used);
        if let Some(bill) = &mut self.bill {
            bill.note_usage(seen);
        }
        settlement
    }

    /// Records that the conversation identified by `keys` is served by the target in `affinity`.
    pub fn set_affinity(&mut self, keys: Vec<u64>, affinity: Affinity) {
        self.limiter.with_state(|limiter_state, now| {
            keys.iter().for_each(|key| limiter_state.record_affinity(*key, affinity, now))
        });
        self.affinity = (keys, affinity);
    }

    /// Records the affinity from `set_affinity` under one more key.
    pub fn add_affinity_key(&mut self, key: u64) {
        let (keys, affinity) = &mut self.affinity;
        if !keys.contains(&key) && keys.len() < MAX_AFFINITY_KEYS {
            keys.push(key);
            self.limiter.with_state(|limiter_state, now| limiter_state.record_affinity(key, *affinity, now));
        }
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
        let is_answered = feedback.as_ref().is_none_or(|feedback| feedback.verdict == Verdict::Accepted);
        let requeue = self.settle(feedback, settlement).unwrap_or(Requeue::Unchanged);
        // This comes last, so that the calls that waited for this one find the limits that its headers showed.
        match (self.ticket.take().filter(|_| is_answered), settlement) {
            (Some(ticket), Settlement::Used(usage)) => ticket.finish(Some(usage)),
            (Some(ticket), Settlement::Unknown) => ticket.finish(None),
            _ => {}
        }
        requeue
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
        let now = self.limiter.now();
        let requeue = self.finish(Some(ProviderFeedback { readings, verdict }), settlement);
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
    pub fn record_failover(&self) {
        self.update_stall_state(|limiter_state, now| limiter_state.record_failover(self.call, now));
    }

    fn update_stall_state<T>(&self, update: impl FnOnce(&mut LimiterState, Time) -> T) -> T {
        let (result, became_stalled) = self.limiter.with_state(|limiter_state, now| {
            let was_stalled = limiter_state.is_stalled(self.circuit, now);
            let result = update(limiter_state, now);
            (result, limiter_state.is_stalled(self.circuit, now) && !was_stalled)
        });
        if became_stalled {
            self.limiter.observer.observe(&Event::Stalled { target: &self.target });
        }
        result
    }

    fn settle(&mut self, feedback: Option<ProviderFeedback>, settlement: Settlement) -> Option<Requeue> {
        if let Some((call_observer, estimate)) = &self.observed
            && let Some(charges) = self.charges(&settlement).filter(|charges| charges != estimate)
        {
            call_observer.count_against(self.pool, &charges.minus(estimate));
        }
        let mut bill = self.bill.take();
        let charge = bill.as_mut().and_then(|bill| bill.close(settlement, self.call, &self.budgets, self.held));
        let target = &*self.target;
        let requeue = self.update_pool(
            |pool, now| pool.finish(self.call, feedback, settlement, now),
            |state, events, now| {
                state.in_flight -= usize::from(self.is_counted_in_flight);
                if matches!(settlement, Settlement::Used(usage) if usage.cache_read > 0 || usage.cache_write > 0) {
                    let (keys, affinity) = &self.affinity;
                    for key in keys {
                        state.limiter_state.record_affinity(*key, Affinity { cached: true, ..*affinity }, now);
                    }
                }
                if self.has_budgets() {
                    let cost = charge.map(|charge| charge.amount());
                    events.extend(state.settle_budgets(self.call, &self.budgets, cost, self.near_limit, now));
                }
                let pool = state.limiter_state.pool(self.pool);
                for (limit, left) in pool.into_iter().flat_map(|pool| pool.levels(self.account, now)) {
                    if limit.period == Period::Day && left < LOW_FRACTION * limit.amount {
                        events.push(Event::QuotaLow { target, limit, left: left.max(0.0) });
                    }
                }
                if let Some((since, until)) = state.saturated.get(&self.pool)
                    && state.next_dispatch.contains_key(&self.pool)
                {
                    events.push(Event::Saturated { target, seconds: until.min(&now).since(*since) });
                }
            },
        );
        if let Some((bill, charge)) = bill.zip(charge) {
            bill.report(charge, &self.budgets);
        }
        requeue
    }

    /// Runs `update` on the pool, admits the waiters that then fit, and runs `after_dispatch`. Reports the resulting
    /// events once the limiter is unlocked.
    fn update_pool<'a, T>(
        &'a self,
        update: impl FnOnce(&mut Pool, Time) -> T,
        after_dispatch: impl FnOnce(&mut State, &mut Vec<Event<'a>>, Time),
    ) -> Option<T> {
        let target = &*self.target;
        let mut events = Vec::new();
        let result = self.limiter.change(|state, now| {
            let was_open = state.limiter_state.is_open(self.circuit);
            let was_stalled = state.limiter_state.is_stalled(self.circuit, now);
            let result = state.limiter_state.with_pool(self.pool, now, |pool| {
                let before: Vec<_> = pool.learned_limits(self.account).collect();
                let result = update(pool, now);
                let new_limits = pool.learned_limits(self.account).filter(|limit| !before.contains(limit));
                events.extend(new_limits.map(|limit| Event::LimitLearned { target, limit }));
                result
            });
            if state.limiter_state.is_open(self.circuit) != was_open {
                events.push(if was_open { Event::CircuitClosed { target } } else { Event::CircuitOpened { target } });
            }
            if state.limiter_state.is_stalled(self.circuit, now) != was_stalled {
                events.push(if was_stalled { Event::StallEnded { target } } else { Event::Stalled { target } });
            }
            state.dispatch(self.pool, now);
            after_dispatch(state, &mut events, now);
            result
        });
        self.limiter.report(&events);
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
