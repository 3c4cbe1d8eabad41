//! Work that outlives its request: a background response, a batch or a hosted session.
//!
//! What a job has been charged only rises, so any replica may report its usage, any number of times.

use serde::{Deserialize, Serialize};

use super::{BudgetLedger, SpendChange, Spender};
use crate::{Amount, Replica, Time};

/// Seconds for which a job is remembered after its end.
const KEPT: f64 = 86_400.0;
/// Stands in the totals for the jobs that have been forgotten.
const FORGOTTEN_JOBS: Replica = Replica(u32::MAX);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub spenders: Vec<Spender>,
    /// Its worst case. Zero if it has none, like a session.
    pub most: Amount,
    pub charged: Amount,
    pub is_over: bool,
    /// When it is charged its worst case or, if it is over, forgotten.
    pub expires: Time,
    /// What it takes to ask the provider about it. Never a key.
    pub details: String,
}

impl Job {
    fn is_open_ended(&self) -> bool {
        self.most == Amount::default()
    }

    fn held(&self) -> Option<Amount> {
        (!self.is_over && !self.is_open_ended()).then(|| self.most.minus(self.charged))
    }

    /// The job once it has cost `total` in all.
    pub fn at_total(&self, total: Amount, is_over: bool, now: Time) -> Job {
        let mut job = Job { charged: self.charged.with(total, f64::max), is_over, ..self.clone() };
        if is_over {
            job.expires = now + KEPT;
        }
        // What was held belongs to the period that admitted it. Anything else belongs to the one in which it is spent.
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

    pub(super) fn merge_job(&mut self, key: u64, news: &Job, at: Time) {
        let mut job = news.clone();
        let mut more = job.charged;
        if let Some(old) = self.jobs.remove(&key) {
            if let Some(held) = old.held() {
                self.update(&old.spenders, |tally| tally.give_back(held));
            }
            more = job.charged.minus(old.charged);
            job.charged = old.charged.plus(more);
            if old.is_over {
                (job.is_over, job.expires) = (true, old.expires);
            }
        }
        self.update(&job.spenders, |tally| {
            (tally.spent, tally.used) = (tally.spent.plus(more), at);
            job.held().into_iter().for_each(|held| tally.hold(held, at));
        });
        self.jobs.insert(key, job);
    }

    /// Every replica does this by itself, with the same result.
    pub(super) fn expire_jobs(&mut self, now: Time) {
        let overdue = self.jobs.iter().filter(|(_, job)| !job.is_over && job.expires <= now);
        for (key, job) in
            overdue.map(|(key, job)| (*key, job.at_total(job.most, true, job.expires))).collect::<Vec<_>>()
        {
            self.merge_job(key, &job, now);
        }
        let forgotten: Vec<_> = self.jobs.extract_if(.., |_, job| job.expires <= now).map(|(_, job)| job).collect();
        // Only the totals can be passed to a replica that has missed something.
        for job in forgotten.iter().filter(|job| !job.is_open_ended()) {
            for spender in &job.spenders {
                let Some((_, totals)) = self.tallies.get_mut(spender) else { continue };
                match totals.iter_mut().find(|(replica, _)| *replica == FORGOTTEN_JOBS) {
                    Some((_, total)) => *total = total.plus(job.charged),
                    None => totals.push((FORGOTTEN_JOBS, job.charged)),
                }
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

    fn job(most: f64, period: BudgetPeriod) -> Job {
        let spender =
            Spender { scope: Scope::Fleet, name: String::new(), period, ends: period.end(Time(0.0)).0 as u64 };
        let (spenders, details) = (vec![spender], String::new());
        Job { spenders, most: usd(most), charged: usd(0.0), is_over: false, expires: Time(1000.0), details }
    }

    fn standing(spend: &BudgetLedger, job: &Job) -> (f64, f64) {
        let tally = spend.tally(&job.spenders[0]);
        (tally.spent.usd, tally.held.usd)
    }

    #[test]
    fn news_of_a_job_counts_once_in_any_order() {
        let opened = job(5.0, BudgetPeriod::Month);
        let news = [opened.at_total(usd(1.0), false, Time(1.0)), opened.at_total(usd(2.0), true, Time(2.0))];
        let all = [&opened, &news[0], &news[1]];
        for order in 0..3_usize.pow(4) {
            let mut spend = BudgetLedger::default();
            (0..4).for_each(|place| spend.merge_job(1, all[order / 3_usize.pow(place) % 3], Time(3.0)));
            spend.merge_job(1, &news[1], Time(3.0));
            spend.merge_job(1, &opened, Time(3.0));
            assert_eq!(standing(&spend, &opened), (2.0, 0.0), "{order}");
        }
    }

    #[test]
    fn a_job_never_heard_of_again_costs_its_worst_case_on_every_replica() {
        let (opened, mut spend, mut newcomer) =
            (job(5.0, BudgetPeriod::Month), BudgetLedger::default(), BudgetLedger::default());
        spend.merge_job(1, &opened, Time(0.0));
        assert_eq!(standing(&spend, &opened), (0.0, 5.0));
        for now in [2000.0, 3.0 * KEPT] {
            spend.sweep(Time(now));
            newcomer.absorb(spend.clone());
            assert_eq!([standing(&spend, &opened), standing(&newcomer, &opened)], [(5.0, 0.0); 2]);
        }
        assert_eq!(spend.jobs().len(), 0);
    }

    #[test]
    fn a_session_is_charged_in_the_period_in_which_it_spends() {
        let (first, mut spend) =
            (job(0.0, BudgetPeriod::Hour).at_total(usd(1.0), false, Time(1.0)), BudgetLedger::default());
        let second = first.at_total(usd(3.0), false, Time(4000.0));
        [&first, &second].into_iter().for_each(|job| spend.merge_job(1, job, Time(1.0)));
        assert_eq!([standing(&spend, &first), standing(&spend, &second)], [(1.0, 0.0), (2.0, 0.0)]);
    }
}
