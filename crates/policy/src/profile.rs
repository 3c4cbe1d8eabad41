//! Priority classes, with the retries and waiting time that each allows.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::RetryPolicy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    Interactive,
    Standard,
    Batch,
}

impl Priority {
    pub const ALL: [Priority; 3] = [Priority::Interactive, Priority::Standard, Priority::Batch];

    pub fn name(self) -> &'static str {
        match self {
            Priority::Interactive => "interactive",
            Priority::Standard => "standard",
            Priority::Batch => "batch",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Profile {
    pub priority: Priority,
    pub retry: RetryPolicy,
    pub max_wait: Duration,
    /// The user set the number of retries. Otherwise a non-interactive call keeps retrying through an outage.
    pub attempts_configured: bool,
    /// The user set the backoff. Otherwise it is shortened while the target answers other calls.
    pub backoff_configured: bool,
    /// Calls ask for the flex tier, and for the standard tier once flex has refused for this long.
    pub flex_for: Option<Duration>,
}

impl Profile {
    /// Whether only `max_wait` bounds the retries while a target fails for everyone.
    pub fn outlasts_outages(&self) -> bool {
        !self.attempts_configured && self.priority != Priority::Interactive
    }

    /// The built-in profile for a priority class.
    pub fn of(priority: Priority) -> Profile {
        let (base, secs) = (RetryPolicy::default(), Duration::from_secs);
        let (retry, max_wait) = match priority {
            Priority::Interactive => (base, secs(20)),
            Priority::Standard => (RetryPolicy { max_retries: 4, backoff: secs(1), ..base }, secs(240)),
            Priority::Batch => {
                (RetryPolicy { max_retries: 7, backoff: secs(2), max_backoff: secs(120), ..base }, secs(240))
            }
        };
        Profile { priority, retry, max_wait, attempts_configured: false, backoff_configured: false, flex_for: None }
    }
}

/// The attempts and seconds of waiting that one call has left.
#[derive(Clone, Copy, Debug)]
pub struct CallAllowance {
    max_attempts: u32,
    max_wait: f64,
    pub attempts: u32,
    pub waited: f64,
}

impl CallAllowance {
    /// The wait is the least of the profile's maximum, the wait that the caller `asked` for, and half of the client's
    /// timeout. The other half is left for the provider to answer.
    pub fn new(profile: &Profile, asked: Option<f64>, client_timeout: Option<f64>) -> CallAllowance {
        let bounds = [asked, client_timeout.map(|timeout| timeout / 2.0)];
        let max_wait = bounds.into_iter().flatten().fold(profile.max_wait.as_secs_f64(), f64::min);
        CallAllowance { max_attempts: profile.retry.max_retries.saturating_add(1), max_wait, attempts: 0, waited: 0.0 }
    }

    pub fn max_wait(&self) -> f64 {
        self.max_wait
    }

    pub fn wait_left(&self) -> f64 {
        (self.max_wait - self.waited).max(0.0)
    }

    pub fn grant_attempts(&mut self, more: u32) {
        self.max_attempts = self.max_attempts.saturating_add(more);
    }

    pub fn limit_attempts(&mut self, attempts: u32) {
        self.max_attempts = self.max_attempts.min(attempts);
    }

    /// Shortens the wait so that a reply taking `seconds` arrives before the client times out. Otherwise the reply
    /// would be paid for and lost.
    pub fn keep_time_for_reply(&mut self, seconds: f64, client_timeout: f64) {
        self.max_wait = self.max_wait.min((client_timeout - 1.1 * seconds).max(0.1 * client_timeout));
    }

    /// For a client that will not retry: waits as long as three tries, a minute apart, would have taken.
    pub fn wait_in_place_of_retries(&mut self, client_timeout: Option<f64>) {
        let total_wait = 3.0 * self.max_wait + 2.0 * 60.0;
        self.max_wait = client_timeout.map_or(total_wait, |timeout| total_wait.min(0.75 * timeout));
    }

    pub fn attempts_left(&self) -> u32 {
        self.max_attempts.saturating_sub(self.attempts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_the_least_of_the_profile_the_request_and_half_the_client_timeout() {
        let standard = Profile::of(Priority::Standard);
        let wait = |asked, timeout| CallAllowance::new(&standard, asked, timeout).wait_left();
        assert_eq!(wait(None, None), 240.0);
        assert_eq!(wait(Some(900.0), Some(600.0)), 240.0);
        assert_eq!(wait(Some(5.0), Some(600.0)), 5.0);
        assert_eq!(wait(None, Some(60.0)), 30.0);
    }
}
