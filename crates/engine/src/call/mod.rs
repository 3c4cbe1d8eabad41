//! The life of a call: identify, scan, then admit, send, classify and back off until it is settled.

mod attempt;
mod caller;
mod denial;
mod forward;
mod record;
mod relay;
mod setback;
mod stream;
mod tries;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use attempt::Success;
use bytes::Bytes;
use caller::Caller;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use http::{HeaderValue, Request, Response};
use record::Record;
use relay::{LEASE_SLACK, Relay};
use setback::Setback;
use tidegate_policy::{self as policy, Answer, CallId, Class, Comeback, Denial, Ending, Order, Verdict};
use tidegate_wire::{Api, Edits, Endpoint, ExactCounter, Scan, scan};
use tokio::time::sleep_until;
use tries::Tries;

use crate::pools::{Gate, Lease, Turned};
use crate::reply::{ATTEMPTS, ERROR, QUEUED_MS, SERVED_BY};
use crate::route::{Target, short_hash};
use crate::{Engine, Event, Payload, Refusal, Reply};

/// Bodies above this size are scanned off the async workers.
const LARGE_BODY: usize = 1 << 20;

struct Call<'a> {
    engine: &'a Engine,
    id: CallId,
    api: Api,
    target: Target<'a>,
    gate: Arc<Gate>,
    scan: Scan,
    /// The body as the caller sent it, and as the provider gets it.
    body: Bytes,
    outgoing: Bytes,
    asks_for_usage: bool,
    order: Order,
    tries: Tries,
    /// The client's own timeout.
    timeout: Option<f64>,
}

fn invalid(error: impl ToString) -> Refusal {
    Refusal::new(Class::InvalidRequest, error.to_string())
}

async fn scan_body(api: Api, body: &Bytes) -> Result<Scan, Refusal> {
    if body.len() <= LARGE_BODY {
        return scan(api, body).map_err(invalid);
    }
    let body = body.clone();
    tokio::task::spawn_blocking(move || scan(api, &body)).await.map_err(invalid)?.map_err(invalid)
}

impl Engine {
    /// Carries a call to `api` through. Dropping the future, or the reply's body, cancels it.
    pub async fn call(&self, endpoint: &Endpoint, api: Api, request: Request<Bytes>) -> Reply {
        match Call::prepare(self, endpoint, api, request).await {
            Ok(mut call) => {
                let mut reply = call.run().await;
                stamp(&mut reply, &call.tries, &call.target);
                reply
            }
            Err(refusal) => self.refuse(&refusal, endpoint.dialect),
        }
    }

    /// Answers a request that has no target yet.
    pub fn refuse(&self, refusal: &Refusal, dialect: tidegate_wire::Dialect) -> Reply {
        self.observer.observe(&Event::Refused { target: "", class: refusal.class, message: &refusal.message });
        refusal.reply(dialect)
    }

    fn random(&self) -> f64 {
        self.random.lock().f64()
    }

    /// Sleeps out a backoff, unless it is longer than the call may still wait.
    async fn back_off(&self, tries: &mut Tries, delay: f64, target: &str) -> bool {
        if delay > tries.allowance.wait_left() {
            return false;
        }
        self.observer.observe(&Event::Retrying { target, delay });
        if delay > 0.0 {
            sleep_until(self.clock.instant(self.clock.now() + delay)).await;
        }
        tries.allowance.waited += delay;
        true
    }
}

fn stamp(reply: &mut Reply, tries: &Tries, target: &Target) {
    let headers = reply.headers_mut();
    headers.insert(ATTEMPTS, tries.allowance.attempts.into());
    headers.insert(QUEUED_MS, ((tries.allowance.waited * 1000.0) as u64).into());
    if let Some(label) = HeaderValue::from_str(&target.label).ok().filter(|_| tries.allowance.attempts > 0) {
        headers.insert(SERVED_BY, label);
    }
}

impl<'a> Call<'a> {
    async fn prepare(
        engine: &'a Engine,
        endpoint: &Endpoint,
        api: Api,
        request: Request<Bytes>,
    ) -> Result<Call<'a>, Refusal> {
        let (head, body) = request.into_parts();
        let Caller { profile, allowance, timeout } = Caller::identify(&engine.settings, &head.headers)?;
        let mut scan = scan_body(api, &body).await?;
        scan.demand.streamed |= endpoint.streamed;
        let mut target = engine.target(endpoint, head, scan.model.as_deref())?;
        target.headers.remove(CONTENT_LENGTH);
        target.headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        if target.provider.exact_tokens {
            let (counter, body) = (ExactCounter::for_model(&target.model), body.clone());
            let counted = tokio::task::spawn_blocking(move || counter.count(api, &body)).await;
            scan.demand.input = counted.map_err(invalid)?.map_err(invalid)?;
        }
        let (gate, now) = (engine.pools.gate(&target), engine.clock.now());
        let since = gate.claim_place(|| fingerprint(&target, &body), now).unwrap_or(now);
        let mut call = Call {
            engine,
            id: engine.pools.new_call(),
            api,
            target,
            gate,
            scan,
            body,
            outgoing: Bytes::new(),
            asks_for_usage: false,
            order: Order { priority: profile.priority, since },
            tries: Tries::new(allowance, profile.retry),
            timeout,
        };
        call.edit_body();
        Ok(call)
    }

    fn edit_body(&mut self) {
        self.asks_for_usage = self.api == Api::Chat
            && self.scan.demand.streamed
            && !self.scan.wants_usage
            && self.target.provider.kind.needs_asking_for_usage()
            && !self.gate.refuses_usage.load(Ordering::Relaxed);
        let model = self.target.renamed.then_some(self.target.model.as_str());
        self.outgoing = Edits { model, include_usage: self.asks_for_usage }.apply(&self.body, &self.scan);
    }

    async fn run(&mut self) -> Reply {
        let record = Record::new(&self.engine.observer, &self.target.label);
        let mut last_setback = None;
        let (class, reply) = loop {
            let mut lease = match self.admit().await {
                Ok(lease) => lease,
                Err(turned) => break self.turn_away(&turned, last_setback),
            };
            self.tries.allowance.attempts += 1;
            let attempt = self.tries.allowance.attempts;
            self.engine.observer.observe(&Event::Sent { target: &self.target.label, attempt });
            let setback = match self.attempt(&mut lease).await {
                Ok((head, success)) => return self.deliver(head, success, lease, record),
                Err(setback) => setback,
            };
            record.attempt_failed(attempt, &setback);
            match Box::pin(self.recover(setback, lease)).await {
                Ok(setback) => last_setback = Some(setback),
                Err(failed) => break *failed,
            }
        };
        record.finish(Some(class), None, self.tries.allowance.waited);
        reply
    }

    async fn admit(&mut self) -> Result<Lease, Turned> {
        let asked = self.engine.clock.now();
        let request = policy::Request {
            call: self.id,
            account: self.target.account,
            demand: self.scan.demand,
            order: self.order,
            deadline: asked + self.tries.allowance.wait_left(),
            lease: self.patience() + LEASE_SLACK,
        };
        let admitted = self.gate.admit(request, self.body.len(), &self.target.label).await;
        self.tries.allowance.waited += self.engine.clock.now() - asked;
        admitted
    }

    /// Settles a failed attempt and waits for the next, or gives the reply that ends the call.
    async fn recover(&mut self, mut setback: Setback, lease: Lease) -> Result<Setback, Box<(Class, Reply)>> {
        let (engine, failure, dialect) = (self.engine, setback.failure, self.api.dialect());
        if let Some(reply) = setback.provider_reply().filter(|_| failure.class == Class::QuotaExhausted) {
            self.gate.remember_exhaustion(self.target.account, reply);
        }
        let random = engine.random();
        let verdict = self.tries.verdict(&failure, random, engine.clock.now());
        let answer = Answer { readings: std::mem::take(&mut setback.readings), verdict };
        let delay = match lease.finish(Some(&answer), setback.ending) {
            Comeback::Unchanged => self.tries.delay(&failure, random),
            Comeback::InPlace { after, step_aside } => after + step_aside,
            Comeback::AtTheBack { after } => {
                self.order.since = engine.clock.now() + after;
                after
            }
            Comeback::NeverFits { .. } => {
                setback.failure = Class::TooLarge.into();
                return Err(Box::new((Class::TooLarge, setback.into_reply(dialect, None))));
            }
        };
        if self.asks_for_usage && setback.is_about(b"stream_options") {
            // Our own edit was refused, which costs the caller no attempt.
            self.gate.refuses_usage.store(true, Ordering::Relaxed);
            self.edit_body();
            self.tries.allowance.grant_attempt();
            return Ok(setback);
        }
        let mut come_back = None;
        if setback.can_succeed(self.scan.replayable) && self.tries.allowance.has_attempt_left() {
            if engine.back_off(&mut self.tries, delay, &self.target.label).await {
                return Ok(setback);
            }
            come_back = (failure.class == Class::Throttled).then_some(delay);
        }
        Err(Box::new((failure.class, setback.into_reply(dialect, come_back))))
    }

    fn turn_away(&self, turned: &Turned, last_setback: Option<Setback>) -> (Class, Reply) {
        let (target, dialect) = (&*self.target.label, self.api.dialect());
        let refusal = denial::refusal(turned, target, self.tries.allowance.max_wait());
        if refusal.class == Class::Deadline {
            self.gate.keep_place(fingerprint(&self.target, &self.body), self.order.since);
        }
        // The provider's own words say more than ours, and clients go by them.
        if let Some(setback) =
            last_setback.filter(|last| last.failure.class == Class::Throttled && refusal.class == Class::Deadline)
        {
            return (Class::Throttled, setback.into_reply(dialect, refusal.retry_after));
        }
        self.engine.observer.observe(&Event::Refused { target, class: refusal.class, message: &refusal.message });
        let mut reply = refusal.reply(dialect);
        if let Turned::Denied(Denial::Parked { .. }) = turned
            && let Some(exhaustion) = self.gate.exhaustion(self.target.account)
        {
            *reply.status_mut() = exhaustion.status();
            *reply.body_mut() = Payload::Whole(exhaustion.into_body());
        }
        (refusal.class, reply)
    }

    fn deliver(&self, head: Parts, success: Success, lease: Lease, record: Record) -> Reply {
        match success {
            Success::Whole { body, usage, blocked, readings } => {
                let answer = Answer { readings, verdict: Verdict::Accepted };
                lease.finish(Some(&answer), usage.map_or(Ending::Unknown, Ending::Used));
                let failure = blocked.then_some(Class::ContentFilter);
                record.finish(failure, usage, self.tries.allowance.waited);
                let mut reply = Response::from_parts(head, Payload::Whole(body));
                reply.headers_mut().extend(failure.map(|class| (ERROR, HeaderValue::from_static(class.name()))));
                reply
            }
            Success::Streaming(stream) => {
                let relay = Relay::new(stream, lease, record, self.tries, self.api.dialect(), self.engine.clock);
                Response::from_parts(head, Payload::Arriving(Box::pin(relay)))
            }
        }
    }
}

fn fingerprint(target: &Target, body: &[u8]) -> u64 {
    short_hash([&target.account.credential.to_le_bytes()[..], body])
}
