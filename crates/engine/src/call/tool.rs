//! Applies a named rate limit and breaker to a call that the program makes itself, to a tool or another API.

use std::sync::Arc;

use tidegate_policy::{
    Account, BreakerError, BreakerRules, CallAllowance, CallId, CircuitId, Class, ConfiguredLimits, Demand, Failure,
    PoolId, PoolSpec, Profile, ProviderFeedback, QueuePosition, Request, Settlement, Usage, Verdict,
};

use super::admission::{AdmissionWait, TargetLimits, pool_request};
use super::{RetryState, denial};
use crate::config::Kind;
use crate::hash::short_hash;
use crate::limiter::{AdmissionError, AdmissionRequest, Lease};
use crate::{Engine, Event, Refusal};

/// Effectively unlimited, since a tool may run for any time. The lease still ends when it is dropped or its replica
/// dies.
const LEASE_SECS: f64 = 30.0 * 86_400.0;

/// A service's limits and breaker rules. All calls under one name share a pool and a breaker.
#[derive(Debug)]
pub struct ServiceRules {
    name: Arc<str>,
    id: u64,
    pool: PoolSpec,
    breaker: BreakerRules,
}

impl ServiceRules {
    pub fn new(name: &str, limits: ConfiguredLimits, breaker: BreakerRules) -> ServiceRules {
        let pool = PoolSpec { name: name.into(), limits, preset: Kind::OpenaiCompatible.metering() };
        ServiceRules { name: name.into(), id: short_hash([b"service", name.as_bytes()]), pool, breaker }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

/// Why a tool is not run, or not run again.
#[derive(Debug)]
pub enum ToolError {
    Refused(Refusal),
    /// The tool will not be retried, so its last failure is the result.
    Failed,
}

/// Call [`begin`](ToolCall::begin), run the tool, then call [`succeeded`](ToolCall::succeeded) or
/// [`failed`](ToolCall::failed). Dropping a `ToolCall` gives up its queue position or concurrency slot.
pub struct ToolCall {
    engine: Arc<Engine>,
    service: Arc<ServiceRules>,
    id: CallId,
    profile: Profile,
    order: QueuePosition,
    retries: RetryState,
    lease: Option<Lease>,
    last_failure: Option<Class>,
}

impl ToolCall {
    /// `agent` names the agent that makes this call. The limit is shared fairly between agents.
    pub fn new(engine: Arc<Engine>, service: Arc<ServiceRules>, profile: &Profile, agent: &str) -> ToolCall {
        let limiter = &engine.limiter;
        limiter.configure_own_pool(PoolId(service.id), &service.pool, CircuitId(service.id), service.breaker);
        let id = limiter.new_call();
        let order = QueuePosition::new(profile.priority, short_hash([agent.as_bytes()]), limiter.now());
        let retries = RetryState::new(CallAllowance::new(profile, None, None), profile.retry);
        let profile = Profile { attempts_configured: true, ..*profile };
        ToolCall { engine, service, id, profile, order, retries, lease: None, last_failure: None }
    }

    pub fn attempts(&self) -> u32 {
        self.retries.allowance.attempts
    }

    /// Waits until the tool may run.
    pub async fn begin(&mut self) -> Result<(), ToolError> {
        let (engine, service) = (&*self.engine, &*self.service);
        let account = Account { credential: 0, model: 0 };
        let demand = Demand { output_cap: Some(0.0), ..Demand::default() };
        let request = pool_request(self.id, account, CircuitId(service.id), demand, self.order);
        let spec = || service.pool.clone();
        let new_request = || AdmissionRequest {
            label: &service.name,
            observers: &*engine.observer,
            pool: PoolId(service.id),
            spec: &spec,
            request: Request { lease: LEASE_SECS, ..request },
            claim: None,
            recompute_claim: &|| None,
            body_bytes: 0,
        };
        let wait = AdmissionWait::new(&self.profile, TargetLimits::default(), self.last_failure);
        let admission_error = match wait.admit(engine, &mut self.retries, new_request).await {
            Ok(lease) => {
                self.lease.insert(lease).mark_sent();
                self.retries.start_attempt(&*engine.observer, &service.name);
                return Ok(());
            }
            Err(AdmissionError::Breaker(BreakerError::NoRetryLeft { .. })) => return Err(ToolError::Failed),
            Err(admission_error) => admission_error,
        };
        let refusal =
            denial::refusal(&admission_error, &service.name, self.retries.allowance.max_wait(), engine.limiter.now());
        let (target, class, message) = (&*service.name, refusal.class, &*refusal.message);
        engine.observer.observe(&Event::Refused { target, class, message });
        Err(ToolError::Refused(refusal))
    }

    pub fn succeeded(&mut self) {
        let feedback = ProviderFeedback { readings: Vec::new(), verdict: Verdict::Accepted };
        self.lease.take().map(|lease| lease.finish(Some(feedback), Settlement::Used(Usage::default())));
    }

    /// Tells the pool and the breaker of a failure, and waits until the tool may run again.
    pub async fn failed(&mut self, failure: Failure, may_repeat: bool) -> Result<(), ToolError> {
        let (engine, attempt, target) = (&*self.engine, self.attempts(), &*self.service.name);
        let class = failure.class;
        self.last_failure = Some(class);
        // The tool's error message is left out, since it could contain anything.
        engine.observer.observe(&Event::AttemptFailed { target, attempt, class, status: None, cause: "" });
        let delay = self.retries.backoff_secs(engine, &failure);
        let mut verdict = self.retries.verdict(&failure, delay);
        if let Verdict::Throttled { throttle, .. } = &mut verdict {
            throttle.is_certain = true;
        }
        let Some(lease) = self.lease.take() else { return Err(ToolError::Failed) };
        lease.fail(verdict, Vec::new(), Settlement::Rejected, delay, &mut self.order);
        let should_retry = may_repeat && class.is_retryable() && self.retries.has_attempts_left();
        if should_retry && self.retries.back_off(engine, &*engine.observer, target, delay, 0).await {
            return self.begin().await;
        }
        Err(ToolError::Failed)
    }
}
