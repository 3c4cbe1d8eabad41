//! The life of a call: identify, scan and guard it, pursue each target until one answers, and settle.

mod attempt;
mod attempt_error;
mod breaker_wait;
mod caller;
mod counted;
pub(crate) mod denial;
mod early_reply;
mod fallback;
mod forecast;
mod forward;
mod idempotency;
mod quirks;
mod recovery;
mod relay;
mod reporter;
mod results_url;
mod retry;
mod retry_state;
mod stall;
mod stream;
mod tool;
mod upstream_request;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use attempt::Success;
use attempt_error::StreamedError;
use bytes::Bytes;
pub(crate) use caller::Caller;
pub use caller::LONGEST_NAME;
use early_reply::CallStatus;
pub use forecast::{Forecast, ForecastRequest};
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
pub(crate) use idempotency::InFlightKeys;
use idempotency::KEY_HEADER;
pub(crate) use quirks::Quirks;
use relay::Relay;
pub(crate) use reporter::CallReporter;
pub use reporter::CallTracker;
use retry::{TargetError, TargetLimits, TargetResponse};
pub(crate) use retry_state::RetryState;
use tidegate_policy::{CallId, Class, ProviderFeedback, QueuePosition, Verdict};
use tidegate_wire::{Api, Dialect, Endpoint, Scan, scan};
pub use tool::{ServiceRules, ToolCall, ToolError};
use upstream_request::{AskUsage, UpstreamRequest};

use crate::event::Observers;
use crate::guards::GuardedCall;
use crate::reply::{ATTEMPTS, DROPPED, ERROR, QUEUED_MS, SERVED_BY, TRIED, WARNING, set_cost};
use crate::route::short_hash;
use crate::{Engine, Event, Observer, Payload, Refusal, Reply};

/// Bodies above this size are scanned and translated off the async workers.
const LARGE_BODY: usize = 1 << 20;

#[derive(Clone)]
struct Call<'a> {
    engine: &'a Arc<Engine>,
    id: CallId,
    endpoint: &'a Endpoint,
    api: Api,
    caller: Caller,
    body: Bytes,
    scan: Scan,
    order: QueuePosition,
    retries: RetryState,
    /// It has a [`CallTracker`].
    tracked: bool,
    status: &'a CallStatus,
    /// For its reply's headers: the targets that it has passed over, and what a guard warns of.
    tried: Option<HeaderValue>,
    warning: Option<HeaderValue>,
}

enum CallOutcome<'a> {
    Answered(Box<(UpstreamRequest<'a>, TargetResponse)>),
    Cached(Reply),
    Missed(Box<TargetError>),
}

fn invalid(error: impl ToString) -> Refusal {
    Refusal::new(Class::InvalidRequest, error.to_string())
}

/// Works on a body, and keeps other calls going meanwhile if it is large.
async fn work_on<T: Send + 'static, E: ToString>(
    body: &Bytes,
    work: impl FnOnce(&[u8]) -> Result<T, E> + Send + 'static,
) -> Result<T, Refusal> {
    if body.len() <= LARGE_BODY {
        return work(body).map_err(invalid);
    }
    let body = body.clone();
    tokio::task::spawn_blocking(move || work(&body).map_err(invalid)).await.map_err(invalid)?
}

async fn scan_body(api: Api, body: &Bytes) -> Result<Scan, Refusal> {
    work_on(body, move |body| scan(api, body)).await
}

impl Engine {
    /// Carries a call to `api` through. Dropping the future, or the reply's body, cancels it unless it has an
    /// idempotency key.
    pub async fn call(self: &Arc<Self>, endpoint: &Endpoint, api: Api, request: Request<Bytes>) -> Reply {
        let (mut head, body) = request.into_parts();
        let caller = match Caller::identify(&self.settings, &head) {
            Ok(caller) => caller,
            Err(refusal) => return self.refuse(&refusal, endpoint.dialect),
        };
        match head.headers.remove(KEY_HEADER) {
            None => self.call_replying_early(endpoint, api, caller, Request::from_parts(head, body)).await,
            Some(key) => Box::pin(self.call_once(endpoint, api, caller, key, Request::from_parts(head, body))).await,
        }
    }

    async fn call_as(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        api: Api,
        caller: Caller,
        request: Request<Bytes>,
    ) -> Reply {
        let (mut head, body) = request.into_parts();
        let tracker: Option<CallTracker> = head.extensions.remove();
        let tracked = tracker.is_some();
        let observers = Observers { observer: self.observer.clone(), call_observer: caller.call_observer.clone() };
        let status: Arc<CallStatus> = head.extensions.remove().unwrap_or_default();
        let mut record =
            CallReporter::new(observers, GuardedCall::begin(&self.fleet, &caller), tracker.unwrap_or_default());
        let mut call = Call {
            engine: self,
            id: self.fleet.new_call(),
            endpoint,
            api,
            body,
            scan: Scan::default(),
            order: QueuePosition::new(caller.profile.priority, caller.agent_hash, self.fleet.now()),
            retries: RetryState::new(caller.allowance, caller.profile.retry),
            caller,
            tracked,
            status: &status,
            tried: None,
            warning: None,
        };
        let ended = {
            let (mut running, mut leaving) = (pin!(call.run(head, &mut record)), pin!(self.shared.leaving.notified()));
            poll_fn(|cx| match running.as_mut().poll(cx) {
                Poll::Pending
                    if !status.in_flight.load(Relaxed)
                        && (self.is_leaving() || leaving.as_mut().poll(cx).is_ready()) =>
                {
                    Poll::Ready(Err(Refusal::shutting_down()))
                }
                polled => polled,
            })
            .await
        };
        let ended = ended.unwrap_or_else(|refusal| CallOutcome::Missed(call.refused(&refusal)));
        call.settle(ended, record)
    }

    /// Answers a request that never became a call.
    pub fn refuse(&self, refusal: &Refusal, dialect: Dialect) -> Reply {
        self.observer.observe(&Event::Refused { target: "", class: refusal.class, message: &refusal.message });
        self.observer.observe(&Event::Finished { target: "", failure: Some(refusal.class), waited: 0.0 });
        refusal.reply(dialect)
    }

    fn random(&self) -> f64 {
        self.random.lock().f64()
    }
}

fn stamp(headers: &mut HeaderMap, retries: &RetryState, target: &str) {
    headers.insert(ATTEMPTS, retries.allowance.attempts.into());
    headers.insert(QUEUED_MS, ((retries.allowance.waited * 1000.0) as u64).into());
    if let Some(label) = HeaderValue::from_str(target).ok().filter(|_| retries.allowance.attempts > 0) {
        headers.entry(SERVED_BY).or_insert(label);
    }
}

impl<'a> Call<'a> {
    async fn run(&mut self, head: Parts, record: &mut CallReporter) -> Result<CallOutcome<'a>, Refusal> {
        let engine = self.engine;
        let scanned = scan_body(self.api, &self.body).await.map(|scan| self.scan = scan);
        self.caller.introduce(Some(self.api), self.model(&head), self.scan.demand.output_cap, &self.body);
        scanned?;
        self.caller.check(|grant| grant.check_route(self.model(&head)))?;
        self.scan.demand.streamed |= self.endpoint.streamed;
        record.track(|progress| progress.once_only = !self.scan.replayable);
        engine.guard(record, &self.caller, self.api, &self.body, &self.scan, &mut self.retries).await?;
        self.warning = record
            .watched
            .as_ref()
            .and_then(|watched| watched.warning)
            .and_then(|reason| reason.to_string().try_into().ok());
        self.find_place();
        if let Some((name, route)) = engine.settings.routes.get_key_value(self.model(&head)) {
            return Ok(Box::pin(self.follow(name, route, &head, record)).await);
        }
        let mut upstream = self.direct_leg(head).await?;
        Ok(match self.pursue(&mut upstream, TargetLimits::ALL, None, record).await {
            Ok(answered) => CallOutcome::Answered(Box::new((upstream, answered))),
            Err(miss) => CallOutcome::Missed(miss),
        })
    }

    fn model<'h>(&'h self, head: &'h Parts) -> &'h str {
        self.endpoint.model_in(&head.uri).or(self.scan.model.as_deref()).unwrap_or_default()
    }

    /// Dates the call from its task's start, and from its own first try if it is one that was sent away.
    fn find_place(&mut self) {
        let (fleet, task) = (&self.engine.fleet, self.caller.task_hash);
        // Hashing a body takes a while, so it is done outside the lock and only if it can match.
        if fleet.limiter_state().keeps_places(self.order.since) {
            let fingerprint = self.fingerprint();
            if let Some(since) = fleet.with_state(|limiter_state, now| limiter_state.claim_place(fingerprint, now)) {
                self.order = QueuePosition { since, started: since, returning: true, ..self.order };
            }
        }
        if task != 0 {
            self.order.started = fleet.limiter_state().task_started(task, self.order.since);
        }
    }

    fn fingerprint(&self) -> u64 {
        short_hash([[self.caller.tenant, self.caller.agent_hash].map(u64::to_le_bytes).as_flattened(), &self.body])
    }

    /// Adds Tidegate's own headers. `leg` is the one that answers.
    fn add_headers(&self, headers: &mut HeaderMap, upstream: Option<&UpstreamRequest>, target: &str) {
        if let Some(upstream) = upstream {
            headers.extend(
                upstream.dropped.first().and_then(|_| Some((DROPPED, upstream.dropped.join(", ").try_into().ok()?))),
            );
            headers.extend(self.tried.clone().map(|tried| (TRIED, tried)));
        }
        headers.extend(self.warning.clone().map(|warning| (WARNING, warning)));
        stamp(headers, &self.retries, target);
    }

    fn settle(&self, ended: CallOutcome, record: CallReporter) -> Reply {
        let (engine, waited, target) = (self.engine, self.retries.allowance.waited, record.target.clone());
        let mut reply = match ended {
            CallOutcome::Answered(answered) => return self.deliver(answered.0, answered.1, record),
            CallOutcome::Cached(mut reply) => {
                record.observers.observe(&Event::Cached);
                set_cost(reply.headers_mut(), record.finish(None, waited));
                self.status.lasting.confirm();
                reply.extensions_mut().insert(self.status.lasting.clone());
                reply
            }
            CallOutcome::Missed(miss) => {
                if miss.reply.extensions().get::<Refusal>().is_some() {
                    record.observers.observe(&Event::Refused {
                        target: &target,
                        class: miss.class,
                        message: &miss.why,
                    });
                }
                if matches!(miss.class, Class::Deadline | Class::Throttled) && miss.come_back.is_some() {
                    let fingerprint = self.fingerprint();
                    engine
                        .fleet
                        .with_state(|limiter_state, now| limiter_state.keep_place(fingerprint, self.order.since, now));
                }
                let mut reply = self.for_client(miss.class, miss.reply);
                set_cost(reply.headers_mut(), record.finish(Some(miss.class), waited));
                reply
            }
        };
        self.add_headers(reply.headers_mut(), None, &target);
        reply
    }

    /// Puts a failure in the form that the caller's client acts on rightly.
    fn for_client(&self, class: Class, mut reply: Reply) -> Reply {
        if let Some(refusal) = reply.extensions().get().and_then(|refusal| self.caller.in_other_form(refusal)) {
            return refusal.reply(self.api.dialect());
        }
        // `response.failed` is an event like any other, and clients act on its code.
        let as_sent = self.api == Api::Responses && !class.is_retryable() && !self.tracked;
        if let Some(StreamedError { events, .. }) = reply.extensions().get().filter(|_| as_sent).cloned() {
            (*reply.status_mut(), *reply.body_mut()) = (StatusCode::OK, Payload::Whole(events));
            reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        }
        reply
    }

    fn deliver(
        &self,
        upstream: UpstreamRequest,
        TargetResponse { mut head, success, mut lease }: TargetResponse,
        mut record: CallReporter,
    ) -> Reply {
        if upstream.ask_usage == AskUsage::Withdrawn {
            self.engine.quirks.note_refuses_usage(&upstream.target);
        }
        self.add_headers(&mut head.headers, Some(&upstream), &upstream.target.label);
        let lasting = self.status.lasting.clone();
        head.extensions.insert(lasting.clone());
        if !self.scan.replayable || matches!(success, Success::Whole { .. }) {
            lasting.confirm();
        }
        // Nobody reads this reply, so its end is no answer of the call's.
        let is_abandoned = self.status.is_abandoned.load(Relaxed);
        match success {
            Success::Whole { body, seen, blocked, readings } => {
                let (failure, ending) = (blocked.then_some(Class::ContentFilter), lease.note_usage(*seen));
                lease.finish(Some(ProviderFeedback { readings, verdict: Verdict::Accepted }), ending);
                if is_abandoned {
                    record.forget_answer();
                } else {
                    record.saw(&body);
                    set_cost(&mut head.headers, record.finish(failure, self.retries.allowance.waited));
                }
                head.headers.extend(failure.map(|class| (ERROR, HeaderValue::from_static(class.name()))));
                Response::from_parts(head, Payload::Whole(body))
            }
            Success::Streaming(stream) => {
                let relay = Relay::new(stream, lease, record, self.retries, self.api, self.engine.clock, lasting);
                Response::from_parts(head, Payload::Arriving(Box::pin(relay::UntilUsage(Some(relay)))))
            }
        }
    }
}
