//! A call's tries at one target: breaker, admit, send, classify, back off.

use std::sync::atomic::Ordering::Relaxed;

use http::response::Parts;
use tidegate_policy::{self as policy, Barred, Class, Denial};

use super::attempt::Success;
use super::idempotency::Lasting;
use super::leg::{AskUsage, Leg};
use super::record::Record;
use super::relay::LEASE_SLACK;
use super::setback::Setback;
use super::vigil::Vigil;
use super::{Call, denial};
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
    /// The call may go on to another target.
    pub movable: bool,
    /// What the caller gets if this is the end.
    pub reply: Reply,
}

/// How much of the call this target may have.
#[derive(Clone, Copy)]
pub(super) struct Share {
    /// Seconds of waiting, if another target could be tried instead.
    pub wait: Option<f64>,
    /// Attempts that are kept for the targets after it.
    pub kept_attempts: u32,
    /// It waits only a moment at an open breaker, so that the others' can be looked at too.
    pub glance: bool,
}

impl Share {
    pub const ALL: Share = Share { wait: None, kept_attempts: 0, glance: false };
}

impl Call<'_> {
    pub(super) async fn pursue(
        &mut self,
        leg: &mut Leg<'_>,
        share: Share,
        record: &mut Record,
    ) -> Result<Answered, Box<Miss>> {
        record.target = leg.target.label.clone();
        if let Some(witness) = &record.audience.witness {
            witness.aim(&leg.target.label, leg.target.pool, leg.target.provider);
        }
        let stop_waiting_at = share.wait.map(|wait| self.tries.allowance.waited + wait);
        let mut last: Option<Setback> = None;
        loop {
            let retry = last.as_ref().is_some_and(|last| last.failure.class.is_outage());
            let mut lease = match self.admit(leg, retry, stop_waiting_at, share.glance, &record.audience).await {
                Ok(lease) => lease,
                Err(turned) => return Err(self.turned_away(leg, &turned, last)),
            };
            (self.tries.allowance.attempts, leg.attempts) = (self.tries.allowance.attempts + 1, leg.attempts + 1);
            let attempt = self.tries.allowance.attempts;
            record.audience.observe(&Event::Sent { target: &leg.target.label, attempt });
            leg.target.refresh_key();
            record.guess = Some(lease.guess());
            self.in_flight.store(true, Relaxed);
            let attempted = leg.attempt(self.engine, &mut lease).await;
            self.in_flight.store(false, Relaxed);
            let setback = match attempted {
                Ok((head, success)) => return Ok(Answered { head, success, lease }),
                Err(setback) => setback,
            };
            record.guess = None;
            record.attempt_failed(attempt, &setback);
            last = Some(Box::pin(self.recover(leg, setback, lease, share, stop_waiting_at, &record.audience)).await?);
        }
    }

    fn wait_left(&self, stop_waiting_at: Option<f64>) -> f64 {
        let allowance = &self.tries.allowance;
        stop_waiting_at.map_or(f64::MAX, |at| (at - allowance.waited).max(0.0)).min(allowance.wait_left())
    }

    async fn admit(
        &mut self,
        leg: &Leg<'_>,
        retry: bool,
        stop_waiting_at: Option<f64>,
        glance: bool,
        audience: &Audience,
    ) -> Result<Lease, Turned> {
        let has_fallback = stop_waiting_at.is_some();
        let mut vigil = Vigil { glance, has_fallback, ..Vigil::new(self.caller.profile.priority, retry) };
        let (engine, target, demand) = (self.engine, &leg.target, leg.scan.demand);
        loop {
            let claim =
                engine.claim(&self.caller, &target.label, leg.price, &demand, || engine.estimate(target, &demand));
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
                deadline: engine.fleet.now() + self.wait_left(stop_waiting_at),
                lease: leg.patience() + LEASE_SLACK,
            };
            let ticket = Ticket {
                label: &target.label,
                audience,
                pool: target.pool,
                spec: &|| target.pool_spec(),
                request,
                claim: claim.map_err(Turned::Refused)?,
                price: leg.price,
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

    /// Settles a failed attempt and waits for the next, or gives up on the target.
    async fn recover(
        &mut self,
        leg: &mut Leg<'_>,
        mut setback: Setback,
        lease: Lease,
        share: Share,
        stop_waiting_at: Option<f64>,
        audience: &Audience,
    ) -> Result<Setback, Box<Miss>> {
        let (engine, failure) = (self.engine, setback.failure);
        if let Some(reply) =
            setback.provider_reply().filter(|_| failure.class == Class::QuotaExhausted && leg.back.is_none())
        {
            engine.quirks.note_exhaustion(&leg.target, reply);
        }
        let backoff = self.tries.delay(&failure, leg.attempts, engine.random());
        let readings = std::mem::take(&mut setback.readings);
        let Some(delay) = self.tries.settle(lease, &failure, readings, setback.ending, backoff, &mut self.order) else {
            setback.failure = Class::TooLarge.into();
            return Err(self.failed_at(leg, setback, None));
        };
        if leg.ask_usage == AskUsage::Yes && setback.is_about(b"stream_options") {
            // Our own edit was refused, which costs the caller no attempt.
            leg.ask_usage = AskUsage::Withdrawn;
            self.tries.allowance.grant_attempts(1);
            return Ok(setback);
        }
        if !setback.can_succeed(self.scan.replayable) || self.tries.allowance.attempts_left() <= share.kept_attempts {
            return Err(self.failed_at(leg, setback, None));
        }
        let moves_now = share.wait.is_some() && engine.fleet.books().is_open(leg.target.circuit);
        if !moves_now && delay <= self.wait_left(stop_waiting_at) {
            audience.observe(&Event::Retrying { target: &leg.target.label, delay });
            if engine.wait(&mut self.tries, delay, leg.body.len()).await {
                return Ok(setback);
            }
        }
        Err(self.failed_at(leg, setback, Some(backoff.max(delay))))
    }

    /// `come_back` is set if only waiting stood in the way of another try.
    fn failed_at(&self, leg: &Leg, setback: Setback, come_back: Option<f64>) -> Box<Miss> {
        let class = setback.failure.class;
        let may_have_acted = setback.can_succeed(true) && !setback.can_succeed(self.scan.replayable);
        let movable = match class {
            _ if may_have_acted => false,
            // After a translation, the fault may be ours.
            Class::InvalidRequest => leg.back.is_some(),
            Class::ContentFilter => false,
            Class::Auth => leg.target.provider.key.is_some() || !leg.target.secrets.any(),
            _ => true,
        };
        let why = setback.summary();
        let sdk_may_retry = come_back.filter(|_| class == Class::Throttled);
        let come_back = come_back.or(setback.failure.wait);
        let setback = if leg.back.is_some() { setback.reworded(self.api.dialect()) } else { setback };
        let mut reply = setback.into_reply(self.api.dialect(), sdk_may_retry);
        // A repeat under the same key must not do it again, or would only get the same verdict.
        if may_have_acted || matches!(class, Class::InvalidRequest | Class::ContextLength | Class::ContentFilter) {
            Lasting::mark(&mut reply);
        }
        Box::new(Miss { class, why, come_back, movable, reply })
    }

    pub(super) fn refused(&self, refusal: &Refusal) -> Box<Miss> {
        let Refusal { class, retry_after: come_back, .. } = *refusal;
        Box::new(Miss {
            class,
            why: refusal.message.clone(),
            come_back,
            movable: true,
            reply: refusal.reply(self.api.dialect()),
        })
    }

    fn turned_away(&self, leg: &Leg, turned: &Turned, last: Option<Setback>) -> Box<Miss> {
        let engine = self.engine;
        let refusal = denial::refusal(turned, &leg.target.label, self.tries.allowance.max_wait(), engine.fleet.now());
        match (turned, last) {
            // The provider's own words say more than ours, and clients go by them.
            (_, Some(last)) if refusal.class == Class::Deadline && last.failure.class == Class::Throttled => {
                return self.failed_at(leg, last, refusal.retry_after);
            }
            (Turned::Barred(Barred::NoRetryLeft { .. }), Some(last)) => return self.failed_at(leg, last, None),
            // One call or task that is too large for it says nothing about the budget.
            (Turned::OverBudget { budget, left, .. }, _)
                if budget.limit.minus(*left).exceeds(budget.limit.times(0.9)) =>
            {
                engine.observer.observe(&Event::BudgetSpent { budget })
            }
            _ => {}
        }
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
