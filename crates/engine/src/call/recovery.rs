//! What a call does after a failed attempt: back off and try again, or give up on the target.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_policy::{Class, Comeback, FailedAttempt, RetryDecision, Verdict};

use super::Call;
use super::idempotency::Lasting;
use super::leg::{AskUsage, Leg};
use super::pursuit::{Miss, Share};
use super::record::Record;
use super::setback::{SdkAdvice, Setback};
use crate::fleet::Lease;
use crate::{Event, Observer};

/// The SDKs' retries are over within this many seconds, so a call that has lasted longer has outlasted them.
const SDK_RETRIES_SPAN: f64 = 60.0;
/// A call with this many seconds left of its wait gets a last attempt at the end of it.
const LAST_ATTEMPT: f64 = 1.0;
/// A request that has failed alone is compared with the next one for as long as it has waited, or this many seconds.
const MIN_SUSPECTED: f64 = 5.0;

impl Leg<'_> {
    /// Whether the provider has rejected a key that the gateway gave it. A 403 may be about one request.
    fn has_lost_its_key(&self, setback: &Setback) -> bool {
        self.target.provider.key.is_some() && setback.failure.class == Class::Auth && setback.status != 403
    }
}

impl Call<'_> {
    /// Settles a failed attempt and waits for the next, or gives up on the target.
    pub(super) async fn recover(
        &mut self,
        leg: &mut Leg<'_>,
        mut setback: Setback,
        mut lease: Lease,
        share: Share,
        record: &mut Record,
    ) -> Result<Setback, Box<Miss>> {
        let (engine, failure, profile) = (self.engine, setback.failure, self.caller.profile);
        let (id, circuit, now) = (self.id, leg.target.circuit, engine.fleet.now());
        self.remember(leg, &setback, record);
        let health = || engine.fleet.books().health(circuit, id);
        let backoff = leg.failures.delay(&profile, &failure, &health(), engine.random(), now);
        let verdict = match leg.has_lost_its_key(&setback) {
            true => Verdict::KeyRejected,
            false => self.tries.verdict(&failure, backoff),
        };
        let readings = std::mem::take(&mut setback.readings);
        let was_answered =
            setback.provider_reply().is_none() && setback.seen.as_ref().is_some_and(|seen| seen.is_final);
        setback.seen.take().map(|seen| lease.note_usage(*seen));
        let comeback = lease.fail(verdict, readings, setback.ending(), backoff, &mut self.order);
        record.track(|progress| progress.last_charge = None);
        if self.status.is_abandoned.load(Relaxed) {
            return Err(Box::new(Miss { movable: false, ..*self.failed_at(leg, setback, None, SdkAdvice::Stop) }));
        }
        if comeback == Comeback::NeverFits {
            setback.failure = Class::TooLarge.into();
        }
        if leg.ask_usage == AskUsage::Yes && setback.is_about(b"stream_options") {
            // Our own edit was refused, which costs the caller no attempt.
            leg.ask_usage = AskUsage::Withdrawn;
            self.tries.allowance.grant_attempts(1);
            return Ok(setback);
        }
        if !setback.can_succeed(self.scan.replayable) {
            return Err(self.failed_at(leg, setback, None, SdkAdvice::Stop));
        }

        let (health, attempts_left) = (health(), self.tries.allowance.attempts_left());
        let attempt = FailedAttempt {
            failure,
            may_be_billed: setback.may_be_billed,
            status: setback.status.as_u16(),
            stray_share: match comeback {
                // A limit that is named is no fault of one request's.
                Comeback::Alone { stray_share } if failure.named.is_none() => Some(stray_share),
                _ => None,
            },
            attempts_left,
            is_repeat: leg.was_known_to_fail,
        };
        let is_throttle = failure.class == Class::Throttled;
        let max_wait = if is_throttle { self.tries.allowance.max_wait() } else { self.caller.outage_wait };
        let decision = leg.failures.judge(&profile, &attempt, &health, max_wait, now);
        let wait_left = self.wait_left(share);
        let is_last = share.stop_waiting_at.is_none() && failure.wait.is_none() && !profile.fixed_attempts;
        let delay = if is_last && wait_left >= LAST_ATTEMPT { backoff.min(wait_left) } else { backoff };
        let moves_on = share.kept_attempts > 0
            && (attempts_left <= share.kept_attempts
                || setback.is_timeout()
                || (failure.class.is_outage() && health.others_fail));
        let takes_turns = share.stop_waiting_at.is_some() && engine.fleet.books().is_open(circuit);
        let leaves = moves_on || takes_turns || (share.glance && failure.class.is_outage());
        if decision == RetryDecision::Retry && !leaves && delay <= wait_left {
            record.audience.observe(&Event::Retrying { target: &leg.target.label, delay });
            if engine.wait(&mut self.tries, delay, leg.body.len()).await {
                return Ok(setback);
            }
        }

        if failure.class.is_retryable() {
            engine.quirks.note_failed_request(&leg.target, self.fingerprint(), engine.clock.now());
        }
        let (waited, has_status) = (self.tries.allowance.waited, setback.provider_reply().is_some());
        let may_be_the_request = has_status && (is_throttle || failure.class == Class::ServerError);
        if may_be_the_request && decision == RetryDecision::Blame {
            engine.fleet.books().note_bad_request(circuit, leg.failures.status(), now);
        } else if may_be_the_request && !leaves && !health.is_down && (leg.was_known_to_fail || leg.failures.is_alone())
        {
            engine.fleet.books().note_suspect_request(circuit, leg.failures.status(), waited.max(MIN_SUSPECTED), now);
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
        Err(self.failed_at(leg, setback, (decision == RetryDecision::Retry).then_some(backoff), advice))
    }

    /// Keeps what later calls have to know of a failure.
    fn remember(&self, leg: &mut Leg, setback: &Setback, record: &mut Record) {
        let (quirks, class) = (&self.engine.quirks, setback.failure.class);
        if let Some(reply) = setback.provider_reply().filter(|_| class == Class::QuotaExhausted && leg.back.is_none()) {
            quirks.note_exhaustion(&leg.target, reply);
        }
        leg.has_failed |= class.is_outage();
        record.excuse(class == Class::Auth && leg.target.provider.key.is_some());
    }

    /// `come_back` is set if only waiting stood in the way of another try.
    pub(super) fn failed_at(
        &self,
        leg: &Leg,
        setback: Setback,
        come_back: Option<f64>,
        advice: SdkAdvice,
    ) -> Box<Miss> {
        let (class, dialect) = (setback.failure.class, self.api.dialect());
        let may_have_acted = setback.can_succeed(true) && !setback.can_succeed(self.scan.replayable);
        let movable = match class {
            _ if may_have_acted => false,
            // After a translation, the fault may be ours.
            Class::InvalidRequest => leg.back.is_some(),
            Class::ContentFilter => false,
            Class::Auth => leg.target.provider.key.is_some() || !leg.target.secrets.any(),
            _ => true,
        };
        let (why, worth_waiting) = (setback.summary(), come_back.is_some());
        let come_back = come_back.or(setback.failure.wait);
        let setback = match leg.has_lost_its_key(&setback) && !self.tracked {
            true => {
                setback.prefixed(&format!("Tidegate: {}. ", key_rejected_text(&leg.target.label))).reworded(dialect)
            }
            false if leg.back.is_some() => setback.reworded(dialect),
            false => setback,
        };
        let mut reply = setback.into_reply(dialect, advice);
        // A repeat under the same key must not do it again, or would only get the same verdict.
        if may_have_acted || matches!(class, Class::InvalidRequest | Class::ContextLength | Class::ContentFilter) {
            Lasting::mark(&mut reply);
        }
        Box::new(Miss { class, why, come_back, worth_waiting, movable, reply })
    }
}

pub(super) fn key_rejected_text(target: &str) -> String {
    format!(
        "the provider rejects the gateway's own key for {target}, not yours; whoever runs the gateway has to replace it"
    )
}
