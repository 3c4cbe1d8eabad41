//! Decides whether to retry a failed request, and how soon.
//!
//! If the target is failing for all requests, the call waits out the outage. If the request keeps failing while others
//! succeed, the request itself is taken to be at fault (it is *blamed*) and is given up quickly.

use std::time::Duration;

use crate::{Class, Failure, Profile, Time};

/// The first backoff at a target that is answering other calls. The official SDKs wait about this long.
const QUICK_BACKOFF: Duration = Duration::from_millis(250);
/// A target counts as answering for this long after its last answer.
const ANSWERING_SECS: f64 = 60.0;
/// The cap on the default backoff, in seconds, so that a lone call notices the end of an outage.
const MAX_OUTAGE_BACKOFF_SECS: f64 = 10.0;
/// A request is blamed once the probability that its failures are chance falls below this.
const BLAME_PROBABILITY: f64 = 0.005;
/// The looser threshold used when another request was recently blamed for the same status.
const SUSPECT_PROBABILITY: f64 = 0.04;
/// For this long after a request is blamed, its status counts as a known fault.
const KNOWN_FAULT_SECS: f64 = 1800.0;
/// The failures that a request needs before `SUSPECT_PROBABILITY` applies to it.
const MIN_SUSPECT_FAILURES: u32 = 2;

/// A target's health, based on calls other than the one being retried.
#[derive(Clone, Copy, Debug, Default)]
pub struct TargetHealth {
    pub is_down: bool,
    /// The most recent other request also failed.
    pub others_are_failing: bool,
    /// When the newest answered call was sent.
    pub newest_answered: Time,
    pub last_answer: Time,
    /// The share of recent requests that failed.
    pub failure_share: f64,
    pub bad_requests: BadRequests,
}

/// The time and status of the last request that was blamed for its failure. 429s have their own slot, since they are
/// frequent and would overwrite other errors.
#[derive(Clone, Copy, Debug, Default)]
pub struct BadRequests([(Time, u16); 2]);

impl BadRequests {
    pub(crate) fn note(&mut self, status: u16, now: Time) {
        self.0[usize::from(status == 429)] = (now, status);
    }

    fn has_recent(&self, status: u16, now: Time) -> bool {
        self.0.iter().any(|(at, known)| *known == status && now - *at < KNOWN_FAULT_SECS)
    }
}

/// One failed attempt that could succeed if it were sent again.
#[derive(Clone, Copy, Debug)]
pub struct FailedAttempt {
    pub failure: Failure,
    /// The provider started processing the attempt, and may charge for it.
    pub may_be_billed: bool,
    pub status: u16,
    /// Set for a stray throttle, which no limit explains and which pauses nothing: the share of calls that get one.
    pub stray_share: Option<f64>,
    /// The attempts that the profile still allows.
    pub attempts_left: u32,
    /// The same request already failed at this target in another call.
    pub is_repeat: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryDecision {
    Retry,
    /// The request is at fault, so the client should not retry it either.
    Blame,
    /// The request is probably at fault. The client's SDK may still retry, in case this is an outage.
    Suspect,
    /// The call has run out of attempts or time.
    GiveUp,
}

/// One call's failures at one target.
#[derive(Clone, Copy, Debug, Default)]
pub struct FailureHistory {
    first_failure: Option<Time>,
    count: u32,
    /// Failures that occurred while other requests were not failing.
    isolated_failures: u32,
    /// The request failed again after another call, sent since its first failure, had succeeded.
    was_overtaken: bool,
    /// The latest status. A throttle does not overwrite an earlier status.
    status: u16,
}

impl FailureHistory {
    /// Seconds to wait after one more `failure`. `random` is in `0..1`.
    pub fn delay(&self, profile: &Profile, failure: &Failure, health: &TargetHealth, random: f64, now: Time) -> f64 {
        let retry = self.count + 1;
        let mut policy = profile.retry;
        if profile.attempts_configured || profile.backoff_configured {
            return policy.delay(retry, failure.wait, random);
        }
        if !health.is_down && now - health.last_answer < ANSWERING_SECS {
            policy.backoff = QUICK_BACKOFF;
        }
        let backoff = policy.delay(retry, None, random).min(MAX_OUTAGE_BACKOFF_SECS);
        match policy.usable(failure.wait) {
            // If the provider keeps stating short waits and failing, back off anyway.
            Some(stated) if retry > policy.max_retries && failure.class != Class::Throttled => stated.max(backoff),
            stated => stated.unwrap_or(backoff),
        }
    }

    /// Records a failure and decides whether to retry. `max_wait` is how long the call may wait out an outage.
    pub fn judge(
        &mut self,
        profile: &Profile,
        attempt: &FailedAttempt,
        health: &TargetHealth,
        max_wait: f64,
        now: Time,
    ) -> RetryDecision {
        let first_failure = *self.first_failure.get_or_insert(now);
        let is_throttle = attempt.failure.class == Class::Throttled;
        let others_also_fail = if is_throttle { attempt.stray_share.is_none() } else { health.others_are_failing };
        let is_target_wide = health.is_down || (is_throttle && others_also_fail);
        self.count += 1;
        self.isolated_failures = if is_target_wide { 0 } else { self.isolated_failures + u32::from(!others_also_fail) };
        if !is_throttle || self.status == 0 {
            self.status = attempt.status;
        }

        let is_known_fault = health.bad_requests.has_recent(self.status, now);
        let chance_of = |failures: u32| attempt.stray_share.unwrap_or(health.failure_share).powf(f64::from(failures));
        let may_be_request_fault = !profile.attempts_configured
            && !is_target_wide
            && (attempt.is_repeat || health.last_answer + ANSWERING_SECS > first_failure);
        let waits_out_outage = profile.outlasts_outages() && !attempt.may_be_billed;
        let others_succeeded = health.newest_answered >= first_failure;
        self.was_overtaken |= others_succeeded && !is_target_wide && !is_throttle;
        // Whether there is enough evidence that this request has the same fault as one that was blamed earlier.
        let matches_known_fault = (attempt.is_repeat && chance_of(1) < 0.6)
            || chance_of(self.count) < SUSPECT_PROBABILITY && self.count >= MIN_SUSPECT_FAILURES
            || !is_throttle && self.count > profile.retry.max_retries;
        if may_be_request_fault
            && others_succeeded
            && self.isolated_failures > profile.retry.max_retries
            && chance_of(self.isolated_failures) < BLAME_PROBABILITY
        {
            RetryDecision::Blame
        } else if may_be_request_fault && is_known_fault && matches_known_fault {
            RetryDecision::Suspect
        } else if !profile.attempts_configured && health.is_down && self.was_overtaken && attempt.attempts_left == 0 {
            // Good requests finish while bad ones keep retrying, so what looks like an outage may be only bad requests.
            RetryDecision::Suspect
        } else if attempt.attempts_left > 0 || (waits_out_outage && now - first_failure < max_wait) {
            RetryDecision::Retry
        } else {
            RetryDecision::GiveUp
        }
    }

    /// The status that the request is blamed for.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// Whether all of the request's failures occurred while other requests were not failing.
    pub fn is_alone(&self) -> bool {
        self.isolated_failures == self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Priority;

    const START: Time = Time(1_800_000_000.0);

    /// Simulates a request that always fails. Returns the time of each attempt and the final decision.
    fn attempts(priority: Priority, health: impl Fn(Time) -> TargetHealth) -> (Vec<f64>, RetryDecision) {
        let (profile, mut history, mut times) = (Profile::of(priority), FailureHistory::default(), vec![0.0]);
        loop {
            let now = START + times[times.len() - 1];
            let attempts_left = (profile.retry.max_retries + 1).saturating_sub(times.len() as u32);
            let failure = Class::ServerError.into();
            let attempt = FailedAttempt {
                failure,
                may_be_billed: false,
                status: 500,
                stray_share: None,
                attempts_left,
                is_repeat: false,
            };
            let delay = history.delay(&profile, &failure, &health(now), 0.0, now);
            match history.judge(&profile, &attempt, &health(now), 240.0, now) {
                RetryDecision::Retry => times.push(now - START + delay),
                end => return (times, end),
            }
        }
    }

    #[test]
    fn a_lone_call_waits_out_an_outage_unless_interactive() {
        let (times, end) = attempts(Priority::Standard, |_| TargetHealth::default());
        assert_eq!(
            (&times[..7], times.last(), end),
            (&[0.0, 1.0, 3.0, 7.0, 15.0, 25.0, 35.0][..], Some(&245.0), RetryDecision::GiveUp)
        );
        assert_eq!(
            attempts(Priority::Interactive, |_| TargetHealth::default()),
            (vec![0.0, 0.5, 1.5], RetryDecision::GiveUp)
        );
    }

    #[test]
    fn a_request_that_fails_while_others_succeed_is_blamed_and_the_next_is_given_up_sooner() {
        let healthy = |now| TargetHealth { newest_answered: now, last_answer: now, ..TargetHealth::default() };
        assert_eq!(attempts(Priority::Standard, healthy), (vec![0.0, 0.25, 0.75, 1.75, 3.75], RetryDecision::Blame));
        let after_a_blamed_request =
            |now| TargetHealth { bad_requests: BadRequests([(START, 500), Default::default()]), ..healthy(now) };
        assert_eq!(attempts(Priority::Standard, after_a_blamed_request), (vec![0.0, 0.25], RetryDecision::Suspect));
    }

    #[test]
    fn a_request_gets_more_attempts_at_a_target_that_often_fails() {
        let flaky = |now| TargetHealth {
            newest_answered: now,
            last_answer: now,
            failure_share: 0.6,
            ..TargetHealth::default()
        };
        assert_eq!(attempts(Priority::Standard, flaky).0.len(), 11);
    }
}
