//! Reads the budgets from the snapshot and the log of format 1.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{BudgetLedger, Hold, Job, ReservedAmount, Spender, TaskReservation};
use crate::{Amount, CallId, Time};

#[derive(Deserialize)]
struct Tally {
    spent: Amount,
}

#[derive(Default, Deserialize)]
pub(crate) struct LedgerSnapshot {
    tallies: BTreeMap<Spender, (Tally, IgnoredAny)>,
    /// Calls of dead replicas, whose presumed cost is in the tallies.
    presumed: BTreeMap<CallId, Hold>,
    holds: BTreeMap<CallId, (Hold, u64)>,
    promises: BTreeMap<u64, ReservedAmount>,
    #[serde(default)]
    jobs: BTreeMap<u64, Job>,
}

#[derive(Deserialize)]
pub(crate) enum LoggedSpend {
    Held(CallId, Hold, Option<TaskReservation>),
    Settled(CallId, Hold, Option<Amount>, IgnoredAny),
    Released([u64; 1]),
    Job(u64, Job),
}

impl BudgetLedger {
    pub(crate) fn import(&mut self, snapshot: LedgerSnapshot, at: Time) {
        for (spender, (Tally { spent }, _)) in snapshot.tallies {
            self.open_balance(&spender).spent = spent;
        }
        for (call, hold) in snapshot.presumed {
            self.update_all(&hold.spenders, |balance| balance.spent = balance.spent.minus(hold.cost_if_replica_dies));
            self.insert_hold(call, Hold { task: 0, ..hold }, None, at);
        }
        snapshot.holds.into_iter().for_each(|(call, (hold, _))| self.insert_hold(call, hold, None, at));
        for (task, mut reservation) in snapshot.promises {
            reservation.owner = self.me;
            self.set_reservation(task, Some(reservation));
        }
        snapshot.jobs.iter().for_each(|(key, job)| _ = self.merge_job(*key, job, at));
    }

    pub(crate) fn replay(&mut self, change: LoggedSpend, at: Time) {
        match change {
            LoggedSpend::Held(call, hold, reservation) => self.insert_hold(call, hold, reservation, at),
            LoggedSpend::Settled(call, hold, cost, _) => {
                self.insert_hold(call, hold, None, at);
                self.settle(call, cost, at);
            }
            LoggedSpend::Released([task]) => drop(self.release(task)),
            LoggedSpend::Job(key, job) => self.record_job(key, &job, at),
        }
    }

    /// Charges the calls that were in flight at their presumed cost, and marks everything as changed.
    pub(crate) fn finish_import(&mut self, at: Time) {
        while let Some((call, (hold, _))) = self.holds.first_key_value() {
            self.settle(*call, Some(hold.cost_if_replica_dies), at);
        }
        self.balances.values_mut().for_each(|balance| balance.carry_over());
        self.job_charges.clear();
        self.changes.balances = self.balances.keys().cloned().collect();
        self.changes.reservations = self.reservations.keys().copied().collect();
        self.changes.jobs = self.jobs.keys().copied().collect();
    }
}
