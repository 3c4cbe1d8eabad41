//! A call's attempts so far, and the retry policy that applies to its next failure.

use tidegate_policy::{CallAllowance, Class, Failure, RetryPolicy, Throttle, Verdict};
use tokio::time::sleep_until;

use crate::Engine;

#[derive(Clone, Copy)]
pub(crate) struct RetryState {
    pub allowance: CallAllowance,
    policy: RetryPolicy,
    throttles: u32,
}

impl RetryState {
    pub fn new(allowance: CallAllowance, policy: RetryPolicy) -> RetryState {
        RetryState { allowance, policy, throttles: 0 }
    }

    /// Seconds to back off after `attempts` failed attempts at one target.
    pub fn delay(&self, failure: &Failure, attempts: u32, random: f64) -> f64 {
        self.policy.delay(attempts, failure.wait, random)
    }

    /// Notes that the same request failed in an earlier call, so throttling of this call is not new evidence of a rate
    /// limit.
    pub fn note_repeat(&mut self) {
        self.throttles = self.throttles.max(1);
    }

    /// Converts a failure into the verdict that is reported to the pool.
    pub fn verdict(&mut self, failure: &Failure, delay: f64) -> Verdict {
        if failure.class != Class::Throttled {
            return Verdict::Failed(*failure);
        }
        self.throttles += 1;
        let throttle = Throttle {
            delay,
            stated: self.policy.usable(failure.wait).is_some(),
            count: self.throttles,
            previous: None,
            is_certain: false,
        };
        Verdict::Throttled { named: failure.named, throttle }
    }
}

impl Engine {
    /// Sleeps, and counts the time against the call's wait allowance. Returns `false` at once if the allowance is too
    /// short or the queue is full.
    pub(crate) async fn wait(&self, retries: &mut RetryState, seconds: f64, body_bytes: usize) -> bool {
        let queued = self.limiter.count_queued(body_bytes);
        if seconds > retries.allowance.wait_left() || queued.over_cap {
            return false;
        }
        if seconds > 0.0 {
            sleep_until(self.clock.instant(self.clock.now() + seconds)).await;
        }
        retries.allowance.waited += seconds;
        true
    }
}
