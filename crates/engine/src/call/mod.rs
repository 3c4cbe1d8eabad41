//! The life of a call: identify, scan, then admit, send, classify and back off until it is settled.

mod attempt;
mod caller;
mod denial;
mod forecast;
mod forward;
mod idempotency;
mod quirks;
mod record;
mod relay;
mod setback;
mod stream;
mod tries;

use std::sync::Arc;

use attempt::Success;
use bytes::Bytes;
pub(crate) use caller::Caller;
pub use forecast::{Forecast, Question};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use http::{HeaderValue, Request, Response};
pub(crate) use idempotency::Underway;
use idempotency::{KEY_HEADER, Lasting};
pub(crate) use quirks::Quirks;
use record::Record;
use relay::{LEASE_SLACK, Relay};
use setback::Setback;
use tidegate_policy::{
    self as policy, Answer, CallId, Class, Comeback, Demand, Denial, Ending, Estimate, Order, Verdict,
};
use tidegate_wire::{Api, Dialect, Endpoint, ExactCounter, Scan, scan};
use tokio::time::sleep_until;
use tries::Tries;

use crate::config::ModelPrice;
use crate::fleet::{Lease, Ticket, Turned};
use crate::reply::{ATTEMPTS, COST, ERROR, QUEUED_MS, SERVED_BY};
use crate::route::{Target, short_hash};
use crate::{Engine, Event, Payload, Refusal, Reply};

/// Bodies above this size are scanned off the async workers.
const LARGE_BODY: usize = 1 << 20;

/// Whether a chat stream is asked for its usage on the caller's behalf.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AskUsage {
    No,
    Yes,
    /// The provider seemed to object. If the call succeeds without asking, it did.
    Withdrawn,
}

struct Call<'a> {
    engine: &'a Engine,
    id: CallId,
    api: Api,
    caller: Caller,
    target: Target<'a>,
    price: Option<ModelPrice>,
    scan: Scan,
    body: Bytes,
    ask_usage: AskUsage,
    order: Order,
    tries: Tries,
}

/// How a call ends without an answer.
type Failed = Box<(Class, Reply)>;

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
    /// Carries a call to `api` through. Dropping the future, or the reply's body, cancels it unless it has an
    /// idempotency key.
    pub async fn call(self: &Arc<Self>, endpoint: &Endpoint, api: Api, request: Request<Bytes>) -> Reply {
        let (mut head, body) = request.into_parts();
        match (Caller::identify(&self.settings, &head), head.headers.remove(KEY_HEADER)) {
            (Ok(caller), None) => self.call_as(endpoint, api, caller, Request::from_parts(head, body)).await,
            (Ok(caller), Some(key)) => {
                Box::pin(self.call_once(endpoint, api, caller, key, Request::from_parts(head, body))).await
            }
            (Err(refusal), _) => self.refuse(&refusal, endpoint.dialect),
        }
    }

    async fn call_as(&self, endpoint: &Endpoint, api: Api, caller: Caller, request: Request<Bytes>) -> Reply {
        match Call::prepare(self, endpoint, api, caller, request).await {
            Ok(mut call) => {
                let mut reply = call.run().await;
                stamp(&mut reply, &call.tries, &call.target);
                reply
            }
            Err(refusal) => self.refuse(&refusal, endpoint.dialect),
        }
    }

    /// Answers a request that has no target yet.
    pub fn refuse(&self, refusal: &Refusal, dialect: Dialect) -> Reply {
        self.observer.observe(&Event::Refused { target: "", class: refusal.class, message: &refusal.message });
        refusal.reply(dialect)
    }

    fn random(&self) -> f64 {
        self.random.lock().f64()
    }

    fn estimate(&self, target: &Target, demand: &Demand) -> Estimate {
        self.fleet.with_books(|books, _| books.estimate(target.pool, target.account, demand))
    }

    /// Sleeps out a backoff, unless it is longer than the call may still wait or the queue is full.
    async fn back_off(&self, tries: &mut Tries, delay: f64, body_bytes: usize, target: &str) -> bool {
        let queued = self.fleet.count_queued(body_bytes);
        if delay > tries.allowance.wait_left() || queued.over_cap {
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
        caller: Caller,
        request: Request<Bytes>,
    ) -> Result<Call<'a>, Refusal> {
        let (head, body) = request.into_parts();
        let mut scan = scan_body(api, &body).await?;
        scan.demand.streamed |= endpoint.streamed;
        let mut target = engine.target(endpoint, head, scan.model.as_deref(), caller.tenant)?;
        target.headers.remove(CONTENT_LENGTH);
        target.headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        if target.provider.exact_tokens {
            let (counter, body) = (ExactCounter::for_model(target.provider.model_of(&target.model)), body.clone());
            let counted = tokio::task::spawn_blocking(move || counter.count(api, &body)).await;
            scan.demand.input = counted.map_err(invalid)?.map_err(invalid)?;
        }
        let asks = api == Api::Chat
            && scan.demand.streamed
            && !scan.wants_usage
            && target.provider.kind.needs_asking_for_usage()
            && !engine.quirks.refuses_usage(&target);
        let mut call = Call {
            engine,
            id: engine.fleet.new_call(),
            api,
            price: engine.settings.price_of(target.provider, &target.model),
            target,
            scan,
            body,
            ask_usage: if asks { AskUsage::Yes } else { AskUsage::No },
            order: Order::new(caller.profile.priority, caller.agent_hash, engine.fleet.now()),
            tries: Tries::new(caller.allowance, caller.profile.retry),
            caller,
        };
        call.find_place();
        Ok(call)
    }

    /// Dates the call from its task's start, and from its own first try if it is one that was sent away.
    fn find_place(&mut self) {
        let (fleet, task) = (&self.engine.fleet, self.caller.task_hash);
        // Hashing a body takes a while, so it is done outside the lock and only if it can match.
        if fleet.with_books(|books, now| books.keeps_places(now)) {
            let fingerprint = self.fingerprint();
            if let Some(since) = fleet.with_books(|books, now| books.claim_place(fingerprint, now)) {
                self.order = Order { since, started: since, returning: true, ..self.order };
            }
        }
        if task != 0 {
            self.order.started = fleet.with_books(|books, _| books.task_started(task, self.order.since));
        }
    }

    fn fingerprint(&self) -> u64 {
        let who = [self.caller.tenant, self.caller.agent_hash, self.target.pool.0].map(u64::to_le_bytes);
        short_hash([who.as_flattened(), &self.body])
    }

    async fn run(&mut self) -> Reply {
        let record = Record::new(&self.engine.observer, &self.target.label);
        let mut last_setback = None;
        let (class, mut reply) = loop {
            let mut lease = match self.admit(&mut last_setback).await {
                Ok(lease) => lease,
                Err(failed) => break *failed,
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
        record.finish(Some(class), None, None, self.tries.allowance.waited);
        // These are the provider's verdict on the request itself, and no later try would fare better.
        if self.tries.allowance.attempts > 0
            && matches!(class, Class::InvalidRequest | Class::ContextLength | Class::ContentFilter)
        {
            Lasting::mark(&mut reply);
        }
        reply
    }

    async fn admit(&mut self, last_setback: &mut Option<Setback>) -> Result<Lease, Failed> {
        let (engine, target, demand) = (self.engine, &self.target, self.scan.demand);
        let claim = engine.claim(&self.caller, &target.label, self.price, &demand, || engine.estimate(target, &demand));
        let claim = claim.map_err(|refusal| self.refuse(&refusal))?;
        let asked = engine.clock.now();
        let request = policy::Request {
            call: self.id,
            account: target.account,
            demand,
            order: self.order,
            task: self.caller.task_hash,
            need: self.caller.need,
            deadline: engine.fleet.now() + self.tries.allowance.wait_left(),
            lease: self.patience() + LEASE_SLACK,
        };
        let admitted =
            engine.fleet.admit(Ticket { target, request, claim, price: self.price, body_bytes: self.body.len() }).await;
        self.tries.allowance.waited += engine.clock.now() - asked;
        admitted.map_err(|turned| self.turn_away(&turned, last_setback.take()))
    }

    /// Settles a failed attempt and waits for the next, or gives the reply that ends the call.
    async fn recover(&mut self, mut setback: Setback, lease: Lease) -> Result<Setback, Failed> {
        let (engine, failure, dialect) = (self.engine, setback.failure, self.api.dialect());
        if let Some(reply) = setback.provider_reply().filter(|_| failure.class == Class::QuotaExhausted) {
            engine.quirks.note_exhaustion(&self.target, reply);
        }
        let random = engine.random();
        let verdict = self.tries.verdict(&failure, random, engine.fleet.now());
        let answer = Answer { readings: std::mem::take(&mut setback.readings), verdict };
        let comeback = lease.finish(Some(answer), setback.ending);
        self.order.ahead = matches!(comeback, Comeback::InPlace { .. });
        let delay = match comeback {
            Comeback::Unchanged => self.tries.delay(&failure, random),
            Comeback::InPlace { after, step_aside } => after + step_aside,
            Comeback::AtTheBack { after } => {
                self.order.since = engine.fleet.now() + after;
                after
            }
            Comeback::NeverFits { .. } => {
                setback.failure = Class::TooLarge.into();
                return Err(Box::new((Class::TooLarge, setback.into_reply(dialect, None))));
            }
        };
        if self.ask_usage == AskUsage::Yes && setback.is_about(b"stream_options") {
            // Our own edit was refused, which costs the caller no attempt.
            self.ask_usage = AskUsage::Withdrawn;
            self.tries.allowance.grant_attempt();
            return Ok(setback);
        }
        let mut come_back = None;
        if setback.can_succeed(self.scan.replayable) && self.tries.allowance.has_attempt_left() {
            if engine.back_off(&mut self.tries, delay, self.body.len(), &self.target.label).await {
                return Ok(setback);
            }
            come_back = (failure.class == Class::Throttled).then_some(delay);
        }
        let may_have_acted = setback.can_succeed(true) && !setback.can_succeed(self.scan.replayable);
        let mut reply = setback.into_reply(dialect, come_back);
        if may_have_acted {
            // A repeat under the same key must not do it again.
            Lasting::mark(&mut reply);
        }
        Err(Box::new((failure.class, reply)))
    }

    fn refuse(&self, refusal: &Refusal) -> Failed {
        let Refusal { class, ref message, .. } = *refusal;
        self.engine.observer.observe(&Event::Refused { target: &self.target.label, class, message });
        Box::new((class, refusal.reply(self.api.dialect())))
    }

    fn turn_away(&self, turned: &Turned, last_setback: Option<Setback>) -> Failed {
        let fleet = &self.engine.fleet;
        let refusal = denial::refusal(turned, &self.target.label, self.tries.allowance.max_wait(), fleet.now());
        if refusal.class == Class::Deadline {
            let fingerprint = self.fingerprint();
            fleet.with_books(|books, now| books.keep_place(fingerprint, self.order.since, now));
            // The provider's own words say more than ours, and clients go by them.
            if let Some(setback) = last_setback.filter(|last| last.failure.class == Class::Throttled) {
                return Box::new((Class::Throttled, setback.into_reply(self.api.dialect(), refusal.retry_after)));
            }
        }
        let mut failed = self.refuse(&refusal);
        match turned {
            Turned::OverBudget { budget, .. } => self.engine.observer.observe(&Event::BudgetSpent { budget }),
            Turned::Denied(Denial::Parked { .. }) => {
                if let Some(exhaustion) = self.engine.quirks.exhaustion(&self.target) {
                    *failed.1.status_mut() = exhaustion.status();
                    *failed.1.body_mut() = Payload::Whole(exhaustion.into_body());
                }
            }
            _ => {}
        }
        failed
    }

    fn deliver(&self, head: Parts, success: Success, lease: Lease, record: Record) -> Reply {
        if self.ask_usage == AskUsage::Withdrawn {
            self.engine.quirks.note_refuses_usage(&self.target);
        }
        match success {
            Success::Whole { body, usage, blocked, readings } => {
                let (failure, cost) = (blocked.then_some(Class::ContentFilter), lease.cost(usage));
                lease.finish(
                    Some(Answer { readings, verdict: Verdict::Accepted }),
                    usage.map_or(Ending::Unknown, Ending::Used),
                );
                record.finish(failure, usage, cost, self.tries.allowance.waited);
                let mut reply = Response::from_parts(head, Payload::Whole(body));
                let headers = reply.headers_mut();
                headers.extend(failure.map(|class| (ERROR, HeaderValue::from_static(class.name()))));
                headers.extend(cost.and_then(|cost| Some((COST, format!("{cost:.8}").try_into().ok()?))));
                Lasting::mark(&mut reply);
                reply
            }
            Success::Streaming(stream) => {
                let relay = Relay::new(stream, lease, record, self.tries, self.api.dialect(), self.engine.clock);
                let lasting = relay.lasting.clone();
                if !self.scan.replayable {
                    lasting.confirm();
                }
                let mut reply = Response::from_parts(head, Payload::Arriving(Box::pin(relay)));
                reply.extensions_mut().insert(lasting);
                reply
            }
        }
    }
}
