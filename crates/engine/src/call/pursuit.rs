//! A call's tries at one target: breaker, admit, send, classify, back off.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;

use http::response::Parts;
use tidegate_policy::{self as policy, Barred, Class, Denial, Priority};
use tidegate_wire::Api;

use super::attempt::{Attempt, Success};
use super::leg::Leg;
use super::record::Record;
use super::relay::LEASE_SLACK;
use super::setback::{SdkAdvice, Setback};
use super::stall::Fallbacks;
use super::vigil::Vigil;
use super::{Call, denial};
use crate::billing::{AttemptBill, Biller};
use crate::event::Audience;
use crate::fleet::{Lease, Ticket, Turned};
use crate::{Event, Observer, Payload, Refusal, Reply};

pub(super) struct Answered {
    pub head: Parts,
    pub success: Success,
    pub lease: Lease,
}

/// Why a target gave no answer.
pub(super) struct Miss {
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
pub(super) struct Share {
    /// How many seconds the call will have waited in all when it turns to another target or to the cache.
    pub stop_waiting_at: Option<f64>,
    /// Attempts that are kept for the targets after it.
    pub kept_attempts: u32,
    /// It stays only a moment in an outage, so that the other targets can be looked at too.
    pub glance: bool,
}

impl Share {
    pub const ALL: Share = Share { stop_waiting_at: None, kept_attempts: 0, glance: false };
}

impl<'a> Call<'a> {
    pub(super) async fn pursue(
        &mut self,
        leg: &mut Leg<'_>,
        share: Share,
        fallbacks: Option<&Fallbacks<'_, 'a>>,
        record: &mut Record,
    ) -> Result<Answered, Box<Miss>> {
        let engine = self.engine;
        record.aim(&leg.target);
        engine.lend_key_to_jobs(&self.caller, &leg.target);
        if !leg.has_failed {
            leg.was_known_to_fail = engine.quirks.has_failed(&leg.target, || self.fingerprint(), engine.clock.now());
        }
        if leg.was_known_to_fail {
            self.tries.note_repeat();
        }
        if let Some(timeout) = self.caller.timeout.filter(|_| !self.scan.demand.streamed) {
            self.tries.allowance.keep_time_for_reply(engine.fleet.books().slowest_reply(leg.target.circuit), timeout);
        }
        let fallbacks =
            fallbacks.filter(|fallbacks| self.scan.replayable && fallbacks.next < fallbacks.itinerary.steps.len());
        let mut last: Option<Setback> = None;
        loop {
            let retry = last.as_ref().is_some_and(|last| last.failure.class.is_outage());
            let mut lease = match self.admit(leg, retry, share, &record.audience).await {
                Ok(lease) => lease,
                Err(turned) => return Err(self.turned_away(leg, &turned, last, record)),
            };
            self.tries.allowance.attempts += 1;
            let (number, sent) = (self.tries.allowance.attempts, engine.clock.now());
            record.audience.observe(&Event::Sent { target: &leg.target.label, attempt: number });
            leg.target.refresh_key();
            let biller = Biller::new(engine, &leg.target, leg.price, &self.caller, record.tracker.clone());
            lease.bill = Some(AttemptBill::new(biller, &leg.target, &leg.scan, &self.caller));
            // A provider finishes such a call, and bills it, whether or not anybody waits for it.
            let is_billed_anyway = (!leg.scan.demand.streamed || leg.scan.in_background) && !leg.price.price.is_free();
            self.status.outlasts_caller.store(is_billed_anyway && lease.has_budgets(), Relaxed);
            self.status.in_flight.store(true, Relaxed);
            let (attempted, tries) = {
                let attempt = Attempt { call: self, leg, lease: &lease, has_fallback: fallbacks.is_some(), sent };
                let mut attempt = pin!(attempt.run());
                let unhedged = tokio::select! {
                    biased;
                    attempted = &mut attempt => Some(attempted),
                    () = self.until_stuck(&lease, fallbacks) => None,
                };
                match (unhedged, fallbacks) {
                    (Some(attempted), _) => (attempted, self.tries),
                    (None, None) => (attempt.await, self.tries),
                    (None, Some(fallbacks)) => {
                        let hedged = Box::pin(self.hedge(attempt, (&lease, sent), fallbacks, record)).await;
                        record.aim(&leg.target);
                        hedged
                    }
                }
            };
            self.tries = tries;
            self.status.in_flight.store(false, Relaxed);
            let setback = match attempted {
                Ok((head, success)) => return Ok(Answered { head, success, lease }),
                Err(setback) => setback,
            };
            record.attempt_failed(number, &setback);
            last = Some(Box::pin(self.recover(leg, setback, lease, share, record)).await?);
        }
    }

    pub(super) fn wait_left(&self, share: Share) -> f64 {
        let allowance = &self.tries.allowance;
        share.stop_waiting_at.map_or(f64::MAX, |at| (at - allowance.waited).max(0.0)).min(allowance.wait_left())
    }

    async fn admit(&mut self, leg: &Leg<'_>, retry: bool, share: Share, audience: &Audience) -> Result<Lease, Turned> {
        let has_fallback = share.stop_waiting_at.is_some();
        let mut vigil = Vigil { glance: share.glance, has_fallback, ..Vigil::new(&self.caller.profile, retry) };
        let (engine, target, demand) = (self.engine, &leg.target, leg.scan.demand);
        loop {
            let caller = &self.caller;
            let claim = || engine.claim(caller, target, &leg.price, &leg.scan);
            let asked = engine.clock.now();
            let request = policy::Request {
                call: self.id,
                account: target.account,
                circuit: target.circuit,
                demand,
                order: self.order,
                task: self.caller.task_hash,
                need: self.caller.need,
                retry: vigil.retry,
                has_fallback,
                deadline: engine.fleet.now() + self.wait_left(share),
                lease: leg.patience() + LEASE_SLACK,
                has_failed: leg.has_failed || leg.was_known_to_fail,
                // Anthropic's streams ping while the model thinks.
                reasons_long: leg.scan.reasons_long && !(demand.streamed && leg.api == Api::Messages),
            };
            let ticket = Ticket {
                label: &target.label,
                audience,
                pool: target.pool,
                spec: &|| target.pool_spec(),
                request,
                claim: claim(),
                renewed_claim: &claim,
                body_bytes: leg.body.len(),
            };
            let admitted = engine.fleet.admit(ticket).await;
            self.tries.allowance.waited += engine.clock.now() - asked;
            let Err(Turned::Barred(barred)) = admitted else { return admitted };
            if !Box::pin(vigil.outwait(barred, engine, audience, &mut self.tries, leg.body.len())).await {
                return admitted;
            }
        }
    }

    pub(super) fn refused(&self, refusal: &Refusal) -> Box<Miss> {
        let Refusal { class, retry_after: come_back, .. } = *refusal;
        Box::new(Miss {
            class,
            why: refusal.message.clone(),
            come_back,
            worth_waiting: matches!(class, Class::Deadline | Class::CircuitOpen | Class::Throttled),
            movable: true,
            reply: refusal.reply(self.api.dialect()),
        })
    }

    fn turned_away(&self, leg: &Leg, turned: &Turned, last: Option<Setback>, record: &mut Record) -> Box<Miss> {
        let engine = self.engine;
        let refusal = denial::refusal(turned, &leg.target.label, self.tries.allowance.max_wait(), engine.fleet.now());
        match (turned, last) {
            // The provider's own words say more than ours, and clients go by them.
            (_, Some(last)) if refusal.class == Class::Deadline && last.failure.class == Class::Throttled => {
                return self.failed_at(
                    leg,
                    last,
                    refusal.retry_after,
                    refusal.retry_after.map_or(SdkAdvice::Stop, SdkAdvice::RetryAfter),
                );
            }
            (Turned::Barred(Barred::NoRetryLeft { .. }), Some(last)) => {
                let advice = if self.caller.profile.fixed_attempts { SdkAdvice::Stop } else { SdkAdvice::None };
                return self.failed_at(leg, last, Some(1.0), advice);
            }
            (Turned::Barred(Barred::Open { .. }), Some(last))
                if self.caller.profile.priority == Priority::Interactive =>
            {
                return self.failed_at(leg, last, refusal.retry_after, SdkAdvice::None);
            }
            (Turned::Denied(Denial::KeyRejected), _) => record.excuse(true),
            (Turned::Denied(Denial::NeverFits { limit, .. }), _) => record.excuse(!limit.is_configured()),
            _ => {}
        }
        engine.note_spent_budget(turned);
        let mut miss = self.refused(&refusal);
        if let (Turned::Denied(Denial::Parked { .. }), Some(exhaustion)) =
            (turned, engine.quirks.exhaustion(&leg.target).filter(|_| leg.back.is_none()))
        {
            *miss.reply.status_mut() = exhaustion.status();
            *miss.reply.body_mut() = Payload::Whole(exhaustion.into_body());
        }
        miss
    }
}
