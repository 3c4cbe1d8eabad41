//! The steps of an attempt loop: count an attempt, judge its failure, and back off.
//!
//! Governed calls (`retry.rs`), tools (`tool.rs`) and pass-through requests (`forward.rs`) all drive a [`RetryState`].
//! The first two also wait for admission before each attempt (`admission.rs`).

use tidegate_policy::{CallAllowance, Class, Failure, RetryPolicy, Throttle, Verdict};
use tokio::time::sleep_until;

use crate::{Engine, Event, Observer};

/// A call's attempts and waits so far, and the retry policy that applies to its next failure.
#[derive(Clone, Copy)]
pub(super) struct RetryState {
    pub allowance: CallAllowance,
    policy: RetryPolicy,
    throttle_count: u32,
}

impl RetryState {
    pub fn new(allowance: CallAllowance, policy: RetryPolicy) -> RetryState {
        RetryState { allowance, policy, throttle_count: 0 }
    }

    /// Counts and reports an attempt. Returns its number.
    pub fn start_attempt(&mut self, observer: &(impl Observer + ?Sized), target: &str) -> u32 {
        self.allowance.attempts += 1;
        observer.observe(&Event::Sent { target, attempt: self.allowance.attempts });
        self.allowance.attempts
    }

    pub fn has_attempts_left(&self) -> bool {
        self.allowance.attempts_left() > 0
    }

    /// Seconds to back off after the latest attempt ended in `failure`.
    pub fn backoff_secs(&self, engine: &Engine, failure: &Failure) -> f64 {
        self.policy.delay(self.allowance.attempts, failure.wait, engine.random())
    }

    /// The `verdict` for a call that will not be retried. If it was throttled, the pool is given a first retry's delay.
    pub fn final_verdict(&mut self, failure: &Failure) -> Verdict {
        self.verdict(failure, self.policy.delay(1, failure.wait, 0.0))
    }

    /// Notes that an earlier call with the same body failed, so a 429 for this one is no new evidence of a rate limit.
    pub fn note_repeat(&mut self) {
        self.throttle_count = self.throttle_count.max(1);
    }

    /// Converts a failure into the verdict that is reported to the pool.
    pub fn verdict(&mut self, failure: &Failure, delay: f64) -> Verdict {
        if failure.class != Class::Throttled {
            return Verdict::Failed(*failure);
        }
        self.throttle_count += 1;
        let throttle = Throttle {
            delay,
            stated: self.policy.usable(failure.wait).is_some(),
            count: self.throttle_count,
            previous: None,
            is_certain: false,
        };
        Verdict::Throttled { named: failure.named, throttle }
    }

    /// Reports a retry, and waits `delay` seconds for it. Returns whether the retry may go ahead.
    pub async fn back_off(
        &mut self,
        engine: &Engine,
        observer: &dyn Observer,
        target: &str,
        delay: f64,
        body_bytes: usize,
    ) -> bool {
        if delay > self.allowance.wait_left() {
            return false;
        }
        observer.observe(&Event::Retrying { target, delay });
        self.wait(engine, delay, body_bytes).await
    }

    /// Sleeps, using up the call's allowed wait. Returns `false` at once if too little is left, or the queue is full.
    pub async fn wait(&mut self, engine: &Engine, seconds: f64, body_bytes: usize) -> bool {
        let queued = engine.limiter.count_queued(body_bytes);
        if seconds > self.allowance.wait_left() || queued.over_cap {
            return false;
        }
        if seconds > 0.0 {
            sleep_until(engine.clock.instant(engine.clock.now() + seconds)).await;
        }
        self.allowance.waited += seconds;
        true
    }
}
