//! A call's right to be in flight, and its settlement.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tidegate_policy::{
    Account, Amount, Answer, Books, Budget, CallId, CircuitId, Comeback, Demand, Ending, Home, Limit, Order, Period,
    Pool, PoolId, Price, Reading, Time, Usage, Verdict,
};

use super::{Fleet, State, Ticket};
use crate::Event;

/// Less than this share of a daily quota or a budget is low.
const LOW: f64 = 0.1;

/// Bounds a guess at the output of a call that has no cap.
const MOST_GUESSED: f64 = 32_768.0;

/// Dropping it settles the call at its estimate.
pub(crate) struct Lease {
    fleet: Arc<Fleet>,
    pool: PoolId,
    call: CallId,
    account: Account,
    circuit: CircuitId,
    demand: Demand,
    /// About how many tokens its answer has shown.
    output_seen: u64,
    /// What the call's conversation is known by, and the target that serves it.
    home: (Vec<u64>, Home),
    target: Arc<str>,
    budgets: Vec<Budget>,
    price: Option<Price>,
    /// Other replicas may be waiting for what it gives back.
    pub(super) near_limit: bool,
    is_sent: AtomicBool,
    is_settled: bool,
}

/// What a settlement has brought to light.
enum Finding {
    Learned(Limit),
    QuotaLow(Limit, f64),
    BudgetLow(usize, Amount),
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
            demand: ticket.request.demand,
            output_seen: 0,
            home: (Vec::new(), Home::default()),
            target: ticket.label.clone(),
            budgets: ticket.claim.as_ref().map(|claim| claim.budgets.clone()).unwrap_or_default(),
            price: ticket.price.map(|known| known.price),
            near_limit: false,
            is_sent: AtomicBool::new(false),
            is_settled: false,
        }
    }

    pub fn mark_sent(&self) {
        self.is_sent.store(true, Relaxed);
    }

    fn now(&self) -> Time {
        self.fleet.now()
    }

    /// In US dollars, if the model's price is known.
    pub fn cost(&self, usage: Option<Usage>) -> Option<f64> {
        Some(self.price?.of(&usage?))
    }

    fn guess_in(&self, books: &Books) -> Usage {
        let likely = books.estimate(self.pool, self.account, &self.demand).likely;
        Usage { output: likely.output.max(self.output_seen), ..likely }
    }

    /// What the call is taken to have used and cost if its usage never comes.
    pub fn guess(&self) -> (Usage, Option<f64>) {
        let usage = self.guess_in(&self.fleet.books());
        (usage, self.cost(Some(usage)))
    }

    /// The guess for an answer that has shown about `output` tokens. A budget is still charged at least the estimate,
    /// since even a `whole` answer does not show its reasoning.
    pub fn guess_after(&mut self, output: u64, whole: bool) -> (Usage, Option<f64>) {
        self.output_seen = output.min(self.demand.output_cap.unwrap_or(MOST_GUESSED) as u64);
        let (usage, _) = self.guess();
        let usage = if whole { Usage { output: self.output_seen, ..usage } } else { usage };
        (usage, self.cost(Some(usage)))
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

    fn settle(&self, answer: Option<Answer>, ending: Ending) -> Option<Comeback> {
        self.act(
            |pool, now| pool.finish(self.call, answer, ending, now),
            |state, findings, now| {
                state.in_flight -= 1;
                if matches!(ending, Ending::Used(usage) if usage.cache_read > 0 || usage.cache_write > 0) {
                    self.home
                        .0
                        .iter()
                        .for_each(|key| state.books.settle_in(*key, Home { cached: true, ..self.home.1 }, now));
                }
                self.settle_budgets(state, ending, findings, now);
                let levels = state.books.pool(self.pool).into_iter().flat_map(|pool| pool.levels(self.account, now));
                let low = levels.filter(|(limit, left)| limit.period == Period::Day && *left < LOW * limit.amount);
                findings.extend(low.map(|(limit, left)| Finding::QuotaLow(limit, left.max(0.0))));
                let held = state.saturated.get(&self.pool).map(|(since, until)| until.min(&now).since(*since));
                findings.extend(held.filter(|_| state.due.contains_key(&self.pool)).map(Finding::Saturated));
            },
        )
    }

    fn settle_budgets(&self, state: &mut State, ending: Ending, findings: &mut Vec<Finding>, now: Time) {
        if self.budgets.is_empty() {
            return;
        }
        let guess = (ending == Ending::Unknown).then(|| Amount::of(&self.guess_in(&state.books), self.price.as_ref()));
        let cost = |likely: Amount| match ending {
            Ending::Used(usage) => Some(Amount::of(&usage, self.price.as_ref())),
            Ending::Unknown => guess.map(|guess| if guess.exceeds(likely) { guess } else { likely }),
            Ending::Rejected | Ending::NotSent => None,
        };
        state.books.settle(self.call, cost, self.near_limit, now);
        for (index, budget) in self.budgets.iter().enumerate() {
            state.wake_budget_waiter(&budget.spender);
            let spent = state.books.spend().tally(&budget.spender).spent;
            findings.extend(spent.exceeds(budget.limit.times(1.0 - LOW)).then_some(Finding::BudgetLow(index, spent)));
        }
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
                Finding::BudgetLow(index, spent) => Event::BudgetLow { budget: &self.budgets[index], spent },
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
