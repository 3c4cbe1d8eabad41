//! Budget holds for work that uses no pool: pass-through requests and jobs.

use std::sync::Arc;

use tidegate_policy::{Amount, Budget, BudgetError, BudgetRequest, CallId, Job, QueuePosition, Time};

use super::budget_queue::Waiter;
use super::store_waits::TentativeAdmission;
use super::{AdmissionError, Limiter, State};
use crate::caller::Caller;
use crate::{Event, Observer};

/// A daily quota or a budget is low when less than this fraction is left.
pub(super) const LOW_FRACTION: f64 = 0.1;

/// An amount held against budgets. Dropping the hold releases the amount.
pub(crate) struct BudgetHold {
    limiter: Arc<Limiter>,
    pub call: CallId,
    pub budgets: Vec<Budget>,
}

impl BudgetHold {
    pub fn settle(&self, cost: Option<Amount>) {
        let events = self.limiter.change(|state, now| state.settle_budgets(self.call, &self.budgets, cost, true, now));
        self.limiter.report(&events);
    }
}

impl Drop for BudgetHold {
    fn drop(&mut self) {
        self.settle(None);
    }
}

impl State {
    /// Settles a call's hold, and returns an event for each budget that is running low.
    pub(super) fn settle_budgets<'a>(
        &mut self,
        call: CallId,
        budgets: &'a [Budget],
        cost: Option<Amount>,
        is_urgent: bool,
        now: Time,
    ) -> Vec<Event<'a>> {
        self.limiter_state.settle(call, cost, is_urgent, now);
        let mut events = Vec::new();
        for budget in budgets {
            self.wake_budget_waiter(&budget.spender);
            let spent = self.limiter_state.spend().balance(&budget.spender).spent;
            if spent.exceeds(budget.limit.times(1.0 - LOW_FRACTION)) {
                events.push(Event::BudgetLow { budget, spent });
            }
        }
        events
    }
}

impl Limiter {
    pub async fn hold_budgets(
        self: &Arc<Self>,
        mut claim: BudgetRequest,
        caller: &Caller,
        observers: &dyn Observer,
    ) -> Result<BudgetHold, AdmissionError> {
        let order = QueuePosition::new(caller.profile.priority, caller.agent_hash, self.now());
        let deadline = self.now() + caller.allowance.max_wait();
        while !claim.budgets.is_empty() {
            let waiter = Waiter { call: self.new_call(), order, deadline, observers, body_bytes: 0 };
            self.catch_up(None, Some(&claim), deadline).await?;
            self.wait_for_budgets(&mut claim, &|| None, &waiter).await?;
            let hold = BudgetHold { limiter: self.clone(), call: waiter.call, budgets: claim.budgets.clone() };
            let held = self.change(|state, now| {
                state.limiter_state.hold(hold.call, &claim, now)?;
                let rows = state.limiter_state.use_leases(hold.call, None, Some(&claim), now);
                let claim = Some(claim.clone());
                let admission = || Some(TentativeAdmission { call: hold.call, pool: None, probed: None, claim });
                Ok::<_, BudgetError>(state.wait_for_rows(rows, admission, now))
            });
            let is_confirmed = match held {
                Ok(Some(confirmation)) => self.await_renewal(confirmation, deadline).await?,
                held => held.is_ok(),
            };
            if is_confirmed {
                return Ok(hold);
            }
        }
        Ok(BudgetHold { limiter: self.clone(), call: self.new_call(), budgets: Vec::new() })
    }

    /// Fails if one of the budgets is used up. Holds nothing.
    pub fn check_budgets(&self, claim: &BudgetRequest) -> Result<(), AdmissionError> {
        let checked = self.with_state(|limiter_state, now| {
            // This cannot wait for the rows, but keeps them up to date for the next check.
            limiter_state.rows_to_fetch(None, Some(claim), now, now);
            limiter_state.check(claim, now)
        });
        match checked {
            Err(BudgetError::Spent { budget, left, need }) => Err(AdmissionError::OverBudget { budget, left, need }),
            _ => Ok(()),
        }
    }

    /// Charges a cost that was already incurred, even if it exceeds the budgets.
    pub fn charge_budgets(&self, claim: &BudgetRequest, cost: Amount) {
        let (call, mut unlimited) = (self.new_call(), claim.clone());
        for budget in &mut unlimited.budgets {
            budget.limit = Amount { tokens: f64::INFINITY, usd: f64::INFINITY };
        }
        let events = self.change(|state, now| {
            let held = state.limiter_state.hold(call, &unlimited, now);
            held.map(|()| state.settle_budgets(call, &claim.budgets, Some(cost), true, now))
        });
        self.report(&events.unwrap_or_default());
    }

    /// Turns `call`'s hold into a job. Returns the job's key, which is the first unused number at or above `key`.
    /// Returns `None` if there are `max_jobs` jobs already.
    pub fn open_job(&self, call: CallId, key: u64, job: Job, max_jobs: usize) -> Option<u64> {
        self.change(|state, now| {
            let spend = state.limiter_state.spend();
            let key = (key..=u64::MAX).find(|key| spend.job(*key).is_none())?;
            if spend.jobs().len() >= max_jobs {
                return None;
            }
            state.limiter_state.settle(call, Some(Amount::default()), true, now);
            state.limiter_state.record_job(key, &job, now);
            Some(key)
        })
    }

    /// Updates a job, and returns its charge before the update. Returns `None` if the job is unknown or over.
    pub fn update_job(&self, key: u64, update: impl FnOnce(&Job, Time) -> Job) -> Option<Amount> {
        self.change(|state, now| {
            let old = state.limiter_state.spend().job(key).filter(|job| !job.is_over)?;
            let (charged, new) = (old.charged, update(old, now));
            if new != *old {
                new.spenders.iter().for_each(|spender| state.wake_budget_waiter(spender));
                state.limiter_state.record_job(key, &new, now);
            }
            Some(charged)
        })
    }
}
