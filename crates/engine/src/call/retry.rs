//! The retry loop for one target: admit, send, and recover from a failure.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use http::response::Parts;
use tidegate_policy::{BreakerError, Class, Denial, Priority, Request, Time};
use tidegate_wire::Api;

use super::admission::{AdmissionWait, TargetLimits, pool_request};
use super::attempt::{Attempt, AttemptResult, Success};
use super::attempt_error::{AttemptError, SdkAdvice};
use super::conversation::Turn;
use super::relay::LEASE_SLACK_SECS;
use super::reporter::CallReporter;
use super::stall::Fallbacks;
use super::upstream_request::UpstreamRequest;
use super::{Call, denial};
use crate::billing::{AttemptBill, Biller};
use crate::event::Observers;
use crate::limiter::{AdmissionError, AdmissionRequest, Lease, Ticket};
use crate::{AuthFailure, Event, Payload, Refusal, Reply};

pub(super) struct TargetResponse {
    pub head: Parts,
    pub success: Success,
    pub lease: Lease,
    pub turn: Option<Turn>,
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
    /// The target's own error body, if it says that the request was invalid or named something unknown.
    pub rejection: Option<Bytes>,
    /// The reply that the caller gets if no other target answers.
    pub reply: Reply,
}

impl<'a> Call<'a> {
    /// Makes attempts at one target until it answers, or the call gives up on it.
    pub(super) async fn try_target(
        &mut self,
        upstream: &mut UpstreamRequest<'_>,
        limits: TargetLimits,
        fallbacks: Option<Fallbacks<'_, 'a>>,
        reporter: &mut CallReporter,
    ) -> Result<TargetResponse, Box<TargetError>> {
        let engine = self.engine;
        reporter.set_target(&upstream.target);
        engine.billing.resume_jobs_with_api_key(&self.caller, &upstream.target);
        if !upstream.has_failed {
            upstream.was_known_to_fail =
                engine.quirks.has_failed(&upstream.target, || self.fingerprint(), engine.clock.now());
        }
        if upstream.was_known_to_fail {
            self.retries.note_repeat();
        }
        if let Some(timeout) = self.caller.timeout.filter(|_| !self.scan.demand.streamed) {
            let slowest_reply = engine.limiter.limiter_state().slowest_reply(upstream.target.circuit);
            self.retries.allowance.keep_time_for_reply(slowest_reply, timeout);
        }
        let fallbacks =
            fallbacks.filter(|fallbacks| self.scan.replayable && fallbacks.next < fallbacks.plan.ranked.len());
        let mut last_error: Option<AttemptError> = None;
        loop {
            let last_failure = last_error.as_ref().map(|last_error| last_error.failure.class);
            if upstream.target.provider.login().is_some() {
                Box::pin(self.sign_in(upstream, limits, reporter)).await?;
            }
            let ticket = self.schedule(upstream, limits, &reporter.observers).await;
            let mut lease = match self.admit(upstream, last_failure, limits, &reporter.observers).await {
                Ok(lease) => lease,
                Err(error) => return Err(self.not_admitted(upstream, &error, last_error, reporter)),
            };
            lease.report_charges_to(self.caller.call_observer.as_ref());
            lease.ticket = ticket.inspect(Ticket::mark_sent);
            let sent = engine.clock.now();
            let number = self.retries.start_attempt(&reporter.observers, &upstream.target.label);
            let attempt_error = match self.send(upstream, &mut lease, sent, fallbacks, reporter).await {
                Some(Ok((head, success))) => return Ok(TargetResponse { head, success, lease, turn: None }),
                Some(Err(attempt_error)) => attempt_error,
                None => {
                    self.withdraw(upstream, lease, sent, &reporter.observers);
                    continue;
                }
            };
            attempt_error.show_message(
                reporter.observers.call_observer.as_ref(),
                &upstream.body,
                &upstream.target.label,
            );
            reporter.attempt_failed(number, &attempt_error);
            last_error = Some(Box::pin(self.recover(upstream, attempt_error, lease, limits, reporter)).await?);
        }
    }

    async fn sign_in(
        &mut self,
        upstream: &mut UpstreamRequest<'_>,
        limits: TargetLimits,
        reporter: &mut CallReporter,
    ) -> Result<(), Box<TargetError>> {
        let (started, max_wait) = (self.engine.clock.now(), limits.wait_left(&self.retries.allowance));
        let signed_in = upstream.target.sign_in(max_wait).await;
        self.retries.allowance.waited += self.engine.clock.now() - started;
        signed_in.map_err(|refusal| {
            if refusal.class == Class::Auth {
                let event = Event::AuthFailed { target: &upstream.target.label, kind: AuthFailure::SignIn };
                self.engine.observer.observe(&event);
            }
            reporter.mark_blameless(true);
            self.refused(&refusal)
        })
    }

    async fn admit(
        &mut self,
        upstream: &UpstreamRequest<'_>,
        last_failure: Option<Class>,
        limits: TargetLimits,
        observers: &Observers,
    ) -> Result<Lease, AdmissionError> {
        let (engine, target, demand) = (self.engine, &upstream.target, upstream.scan.demand);
        let claim = || engine.billing.claim(&self.caller, target, &upstream.price, &upstream.scan);
        let spec = || target.pool_spec();
        // Anthropic's streams ping while the model thinks.
        let pings_while_thinking = demand.streamed && upstream.api == Api::Messages;
        let new_request = || AdmissionRequest {
            label: &target.label,
            observers,
            pool: target.pool,
            spec: &spec,
            request: Request {
                task: self.caller.task_hash,
                need: self.caller.need,
                lease: upstream.reply_timeout() + LEASE_SLACK_SECS,
                has_failed: upstream.has_failed || upstream.was_known_to_fail,
                expects_long_reasoning: upstream.scan.expects_long_reasoning && !pings_while_thinking,
                ..pool_request(self.id, target.account, target.circuit, demand, self.order)
            },
            claim: claim(),
            recompute_claim: &claim,
            body_bytes: upstream.body.len(),
        };
        let wait = AdmissionWait::new(&self.caller.profile, limits, last_failure);
        wait.admit(engine, &mut self.retries, new_request).await
    }

    /// Opens a bill for the attempt, and sends the attempt. If the target stalls, races it against `fallbacks`.
    /// Returns `None` if the scheduler withdraws the attempt.
    async fn send(
        &mut self,
        upstream: &mut UpstreamRequest<'_>,
        lease: &mut Lease,
        sent: Time,
        fallbacks: Option<Fallbacks<'_, 'a>>,
        reporter: &mut CallReporter,
    ) -> Option<AttemptResult> {
        upstream.target.refresh_key();
        let UpstreamRequest { target, scan, price, .. } = &*upstream;
        let biller = Biller::new(&self.engine.billing, target, *price, &self.caller, reporter.tracker.clone());
        lease.bill = Some(AttemptBill::new(biller, target, scan, &self.caller));
        // A provider finishes and bills a non-streamed or background call, whether or not anybody waits for it.
        let is_billed_anyway = (!scan.demand.streamed || scan.in_background) && !price.price.is_free();
        self.status.outlasts_caller.store(is_billed_anyway && lease.has_budgets(), Relaxed);
        self.status.in_flight.store(true, Relaxed);
        let (result, retries) = {
            let attempt = Attempt { call: self, upstream, lease, has_fallback: fallbacks.is_some(), sent };
            let mut running = pin!(attempt.run());
            tokio::select! {
                biased;
                result = &mut running => (Some(result), self.retries),
                Some(()) = OptionFuture::from(lease.ticket.as_ref().map(Ticket::withdrawn)) => (None, self.retries),
                fallbacks = self.until_stuck(lease, fallbacks) => {
                    let (result, retries) = Box::pin(self.hedge(&attempt, running, fallbacks, reporter)).await;
                    reporter.set_target(target);
                    (Some(result), retries)
                }
            }
        };
        self.retries = retries;
        self.status.in_flight.store(false, Relaxed);
        result
    }

    pub(super) fn refused(&self, refusal: &Refusal) -> Box<TargetError> {
        let Refusal { class, retry_after: retry_in, .. } = *refusal;
        Box::new(TargetError {
            class,
            why: refusal.message.clone(),
            retry_in,
            worth_waiting: matches!(class, Class::Deadline | Class::CircuitOpen | Class::Throttled),
            can_fall_back: true,
            rejection: None,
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
        let max_wait = self.retries.allowance.max_wait();
        let refusal = denial::refusal(admission_error, &upstream.target.label, max_wait, engine.limiter.now());
        match (admission_error, last_error) {
            // Prefer the provider's own error: it says more than ours, and clients match on it.
            (_, Some(last_error))
                if refusal.class == Class::Deadline && last_error.failure.class == Class::Throttled =>
            {
                let advice = refusal.retry_after.map_or(SdkAdvice::Stop, SdkAdvice::RetryAfter);
                return self.target_error(upstream, last_error, refusal.retry_after, advice);
            }
            (AdmissionError::Breaker(BreakerError::NoRetryLeft { .. }), Some(last_error)) => {
                let advice = SdkAdvice::after_last_attempt(&self.caller.profile);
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
        // While the account is out of credit, the caller gets the provider's own error for that.
        if let AdmissionError::Denied(Denial::Parked { .. }) = admission_error
            && upstream.translator.is_none()
            && let Some(exhaustion) = engine.quirks.exhaustion(&upstream.target)
        {
            *error.reply.status_mut() = exhaustion.status();
            *error.reply.body_mut() = Payload::Whole(exhaustion.into_body());
        }
        error
    }
}
