//! The retry loop for one target: check the breaker, admit, send, classify, back off.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;

use http::response::Parts;
use tidegate_policy::{self as policy, BreakerError, CallAllowance, Class, Denial, Priority};
use tidegate_wire::Api;

use super::attempt::{Attempt, Success};
use super::attempt_error::{AttemptError, SdkAdvice};
use super::breaker_wait::BreakerWait;
use super::relay::LEASE_SLACK_SECS;
use super::reporter::CallReporter;
use super::stall::Fallbacks;
use super::upstream_request::UpstreamRequest;
use super::{Call, denial};
use crate::billing::{AttemptBill, Biller};
use crate::event::Observers;
use crate::limiter::{AdmissionError, AdmissionRequest, Lease};
use crate::{Event, Observer, Payload, Refusal, Reply};

pub(super) struct TargetResponse {
    pub head: Parts,
    pub success: Success,
    pub lease: Lease,
}

/// Why a target gave no answer.
pub(super) struct TargetError {
    pub class: Class,
    /// A description that never quotes the prompt.
    pub why: String,
    /// Seconds until the target is worth trying again.
    pub retry_in: Option<f64>,
    /// The target may still answer if the call waits.
    pub worth_waiting: bool,
    /// The call may go on to another target.
    pub can_fall_back: bool,
    /// The reply that the caller gets if no other target answers.
    pub reply: Reply,
}

/// How much of the call's wait and attempts one target may use.
#[derive(Clone, Copy)]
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
    pub const UNLIMITED: TargetLimits = TargetLimits { stop_waiting_at: None, reserved_attempts: 0, is_revisit: false };

    fn wait_left(self, allowance: &CallAllowance) -> f64 {
        self.stop_waiting_at.map_or(f64::MAX, |at| (at - allowance.waited).max(0.0)).min(allowance.wait_left())
    }
}

impl<'a> Call<'a> {
    pub(super) async fn try_target(
        &mut self,
        upstream: &mut UpstreamRequest<'_>,
        limits: TargetLimits,
        fallbacks: Option<&Fallbacks<'_, 'a>>,
        reporter: &mut CallReporter,
    ) -> Result<TargetResponse, Box<TargetError>> {
        let engine = self.engine;
        reporter.set_target(&upstream.target);
        engine.billing.resume_jobs_with_key(&self.caller, &upstream.target);
        if !upstream.has_failed {
            upstream.was_known_to_fail =
                engine.quirks.has_failed(&upstream.target, || self.fingerprint(), engine.clock.now());
        }
        if upstream.was_known_to_fail {
            self.retries.note_repeat();
        }
        if let Some(timeout) = self.caller.timeout.filter(|_| !self.scan.demand.streamed) {
            self.retries
                .allowance
                .keep_time_for_reply(engine.limiter.limiter_state().slowest_reply(upstream.target.circuit), timeout);
        }
        let fallbacks =
            fallbacks.filter(|fallbacks| self.scan.replayable && fallbacks.next < fallbacks.plan.steps.len());
        let mut last_error: Option<AttemptError> = None;
        loop {
            let retry = last_error.as_ref().is_some_and(|last_error| last_error.failure.class.is_outage());
            let mut lease = match self.admit(upstream, retry, limits, &reporter.observers).await {
                Ok(lease) => lease,
                Err(admission_error) => {
                    return Err(self.not_admitted(upstream, &admission_error, last_error, reporter));
                }
            };
            self.retries.allowance.attempts += 1;
            let (number, sent) = (self.retries.allowance.attempts, engine.clock.now());
            reporter.observers.observe(&Event::Sent { target: &upstream.target.label, attempt: number });
            upstream.target.refresh_key();
            let biller =
                Biller::new(&engine.billing, &upstream.target, upstream.price, &self.caller, reporter.tracker.clone());
            lease.bill = Some(AttemptBill::new(biller, &upstream.target, &upstream.scan, &self.caller));
            // A provider finishes such a call, and bills it, whether or not anybody waits for it.
            let is_billed_anyway =
                (!upstream.scan.demand.streamed || upstream.scan.in_background) && !upstream.price.price.is_free();
            self.status.outlasts_caller.store(is_billed_anyway && lease.has_budgets(), Relaxed);
            self.status.in_flight.store(true, Relaxed);
            let (attempted, retries) = {
                let attempt = Attempt { call: self, upstream, lease: &lease, has_fallback: fallbacks.is_some(), sent };
                let mut attempt = pin!(attempt.run());
                let unhedged = tokio::select! {
                    biased;
                    attempted = &mut attempt => Some(attempted),
                    () = self.until_stuck(&lease, fallbacks) => None,
                };
                match (unhedged, fallbacks) {
                    (Some(attempted), _) => (attempted, self.retries),
                    (None, None) => (attempt.await, self.retries),
                    (None, Some(fallbacks)) => {
                        let hedged = Box::pin(self.hedge(attempt, (&lease, sent), fallbacks, reporter)).await;
                        reporter.set_target(&upstream.target);
                        hedged
                    }
                }
            };
            self.retries = retries;
            self.status.in_flight.store(false, Relaxed);
            let attempt_error = match attempted {
                Ok((head, success)) => return Ok(TargetResponse { head, success, lease }),
                Err(attempt_error) => attempt_error,
            };
            reporter.attempt_failed(number, &attempt_error);
            last_error = Some(Box::pin(self.recover(upstream, attempt_error, lease, limits, reporter)).await?);
        }
    }

    pub(super) fn wait_left(&self, limits: TargetLimits) -> f64 {
        limits.wait_left(&self.retries.allowance)
    }

    async fn admit(
        &mut self,
        upstream: &UpstreamRequest<'_>,
        retry: bool,
        limits: TargetLimits,
        observers: &Observers,
    ) -> Result<Lease, AdmissionError> {
        let has_fallback = limits.stop_waiting_at.is_some();
        let breaker_wait = BreakerWait {
            is_revisit: limits.is_revisit,
            has_fallback,
            ..BreakerWait::new(&self.caller.profile, retry)
        };
        let (engine, target, demand) = (self.engine, &upstream.target, upstream.scan.demand);
        let claim = || engine.billing.claim(&self.caller, target, &upstream.price, &upstream.scan);
        let spec = || target.pool_spec();
        let request = |allowance: &CallAllowance, retry| {
            let request = policy::Request {
                call: self.id,
                account: target.account,
                circuit: target.circuit,
                demand,
                order: self.order,
                task: self.caller.task_hash,
                need: self.caller.need,
                retry,
                has_fallback,
                deadline: engine.limiter.now() + limits.wait_left(allowance),
                lease: upstream.reply_timeout() + LEASE_SLACK_SECS,
                has_failed: upstream.has_failed || upstream.was_known_to_fail,
                // Anthropic's streams ping while the model thinks.
                expects_long_reasoning: upstream.scan.expects_long_reasoning
                    && !(demand.streamed && upstream.api == Api::Messages),
            };
            AdmissionRequest {
                label: &target.label,
                observers,
                pool: target.pool,
                spec: &spec,
                request,
                claim: claim(),
                renewed_claim: &claim,
                body_bytes: upstream.body.len(),
            }
        };
        breaker_wait.admit(engine, &mut self.retries, request).await
    }

    pub(super) fn refused(&self, refusal: &Refusal) -> Box<TargetError> {
        let Refusal { class, retry_after: retry_in, .. } = *refusal;
        Box::new(TargetError {
            class,
            why: refusal.message.clone(),
            retry_in,
            worth_waiting: matches!(class, Class::Deadline | Class::CircuitOpen | Class::Throttled),
            can_fall_back: true,
            reply: refusal.reply(self.api.dialect()),
        })
    }

    fn not_admitted(
        &self,
        upstream: &UpstreamRequest,
        admission_error: &AdmissionError,
        last_error: Option<AttemptError>,
        reporter: &mut CallReporter,
    ) -> Box<TargetError> {
        let engine = self.engine;
        let refusal = denial::refusal(
            admission_error,
            &upstream.target.label,
            self.retries.allowance.max_wait(),
            engine.limiter.now(),
        );
        match (admission_error, last_error) {
            // Prefer the provider's own error: it says more than ours, and clients match on it.
            (_, Some(last_error))
                if refusal.class == Class::Deadline && last_error.failure.class == Class::Throttled =>
            {
                return self.target_error(
                    upstream,
                    last_error,
                    refusal.retry_after,
                    refusal.retry_after.map_or(SdkAdvice::Stop, SdkAdvice::RetryAfter),
                );
            }
            (AdmissionError::Breaker(BreakerError::NoRetryLeft { .. }), Some(last_error)) => {
                let advice = if self.caller.profile.attempts_configured { SdkAdvice::Stop } else { SdkAdvice::None };
                return self.target_error(upstream, last_error, Some(1.0), advice);
            }
            (AdmissionError::Breaker(BreakerError::Open { .. }), Some(last_error))
                if self.caller.profile.priority == Priority::Interactive =>
            {
                return self.target_error(upstream, last_error, refusal.retry_after, SdkAdvice::None);
            }
            (AdmissionError::Denied(Denial::KeyRejected), _) => reporter.mark_blameless(true),
            (AdmissionError::Denied(Denial::NeverFits { limit, .. }), _) => {
                reporter.mark_blameless(!limit.is_configured())
            }
            _ => {}
        }
        engine.billing.note_spent_budget(admission_error);
        let mut error = self.refused(&refusal);
        if let (AdmissionError::Denied(Denial::Parked { .. }), Some(exhaustion)) =
            (admission_error, engine.quirks.exhaustion(&upstream.target).filter(|_| upstream.translator.is_none()))
        {
            *error.reply.status_mut() = exhaustion.status();
            *error.reply.body_mut() = Payload::Whole(exhaustion.into_body());
        }
        error
    }
}
