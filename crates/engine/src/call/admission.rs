//! Asks the limiter to admit an attempt. Waits for an open breaker to close, or for a spent retry budget to refill.

use tidegate_policy::{
    Account, BreakerError, CallAllowance, CallId, CircuitId, Class, Demand, Priority, Profile, QueuePosition, Request,
    Time,
};

use super::RetryState;
use crate::limiter::{AdmissionError, AdmissionRequest, Lease};
use crate::{Engine, Event, Observer};

/// Seconds for which an `interactive` call waits for a suspected outage to be confirmed or ruled out.
const IN_DOUBT_TIMEOUT_SECS: f64 = 3.0;
/// Seconds between checks while a breaker's probe is in flight, or while the retry budget is spent.
const RECHECK_SECS: f64 = 0.1;

/// How much of the call's wait and attempts one target may use. By default, it may use all.
#[derive(Clone, Copy, Default)]
pub(super) struct TargetLimits {
    /// Once the call's total wait reaches this many seconds, it moves on to another target or to the cache.
    pub stop_waiting_at: Option<f64>,
    /// Attempts reserved for the route's later targets.
    pub reserved_attempts: u32,
    /// This is the route's second pass. In an outage the call waits only briefly, so that it can check its other
    /// targets too.
    pub is_revisit: bool,
}

impl TargetLimits {
    pub fn has_fallback(self) -> bool {
        self.stop_waiting_at.is_some()
    }

    pub fn wait_left(self, allowance: &CallAllowance) -> f64 {
        self.stop_waiting_at.map_or(f64::MAX, |at| (at - allowance.waited).max(0.0)).min(allowance.wait_left())
    }
}

/// A request to a pool. The fields that are not given are zero, `None` or `false`.
pub(super) fn pool_request(
    call: CallId,
    account: Account,
    circuit: CircuitId,
    demand: Demand,
    order: QueuePosition,
) -> Request {
    Request {
        call,
        account,
        circuit,
        demand,
        order,
        task: 0,
        need: None,
        retry: false,
        has_fallback: false,
        deadline: Time::default(),
        lease: 0.0,
        has_failed: false,
        expects_long_reasoning: false,
    }
}

/// One attempt's wait for admission.
pub(super) struct AdmissionWait {
    priority: Priority,
    attempts_configured: bool,
    limits: TargetLimits,
    uses_retry_budget: bool,
    secs_at_open_breaker: f64,
}

impl AdmissionWait {
    pub fn new(profile: &Profile, limits: TargetLimits, last_failure: Option<Class>) -> AdmissionWait {
        let Profile { priority, attempts_configured, .. } = *profile;
        let uses_retry_budget = last_failure.is_some_and(Class::is_outage);
        AdmissionWait { priority, attempts_configured, limits, uses_retry_budget, secs_at_open_breaker: 0.0 }
    }

    /// Seconds until the next check, or `None` if the call gives up.
    fn next_check(&self, breaker_error: BreakerError, attempts: u32, random: f64) -> Option<f64> {
        let (waited, is_revisit) = (self.secs_at_open_breaker, self.limits.is_revisit);
        match (breaker_error, self.priority) {
            _ if self.limits.has_fallback() => None,
            (BreakerError::Open { in_doubt: true, .. }, _) if waited < IN_DOUBT_TIMEOUT_SECS => Some(RECHECK_SECS),
            (_, Priority::Interactive) => None,
            (BreakerError::NoRetryLeft { hopeful: false }, _) if self.attempts_configured || is_revisit => None,
            (BreakerError::Open { .. }, _) if is_revisit && waited > 0.0 => None,
            // `wait` is the time to the breaker's next probe. The call with the fewest attempts wakes first, to probe.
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

    /// Requests admission until it is granted or the call gives up. Sets `retry`, `has_fallback` and `deadline` in each
    /// request that `new_request` builds.
    pub async fn admit<'r>(
        mut self,
        engine: &Engine,
        retries: &mut RetryState,
        new_request: impl Fn() -> AdmissionRequest<'r>,
    ) -> Result<Lease, AdmissionError> {
        loop {
            let queued_at = engine.clock.now();
            let deadline = engine.limiter.now() + self.limits.wait_left(&retries.allowance);
            let mut admission = new_request();
            admission.request.retry = self.uses_retry_budget;
            admission.request.has_fallback = self.limits.has_fallback();
            admission.request.deadline = deadline;
            let (observers, body_bytes) = (admission.observers, admission.body_bytes);
            let admitted = engine.limiter.admit(admission).await;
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
        let open_for_secs = if let BreakerError::Open { wait, .. } = breaker_error { wait } else { 0.0 };
        let wait = self.next_check(breaker_error, retries.allowance.attempts, engine.random());
        let Some(wait) = wait.filter(|_| open_for_secs <= retries.allowance.wait_left()) else { return false };
        // The retry budget caps extra load on a provider. A call that waited at an open breaker is not extra load.
        self.secs_at_open_breaker += if matches!(breaker_error, BreakerError::Open { .. }) { wait } else { 0.0 };
        self.uses_retry_budget &= self.secs_at_open_breaker == 0.0;
        let why = match breaker_error {
            BreakerError::Open { .. } => "the breaker is open",
            BreakerError::NoRetryLeft { .. } => "the provider has had all the retries that it can take for now",
        };
        observers.observe(&Event::Held { why });
        retries.wait(engine, wait, body_bytes).await
    }
}
