//! A call's right to be in flight, and its settlement.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tidegate_policy::{
    Account, Amount, Answer, Books, Budget, CallId, CircuitId, Comeback, Ending, Home, Limit, Order, Period, Pool,
    PoolId, Reading, Time, Verdict,
};
use tidegate_wire::UsageSeen;

use super::budget_hold::LOW;
use super::{Fleet, State, Ticket};
use crate::Event;
use crate::billing::AttemptBill;

/// Dropping it settles the call at its estimate.
pub(crate) struct Lease {
    fleet: Arc<Fleet>,
    pool: PoolId,
    call: CallId,
    account: Account,
    circuit: CircuitId,
    /// What the call's conversation is known by, and the target that serves it.
    home: (Vec<u64>, Home),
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
enum Finding {
    Learned(Limit),
    QuotaLow(Limit, f64),
    BudgetsLow(Vec<(usize, Amount)>),
    Saturated(f64),
    Swung { open: bool },
    Stalled { still: bool },
}

impl Lease {
    pub(super) fn new(fleet: &Arc<Fleet>, ticket: &Ticket) -> Lease {
        fleet.lock().in_flight += 1;
        Lease {
            fleet: fleet.clone(),
            pool: ticket.pool,
            call: ticket.request.call,
            account: ticket.request.account,
            circuit: ticket.request.circuit,
            home: (Vec::new(), Home::default()),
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
    pub fn note_usage(&mut self, seen: UsageSeen) -> Ending {
        let ending = seen.usage().map_or(Ending::Unknown, Ending::Used);
        self.bill.iter_mut().zip([seen]).for_each(|(bill, seen)| bill.seen = seen);
        ending
    }

    /// Notes that the conversation known by `keys` has a new `home`.
    pub fn settle_in(&mut self, keys: Vec<u64>, home: Home) {
        self.fleet.with_books(|books, now| keys.iter().for_each(|key| books.settle_in(*key, home, now)));
        self.home = (keys, home);
    }

    pub fn renew(&self, seconds: f64) {
        self.fleet
            .with_books(|books, now| books.with_pool(self.pool, now, |pool| pool.renew(self.call, now + seconds)));
    }

    pub fn answer(&self, answer: Answer) {
        self.act(|pool, now| pool.answer(self.call, answer, now), |_, _, _| ());
    }

    pub fn finish(mut self, answer: Option<Answer>, ending: Ending) -> Comeback {
        self.is_settled = true;
        self.settle(answer, ending).unwrap_or(Comeback::Unchanged)
    }

    /// Ends a failed attempt, and moves `order` to where the call comes back after `delay` seconds.
    pub fn fail(
        self,
        verdict: Verdict,
        readings: Vec<Reading>,
        ending: Ending,
        delay: f64,
        order: &mut Order,
    ) -> Comeback {
        let (now, comeback) = (self.now(), self.finish(Some(Answer { readings, verdict }), ending));
        order.ahead = matches!(comeback, Comeback::InPlace | Comeback::Alone { .. });
        if comeback == Comeback::AtTheBack {
            order.since = now + delay;
        }
        comeback
    }

    /// Whether the call, which has been silent for a while, would do better elsewhere.
    pub fn is_stuck(&self, client_timeout: Option<f64>) -> bool {
        self.watch_stall(|books, now| books.is_stuck(self.call, client_timeout, now))
    }

    pub fn note_moved(&self) {
        self.watch_stall(|books, now| books.note_moved(self.call, now));
    }

    fn watch_stall<T>(&self, act: impl FnOnce(&mut Books, Time) -> T) -> T {
        let (result, stalls) = self.fleet.with_books(|books, now| {
            let (before, result) = (books.is_stalled(self.circuit, now), act(books, now));
            (result, books.is_stalled(self.circuit, now) && !before)
        });
        if stalls {
            self.fleet.observer.observe(&Event::Stalled { target: &self.target });
        }
        result
    }

    fn settle(&mut self, answer: Option<Answer>, ending: Ending) -> Option<Comeback> {
        let mut bill = self.bill.take();
        let charge = bill.as_mut().and_then(|bill| bill.close(ending, self.call, &self.budgets, self.held));
        let comeback = self.act(
            |pool, now| pool.finish(self.call, answer, ending, now),
            |state, findings, now| {
                state.in_flight -= 1;
                if matches!(ending, Ending::Used(usage) if usage.cache_read > 0 || usage.cache_write > 0) {
                    self.home
                        .0
                        .iter()
                        .for_each(|key| state.books.settle_in(*key, Home { cached: true, ..self.home.1 }, now));
                }
                if self.has_budgets() {
                    let cost = charge.map(|charge| charge.amount());
                    let low = state.settle_budgets(self.call, &self.budgets, cost, self.near_limit, now);
                    findings.extend((!low.is_empty()).then_some(Finding::BudgetsLow(low)));
                }
                let levels = state.books.pool(self.pool).into_iter().flat_map(|pool| pool.levels(self.account, now));
                let low = levels.filter(|(limit, left)| limit.period == Period::Day && *left < LOW * limit.amount);
                findings.extend(low.map(|(limit, left)| Finding::QuotaLow(limit, left.max(0.0))));
                let held = state.saturated.get(&self.pool).map(|(since, until)| until.min(&now).since(*since));
                findings.extend(held.filter(|_| state.due.contains_key(&self.pool)).map(Finding::Saturated));
            },
        );
        if let Some((bill, charge)) = bill.zip(charge) {
            bill.biller.report(charge, &self.budgets);
        }
        comeback
    }

    /// Acts on the pool, lets through whoever that makes room for, and tells what it has brought to light.
    fn act<T>(
        &self,
        act: impl FnOnce(&mut Pool, Time) -> T,
        then: impl FnOnce(&mut State, &mut Vec<Finding>, Time),
    ) -> Option<T> {
        let mut findings = Vec::new();
        let result = self.fleet.change(|state, now| {
            let (was_open, was_stalled) =
                (state.books.is_open(self.circuit), state.books.is_stalled(self.circuit, now));
            let result = state.books.with_pool(self.pool, now, |pool| {
                let before: Vec<_> = pool.learned_limits(self.account).collect();
                let result = act(pool, now);
                findings.extend(
                    pool.learned_limits(self.account).filter(|limit| !before.contains(limit)).map(Finding::Learned),
                );
                result
            });
            findings
                .extend((state.books.is_open(self.circuit) != was_open).then_some(Finding::Swung { open: !was_open }));
            let still = state.books.is_stalled(self.circuit, now);
            findings.extend((still != was_stalled).then_some(Finding::Stalled { still }));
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
                Finding::Learned(limit) => Event::LimitLearned { target, limit },
                Finding::QuotaLow(limit, left) => Event::QuotaLow { target, limit, left },
                Finding::BudgetsLow(low) => {
                    self.fleet.tell_of_low_budgets(&self.budgets, low);
                    continue;
                }
                Finding::Swung { open: true } => Event::CircuitOpened { target },
                Finding::Swung { open: false } => Event::CircuitClosed { target },
                Finding::Stalled { still: true } => Event::Stalled { target },
                Finding::Stalled { still: false } => Event::StallEnded { target },
                Finding::Saturated(seconds) => Event::Saturated { target, seconds },
            });
        }
        result
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.is_settled {
            self.settle(None, if self.is_sent.load(Relaxed) { Ending::Unknown } else { Ending::NotSent });
        }
    }
}
