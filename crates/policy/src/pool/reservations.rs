//! Reserves rate limit capacity for whole tasks, so that none is starved halfway through.
//!
//! A task prepays its need, up to one window's capacity, on a shadow copy of each meter. New tasks and calls without a
//! reservation must fit the shadow meter too; the task's later calls need not. Under load the real meter therefore
//! stays above its shadow by the amount reserved. Debiting the real meter instead would waste refill while slow tasks
//! run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::scratch::ScratchMeters;
use super::{Account, Need};
use crate::meter::Meter;
use crate::metering::Charges;
use crate::{Limit, Resource, Time};

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Reservation {
    need: Charges,
    used: Charges,
    /// The task declared its number of calls, so the last call ends the reservation.
    counted: bool,
    made: Time,
    in_flight: u32,
    lapses: Time,
    idle: f64,
}

impl Reservation {
    fn prepaid(&self, limit: &Limit, capacity: f64) -> f64 {
        self.need[limit.resource].min(capacity)
    }

    fn unused(&self, limit: &Limit, capacity: f64) -> f64 {
        (self.prepaid(limit, capacity) - self.used[limit.resource]).max(0.0)
    }

    /// How much of `extra` use is not prepaid.
    fn beyond(&self, extra: &Charges, limit: &Limit, capacity: f64) -> f64 {
        let over = self.used[limit.resource] - self.prepaid(limit, capacity);
        (over + extra[limit.resource]).max(0.0) - over.max(0.0)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Reservations {
    by_task: BTreeMap<(u64, Account), Reservation>,
    pub shadow: ScratchMeters,
    /// No reservation expires before this time.
    first_lapse: Time,
}

/// A task's need in each resource. Undeclared amounts are extrapolated from its `first` call.
pub(super) fn task_charges(need: &Need, first: &Charges) -> Charges {
    let whole = (first[Resource::InputTokens] + first[Resource::OutputTokens]).max(1.0);
    Charges::by(|resource| {
        let declared = match (resource, need.tokens) {
            (Resource::Requests, _) | (_, None) => need.calls.unwrap_or(1.0) * first[resource],
            (Resource::Tokens, Some(tokens)) => tokens,
            (_, Some(tokens)) => tokens * first[resource] / whole,
        };
        declared.max(first[resource])
    })
}

impl Reservations {
    pub fn is_empty(&self) -> bool {
        self.by_task.is_empty()
    }

    pub fn first_lapse(&self) -> Option<Time> {
        (!self.is_empty()).then_some(self.first_lapse)
    }

    /// If the task holds a reservation: whether its next call is still prepaid.
    pub fn is_prepaid(&self, task: u64, account: Account) -> Option<bool> {
        let held = self.by_task.get(&(task, account))?;
        let is_prepaid = |(limit, meter): (Limit, &Meter)| {
            held.need[limit.resource] <= meter.capacity() || held.unused(&limit, meter.capacity()) > 0.0
        };
        let overrun = held.used[Resource::Tokens] > 1.5 * held.need[Resource::Tokens];
        Some(!overrun && self.shadow.of(account).all(is_prepaid))
    }

    /// Clears the in-flight counts, since leases do not survive a restart.
    pub fn restart(&mut self) {
        self.by_task.values_mut().for_each(|held| held.in_flight = 0);
    }

    pub fn follow<'a>(&mut self, account: Account, real: impl Iterator<Item = (Limit, &'a Meter)>, now: Time) {
        self.shadow.follow(account, real, |limit, meter| {
            let sharing = self.by_task.iter().filter(|((_, whose), _)| *whose == account || limit.is_configured());
            let mut copy = meter.clone();
            copy.take(sharing.map(|(_, held)| held.unused(limit, meter.capacity())).sum(), now);
            copy
        });
    }

    pub fn open(&mut self, task: u64, account: Account, need: &Need, first: &Charges, now: Time) {
        let (counted, idle, lapses) = (need.calls.is_some(), need.idle, now + need.idle);
        let (need, used) = (task_charges(need, first), Charges::default());
        let held = Reservation { need, used, counted, made: now, in_flight: 0, lapses, idle };
        self.shadow.take(account, |limit, capacity| held.prepaid(limit, capacity), now);
        self.first_lapse = if self.is_empty() { lapses } else { self.first_lapse.min(lapses) };
        self.by_task.insert((task, account), held);
    }

    /// Charges a call that is being sent. Returns whether it used its task's reservation.
    pub fn take(&mut self, task: u64, account: Account, charges: &Charges, now: Time) -> bool {
        let Some(held) = self.by_task.get_mut(&(task, account)) else {
            self.shadow.take(account, |limit, _| charges[limit.resource], now);
            return false;
        };
        self.shadow.take(account, |limit, capacity| held.beyond(charges, limit, capacity), now);
        (held.used, held.in_flight) = (held.used.plus(charges), held.in_flight + 1);
        true
    }

    /// Settles a call that was sent at `taken`. One that `failed` does not count as one of its task's calls.
    pub fn settle(
        &mut self,
        drew_on: Option<u64>,
        account: Account,
        extra: &Charges,
        failed: bool,
        taken: Time,
        now: Time,
    ) {
        let Some((task, held)) = drew_on.and_then(|task| Some((task, self.by_task.get_mut(&(task, account))?))) else {
            return self.shadow.correct(account, |limit, _| extra[limit.resource], taken, now);
        };
        let mut extra = *extra;
        if failed {
            extra[Resource::Requests] = -1.0;
        }
        self.shadow.correct(account, |limit, capacity| held.beyond(&extra, limit, capacity), taken, now);
        (held.used, held.in_flight, held.lapses) =
            (held.used.plus(&extra), held.in_flight.saturating_sub(1), now + held.idle);
        let last = if held.counted { Resource::Requests } else { Resource::Tokens };
        let never_began = held.used[Resource::Requests] < 0.5;
        if held.in_flight == 0 && (never_began || held.used[last] >= held.need[last]) {
            self.close((task, account), now);
        }
    }

    /// Ends a reservation and refunds the unused part.
    fn close(&mut self, key: (u64, Account), now: Time) {
        if let Some(held) = self.by_task.remove(&key) {
            self.shadow.correct(key.1, |limit, capacity| -held.unused(limit, capacity), held.made, now);
        }
        if self.by_task.is_empty() {
            self.shadow = ScratchMeters::default();
        }
    }

    fn close_where(&mut self, ended: impl Fn(u64, &Reservation) -> bool, now: Time) -> bool {
        let keys: Vec<_> = self.by_task.iter().filter(|(key, held)| ended(key.0, held)).map(|(key, _)| *key).collect();
        keys.iter().for_each(|key| self.close(*key, now));
        !keys.is_empty()
    }

    pub fn release(&mut self, task: u64, now: Time) -> bool {
        self.close_where(|whose, _| whose == task, now)
    }

    pub fn lapse(&mut self, now: Time) {
        if self.first_lapse().is_some_and(|first| first <= now) {
            self.close_where(|_, held| held.in_flight == 0 && held.lapses <= now, now);
            let lapses = |held: &Reservation| if held.in_flight > 0 { now + held.idle } else { held.lapses };
            self.first_lapse = self.by_task.values().map(lapses).min().unwrap_or(now);
        }
    }
}
