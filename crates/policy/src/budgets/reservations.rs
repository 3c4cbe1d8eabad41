//! Budget reserved for whole tasks. The replica that opens a reservation owns it, and reports what is left of it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{BudgetLedger, Spender, TaskReservation};
use crate::sharing::{Incoming, Outgoing};
use crate::{Amount, Replica, Time};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ReservedAmount {
    spenders: Vec<Spender>,
    left: TaskReservation,
    #[serde(rename = "lapses")]
    expires: Time,
    #[serde(rename = "begun")]
    has_charged_call: bool,
    #[serde(default)]
    pub owner: Replica,
}

impl ReservedAmount {
    pub fn left_in(&self, spender: &Spender) -> Option<Amount> {
        self.spenders.contains(spender).then_some(self.left.amount)
    }
}

impl BudgetLedger {
    pub fn has_reservation(&self, task: u64) -> bool {
        self.reservations.contains_key(&task)
    }

    /// Replaces a task's reservation, and returns the one before.
    pub(super) fn set_reservation(&mut self, task: u64, new: Option<ReservedAmount>) -> Option<ReservedAmount> {
        let (old, me) = (self.reservations.remove(&task), self.me);
        if let Some(old) = old.as_ref().filter(|old| old.owner == me) {
            self.update_all(&old.spenders, |balance| balance.reserved = balance.reserved.minus(old.left.amount));
        }
        if let Some(new) = new.as_ref().filter(|new| new.owner == me) {
            self.update_all(&new.spenders, |balance| balance.reserved = balance.reserved.plus(new.left.amount));
        }
        self.reservations.extend(new.map(|new| (task, new)));
        old
    }

    /// Opens a reservation, unless the task has one.
    pub(super) fn reserve(&mut self, task: u64, spenders: &[Spender], left: TaskReservation, now: Time) {
        if !self.has_reservation(task) {
            let (spenders, expires, owner) = (spenders.to_vec(), now + left.idle, self.me);
            self.set_reservation(
                task,
                Some(ReservedAmount { spenders, left, expires, has_charged_call: false, owner }),
            );
        }
    }

    pub(super) fn note_reservation_used(&mut self, task: u64) {
        self.changes.reservations.extend(self.has_reservation(task).then_some(task));
    }

    /// Returns whether the task had a reservation.
    pub fn release(&mut self, task: u64) -> bool {
        self.note_reservation_used(task);
        self.set_reservation(task, None).is_some()
    }

    pub(super) fn deduct_from_reservation(&mut self, task: u64, cost: Option<Amount>, at: Time) {
        let Some(mut reservation) = self.reservations.get(&task).cloned() else { return };
        reservation.left.amount = reservation.left.amount.minus(cost.unwrap_or_default());
        reservation.left.calls = reservation.left.calls.map(|calls| calls - f64::from(cost.is_some()));
        reservation.expires = at + reservation.left.idle;
        reservation.has_charged_call |= cost.is_some();
        let is_finished = !reservation.has_charged_call
            || reservation.left.calls.map_or(reservation.left.amount.tokens <= 0.0, |calls| calls < 0.5);
        self.note_reservation_used(task);
        self.set_reservation(task, (!is_finished).then_some(reservation));
    }

    pub(super) fn expire_reservations(&mut self, now: Time) {
        let running: BTreeSet<u64> = self.holds.values().map(|(hold, _)| hold.task).collect();
        let expired = self.reservations.iter().filter(|(_, reservation)| reservation.expires <= now);
        for task in expired.map(|(task, _)| *task).filter(|task| !running.contains(task)).collect::<Vec<_>>() {
            if self.set_reservation(task, None).is_some_and(|expired| expired.owner == self.me) {
                self.changes.reservations.push(task);
            }
        }
    }

    pub(crate) fn report_reservation(&self, task: u64, outgoing: &mut Outgoing) {
        let reservation = self.reservations.get(&task);
        if let Some(ReservedAmount { owner, left, .. }) = reservation {
            let is_running = self.holds.values().any(|(hold, _)| hold.task == task);
            outgoing.describe_reservation(*owner == self.me, is_running.into());
            outgoing.keep_for(left.idle);
        }
        outgoing.publish_if_changed(|| reservation);
    }

    pub(crate) fn absorb_reservation(&mut self, task: u64, incoming: &Incoming) {
        if let Some(later) = incoming.value() {
            self.set_reservation(task, later);
        }
        let Some(reservation) = self.reservations.get_mut(&task) else { return };
        if incoming.gauges.count("running") > 0 {
            reservation.expires = incoming.now + reservation.left.idle;
        }
        if reservation.owner != self.me && incoming.gauges.count("owners") == 0 {
            let taken_over = ReservedAmount { owner: self.me, ..reservation.clone() };
            self.set_reservation(task, Some(taken_over));
            self.changes.reservations.push(task);
        }
    }
}
