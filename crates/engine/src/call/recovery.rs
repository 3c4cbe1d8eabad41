//! What a call does after a failed attempt: back off and try again, or give up on the target.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_policy::{Class, FailedAttempt, Requeue, RetryDecision, Verdict};

use super::Call;
use super::attempt_error::{AttemptError, SdkAdvice};
use super::idempotency::StoreResponse;
use super::reporter::CallReporter;
use super::retry::{TargetError, TargetLimits};
use super::upstream_request::{AskUsage, UpstreamRequest};
use crate::limiter::Lease;
use crate::{Event, Observer};

/// The SDKs' retries are over within this many seconds, so a call that has lasted longer has outlasted them.
const SDK_RETRIES_SPAN: f64 = 60.0;
/// A call with this many seconds left of its wait gets a last attempt at the end of it.
const LAST_ATTEMPT: f64 = 1.0;
/// A request that has failed alone is compared with the next one for as long as it has waited, or this many seconds.
const MIN_SUSPECTED: f64 = 5.0;

impl UpstreamRequest<'_> {
    /// Whether the provider has rejected a key that the gateway gave it. A 403 may be about one request.
    fn has_lost_its_key(&self, attempt_error: &AttemptError) -> bool {
        self.target.provider.key.is_some() && attempt_error.failure.class == Class::Auth && attempt_error.status != 403
    }
}

impl Call<'_> {
    /// Settles a failed attempt and waits for the next, or gives up on the target.
    pub(super) async fn recover(
        &mut self,
        upstream: &mut UpstreamRequest<'_>,
        mut attempt_error: AttemptError,
        mut lease: Lease,
        share: TargetLimits,
        record: &mut CallReporter,
    ) -> Result<AttemptError, Box<TargetError>> {
        let (engine, failure, profile) = (self.engine, attempt_error.failure, self.caller.profile);
        let (id, circuit, now) = (self.id, upstream.target.circuit, engine.fleet.now());
        self.remember(upstream, &attempt_error, record);
        let health = || engine.fleet.limiter_state().health(circuit, id);
        let backoff = upstream.failures.delay(&profile, &failure, &health(), engine.random(), now);
        let verdict = match upstream.has_lost_its_key(&attempt_error) {
            true => Verdict::KeyRejected,
            false => self.retries.verdict(&failure, backoff),
        };
        let readings = std::mem::take(&mut attempt_error.readings);
        let was_answered =
            attempt_error.provider_reply().is_none() && attempt_error.seen.as_ref().is_some_and(|seen| seen.is_final);
        attempt_error.seen.take().map(|seen| lease.note_usage(*seen));
        let requeue = lease.fail(verdict, readings, attempt_error.ending(), backoff, &mut self.order);
        record.track(|progress| progress.last_charge = None);
        if self.status.is_abandoned.load(Relaxed) {
            return Err(Box::new(TargetError {
                movable: false,
                ..*self.failed_at(upstream, attempt_error, None, SdkAdvice::Stop)
            }));
        }
        if requeue == Requeue::NeverFits {
            attempt_error.failure = Class::TooLarge.into();
        }
        if upstream.ask_usage == AskUsage::Yes && attempt_error.is_about(b"stream_options") {
            // Our own edit was refused, which costs the caller no attempt.
            upstream.ask_usage = AskUsage::Withdrawn;
            self.retries.allowance.grant_attempts(1);
            return Ok(attempt_error);
        }
        if !attempt_error.can_succeed(self.scan.replayable) {
            return Err(self.failed_at(upstream, attempt_error, None, SdkAdvice::Stop));
        }

        let (health, attempts_left) = (health(), self.retries.allowance.attempts_left());
        let attempt = FailedAttempt {
            failure,
            may_be_billed: attempt_error.may_be_billed,
            status: attempt_error.status.as_u16(),
            stray_share: match requeue {
                // A limit that is named is no fault of one request's.
                Requeue::Alone { stray_share } if failure.named.is_none() => Some(stray_share),
                _ => None,
            },
            attempts_left,
            is_repeat: upstream.was_known_to_fail,
        };
        let is_throttle = failure.class == Class::Throttled;
        let max_wait = if is_throttle { self.retries.allowance.max_wait() } else { self.caller.outage_wait };
        let decision = upstream.failures.judge(&profile, &attempt, &health, max_wait, now);
        let wait_left = self.wait_left(share);
        let is_last = share.stop_waiting_at.is_none() && failure.wait.is_none() && !profile.fixed_attempts;
        let delay = if is_last && wait_left >= LAST_ATTEMPT { backoff.min(wait_left) } else { backoff };
        let moves_on = share.kept_attempts > 0
            && (attempts_left <= share.kept_attempts
                || attempt_error.is_timeout()
                || (failure.class.is_outage() && health.others_fail));
        let takes_turns = share.stop_waiting_at.is_some() && engine.fleet.limiter_state().is_open(circuit);
        let leaves = moves_on || takes_turns || (share.glance && failure.class.is_outage());
        if decision == RetryDecision::Retry && !leaves && delay <= wait_left {
            record.observers.observe(&Event::Retrying { target: &upstream.target.label, delay });
            if engine.wait(&mut self.retries, delay, upstream.body.len()).await {
                return Ok(attempt_error);
            }
        }

        if failure.class.is_retryable() {
            engine.quirks.note_failed_request(&upstream.target, self.fingerprint(), engine.clock.now());
        }
        let (waited, has_status) = (self.retries.allowance.waited, attempt_error.provider_reply().is_some());
        let may_be_the_request = has_status && (is_throttle || failure.class == Class::ServerError);
        if may_be_the_request && decision == RetryDecision::Blame {
            engine.fleet.limiter_state().note_bad_request(circuit, upstream.failures.status(), now);
        } else if may_be_the_request
            && !leaves
            && !health.is_down
            && (upstream.was_known_to_fail || upstream.failures.is_alone())
        {
            engine.fleet.limiter_state().note_suspect_request(
                circuit,
                upstream.failures.status(),
                waited.max(MIN_SUSPECTED),
                now,
            );
        }
        let advice = match decision {
            RetryDecision::Retry if is_throttle => SdkAdvice::RetryAfter(backoff),
            _ if profile.fixed_attempts => SdkAdvice::Stop,
            // The SDK would not have sent it again at all, and each time is paid for.
            _ if was_answered => SdkAdvice::Stop,
            _ if is_throttle && attempt.stray_share.is_none() => SdkAdvice::None,
            RetryDecision::Blame if !is_throttle => SdkAdvice::Stop,
            _ if waited >= SDK_RETRIES_SPAN => SdkAdvice::Stop,
            _ => SdkAdvice::None,
        };
        Err(self.failed_at(upstream, attempt_error, (decision == RetryDecision::Retry).then_some(backoff), advice))
    }

    /// Keeps what later calls have to know of a failure.
    fn remember(&self, upstream: &mut UpstreamRequest, attempt_error: &AttemptError, record: &mut CallReporter) {
        let (quirks, class) = (&self.engine.quirks, attempt_error.failure.class);
        if let Some(reply) =
            attempt_error.provider_reply().filter(|_| class == Class::QuotaExhausted && upstream.back.is_none())
        {
            quirks.note_exhaustion(&upstream.target, reply);
        }
        upstream.has_failed |= class.is_outage();
        record.excuse(class == Class::Auth && upstream.target.provider.key.is_some());
    }

    /// `come_back` is set if only waiting stood in the way of another try.
    pub(super) fn failed_at(
        &self,
        upstream: &UpstreamRequest,
        attempt_error: AttemptError,
        come_back: Option<f64>,
        advice: SdkAdvice,
    ) -> Box<TargetError> {
        let (class, dialect) = (attempt_error.failure.class, self.api.dialect());
        let may_have_acted = attempt_error.can_succeed(true) && !attempt_error.can_succeed(self.scan.replayable);
        let movable = match class {
            _ if may_have_acted => false,
            // After a translation, the fault may be ours.
            Class::InvalidRequest => upstream.back.is_some(),
            Class::ContentFilter => false,
            Class::Auth => upstream.target.provider.key.is_some() || !upstream.target.secrets.any(),
            _ => true,
        };
        let (why, worth_waiting) = (attempt_error.summary(), come_back.is_some());
        let come_back = come_back.or(attempt_error.failure.wait);
        let attempt_error = match upstream.has_lost_its_key(&attempt_error) && !self.tracked {
            true => attempt_error
                .prefixed(&format!("Tidegate: {}. ", key_rejected_text(&upstream.target.label)))
                .reworded(dialect),
            false if upstream.back.is_some() => attempt_error.reworded(dialect),
            false => attempt_error,
        };
        let mut reply = attempt_error.into_reply(dialect, advice);
        // A repeat under the same key must not do it again, or would only get the same verdict.
        if may_have_acted || matches!(class, Class::InvalidRequest | Class::ContextLength | Class::ContentFilter) {
            StoreResponse::mark(&mut reply);
        }
        Box::new(TargetError { class, why, come_back, worth_waiting, movable, reply })
    }
}

pub(super) fn key_rejected_text(target: &str) -> String {
    format!(
        "the provider rejects the gateway's own key for {target}, not yours; whoever runs the gateway has to replace it"
    )
}
