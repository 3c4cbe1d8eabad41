//! Work that outlives its request: a background response, a batch, or a session of an agent that a vendor hosts.
//!
//! Replicas report a job's total cost so far. Only the part not yet charged is added, so repeated reports are harmless.

use serde::{Deserialize, Serialize};

use super::{BudgetLedger, SpendChange, Spender, total_of};
use crate::{Amount, Replica, Time};

/// How long a job is kept after it ends.
const RETENTION_SECS: f64 = 86_400.0;
/// A pseudo-replica under which the cost of evicted jobs is totalled.
const EVICTED_JOBS: Replica = Replica(u32::MAX);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub spenders: Vec<Spender>,
    /// The maximum cost, or zero if it is unbounded, as for a session.
    #[serde(rename = "most")]
    pub max_cost: Amount,
    pub charged: Amount,
    pub is_over: bool,
    /// When a running job is charged its maximum cost, or a finished one is evicted.
    pub expires: Time,
    /// What is needed to poll the provider for the job. Never contains an API key.
    pub details: String,
}

impl Job {
    fn is_open_ended(&self) -> bool {
        self.max_cost == Amount::default()
    }

    fn held(&self) -> Option<Amount> {
        (!self.is_over && !self.is_open_ended()).then(|| self.max_cost.minus(self.charged))
    }

    /// A copy of the job with its cumulative cost raised to `total`.
    pub fn at_total(&self, total: Amount, is_over: bool, now: Time) -> Job {
        let mut job = Job { charged: self.charged.with(total, f64::max), is_over, ..self.clone() };
        if is_over {
            job.expires = now + RETENTION_SECS;
        }
        // A job with a maximum cost is charged to the period in which it began; one without, to the current period.
        for spender in job.spenders.iter_mut().filter(|_| self.is_open_ended()) {
            spender.ends = spender.period.end(now).0 as u64;
        }
        job
    }
}

impl BudgetLedger {
    pub fn jobs(&self) -> impl ExactSizeIterator<Item = (u64, &Job)> {
        self.jobs.iter().map(|(key, job)| (*key, job))
    }

    pub fn job(&self, key: u64) -> Option<&Job> {
        self.jobs.get(&key)
    }

    pub fn record_job(&mut self, key: u64, job: Job, now: Time) -> SpendChange {
        self.merge_job(key, &job, now);
        SpendChange::Job { key, job }
    }

    pub(super) fn merge_job(&mut self, key: u64, update: &Job, at: Time) {
        let mut job = update.clone();
        let mut extra = job.charged;
        if let Some(old) = self.jobs.remove(&key) {
            if let Some(held) = old.held() {
                self.update_all(&old.spenders, |balance| balance.release_hold(held));
            }
            extra = job.charged.minus(old.charged);
            job.charged = old.charged.plus(extra);
            if old.is_over {
                (job.is_over, job.expires) = (true, old.expires);
            }
        }
        self.update_all(&job.spenders, |balance| {
            (balance.spent, balance.last_used) = (balance.spent.plus(extra), at);
            job.held().into_iter().for_each(|held| balance.hold(held, at));
        });
        self.jobs.insert(key, job);
    }

    /// Charges overdue jobs their maximum and evicts old ones. Each replica does this itself, with the same result.
    pub(super) fn expire_jobs(&mut self, now: Time) {
        let overdue = self.jobs.iter().filter(|(_, job)| !job.is_over && job.expires <= now);
        let ended: Vec<_> = overdue.map(|(key, job)| (*key, job.at_total(job.max_cost, true, job.expires))).collect();
        for (key, job) in ended {
            self.merge_job(key, &job, now);
        }
        let evicted: Vec<_> = self.jobs.extract_if(.., |_, job| job.expires <= now).map(|(_, job)| job).collect();
        // Move the cost into the per-replica totals, since those are what a lagging replica merges from a snapshot.
        for job in evicted.iter().filter(|job| !job.is_open_ended()) {
            for spender in &job.spenders {
                let Some((_, totals)) = self.balances.get_mut(spender) else { continue };
                let total = total_of(totals, EVICTED_JOBS);
                *total = total.plus(job.charged);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BudgetPeriod, Scope};

    fn usd(usd: f64) -> Amount {
        Amount { tokens: 0.0, usd }
    }

    fn job(max_usd: f64, period: BudgetPeriod) -> Job {
        let spender =
            Spender { scope: Scope::Fleet, name: String::new(), period, ends: period.end(Time(0.0)).0 as u64 };
        let (spenders, details) = (vec![spender], String::new());
        Job { spenders, max_cost: usd(max_usd), charged: usd(0.0), is_over: false, expires: Time(1000.0), details }
    }

    fn spent_and_held(ledger: &BudgetLedger, job: &Job) -> (f64, f64) {
        let balance = ledger.balance(&job.spenders[0]);
        (balance.spent.usd, balance.held.usd)
    }

    #[test]
    fn job_updates_count_once_in_any_order() {
        let opened = job(5.0, BudgetPeriod::Month);
        let update = [opened.at_total(usd(1.0), false, Time(1.0)), opened.at_total(usd(2.0), true, Time(2.0))];
        let all = [&opened, &update[0], &update[1]];
        // The base-3 digits of `order` choose each sequence of four updates.
        for order in 0..3_usize.pow(4) {
            let mut ledger = BudgetLedger::default();
            (0..4).for_each(|place| ledger.merge_job(1, all[order / 3_usize.pow(place) % 3], Time(3.0)));
            ledger.merge_job(1, &update[1], Time(3.0));
            ledger.merge_job(1, &opened, Time(3.0));
            assert_eq!(spent_and_held(&ledger, &opened), (2.0, 0.0), "{order}");
        }
    }

    #[test]
    fn an_overdue_job_is_charged_its_maximum_on_every_replica() {
        let opened = job(5.0, BudgetPeriod::Month);
        let (mut ledger, mut newcomer) = (BudgetLedger::default(), BudgetLedger::default());
        ledger.merge_job(1, &opened, Time(0.0));
        assert_eq!(spent_and_held(&ledger, &opened), (0.0, 5.0));
        for now in [2000.0, 3.0 * RETENTION_SECS] {
            ledger.sweep(Time(now));
            newcomer.absorb(ledger.clone());
            assert_eq!([spent_and_held(&ledger, &opened), spent_and_held(&newcomer, &opened)], [(5.0, 0.0); 2]);
        }
        assert_eq!(ledger.jobs().len(), 0);
    }

    #[test]
    fn a_session_is_charged_in_the_period_in_which_it_spends() {
        let mut ledger = BudgetLedger::default();
        let first = job(0.0, BudgetPeriod::Hour).at_total(usd(1.0), false, Time(1.0));
        let second = first.at_total(usd(3.0), false, Time(4000.0));
        [&first, &second].into_iter().for_each(|job| ledger.merge_job(1, job, Time(1.0)));
        assert_eq!([spent_and_held(&ledger, &first), spent_and_held(&ledger, &second)], [(1.0, 0.0), (2.0, 0.0)]);
    }
}
