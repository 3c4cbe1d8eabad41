//! A call's tries at one target: breaker, admit, send, classify, back off.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;

use http::response::Parts;
use tidegate_policy::{self as policy, BreakerError, Class, Denial, Priority};
use tidegate_wire::Api;

use super::attempt::{Attempt, Success};
use super::attempt_error::{AttemptError, SdkAdvice};
use super::breaker_wait::BreakerWait;
use super::relay::LEASE_SLACK;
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
    /// In words that never quote the prompt.
    pub why: String,
    /// Seconds until the target may do better.
    pub come_back: Option<f64>,
    /// The call may yet get its answer here.
    pub worth_waiting: bool,
    /// The call may go on to another target.
    pub movable: bool,
    /// What the caller gets if this is the end.
    pub reply: Reply,
}

/// How much of the call this target may have.
#[derive(Clone, Copy)]
pub(super) struct TargetLimits {
    /// How many seconds the call will have waited in all when it turns to another target or to the cache.
    pub stop_waiting_at: Option<f64>,
    /// Attempts that are kept for the targets after it.
    pub kept_attempts: u32,
    /// It stays only a moment in an outage, so that the other targets can be looked at too.
    pub glance: bool,
}

impl TargetLimits {
    pub const ALL: TargetLimits = TargetLimits { stop_waiting_at: None, kept_attempts: 0, glance: false };
}

impl<'a> Call<'a> {
    pub(super) async fn pursue(
        &mut self,
        upstream: &mut UpstreamRequest<'_>,
        share: TargetLimits,
        fallbacks: Option<&Fallbacks<'_, 'a>>,
        record: &mut CallReporter,
    ) -> Result<TargetResponse, Box<TargetError>> {
        let engine = self.engine;
        record.aim(&upstream.target);
        engine.lend_key_to_jobs(&self.caller, &upstream.target);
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
                .keep_time_for_reply(engine.fleet.limiter_state().slowest_reply(upstream.target.circuit), timeout);
        }
        let fallbacks =
            fallbacks.filter(|fallbacks| self.scan.replayable && fallbacks.next < fallbacks.plan.steps.len());
        let mut last: Option<AttemptError> = None;
        loop {
            let retry = last.as_ref().is_some_and(|last| last.failure.class.is_outage());
            let mut lease = match self.admit(upstream, retry, share, &record.observers).await {
                Ok(lease) => lease,
                Err(admission_error) => return Err(self.turned_away(upstream, &admission_error, last, record)),
            };
            self.retries.allowance.attempts += 1;
            let (number, sent) = (self.retries.allowance.attempts, engine.clock.now());
            record.observers.observe(&Event::Sent { target: &upstream.target.label, attempt: number });
            upstream.target.refresh_key();
            let biller = Biller::new(engine, &upstream.target, upstream.price, &self.caller, record.tracker.clone());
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
                        let hedged = Box::pin(self.hedge(attempt, (&lease, sent), fallbacks, record)).await;
                        record.aim(&upstream.target);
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
            record.attempt_failed(number, &attempt_error);
            last = Some(Box::pin(self.recover(upstream, attempt_error, lease, share, record)).await?);
        }
    }

    pub(super) fn wait_left(&self, share: TargetLimits) -> f64 {
        let allowance = &self.retries.allowance;
        share.stop_waiting_at.map_or(f64::MAX, |at| (at - allowance.waited).max(0.0)).min(allowance.wait_left())
    }

    async fn admit(
        &mut self,
        upstream: &UpstreamRequest<'_>,
        retry: bool,
        share: TargetLimits,
        observers: &Observers,
    ) -> Result<Lease, AdmissionError> {
        let has_fallback = share.stop_waiting_at.is_some();
        let mut breaker_wait =
            BreakerWait { glance: share.glance, has_fallback, ..BreakerWait::new(&self.caller.profile, retry) };
        let (engine, target, demand) = (self.engine, &upstream.target, upstream.scan.demand);
        loop {
            let caller = &self.caller;
            let claim = || engine.claim(caller, target, &upstream.price, &upstream.scan);
            let asked = engine.clock.now();
            let request = policy::Request {
                call: self.id,
                account: target.account,
                circuit: target.circuit,
                demand,
                order: self.order,
                task: self.caller.task_hash,
                need: self.caller.need,
                retry: breaker_wait.retry,
                has_fallback,
                deadline: engine.fleet.now() + self.wait_left(share),
                lease: upstream.patience() + LEASE_SLACK,
                has_failed: upstream.has_failed || upstream.was_known_to_fail,
                // Anthropic's streams ping while the model thinks.
                reasons_long: upstream.scan.reasons_long && !(demand.streamed && upstream.api == Api::Messages),
            };
            let ticket = AdmissionRequest {
                label: &target.label,
                observers,
                pool: target.pool,
                spec: &|| target.pool_spec(),
                request,
                claim: claim(),
                renewed_claim: &claim,
                body_bytes: upstream.body.len(),
            };
            let admitted = engine.fleet.admit(ticket).await;
            self.retries.allowance.waited += engine.clock.now() - asked;
            let Err(AdmissionError::Barred(breaker_error)) = admitted else { return admitted };
            if !Box::pin(breaker_wait.outwait(breaker_error, engine, observers, &mut self.retries, upstream.body.len()))
                .await
            {
                return admitted;
            }
        }
    }

    pub(super) fn refused(&self, refusal: &Refusal) -> Box<TargetError> {
        let Refusal { class, retry_after: come_back, .. } = *refusal;
        Box::new(TargetError {
            class,
            why: refusal.message.clone(),
            come_back,
            worth_waiting: matches!(class, Class::Deadline | Class::CircuitOpen | Class::Throttled),
            movable: true,
            reply: refusal.reply(self.api.dialect()),
        })
    }

    fn turned_away(
        &self,
        upstream: &UpstreamRequest,
        admission_error: &AdmissionError,
        last: Option<AttemptError>,
        record: &mut CallReporter,
    ) -> Box<TargetError> {
        let engine = self.engine;
        let refusal = denial::refusal(
            admission_error,
            &upstream.target.label,
            self.retries.allowance.max_wait(),
            engine.fleet.now(),
        );
        match (admission_error, last) {
            // The provider's own words say more than ours, and clients go by them.
            (_, Some(last)) if refusal.class == Class::Deadline && last.failure.class == Class::Throttled => {
                return self.failed_at(
                    upstream,
                    last,
                    refusal.retry_after,
                    refusal.retry_after.map_or(SdkAdvice::Stop, SdkAdvice::RetryAfter),
                );
            }
            (AdmissionError::Barred(BreakerError::NoRetryLeft { .. }), Some(last)) => {
                let advice = if self.caller.profile.fixed_attempts { SdkAdvice::Stop } else { SdkAdvice::None };
                return self.failed_at(upstream, last, Some(1.0), advice);
            }
            (AdmissionError::Barred(BreakerError::Open { .. }), Some(last))
                if self.caller.profile.priority == Priority::Interactive =>
            {
                return self.failed_at(upstream, last, refusal.retry_after, SdkAdvice::None);
            }
            (AdmissionError::Denied(Denial::KeyRejected), _) => record.excuse(true),
            (AdmissionError::Denied(Denial::NeverFits { limit, .. }), _) => record.excuse(!limit.is_configured()),
            _ => {}
        }
        engine.note_spent_budget(admission_error);
        let mut miss = self.refused(&refusal);
        if let (AdmissionError::Denied(Denial::Parked { .. }), Some(exhaustion)) =
            (admission_error, engine.quirks.exhaustion(&upstream.target).filter(|_| upstream.back.is_none()))
        {
            *miss.reply.status_mut() = exhaustion.status();
            *miss.reply.body_mut() = Payload::Whole(exhaustion.into_body());
        }
        miss
    }
}
