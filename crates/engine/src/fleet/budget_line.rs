//! Calls that wait for others to give back what they hold of a budget. They go by class, and agents take turns.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_policy::{CallId, Claim, Priority, Request, Shortfall, Spender};
use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::{Fleet, State, Ticket, Turned};
use crate::Event;
use crate::spending::spender_text;

/// Seconds after which a waiter looks again by itself. A promise lapses without a word.
const RECHECK: f64 = 1.0;

/// Lower goes first. The number is the round in which the call's agent has this turn.
type Rank = (Priority, u64, CallId);

#[derive(Default)]
pub(super) struct BudgetLine {
    waiters: BTreeMap<Rank, Arc<Notify>>,
    next_round: HashMap<u64, u64>,
}

impl BudgetLine {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn wake_first(&self) {
        self.waiters.values().take(1).for_each(|waiter| waiter.notify_one());
    }

    fn has_one_before(&self, rank: Rank) -> bool {
        self.waiters.keys().next().is_some_and(|first| *first < rank)
    }

    fn join(&mut self, request: &Request) -> (Rank, Arc<Notify>) {
        let class = request.order.priority;
        let current = self.waiters.keys().find(|(other, ..)| *other == class).map_or(0, |(_, round, _)| *round);
        let next = self.next_round.entry(request.order.agent).or_default();
        let rank = (class, current.max(*next), request.call);
        *next = rank.1 + 1;
        (rank, self.waiters.entry(rank).or_default().clone())
    }
}

/// A place in a line. Giving it up passes the word on.
struct Place<'a> {
    fleet: &'a Fleet,
    spender: Spender,
    rank: Rank,
    turn: Arc<Notify>,
}

impl Drop for Place<'_> {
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
    fn line_to_join(&self, claim: &Claim, request: &Request, place: Option<&Place>) -> Option<Spender> {
        let behind = |spender: &&Spender| {
            let own = place.filter(|place| place.spender == **spender).map(|place| place.rank);
            let rank = own.unwrap_or((request.order.priority, u64::MAX, request.call));
            self.budget_waits.get(spender).is_some_and(|line| line.has_one_before(rank))
        };
        let mut spenders =
            place.map(|place| &place.spender).into_iter().chain(claim.budgets.iter().map(|budget| &budget.spender));
        spenders.find(behind).filter(|_| !self.books.spend().has_promised(claim.task)).cloned()
    }
}

impl Fleet {
    pub(super) async fn wait_for_budgets(&self, claim: &Claim, ticket: &Ticket<'_>) -> Result<(), Turned> {
        let (request, mut place) = (&ticket.request, None::<Place>);
        loop {
            let blocking =
                self.change(|state, now| match state.check_open().map(|()| state.books.check(claim, now))? {
                    Ok(()) => Ok(state.line_to_join(claim, request, place.as_ref())),
                    Err(Shortfall::Held { spender }) => Ok(Some(spender)),
                    Err(Shortfall::Spent { budget, left, need }) => Err(Turned::OverBudget { budget, left, need }),
                });
            let Some(spender) = blocking? else { return Ok(()) };
            let queued = self.count_queued(ticket.body_bytes);
            if queued.over_cap {
                return Err(Turned::QueueFull { cap: self.max_queue_bytes.load(Relaxed) });
            } else if self.now() >= request.deadline {
                return Err(Turned::BudgetHeld(spender));
            }
            match place.as_ref().filter(|place| place.spender == spender) {
                Some(place) => drop(
                    timeout_at(self.instant(request.deadline.min(self.now() + RECHECK)), place.turn.notified()).await,
                ),
                // It looks once more before sleeping, in case a hold was settled just before it joined.
                None => {
                    let why =
                        &format!("calls in flight hold what is left of the budget for {}", spender_text(&spender));
                    ticket.audience.observe(&Event::Held { why });
                    let (rank, turn) = self.lock().budget_waits.entry(spender.clone()).or_default().join(request);
                    place = Some(Place { fleet: self, spender, rank, turn });
                }
            }
        }
    }
}
