//! What a call does after a failed attempt: back off and try again, or give up on the target.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_policy::{Class, FailedAttempt, Requeue, RetryDecision, Verdict};

use super::Call;
use super::admission::TargetLimits;
use super::attempt_error::{AttemptError, SdkAdvice};
use super::idempotency::StoreResponse;
use super::reporter::CallReporter;
use super::retry::TargetError;
use super::upstream_request::{AskUsage, UpstreamRequest};
use crate::denial::key_rejected_text;
use crate::limiter::Lease;
use crate::{AuthFailure, Event};

/// The SDKs finish their retries within this many seconds, so a call that has waited longer tells its SDK not to retry.
const SDK_RETRY_WINDOW_SECS: f64 = 60.0;
/// A call with at least this many seconds of wait left shortens its backoff to fit in a last attempt.
const MIN_LAST_WAIT_SECS: f64 = 1.0;
/// If only one request keeps failing, the breaker suspects that request rather than the provider. It does so for as
/// long as the call waited, and for at least this many seconds.
const MIN_SUSPECT_SECS: f64 = 5.0;

impl UpstreamRequest<'_> {
    /// Whether the provider rejected the gateway's own API key. A 403 does not count: it may concern only this request.
    fn is_key_rejected(&self, attempt_error: &AttemptError) -> bool {
        self.target.provider.key.is_some() && attempt_error.failure.class == Class::Auth && attempt_error.status != 403
    }
}

impl Call<'_> {
    /// Settles a failed attempt. Returns `Ok` with its error once it is time to retry, or `Err` to leave the target.
    pub(super) async fn recover(
        &mut self,
        upstream: &mut UpstreamRequest<'_>,
        mut attempt_error: AttemptError,
        mut lease: Lease,
        limits: TargetLimits,
        reporter: &mut CallReporter,
    ) -> Result<AttemptError, Box<TargetError>> {
        let (engine, failure, profile) = (self.engine, attempt_error.failure, self.caller.profile);
        let (id, circuit, now) = (self.id, upstream.target.circuit, engine.limiter.now());
        if failure.class == Class::QuotaExhausted
            && upstream.translator.is_none()
            && !upstream.target.is_adapted_for_cloud
            && let Some(reply) = attempt_error.provider_reply()
        {
            engine.quirks.note_exhaustion(&upstream.target, reply);
        }
        upstream.has_failed |= failure.class.is_outage();
        reporter.mark_blameless(failure.class == Class::Auth && upstream.target.provider.key.is_some());

        let health = || engine.limiter.limiter_state().health(circuit, id);
        let backoff = upstream.failures.delay(&profile, &failure, &health(), engine.random(), now);
        // A token can be revoked or expire early. That says nothing about the account until a new one fails too.
        let has_new_token = failure.class == Class::Auth
            && !std::mem::replace(&mut upstream.has_renewed_login, true)
            && upstream.target.renew_login().await;
        if failure.class == Class::Auth && !has_new_token {
            let kind = match upstream.target.provider.key {
                None => AuthFailure::CallersKey,
                Some(_) if upstream.is_key_rejected(&attempt_error) => AuthFailure::ConfiguredKey,
                Some(_) => AuthFailure::Forbidden,
            };
            engine.observer.observe(&Event::AuthFailed { target: &upstream.target.label, kind });
        }
        let verdict = match upstream.is_key_rejected(&attempt_error) && !has_new_token {
            true => Verdict::KeyRejected,
            false => self.retries.verdict(&failure, backoff),
        };
        let readings = std::mem::take(&mut attempt_error.readings);
        let was_answered = attempt_error.provider_reply().is_none()
            && attempt_error.usage.as_ref().is_some_and(|usage| usage.is_final);
        attempt_error.usage.take().map(|usage| lease.note_usage(*usage));
        let requeue = lease.fail(verdict, readings, attempt_error.settlement(), backoff, &mut self.order);
        reporter.track(|progress| progress.last_charge = None);
        if self.status.is_abandoned.load(Relaxed) {
            let mut error = self.target_error(upstream, attempt_error, None, SdkAdvice::Stop);
            error.can_fall_back = false;
            return Err(error);
        }
        if requeue == Requeue::NeverFits {
            attempt_error.failure = Class::TooLarge.into();
        }
        if upstream.ask_usage == AskUsage::Yes && attempt_error.is_about_field(b"stream_options") {
            // The provider rejected the `stream_options` that we added, so this attempt is not counted.
            upstream.ask_usage = AskUsage::Withdrawn;
            self.retries.allowance.grant_attempts(1);
            return Ok(attempt_error);
        }
        if has_new_token {
            self.retries.allowance.grant_attempts(1);
            return Ok(attempt_error);
        }
        if !attempt_error.is_retry_useful(self.scan.replayable) {
            return Err(self.target_error(upstream, attempt_error, None, SdkAdvice::Stop));
        }

        let (health, attempts_left) = (health(), self.retries.allowance.attempts_left());
        let attempt = FailedAttempt {
            failure,
            may_be_billed: attempt_error.may_be_billed,
            status: attempt_error.status.as_u16(),
            stray_share: match requeue {
                // The share of all calls that get an isolated 429. A 429 that names a limit is not isolated.
                Requeue::Alone { stray_share } if failure.named.is_none() => Some(stray_share),
                _ => None,
            },
            attempts_left,
            is_repeat: upstream.was_known_to_fail,
        };
        let is_throttle = failure.class == Class::Throttled;
        let max_wait = if is_throttle { self.retries.allowance.max_wait() } else { self.caller.outage_wait };
        let decision = upstream.failures.judge(&profile, &attempt, &health, max_wait, now);
        let wait_left = limits.wait_left(&self.retries.allowance);
        let may_shorten_backoff = !limits.has_fallback() && failure.wait.is_none() && !profile.attempts_configured;
        let delay =
            if may_shorten_backoff && wait_left >= MIN_LAST_WAIT_SECS { backoff.min(wait_left) } else { backoff };
        let should_fall_back = limits.reserved_attempts > 0
            && (attempts_left <= limits.reserved_attempts
                || attempt_error.is_timeout()
                || (failure.class.is_outage() && health.others_are_failing));
        let skips_open_breaker = limits.has_fallback() && engine.limiter.limiter_state().is_open(circuit);
        let leaves_target = should_fall_back || skips_open_breaker || (limits.is_revisit && failure.class.is_outage());
        if decision == RetryDecision::Retry && !leaves_target && delay <= wait_left {
            let (target, body_bytes) = (&upstream.target.label, upstream.body.len());
            if self.retries.back_off(engine, &reporter.observers, target, delay, body_bytes).await {
                return Ok(attempt_error);
            }
        }

        if failure.class.is_retryable() {
            engine.quirks.note_failed_request(&upstream.target, self.fingerprint(), engine.clock.now());
        }
        let (waited, has_provider_reply) = (self.retries.allowance.waited, attempt_error.provider_reply().is_some());
        let may_be_request_fault = has_provider_reply && (is_throttle || failure.class == Class::ServerError);
        if may_be_request_fault && decision == RetryDecision::Blame {
            engine.limiter.limiter_state().note_bad_request(circuit, upstream.failures.status(), now);
        } else if may_be_request_fault
            && !leaves_target
            && !health.is_down
            && (upstream.was_known_to_fail || upstream.failures.is_alone())
        {
            let suspect_secs = waited.max(MIN_SUSPECT_SECS);
            engine.limiter.limiter_state().note_suspect_request(circuit, upstream.failures.status(), suspect_secs, now);
        }
        let advice = match decision {
            RetryDecision::Retry if is_throttle => SdkAdvice::RetryAfter(backoff),
            _ if profile.attempts_configured => SdkAdvice::Stop,
            // The provider answered, so without a gateway the SDK would not retry, and each retry is billed.
            _ if was_answered => SdkAdvice::Stop,
            _ if is_throttle && attempt.stray_share.is_none() => SdkAdvice::None,
            RetryDecision::Blame if !is_throttle => SdkAdvice::Stop,
            _ if waited >= SDK_RETRY_WINDOW_SECS => SdkAdvice::Stop,
            _ => SdkAdvice::None,
        };
        Err(self.target_error(upstream, attempt_error, (decision == RetryDecision::Retry).then_some(backoff), advice))
    }

    /// Builds the error for a target that the call gives up on. `retry_in` is set if a later retry could succeed.
    pub(super) fn target_error(
        &self,
        upstream: &UpstreamRequest,
        mut attempt_error: AttemptError,
        retry_in: Option<f64>,
        advice: SdkAdvice,
    ) -> Box<TargetError> {
        let (class, dialect) = (attempt_error.failure.class, self.api.dialect());
        let may_have_acted =
            attempt_error.is_retry_useful(true) && !attempt_error.is_retry_useful(self.scan.replayable);
        let can_fall_back = match class {
            _ if may_have_acted => false,
            Class::InvalidRequest => upstream.is_fallback,
            Class::ContentFilter => false,
            Class::Auth => {
                upstream.is_fallback || upstream.target.provider.key.is_some() || !upstream.target.secrets.any()
            }
            _ => true,
        };
        let (why, worth_waiting) = (attempt_error.summary(), retry_in.is_some());
        let is_rejection = matches!(class, Class::InvalidRequest | Class::NotFound);
        let rejection = attempt_error.provider_reply().filter(|_| is_rejection).map(|reply| reply.body().clone());
        let retry_in = retry_in.or(attempt_error.failure.wait);
        if upstream.is_key_rejected(&attempt_error) && !self.status.is_in_process {
            attempt_error.cause.insert_str(0, &format!("Tidegate: {}. ", key_rejected_text(&upstream.target.label)));
            attempt_error.rewrite_body(dialect);
        } else if upstream.translator.is_some() || upstream.target.is_adapted_for_cloud {
            attempt_error.rewrite_body(dialect);
        }
        let mut reply = attempt_error.into_reply(dialect, advice);
        // Store the error under any idempotency key: sending the request again could repeat a side effect, or would
        // fail in the same way.
        if may_have_acted || matches!(class, Class::InvalidRequest | Class::ContextLength | Class::ContentFilter) {
            StoreResponse::mark(&mut reply);
        }
        Box::new(TargetError { class, why, retry_in, worth_waiting, can_fall_back, rejection, reply })
    }
}
