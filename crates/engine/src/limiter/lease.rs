//! A call's right to be in flight, and its settlement.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tidegate_policy::{
    Account, Affinity, Amount, Budget, CallId, CircuitId, CounterReading, Limit, LimiterState, Period, Pool, PoolId,
    ProviderFeedback, QueuePosition, Requeue, Settlement, Time, Verdict,
};
use tidegate_wire::UsageSeen;

use super::budget_hold::LOW;
use super::{AdmissionRequest, Limiter, State};
use crate::Event;
use crate::billing::AttemptBill;

/// Dropping it settles the call at its estimate.
pub(crate) struct Lease {
    fleet: Arc<Limiter>,
    pool: PoolId,
    call: CallId,
    account: Account,
    circuit: CircuitId,
    /// What the call's conversation is known by, and the target that serves it.
    home: (Vec<u64>, Affinity),
    target: Arc<str>,
    budgets: Vec<Budget>,
    /// What it holds of them.
    held: Amount,
    /// Missing for a tool.
    pub bill: Option<Box<AttemptBill>>,
    /// Other replicas may be waiting for what it gives back.
    pub(super) near_limit: bool,
    is_sent: AtomicBool,
    /// Another target is being tried beside this one.
    pub is_hedged: AtomicBool,
    is_settled: bool,
}

/// What a settlement has brought to light.
enum LeaseEvent {
    Learned(Limit),
    QuotaLow(Limit, f64),
    BudgetsLow(Vec<(usize, Amount)>),
    Saturated(f64),
    Swung { open: bool },
    Stalled { still: bool },
}

impl Lease {
    pub(super) fn new(fleet: &Arc<Limiter>, ticket: &AdmissionRequest) -> Lease {
        fleet.lock().in_flight += 1;
        Lease {
            fleet: fleet.clone(),
            pool: ticket.pool,
            call: ticket.request.call,
            account: ticket.request.account,
            circuit: ticket.request.circuit,
            home: (Vec::new(), Affinity::default()),
            target: ticket.label.clone(),
            budgets: ticket.claim.as_ref().map(|claim| claim.budgets.clone()).unwrap_or_default(),
            held: ticket.claim.as_ref().map(|claim| claim.most).unwrap_or_default(),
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
        self.fleet.now()
    }

    pub fn has_budgets(&self) -> bool {
        !self.budgets.is_empty()
    }

    /// Keeps what the reply has shown of its cost, and returns what that means for the pool.
    pub fn note_usage(&mut self, seen: UsageSeen) -> Settlement {
        let ending = seen.usage().map_or(Settlement::Unknown, Settlement::Used);
        self.bill.iter_mut().zip([seen]).for_each(|(bill, seen)| bill.seen = seen);
        ending
    }

    /// Notes that the conversation known by `keys` has a new `home`.
    pub fn settle_in(&mut self, keys: Vec<u64>, home: Affinity) {
        self.fleet
            .with_state(|limiter_state, now| keys.iter().for_each(|key| limiter_state.settle_in(*key, home, now)));
        self.home = (keys, home);
    }

    pub fn renew(&self, seconds: f64) {
        self.fleet.with_state(|limiter_state, now| {
            limiter_state.with_pool(self.pool, now, |pool| pool.renew(self.call, now + seconds))
        });
    }

    pub fn answer(&self, answer: ProviderFeedback) {
        self.act(|pool, now| pool.answer(self.call, answer, now), |_, _, _| ());
    }

    pub fn finish(mut self, answer: Option<ProviderFeedback>, ending: Settlement) -> Requeue {
        self.is_settled = true;
        self.settle(answer, ending).unwrap_or(Requeue::Unchanged)
    }

    /// Ends a failed attempt, and moves `order` to where the call comes back after `delay` seconds.
    pub fn fail(
        self,
        verdict: Verdict,
        readings: Vec<CounterReading>,
        ending: Settlement,
        delay: f64,
        order: &mut QueuePosition,
    ) -> Requeue {
        let (now, requeue) = (self.now(), self.finish(Some(ProviderFeedback { readings, verdict }), ending));
        order.ahead = matches!(requeue, Requeue::InPlace | Requeue::Alone { .. });
        if requeue == Requeue::AtTheBack {
            order.since = now + delay;
        }
        requeue
    }

    /// Whether the call, which has been silent for a while, would do better elsewhere.
    pub fn is_stuck(&self, client_timeout: Option<f64>) -> bool {
        self.watch_stall(|limiter_state, now| limiter_state.is_stuck(self.call, client_timeout, now))
    }

    pub fn note_moved(&self) {
        self.watch_stall(|limiter_state, now| limiter_state.note_moved(self.call, now));
    }

    fn watch_stall<T>(&self, act: impl FnOnce(&mut LimiterState, Time) -> T) -> T {
        let (result, stalls) = self.fleet.with_state(|limiter_state, now| {
            let (before, result) = (limiter_state.is_stalled(self.circuit, now), act(limiter_state, now));
            (result, limiter_state.is_stalled(self.circuit, now) && !before)
        });
        if stalls {
            self.fleet.observer.observe(&Event::Stalled { target: &self.target });
        }
        result
    }

    fn settle(&mut self, answer: Option<ProviderFeedback>, ending: Settlement) -> Option<Requeue> {
        let mut bill = self.bill.take();
        let charge = bill.as_mut().and_then(|bill| bill.close(ending, self.call, &self.budgets, self.held));
        let requeue = self.act(
            |pool, now| pool.finish(self.call, answer, ending, now),
            |state, findings, now| {
                state.in_flight -= 1;
                if matches!(ending, Settlement::Used(usage) if usage.cache_read > 0 || usage.cache_write > 0) {
                    self.home.0.iter().for_each(|key| {
                        state.limiter_state.settle_in(*key, Affinity { cached: true, ..self.home.1 }, now)
                    });
                }
                if self.has_budgets() {
                    let cost = charge.map(|charge| charge.amount());
                    let low = state.settle_budgets(self.call, &self.budgets, cost, self.near_limit, now);
                    findings.extend((!low.is_empty()).then_some(LeaseEvent::BudgetsLow(low)));
                }
                let levels =
                    state.limiter_state.pool(self.pool).into_iter().flat_map(|pool| pool.levels(self.account, now));
                let low = levels.filter(|(limit, left)| limit.period == Period::Day && *left < LOW * limit.amount);
                findings.extend(low.map(|(limit, left)| LeaseEvent::QuotaLow(limit, left.max(0.0))));
                let held = state.saturated.get(&self.pool).map(|(since, until)| until.min(&now).since(*since));
                findings.extend(held.filter(|_| state.due.contains_key(&self.pool)).map(LeaseEvent::Saturated));
            },
        );
        if let Some((bill, charge)) = bill.zip(charge) {
            bill.biller.report(charge, &self.budgets);
        }
        requeue
    }

    /// Acts on the pool, lets through whoever that makes room for, and tells what it has brought to light.
    fn act<T>(
        &self,
        act: impl FnOnce(&mut Pool, Time) -> T,
        then: impl FnOnce(&mut State, &mut Vec<LeaseEvent>, Time),
    ) -> Option<T> {
        let mut findings = Vec::new();
        let result = self.fleet.change(|state, now| {
            let (was_open, was_stalled) =
                (state.limiter_state.is_open(self.circuit), state.limiter_state.is_stalled(self.circuit, now));
            let result = state.limiter_state.with_pool(self.pool, now, |pool| {
                let before: Vec<_> = pool.learned_limits(self.account).collect();
                let result = act(pool, now);
                findings.extend(
                    pool.learned_limits(self.account).filter(|limit| !before.contains(limit)).map(LeaseEvent::Learned),
                );
                result
            });
            findings.extend(
                (state.limiter_state.is_open(self.circuit) != was_open)
                    .then_some(LeaseEvent::Swung { open: !was_open }),
            );
            let still = state.limiter_state.is_stalled(self.circuit, now);
            findings.extend((still != was_stalled).then_some(LeaseEvent::Stalled { still }));
            state.dispatch(self.pool, now);
            then(state, &mut findings, now);
            result
        });
        if self.near_limit {
            self.fleet.hurry();
        }
        for finding in findings {
            let target = &*self.target;
            self.fleet.observer.observe(&match finding {
                LeaseEvent::Learned(limit) => Event::LimitLearned { target, limit },
                LeaseEvent::QuotaLow(limit, left) => Event::QuotaLow { target, limit, left },
                LeaseEvent::BudgetsLow(low) => {
                    self.fleet.tell_of_low_budgets(&self.budgets, low);
                    continue;
                }
                LeaseEvent::Swung { open: true } => Event::CircuitOpened { target },
                LeaseEvent::Swung { open: false } => Event::CircuitClosed { target },
                LeaseEvent::Stalled { still: true } => Event::Stalled { target },
                LeaseEvent::Stalled { still: false } => Event::StallEnded { target },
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
