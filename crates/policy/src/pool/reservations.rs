//! Reserves rate limit capacity for whole tasks, so that none is starved halfway through.
//!
//! Each meter has a shadow copy. A task prepays its need on the shadow, up to the meter's capacity. New tasks and calls
//! without a reservation must fit the shadow too; the task's later calls need not. Under load the real meter therefore
//! keeps the reserved amount free. Prepaying on the real meter would waste its refill while a slow task runs.
//!
//! The replica that opens a reservation owns it, and reports its unused part. The others deduct that from their shadows.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::derived::{DerivedMeters, owner};
use super::{Account, Need, Pool, Replica};
use crate::meter::Meter;
use crate::metering::Charges;
use crate::sharing::{Incoming, Outgoing};
use crate::{Counts, Limit, Resource, Time};

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Reservation {
    need: Charges,
    used: Charges,
    /// The task declared its number of calls, so the last call ends the reservation.
    #[serde(rename = "counted")]
    declares_calls: bool,
    #[serde(rename = "made")]
    created: Time,
    #[serde(skip)]
    in_flight: u32,
    #[serde(default)]
    owner: Replica,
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

    /// How much of `extra` use the replica `me` has not prepaid.
    fn not_prepaid(&self, me: Replica, extra: &Charges, limit: &Limit, capacity: f64) -> f64 {
        if self.owner != me {
            return extra[limit.resource];
        }
        let over = self.used[limit.resource] - self.prepaid(limit, capacity);
        (over + extra[limit.resource]).max(0.0) - over.max(0.0)
    }
}

#[derive(Debug, Default, Deserialize)]
pub(super) struct Reservations {
    by_task: BTreeMap<(u64, Account), Reservation>,
    #[serde(skip)]
    pub shadow: DerivedMeters,
    /// No reservation expires before this time.
    #[serde(skip)]
    first_expiry: Time,
    #[serde(skip)]
    me: Replica,
    /// What other replicas' reservations have not used, for each account and (as `None`) for the configured limits.
    #[serde(skip)]
    of_peers: BTreeMap<Option<Account>, Counts>,
    /// The tasks whose reservations this replica has changed.
    #[serde(skip)]
    changed: Vec<u64>,
}

fn gauge_name(limit: &Limit) -> String {
    format!("reserved.{:?}.{:?}", limit.resource, limit.period)
}

fn keys_of(task: u64) -> RangeInclusive<(u64, Account)> {
    (task, Account { credential: 0, model: 0 })..=(task, Account { credential: u64::MAX, model: u64::MAX })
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
    pub fn new(me: Replica) -> Reservations {
        Reservations { me, ..Reservations::default() }
    }

    /// Whether no replica has a reservation.
    pub fn is_empty(&self) -> bool {
        self.by_task.is_empty() && self.of_peers.is_empty()
    }

    pub fn first_expiry(&self) -> Option<Time> {
        (!self.by_task.is_empty()).then_some(self.first_expiry)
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

    pub fn import(&mut self, stored: Reservations) {
        self.changed.extend(stored.by_task.keys().map(|(task, _)| task));
        self.by_task = stored.by_task;
        self.by_task.values_mut().for_each(|reservation| reservation.owner = self.me);
    }

    /// This replica's reservations on an account, or with `None` on all accounts.
    fn own(&self, account: Option<Account>) -> impl Iterator<Item = &Reservation> {
        let own = self.by_task.iter().filter(|(_, reservation)| reservation.owner == self.me);
        own.filter(move |((_, holder), _)| account.is_none_or(|account| account == *holder)).map(|(_, own)| own)
    }

    pub fn sync<'a>(&mut self, account: Account, actual: impl Iterator<Item = (Limit, &'a Meter)>, now: Time) {
        let mut shadow = std::mem::take(&mut self.shadow);
        shadow.sync(account, actual, |limit, meter| {
            let (owner, mut copy) = (owner(limit, account), meter.clone());
            let own: f64 = self.own(owner).map(|reservation| reservation.unused(limit, meter.capacity())).sum();
            copy.take(own + self.of_peers.get(&owner).map_or(0.0, |gauges| gauges.get(&gauge_name(limit))), now);
            copy
        });
        self.shadow = shadow;
    }

    pub fn report<'a>(
        &self,
        account: Option<Account>,
        meters: impl Iterator<Item = (Limit, &'a Meter)>,
        gauges: &mut Counts,
    ) {
        let count = self.own(account).count();
        gauges.add("reserved.tasks", count as f64);
        for (limit, meter) in meters.filter(|_| count > 0) {
            let unused: f64 = self.own(account).map(|reservation| reservation.unused(&limit, meter.capacity())).sum();
            gauges.add(&gauge_name(&limit), unused - gauges.get(&gauge_name(&limit)));
        }
    }

    pub fn absorb(&mut self, account: Option<Account>, gauges: &Counts, now: Time) {
        let has_any = gauges.count("reserved.tasks") > 0;
        let reserved = if has_any { gauges.with_prefix("reserved.") } else { Counts::default() };
        let change = reserved.clone().minus(&self.of_peers.remove(&account).unwrap_or_default());
        self.shadow.of_owner_mut(account).for_each(|(limit, meter)| meter.adjust(change.get(&gauge_name(&limit)), now));
        self.of_peers.extend(has_any.then_some((account, reserved)));
        self.drop_unused_shadows();
    }

    fn drop_unused_shadows(&mut self) {
        if self.is_empty() {
            self.shadow = DerivedMeters::default();
        }
    }

    /// Replaces a task's reservations with another replica's later copy.
    fn adopt(&mut self, task: u64, later: Vec<(Account, Reservation)>, now: Time) {
        let earlier: Vec<_> = self.by_task.extract_if(keys_of(task), |_, _| true).collect();
        let signed = earlier.iter().map(|((_, account), reservation)| (*account, reservation, -1.0));
        for (account, reservation, sign) in signed.chain(later.iter().map(|(account, later)| (*account, later, 1.0))) {
            for (limit, meter) in self.shadow.for_account_mut(account).filter(|_| reservation.owner == self.me) {
                meter.adjust(sign * reservation.unused(&limit, meter.capacity()), now);
            }
        }
        for (account, reservation) in later {
            let in_flight = earlier.iter().find(|(key, _)| key.1 == account).map_or(0, |(_, known)| known.in_flight);
            self.by_task.insert((task, account), Reservation { in_flight, ..reservation });
        }
        self.first_expiry = self.first_expiry.min(now);
        self.drop_unused_shadows();
    }

    fn of_task(&self, task: u64) -> Vec<(Account, Reservation)> {
        self.by_task.range(keys_of(task)).map(|((_, account), reservation)| (*account, reservation.clone())).collect()
    }

    pub fn open(&mut self, task: u64, account: Account, need: &Need, first_call: &Charges, now: Time) {
        let (declares_calls, idle, expires) = (need.calls.is_some(), need.idle, now + need.idle);
        let (need, used) = (task_charges(need, first_call), Charges::default());
        let reservation =
            Reservation { need, used, declares_calls, created: now, in_flight: 0, owner: self.me, expires, idle };
        self.shadow.take(account, |limit, capacity| reservation.prepaid(limit, capacity), now);
        self.first_expiry = if self.by_task.is_empty() { expires } else { self.first_expiry.min(expires) };
        self.by_task.insert((task, account), reservation);
    }

    /// Charges a call that is being sent. Returns whether it used its task's reservation.
    pub fn take(&mut self, task: u64, account: Account, charges: &Charges, now: Time) -> bool {
        let Some(reservation) = self.by_task.get_mut(&(task, account)) else {
            self.shadow.take(account, |limit, _| charges[limit.resource], now);
            return false;
        };
        self.shadow.take(account, |limit, capacity| reservation.not_prepaid(self.me, charges, limit, capacity), now);
        self.changed.push(task);
        reservation.expires = now + reservation.idle;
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
        let not_prepaid = |limit: &Limit, capacity| reservation.not_prepaid(self.me, &extra, limit, capacity);
        self.changed.push(key.0);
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
        if let Some(reservation) = self.by_task.remove(&key).filter(|reservation| reservation.owner == self.me) {
            self.changed.push(key.0);
            let refund = |limit: &Limit, capacity| -reservation.unused(limit, capacity);
            self.shadow.correct(key.1, refund, reservation.created, now);
        }
        self.drop_unused_shadows();
    }

    fn close_where(&mut self, has_ended: impl Fn(u64, &Reservation) -> bool, now: Time) -> bool {
        let ended = self.by_task.iter().filter(|((task, _), reservation)| has_ended(*task, reservation));
        let keys: Vec<_> = ended.map(|(key, _)| *key).collect();
        keys.iter().for_each(|key| self.close(*key, now));
        !keys.is_empty()
    }

    pub fn release(&mut self, task: u64, now: Time) -> bool {
        let had_reservation = self.close_where(|id, _| id == task, now);
        self.changed.extend(had_reservation.then_some(task));
        had_reservation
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

impl Pool {
    pub(crate) fn has_reservations(&self) -> bool {
        !self.reservations.is_empty()
    }

    pub(crate) fn has_reservation_for(&self, task: u64) -> bool {
        self.reservations.by_task.range(keys_of(task)).next().is_some()
    }

    pub(crate) fn take_changed_reservations(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.reservations.changed)
    }

    pub(crate) fn report_reservation(&self, task: u64, outgoing: &mut Outgoing) {
        let reservations = self.reservations.of_task(task);
        for (_, reservation) in &reservations {
            outgoing.describe_reservation(reservation.owner == self.reservations.me, reservation.in_flight);
            outgoing.keep_for(reservation.idle);
        }
        outgoing.publish_if_changed(|| reservations);
    }

    pub(crate) fn absorb_reservation(&mut self, task: u64, incoming: &Incoming) {
        let (me, now) = (self.reservations.me, incoming.now);
        let before = self.reservations.of_task(task);
        let mut reservations = incoming.value().unwrap_or_else(|| before.clone());
        for (_, reservation) in &mut reservations {
            if incoming.gauges.count("running") > 0 {
                reservation.expires = now + reservation.idle;
            }
            if reservation.owner != me && incoming.gauges.count("owners") == 0 {
                reservation.owner = me;
                self.reservations.changed.push(task);
            }
        }
        let own = before.iter().chain(&reservations).filter(|(_, reservation)| reservation.owner == me);
        if incoming.has_value() || !self.reservations.changed.is_empty() {
            own.for_each(|(account, _)| self.touch(*account, true));
        }
        self.reservations.adopt(task, reservations, now);
    }
}
