//! Work that outlives its request: a background response, a batch, or a session of an agent that a vendor hosts.
//!
//! Replicas report a job's total cost so far. Only the part not yet charged is added, so repeated reports are harmless.

use serde::{Deserialize, Serialize};

use super::balance::magnitude;
use super::{BudgetLedger, Spender};
use crate::sharing::{Incoming, Outgoing};
use crate::{Amount, Counts, Part, Stamp, Time};

/// How long a job is kept after it ends.
const RETENTION_SECS: f64 = 86_400.0;
/// The store keeps a running job this long after it is due, so that a replica that starts later still charges it.
const OVERDUE_RETENTION_SECS: f64 = 31.0 * 86_400.0;

/// A rise in a job's cost. Its id names the cost before it, so two replicas that see the same rise count it once.
#[derive(Debug)]
pub(super) struct JobCharge {
    id: String,
    amount: Amount,
    is_reported: bool,
}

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

    /// Records what this replica has learned of a job, and charges the rise in its cost.
    pub fn record_job(&mut self, key: u64, job: &Job, now: Time) {
        let id = format!("job.{key:x}.{}", self.jobs.get(&key).map_or(0.0, |old| magnitude(old.charged)));
        let amount = self.merge_job(key, job, now);
        self.changes.jobs.push(key);
        if amount != Amount::default() {
            self.update_all(&job.spenders, |balance| balance.spent = balance.spent.plus(amount));
            for spender in &job.spenders {
                let charge = JobCharge { id: id.clone(), amount, is_reported: false };
                self.job_charges.entry(spender.clone()).or_default().push(charge);
            }
        }
    }

    /// Updates a job and its holds. Returns the rise in its cost.
    pub(super) fn merge_job(&mut self, key: u64, update: &Job, at: Time) -> Amount {
        let mut job = update.clone();
        let mut extra = job.charged;
        if let Some(old) = self.jobs.remove(&key) {
            if let Some(held) = old.held() {
                old.spenders.iter().for_each(|spender| self.open_balance(spender).release_hold(held));
            }
            extra = job.charged.minus(old.charged);
            job.charged = old.charged.plus(extra);
            if old.is_over {
                (job.is_over, job.expires) = (true, old.expires);
            }
        }
        if let Some(held) = job.held() {
            job.spenders.iter().for_each(|spender| self.open_balance(spender).hold(held, at));
        }
        self.jobs.insert(key, job);
        extra
    }

    /// Charges overdue jobs their maximum and evicts old ones.
    pub(super) fn expire_jobs(&mut self, now: Time) {
        let overdue = self.jobs.iter().filter(|(_, job)| !job.is_over && job.expires <= now);
        let ended: Vec<_> = overdue.map(|(key, job)| (*key, job.at_total(job.max_cost, true, now))).collect();
        ended.iter().for_each(|(key, job)| self.record_job(*key, job, now));
        self.jobs.retain(|_, job| now < job.expires);
    }

    pub(super) fn unconfirmed_job_charges(&self, spender: &Spender) -> Amount {
        let charges = self.job_charges.get(spender).into_iter().flatten();
        charges.fold(Amount::default(), |sum, charge| sum.plus(charge.amount))
    }

    pub(super) fn report_job_charges(&mut self, spender: &Spender, outgoing: &mut Outgoing) {
        for JobCharge { id, amount, is_reported } in self.job_charges.get_mut(spender).into_iter().flatten() {
            let mut totals = Counts::default();
            totals.add_amount("spent", *amount);
            let (id, sequence, expires) = (id.clone(), magnitude(*amount), outgoing.now);
            outgoing.report.parts.push(Part { id, sequence, totals, expires, keep: RETENTION_SECS, ..Part::default() });
            *is_reported = true;
        }
    }

    pub(super) fn confirm_job_charges(&mut self, spender: &Spender) {
        if let Some(charges) = self.job_charges.get_mut(spender) {
            charges.retain(|charge| !charge.is_reported);
            if charges.is_empty() {
                self.job_charges.remove(spender);
            }
        }
    }

    /// Forgets the charges that wait for a store, when there is none.
    pub(crate) fn discard_job_charges(&mut self) {
        self.job_charges.clear();
    }

    pub(crate) fn report_job(&self, key: u64, outgoing: &mut Outgoing) {
        let job = self.jobs.get(&key);
        // A job only advances, so the copy that is furthest along wins.
        let progress = |job: &Job| Stamp(1.0 + f64::from(job.is_over), magnitude(job.charged));
        outgoing.report.after = job.map(progress).unwrap_or_default();
        if let Some(job) = job.filter(|_| outgoing.report.after > outgoing.stored) {
            outgoing.keep_for(job.expires.since(outgoing.now) + if job.is_over { 0.0 } else { OVERDUE_RETENTION_SECS });
            outgoing.publish(progress(job), job);
        }
    }

    /// Returns the job's spenders, if it has changed.
    pub(crate) fn absorb_job(&mut self, key: u64, incoming: &Incoming) -> Vec<Spender> {
        let Some(job) = incoming.value::<Job>() else { return Vec::new() };
        self.merge_job(key, &job, incoming.now);
        job.spenders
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
        (balance.spent.usd, balance.set_aside().usd)
    }

    #[test]
    fn job_updates_count_once_in_any_order() {
        let opened = job(5.0, BudgetPeriod::Month);
        let update = [opened.at_total(usd(1.0), false, Time(1.0)), opened.at_total(usd(2.0), true, Time(2.0))];
        let all = [&opened, &update[0], &update[1]];
        // The base-3 digits of `order` choose each sequence of four updates.
        for order in 0..3_usize.pow(4) {
            let mut ledger = BudgetLedger::default();
            (0..4).for_each(|place| ledger.record_job(1, all[order / 3_usize.pow(place) % 3], Time(3.0)));
            ledger.record_job(1, &update[1], Time(3.0));
            ledger.record_job(1, &opened, Time(3.0));
            assert_eq!(spent_and_held(&ledger, &opened), (2.0, 0.0), "{order}");
        }
    }

    #[test]
    fn an_overdue_job_is_charged_its_maximum() {
        let opened = job(5.0, BudgetPeriod::Month);
        let mut ledger = BudgetLedger::default();
        ledger.record_job(1, &opened, Time(0.0));
        assert_eq!(spent_and_held(&ledger, &opened), (0.0, 5.0));
        for now in [2000.0, 3.0 * RETENTION_SECS] {
            ledger.sweep(Time(now));
            assert_eq!(spent_and_held(&ledger, &opened), (5.0, 0.0));
        }
        assert_eq!(ledger.jobs().len(), 0);
    }

    #[test]
    fn a_session_is_charged_in_the_period_in_which_it_spends() {
        let mut ledger = BudgetLedger::default();
        let first = job(0.0, BudgetPeriod::Hour).at_total(usd(1.0), false, Time(1.0));
        let second = first.at_total(usd(3.0), false, Time(4000.0));
        [&first, &second].into_iter().for_each(|job| ledger.record_job(1, job, Time(1.0)));
        assert_eq!([spent_and_held(&ledger, &first), spent_and_held(&ledger, &second)], [(1.0, 0.0), (2.0, 0.0)]);
    }
}
