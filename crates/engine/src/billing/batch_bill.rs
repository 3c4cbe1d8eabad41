//! Bills a provider's batch whose creator follows it to its end, as `tidegate batch` does.
//!
//! The job is opened under the creator's name for it, before the provider has heard of it. So it is billed once even if
//! the reply that creates it is lost. Nothing polls it: the creator reads the results anyway, and passes them in.

use tidegate_ledger::{Hour, Totals};
use tidegate_policy::{Amount, BudgetRequest, Charge, Class, Demand, Job, Tier, Usage};
use tidegate_wire::ReplySummary;

use super::batch::{charge_for_result, worst_case_of_call};
use super::claim::lift_usd_limits_if_free;
use super::job::{JobKind, MAX_JOBS, job_key};
use super::pass_through::MIN_HOLD;
use super::{Biller, Billing};
use crate::Refusal;
use crate::caller::Caller;
use crate::limiter::AdmissionError;

/// The cost of one job, summed over its results.
pub struct BatchBill {
    biller: Biller,
    total: Charge,
    calls: u64,
    /// What a call is assumed to have used if its usage is not reported.
    guess: Usage,
}

impl Biller {
    pub fn worst_case_in_batch(&self, demand: &Demand) -> Charge {
        worst_case_of_call(self, None, demand)
    }

    /// Holds `max_cost` against the caller's budgets until the job's bill is settled. If that does not happen before
    /// the job expires, the budgets are charged all of it.
    pub async fn open_batch(&self, name: &str, max_cost: Amount, caller: &Caller) -> Result<(), AdmissionError> {
        let (billing, limiter) = (&self.billing, &self.billing.limiter);
        billing.check_price(caller, &self.target, &self.price).map_err(AdmissionError::Refused)?;
        let claim = BudgetRequest {
            budgets: lift_usd_limits_if_free(billing.budgets_of(caller), &self.price),
            task: caller.task_hash,
            min_cost: max_cost.with(MIN_HOLD, f64::max),
            // Nothing is sent until the hold has become a job.
            cost_if_replica_dies: Amount::default(),
            max_cost,
            task_reservation: None,
        };
        let hold = limiter.hold_budgets(claim, caller, &self.observers).await?;
        let job = Job {
            spenders: hold.budgets.iter().map(|budget| budget.spender.clone()).collect(),
            max_cost,
            charged: Amount::default(),
            is_over: false,
            expires: limiter.now() + JobKind::Batch.ttl_secs(),
            details: String::new(),
        };
        let too_many = || AdmissionError::Refused(Refusal::new(Class::Throttled, "too many jobs are open"));
        let key = limiter.open_job(hold.call, job_key(name), job, MAX_JOBS).ok_or_else(too_many)?;
        limiter.save_job(key).await;
        Ok(())
    }
}

impl BatchBill {
    pub(crate) fn new(biller: Biller, guess: Usage) -> BatchBill {
        BatchBill { biller, total: Charge::default(), calls: 0, guess: Usage { tier: Tier::Batch, ..guess } }
    }

    /// The number of answers that have been added.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    pub fn add_answer(&mut self, body: &[u8]) {
        let mut answer = ReplySummary::of(body);
        // As for an ordinary call, the model that was asked for sets the price, if it has one.
        answer.model = answer.model.filter(|_| self.biller.price.is_unknown);
        let charge = charge_for_result(&self.biller, &answer).unwrap_or_else(|| self.biller.guess(self.guess));
        (self.total, self.calls) = (self.total.plus(charge), self.calls + 1);
    }

    /// Adds calls that the provider ran, and whose answers cannot be read.
    pub fn add_lost_answers(&mut self, calls: u64) {
        self.total = (0..calls).fold(self.total, |total, _| total.plus(self.biller.guess(self.guess)));
        self.calls += calls;
    }

    /// Replaces the hold of the job called `name` with its cost, writes that to the usage ledger, and returns it. If
    /// this is repeated after a kill, the budgets and the ledger still count the job once.
    pub async fn settle(self, name: &str) -> Charge {
        let (BatchBill { biller, total, calls, .. }, key) = (self, job_key(name));
        let Billing { limiter, history, .. } = &*biller.billing;
        limiter.update_job(key, |job, now| job.at_total(total.amount(), true, now));
        limiter.save_job(key).await;
        if calls == 0 {
            return total;
        }
        biller.notify_observers(total, &[]);
        if let Some(ledger) = &history.ledger {
            let (names, totals) = (biller.payer.names(&biller.target), Totals { calls, ..Totals::of_call(&total) });
            ledger.record_once(key, Hour::of(limiter.now()), names, totals).await;
            // After an error, the ledger keeps the entry and tries again in the background.
            let _ = ledger.flush().await;
        }
        total
    }
}
