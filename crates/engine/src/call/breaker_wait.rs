//! Waits for an open breaker to close, or for a spent retry budget to refill.

use tidegate_policy::{BreakerError, CallAllowance, Priority, Profile};

use super::RetryState;
use crate::limiter::{AdmissionError, AdmissionRequest, Lease};
use crate::{Engine, Event, Observer};

/// Seconds for which an `interactive` call waits for a suspected outage to be confirmed or ruled out.
const IN_DOUBT_TIMEOUT_SECS: f64 = 3.0;
/// Seconds between checks while a breaker's probe is in flight, or while the retry budget is spent.
const RECHECK_SECS: f64 = 0.1;

pub(super) struct BreakerWait {
    pub priority: Priority,
    pub attempts_configured: bool,
    /// The attempt follows a provider failure, so it draws on the retry budget.
    pub retry: bool,
    /// This is the route's second pass. The call waits only briefly, so that it can check its other targets' breakers.
    pub is_revisit: bool,
    pub has_fallback: bool,
    /// Seconds spent waiting at an open breaker.
    pub waited: f64,
}

impl BreakerWait {
    pub fn new(profile: &Profile, retry: bool) -> BreakerWait {
        let Profile { priority, attempts_configured, .. } = *profile;
        BreakerWait { priority, attempts_configured, retry, is_revisit: false, has_fallback: false, waited: 0.0 }
    }

    /// Seconds until the next check, or `None` if the call gives up.
    fn next_check(&self, breaker_error: BreakerError, attempts: u32, random: f64) -> Option<f64> {
        match (breaker_error, self.priority) {
            _ if self.has_fallback => None,
            (BreakerError::Open { in_doubt: true, .. }, _) if self.waited < IN_DOUBT_TIMEOUT_SECS => Some(RECHECK_SECS),
            (_, Priority::Interactive) => None,
            (BreakerError::NoRetryLeft { hopeful: false }, _) if self.attempts_configured || self.is_revisit => None,
            (BreakerError::Open { .. }, _) if self.is_revisit && self.waited > 0.0 => None,
            // Calls with more attempts left wake first, so they become the probes.
            (BreakerError::Open { wait, .. }, _) => Some(match wait {
                0.0 => RECHECK_SECS,
                2.0.. => 1.0,
                _ => wait + RECHECK_SECS * f64::from(attempts.min(5)),
            }),
            (BreakerError::NoRetryLeft { hopeful }, _) => {
                Some(if hopeful { RECHECK_SECS } else { 0.5 } * (1.0 + random))
            }
        }
    }

    /// Requests admission, and again after each wait. `request` gets the call's allowance, and whether the attempt
    /// draws on the retry budget.
    pub async fn admit<'r>(
        mut self,
        engine: &Engine,
        retries: &mut RetryState,
        request: impl Fn(&CallAllowance, bool) -> AdmissionRequest<'r>,
    ) -> Result<Lease, AdmissionError> {
        loop {
            let (queued_at, request) = (engine.clock.now(), request(&retries.allowance, self.retry));
            let (observers, body_bytes) = (request.observers, request.body_bytes);
            let admitted = engine.limiter.admit(request).await;
            retries.allowance.waited += engine.clock.now() - queued_at;
            let Err(AdmissionError::Breaker(error)) = admitted else { return admitted };
            if !Box::pin(self.wait_to_retry(error, engine, observers, retries, body_bytes)).await {
                return admitted;
            }
        }
    }

    /// Sleeps until the next check. Returns whether to request admission again.
    async fn wait_to_retry(
        &mut self,
        breaker_error: BreakerError,
        engine: &Engine,
        observers: &dyn Observer,
        retries: &mut RetryState,
        body_bytes: usize,
    ) -> bool {
        let breaker_wait_secs = if let BreakerError::Open { wait, .. } = breaker_error { wait } else { 0.0 };
        let wait = self.next_check(breaker_error, retries.allowance.attempts, engine.random());
        let Some(wait) = wait.filter(|_| breaker_wait_secs <= retries.allowance.wait_left()) else { return false };
        // A call that has waited at an open breaker adds nothing to the provider's usual traffic, so it does not draw
        // on the retry budget.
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
