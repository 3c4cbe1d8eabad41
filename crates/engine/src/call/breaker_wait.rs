//! Waiting at a breaker that is open, or for a retry budget that is spent.

use tidegate_policy::{BreakerError, Priority, Profile};

use super::RetryState;
use crate::{Engine, Event, Observer};

/// Seconds for which an `interactive` call waits to see whether an outage is one.
const DOUBT_PATIENCE: f64 = 3.0;
/// Seconds between looks at a breaker whose probe is out, or at a retry budget that is spent.
const RECHECK: f64 = 0.1;

pub(super) struct BreakerWait {
    pub priority: Priority,
    pub fixed_attempts: bool,
    /// The attempt follows a failure of the provider's, and draws on the retry budget.
    pub retry: bool,
    /// It waits only a moment, so that other breakers can be looked at too.
    pub glance: bool,
    pub has_fallback: bool,
    /// Seconds that it has waited at an open breaker.
    pub waited: f64,
}

impl BreakerWait {
    pub fn new(profile: &Profile, retry: bool) -> BreakerWait {
        let Profile { priority, fixed_attempts, .. } = *profile;
        BreakerWait { priority, fixed_attempts, retry, glance: false, has_fallback: false, waited: 0.0 }
    }

    /// Seconds until the next look, unless the call gives up.
    fn next_look(&self, breaker_error: BreakerError, attempts: u32, random: f64) -> Option<f64> {
        match (breaker_error, self.priority) {
            _ if self.has_fallback => None,
            (BreakerError::Open { in_doubt: true, .. }, _) if self.waited < DOUBT_PATIENCE => Some(RECHECK),
            (_, Priority::Interactive) => None,
            (BreakerError::NoRetryLeft { hopeful: false }, _) if self.fixed_attempts || self.glance => None,
            (BreakerError::Open { .. }, _) if self.glance && self.waited > 0.0 => None,
            // Calls with more attempts left wake first, and so do the probing.
            (BreakerError::Open { wait, .. }, _) => Some(match wait {
                0.0 => RECHECK,
                2.0.. => 1.0,
                _ => wait + RECHECK * f64::from(attempts.min(5)),
            }),
            (BreakerError::NoRetryLeft { hopeful }, _) => Some(if hopeful { RECHECK } else { 0.5 } * (1.0 + random)),
        }
    }

    /// Waits a while, and says whether to ask again.
    pub async fn outwait(
        &mut self,
        breaker_error: BreakerError,
        engine: &Engine,
        observers: &dyn Observer,
        retries: &mut RetryState,
        body_bytes: usize,
    ) -> bool {
        let next_chance = if let BreakerError::Open { wait, .. } = breaker_error { wait } else { 0.0 };
        let wait = self.next_look(breaker_error, retries.allowance.attempts, engine.random());
        let Some(wait) = wait.filter(|_| next_chance <= retries.allowance.wait_left()) else { return false };
        // A call that has waited out an outage adds nothing to the provider's usual traffic.
        self.waited += if matches!(breaker_error, BreakerError::Open { .. }) { wait } else { 0.0 };
        self.retry &= self.waited == 0.0;
        let why = match breaker_error {
            BreakerError::Open { .. } => "the breaker is open",
            BreakerError::NoRetryLeft { .. } => "the provider has had all the retries that it can take for now",
        };
        observers.observe(&Event::Held { why });
        engine.wait(retries, wait, body_bytes).await
    }
}
