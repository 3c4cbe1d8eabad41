//! The budget methods of `LimiterState`.

use super::LimiterState;
use crate::sharing::Urgency;
use crate::{Amount, BudgetError, BudgetLedger, BudgetRequest, CallId, Job, RowId, Spender, Time};

impl LimiterState {
    pub fn spend(&self) -> &BudgetLedger {
        &self.spend
    }

    /// Runs `action` on the ledger, and marks the rows that it changed.
    pub(super) fn with_ledger<T>(
        &mut self,
        urgency: Urgency,
        now: Time,
        action: impl FnOnce(&mut BudgetLedger) -> T,
    ) -> T {
        let result = action(&mut self.spend);
        let changes = std::mem::take(&mut self.spend.changes);
        let Some(links) = &mut self.links else {
            self.spend.discard_job_charges();
            return result;
        };
        for spender in changes.balances {
            let is_urgent = self.spend.balance(&spender).peers.waiting > 0 || !changes.reservations.is_empty();
            links.touch(&RowId::Balance(spender), urgency.max(Urgency::now_if(is_urgent)), now);
        }
        for task in changes.reservations {
            links.touch(&RowId::BudgetReservation(task), Urgency::Now, now);
            links.set(&RowId::BudgetReservation(task), now);
        }
        changes.jobs.into_iter().for_each(|key| links.renew_by(&RowId::Job(key), now));
        result
    }

    pub fn check(&mut self, request: &BudgetRequest, now: Time) -> Result<(), BudgetError> {
        self.with_ledger(Urgency::Soon, now, |ledger| ledger.check(request, now))
    }

    pub fn hold(&mut self, call: CallId, request: &BudgetRequest, now: Time) -> Result<(), BudgetError> {
        self.with_ledger(Urgency::Soon, now, |ledger| ledger.hold(call, request, now))
    }

    /// Settles a call's budget hold. `cost` is `None` if the provider rejected the call.
    pub fn settle(&mut self, call: CallId, cost: Option<Amount>, urgent: bool, now: Time) {
        self.with_ledger(Urgency::now_if(urgent), now, |ledger| ledger.settle(call, cost, now));
    }

    pub fn record_job(&mut self, key: u64, job: &Job, now: Time) {
        self.with_ledger(Urgency::Now, now, |ledger| ledger.record_job(key, job, now));
    }

    /// Tells the other replicas that a call waits for a budget, so that they give up their leases and report at once.
    pub fn note_budget_waiter(&mut self, spender: &Spender, now: Time) {
        if self.shared_links().is_some() {
            let is_first = self.spend.note_waiting(spender, now);
            self.touch(&RowId::Balance(spender.clone()), Urgency::now_if(is_first), now);
        }
    }
}
