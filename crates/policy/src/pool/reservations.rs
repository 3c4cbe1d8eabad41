//! Reserves rate limit capacity for whole tasks, so that none is starved halfway through.
//!
//! Each meter has a shadow copy. A task prepays its need on the shadow, up to the meter's capacity. New tasks and calls
//! without a reservation must fit the shadow too; the task's later calls need not. Under load the real meter therefore
//! keeps the reserved amount free. Prepaying on the real meter would waste its refill while a slow task runs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::derived::DerivedMeters;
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
    /// Seconds without a call after which the reservation expires.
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
    pub shadow: DerivedMeters,
    /// No reservation expires before this time.
    #[serde(rename = "first_lapse")]
    first_expiry: Time,
}

/// A task's need in each resource. Undeclared amounts are extrapolated from its `first_call`.
pub(super) fn task_charges(need: &Need, first_call: &Charges) -> Charges {
    let total_tokens = (first_call[Resource::InputTokens] + first_call[Resource::OutputTokens]).max(1.0);
    Charges::from_fn(|resource| {
        let declared = match (resource, need.tokens) {
            (Resource::Requests, _) | (_, None) => need.calls.unwrap_or(1.0) * first_call[resource],
            (Resource::Tokens, Some(tokens)) => tokens,
            (_, Some(tokens)) => tokens * first_call[resource] / total_tokens,
        };
        declared.max(first_call[resource])
    })
}

impl Reservations {
    pub fn is_empty(&self) -> bool {
        self.by_task.is_empty()
    }

    pub fn first_expiry(&self) -> Option<Time> {
        (!self.is_empty()).then_some(self.first_expiry)
    }

    pub fn has(&self, task: u64, account: Account) -> bool {
        self.by_task.contains_key(&(task, account))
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
            let same_limit = self.by_task.iter().filter(|((_, holder), _)| *holder == account || limit.is_configured());
            let mut copy = meter.clone();
            copy.take(same_limit.map(|(_, reservation)| reservation.unused(limit, meter.capacity())).sum(), now);
            copy
        });
    }

    pub fn open(&mut self, task: u64, account: Account, need: &Need, first_call: &Charges, now: Time) {
        let (declares_calls, idle, expires) = (need.calls.is_some(), need.idle, now + need.idle);
        let (need, used) = (task_charges(need, first_call), Charges::default());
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
        reservation.used = reservation.used.plus(charges);
        reservation.in_flight += 1;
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
        let key = reserved_task.map(|task| (task, account));
        let Some((key, reservation)) = key.and_then(|key| Some((key, self.by_task.get_mut(&key)?))) else {
            return self.shadow.correct(account, |limit, _| extra[limit.resource], charged_at, now);
        };
        let mut extra = *extra;
        if failed {
            extra[Resource::Requests] = -1.0;
        }
        let not_prepaid = |limit: &Limit, capacity| reservation.not_prepaid(&extra, limit, capacity);
        self.shadow.correct(account, not_prepaid, charged_at, now);
        reservation.used = reservation.used.plus(&extra);
        reservation.in_flight = reservation.in_flight.saturating_sub(1);
        reservation.expires = now + reservation.idle;
        let declared = if reservation.declares_calls { Resource::Requests } else { Resource::Tokens };
        let never_began = reservation.used[Resource::Requests] < 0.5;
        if reservation.in_flight == 0 && (never_began || reservation.used[declared] >= reservation.need[declared]) {
            self.close(key, now);
        }
    }

    /// Ends a reservation and refunds the unused part.
    fn close(&mut self, key: (u64, Account), now: Time) {
        if let Some(reservation) = self.by_task.remove(&key) {
            let refund = |limit: &Limit, capacity| -reservation.unused(limit, capacity);
            self.shadow.correct(key.1, refund, reservation.created, now);
        }
        if self.by_task.is_empty() {
            self.shadow = DerivedMeters::default();
        }
    }

    fn close_where(&mut self, has_ended: impl Fn(u64, &Reservation) -> bool, now: Time) -> bool {
        let ended = self.by_task.iter().filter(|((task, _), reservation)| has_ended(*task, reservation));
        let keys: Vec<_> = ended.map(|(key, _)| *key).collect();
        keys.iter().for_each(|key| self.close(*key, now));
        !keys.is_empty()
    }

    pub fn release(&mut self, task: u64, now: Time) -> bool {
        self.close_where(|id, _| id == task, now)
    }

    pub fn expire(&mut self, now: Time) {
        if self.first_expiry().is_some_and(|expiry| expiry <= now) {
            self.close_where(|_, reservation| reservation.in_flight == 0 && reservation.expires <= now, now);
            let expires = |reservation: &Reservation| {
                if reservation.in_flight > 0 { now + reservation.idle } else { reservation.expires }
            };
            self.first_expiry = self.by_task.values().map(expires).min().unwrap_or(now);
        }
    }
}
