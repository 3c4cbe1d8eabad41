//! Who waits, and whose turn it is.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Account, CallId, Order, Request};
use crate::metering::Charges;
use crate::{Priority, Time};

/// How many calls in a row may go ahead of each class before it is owed a turn.
const PATIENCE: [u32; 3] = [u32::MAX, 4, 9];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Waiter {
    pub request: Request,
    pub joined: Time,
    charges: Charges,
}

/// The waiters of one account, by class.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Line {
    classes: [BTreeSet<(Time, CallId)>; 3],
    totals: [Charges; 3],
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Queue {
    waiters: BTreeMap<CallId, Waiter>,
    lines: BTreeMap<Account, Line>,
    waiting: [usize; 3],
    passed_over: [u32; 3],
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn get(&self, call: CallId) -> Option<&Waiter> {
        self.waiters.get(&call)
    }

    pub fn push(&mut self, request: Request, charges: Charges, now: Time) {
        let (line, class) = (self.lines.entry(request.account).or_default(), request.order.priority as usize);
        line.classes[class].insert((request.order.since, request.call));
        line.totals[class] = line.totals[class].plus(&charges);
        self.waiting[class] += 1;
        self.waiters.insert(request.call, Waiter { request, joined: now, charges });
    }

    pub fn remove(&mut self, call: CallId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&call)?;
        let Request { account, order, .. } = waiter.request;
        let (line, class) = (self.lines.get_mut(&account)?, order.priority as usize);
        line.classes[class].remove(&(order.since, call));
        line.totals[class] = line.totals[class].minus(&waiter.charges);
        self.waiting[class] -= 1;
        if line.classes.iter().all(BTreeSet::is_empty) {
            self.lines.remove(&account);
        }
        Some(waiter)
    }

    /// Notes that a call of class `served` has gone ahead of those who still wait.
    pub fn note_turn(&mut self, served: Priority) {
        for (class, passed_over) in self.passed_over.iter_mut().enumerate() {
            let waits_on = class != served as usize && self.waiting[class] > 0;
            *passed_over = if waits_on { passed_over.saturating_add(1) } else { 0 };
        }
    }

    /// Lower goes first.
    fn rank(&self, order: Order) -> (bool, Priority, Time) {
        let class = order.priority as usize;
        (self.passed_over[class] < PATIENCE[class], order.priority, order.since)
    }

    /// The next call of each account, in the order in which they should go.
    pub fn heads(&self) -> Vec<Request> {
        let head = |line: &Line| {
            let firsts = line.classes.iter().filter_map(|class| Some(self.waiters[&class.first()?.1].request));
            firsts.min_by_key(|request| self.rank(request.order))
        };
        let mut heads: Vec<Request> = self.lines.values().filter_map(head).collect();
        heads.sort_by_key(|request| (self.rank(request.order), request.call));
        heads
    }

    pub fn of(&self, account: Account) -> impl Iterator<Item = &Waiter> {
        let classes = self.lines.get(&account).into_iter().flat_map(|line| &line.classes);
        classes.flatten().map(|(_, call)| &self.waiters[call])
    }

    /// What waits in the class of `request` or a better one: for its own account, and for all accounts.
    pub fn ahead_of(&self, request: &Request) -> (Charges, Charges) {
        let total = |line: &Line| {
            let better = &line.totals[..=request.order.priority as usize];
            better.iter().fold(Charges::default(), |sum, class| sum.plus(class))
        };
        let own = self.lines.get(&request.account).map(total).unwrap_or_default();
        (own, self.lines.values().fold(Charges::default(), |sum, line| sum.plus(&total(line))))
    }
}
