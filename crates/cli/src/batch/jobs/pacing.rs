//! Decides when to poll, and when and how large a job to create. It does no I/O.
//!
//! No vendor says how much room its queue has. So a job is halved if it is refused, and the next is doubled if not.

use tidegate_policy::Time;

const MIN_POLL_SECS: f64 = 0.25;
const MAX_POLL_SECS: f64 = 60.0;
const FIRST_BACKOFF_SECS: f64 = 0.25;
const MAX_BACKOFF_SECS: f64 = 300.0;
/// How long to wait for one of our own jobs to leave the queue. Someone else's may leave it sooner.
const OWN_JOB_WAIT_SECS: f64 = 600.0;

/// Seconds until the next poll of a job that last changed `age` seconds ago.
pub fn poll_interval(age: f64) -> f64 {
    (age / 10.0).clamp(MIN_POLL_SECS, MAX_POLL_SECS)
}

/// Seconds to wait after this many failures in a row, or as long as the provider asks.
pub fn backoff(failures: u32, asked: Option<f64>) -> f64 {
    let doubled = FIRST_BACKOFF_SECS * 2f64.powi(failures.saturating_sub(1).min(32) as i32);
    doubled.max(asked.unwrap_or(0.0)).min(MAX_BACKOFF_SECS)
}

/// The pace of the jobs for one destination.
pub struct Pacing {
    pub max_requests: u64,
    pub not_before: Time,
    /// Attempts to create a job that have failed in a row, other than for want of room.
    pub failures: u32,
    refusals: u32,
}

impl Default for Pacing {
    fn default() -> Pacing {
        Pacing { max_requests: u64::MAX, not_before: Time::default(), failures: 0, refusals: 0 }
    }
}

impl Pacing {
    pub fn accepted(&mut self, requests: u64) {
        (self.max_requests, self.failures) = (self.max_requests.max(2 * requests), 0);
    }

    pub fn too_large(&mut self, requests: u64) {
        self.max_requests = requests.div_ceil(2);
    }

    /// `largest_running` is the size of our largest job in the queue, which a job can have again once that has ended.
    pub fn queue_full(&mut self, requests: u64, largest_running: Option<u64>, asked: Option<f64>, now: Time) {
        (self.refusals, self.failures) = (self.refusals + 1, 0);
        (self.max_requests, self.not_before) = match largest_running {
            Some(largest) => (largest, now + asked.unwrap_or(OWN_JOB_WAIT_SECS).min(OWN_JOB_WAIT_SECS)),
            None => (requests.div_ceil(2), now + backoff(self.refusals, asked)),
        };
    }

    pub fn failed(&mut self, asked: Option<f64>, now: Time) {
        self.failures += 1;
        self.not_before = now + backoff(self.failures, asked);
    }

    /// One of our jobs has left the queue, and has released what it held of the budgets.
    pub fn job_ended(&mut self, has_run: bool) {
        if has_run {
            self.refusals = 0;
        }
        if self.failures == 0 {
            self.not_before = Time::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_shrink_while_others_fill_the_queue_and_grow_back_afterwards() {
        let (mut pacing, mut now) = (Pacing::default(), Time(0.0));
        while now < Time(3600.0) {
            pacing.queue_full(pacing.max_requests.min(50_000), None, None, now);
            now = pacing.not_before;
        }
        assert!(pacing.max_requests == 1 && pacing.refusals < 25);
        let (mut left, mut jobs) = (50_000, 0);
        while left > 0 {
            let size = pacing.max_requests.min(left);
            pacing.accepted(size);
            (left, jobs) = (left - size, jobs + 1);
        }
        assert_eq!(jobs, 16);
    }

    #[test]
    fn a_day_takes_few_polls_and_a_quick_job_is_seen_quickly() {
        let polls = std::iter::successors(Some(0.0), |age| Some(age + poll_interval(*age)));
        assert!(polls.take_while(|age| *age < 86_400.0).count() < 1600);
        assert!(poll_interval(0.0) < 1.0 && poll_interval(60.0) < 10.0);
    }
}
