//! Budget holds for work that uses no pool: pass-through requests and jobs.

use std::sync::Arc;

use tidegate_policy::{Amount, Budget, BudgetError, BudgetRequest, CallId, Job, QueuePosition, Spender, Time};

use super::admission::CONFIRMATION_TIMEOUT;
use super::budget_queue::Waiter;
use super::{AdmissionError, Limiter, PendingConfirmation, State};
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
        let low = self.limiter.change(|state, now| state.settle_budgets(self.call, &self.budgets, cost, true, now));
        self.limiter.report_low_budgets(&self.budgets, low);
    }
}

impl Drop for BudgetHold {
    fn drop(&mut self) {
        self.settle(None);
    }
}

impl State {
    /// Settles a call's hold. For each budget that is running low, returns its index in `budgets` and the amount spent.
    pub(super) fn settle_budgets(
        &mut self,
        call: CallId,
        budgets: &[Budget],
        cost: Option<Amount>,
        is_urgent: bool,
        now: Time,
    ) -> Vec<(usize, Amount)> {
        self.limiter_state.settle(call, cost, is_urgent, now);
        let spent = budgets.iter().map(|budget| {
            self.wake_budget_waiter(&budget.spender);
            self.limiter_state.spend().tally(&budget.spender).spent
        });
        spent
            .enumerate()
            .filter(|(index, spent)| spent.exceeds(budgets[*index].limit.times(1.0 - LOW_FRACTION)))
            .collect()
    }
}

impl Limiter {
    pub(super) fn report_low_budgets(&self, budgets: &[Budget], low: Vec<(usize, Amount)>) {
        for (index, spent) in low {
            self.observer.observe(&Event::BudgetLow { budget: &budgets[index], spent });
        }
    }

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
            self.wait_for_budgets(&mut claim, &|| None, &waiter).await?;
            let hold = BudgetHold { limiter: self.clone(), call: waiter.call, budgets: claim.budgets.clone() };
            let held = self.change(|state, now| {
                state.limiter_state.hold(hold.call, &claim, now)?;
                let has_peers = state.health.replicas > 1 && state.health.store_reachable;
                Ok::<_, BudgetError>(has_peers.then(|| {
                    let (reply, confirmation) = tokio::sync::oneshot::channel();
                    state.pending_confirmations.push(PendingConfirmation {
                        pool_and_circuit: None,
                        call: hold.call,
                        claim: Some(claim.clone()),
                        reply,
                    });
                    confirmation
                }))
            });
            self.wake_replicator.notify_one();
            let is_confirmed = match held {
                Ok(Some(confirmation)) => {
                    tokio::time::timeout(CONFIRMATION_TIMEOUT, confirmation).await == Ok(Ok(true))
                }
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
        match self.with_state(|limiter_state, now| limiter_state.check(claim, now)) {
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
        let low = self.change(|state, now| {
            let held = state.limiter_state.hold(call, &unlimited, now);
            held.map(|()| state.settle_budgets(call, &claim.budgets, Some(cost), true, now))
        });
        self.report_low_budgets(&claim.budgets, low.unwrap_or_default());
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
            state.limiter_state.record_job(key, job, now);
            Some(key)
        })
    }

    /// Updates a job, and returns its charge before the update. Returns `None` if the job is unknown or over.
    pub fn update_job(&self, key: u64, update: impl FnOnce(&Job, Time) -> Job) -> Option<Amount> {
        self.change(|state, now| {
            let old = state.limiter_state.spend().job(key).filter(|job| !job.is_over)?;
            let (charged, new) = (old.charged, update(old, now));
            if new != *old {
                new.spenders.iter().for_each(|spender: &Spender| state.wake_budget_waiter(spender));
                state.limiter_state.record_job(key, new, now);
            }
            Some(charged)
        })
    }
}
