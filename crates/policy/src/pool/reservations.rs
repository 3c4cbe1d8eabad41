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
    #[serde(rename = "counted")]
    declares_calls: bool,
    #[serde(rename = "made")]
    created: Time,
    in_flight: u32,
    #[serde(rename = "lapses")]
    expires: Time,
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
    fn not_prepaid(&self, extra: &Charges, limit: &Limit, capacity: f64) -> f64 {
        let over = self.used[limit.resource] - self.prepaid(limit, capacity);
        (over + extra[limit.resource]).max(0.0) - over.max(0.0)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Reservations {
    by_task: BTreeMap<(u64, Account), Reservation>,
    pub shadow: ScratchMeters,
    /// No reservation expires before this time.
    #[serde(rename = "first_lapse")]
    first_expiry: Time,
}

/// A task's need in each resource. Undeclared amounts are extrapolated from its `first` call.
pub(super) fn task_charges(need: &Need, first: &Charges) -> Charges {
    let total_tokens = (first[Resource::InputTokens] + first[Resource::OutputTokens]).max(1.0);
    Charges::from_fn(|resource| {
        let declared = match (resource, need.tokens) {
            (Resource::Requests, _) | (_, None) => need.calls.unwrap_or(1.0) * first[resource],
            (Resource::Tokens, Some(tokens)) => tokens,
            (_, Some(tokens)) => tokens * first[resource] / total_tokens,
        };
        declared.max(first[resource])
    })
}

impl Reservations {
    pub fn is_empty(&self) -> bool {
        self.by_task.is_empty()
    }

    pub fn first_expiry(&self) -> Option<Time> {
        (!self.is_empty()).then_some(self.first_expiry)
    }

    /// If the task holds a reservation: whether its next call is still prepaid.
    pub fn is_prepaid(&self, task: u64, account: Account) -> Option<bool> {
        let reservation = self.by_task.get(&(task, account))?;
        let is_prepaid = |(limit, meter): (Limit, &Meter)| {
            reservation.need[limit.resource] <= meter.capacity() || reservation.unused(&limit, meter.capacity()) > 0.0
        };
        let overrun = reservation.used[Resource::Tokens] > 1.5 * reservation.need[Resource::Tokens];
        Some(!overrun && self.shadow.for_account(account).all(is_prepaid))
    }

    /// Clears the in-flight counts, since leases do not survive a restart.
    pub fn restart(&mut self) {
        self.by_task.values_mut().for_each(|reservation| reservation.in_flight = 0);
    }

    pub fn sync<'a>(&mut self, account: Account, actual: impl Iterator<Item = (Limit, &'a Meter)>, now: Time) {
        self.shadow.sync(account, actual, |limit, meter| {
            let sharing = self.by_task.iter().filter(|((_, holder), _)| *holder == account || limit.is_configured());
            let mut copy = meter.clone();
            copy.take(sharing.map(|(_, reservation)| reservation.unused(limit, meter.capacity())).sum(), now);
            copy
        });
    }

    pub fn open(&mut self, task: u64, account: Account, need: &Need, first: &Charges, now: Time) {
        let (declares_calls, idle, expires) = (need.calls.is_some(), need.idle, now + need.idle);
        let (need, used) = (task_charges(need, first), Charges::default());
        let reservation = Reservation { need, used, declares_calls, created: now, in_flight: 0, expires, idle };
        self.shadow.take(account, |limit, capacity| reservation.prepaid(limit, capacity), now);
        self.first_expiry = if self.is_empty() { expires } else { self.first_expiry.min(expires) };
        self.by_task.insert((task, account), reservation);
    }

    /// Charges a call that is being sent. Returns whether it used its task's reservation.
    pub fn take(&mut self, task: u64, account: Account, charges: &Charges, now: Time) -> bool {
        let Some(reservation) = self.by_task.get_mut(&(task, account)) else {
            self.shadow.take(account, |limit, _| charges[limit.resource], now);
            return false;
        };
        self.shadow.take(account, |limit, capacity| reservation.not_prepaid(charges, limit, capacity), now);
        (reservation.used, reservation.in_flight) = (reservation.used.plus(charges), reservation.in_flight + 1);
        true
    }

    /// Settles a call that was sent at `charged_at`. One that `failed` does not count as one of its task's calls.
    pub fn settle(
        &mut self,
        reserved_task: Option<u64>,
        account: Account,
        extra: &Charges,
        failed: bool,
        charged_at: Time,
        now: Time,
    ) {
        let Some((task, reservation)) =
            reserved_task.and_then(|task| Some((task, self.by_task.get_mut(&(task, account))?)))
        else {
            return self.shadow.correct(account, |limit, _| extra[limit.resource], charged_at, now);
        };
        let mut extra = *extra;
        if failed {
            extra[Resource::Requests] = -1.0;
        }
        self.shadow.correct(
            account,
            |limit, capacity| reservation.not_prepaid(&extra, limit, capacity),
            charged_at,
            now,
        );
        (reservation.used, reservation.in_flight, reservation.expires) =
            (reservation.used.plus(&extra), reservation.in_flight.saturating_sub(1), now + reservation.idle);
        let last = if reservation.declares_calls { Resource::Requests } else { Resource::Tokens };
        let never_began = reservation.used[Resource::Requests] < 0.5;
        if reservation.in_flight == 0 && (never_began || reservation.used[last] >= reservation.need[last]) {
            self.close((task, account), now);
        }
    }

    /// Ends a reservation and refunds the unused part.
    fn close(&mut self, key: (u64, Account), now: Time) {
        if let Some(reservation) = self.by_task.remove(&key) {
            self.shadow.correct(
                key.1,
                |limit, capacity| -reservation.unused(limit, capacity),
                reservation.created,
                now,
            );
        }
        if self.by_task.is_empty() {
            self.shadow = ScratchMeters::default();
        }
    }

    fn close_where(&mut self, ended: impl Fn(u64, &Reservation) -> bool, now: Time) -> bool {
        let keys: Vec<_> =
            self.by_task.iter().filter(|(key, reservation)| ended(key.0, reservation)).map(|(key, _)| *key).collect();
        keys.iter().for_each(|key| self.close(*key, now));
        !keys.is_empty()
    }

    pub fn release(&mut self, task: u64, now: Time) -> bool {
        self.close_where(|id, _| id == task, now)
    }

    pub fn expire(&mut self, now: Time) {
        if self.first_expiry().is_some_and(|first| first <= now) {
            self.close_where(|_, reservation| reservation.in_flight == 0 && reservation.expires <= now, now);
            let expires = |reservation: &Reservation| {
                if reservation.in_flight > 0 { now + reservation.idle } else { reservation.expires }
            };
            self.first_expiry = self.by_task.values().map(expires).min().unwrap_or(now);
        }
    }
}
