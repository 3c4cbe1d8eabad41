//! The path of a call: identify, scan, guard, route, admit, send, relay and settle. Start reading at `Call::run`.

mod admission;
mod agent_error;
mod attempt;
mod attempt_error;
mod batch_account;
mod cache_lookup;
mod conversation;
mod counted;
mod early_reply;
mod embedding;
mod fallback;
mod fingerprint;
mod flex;
mod forecast;
mod forward;
mod guard;
mod idempotency;
mod key_limits;
mod live_check;
mod model_list;
mod quotes;
mod ranking;
mod recovery;
mod relay;
mod reporter;
mod results_url;
mod retry;
mod retry_state;
mod route_request;
mod scheduling;
mod stall;
mod stream;
mod token_count;
mod tool;
mod upstream_request;

use std::borrow::Cow;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use admission::TargetLimits;
use attempt::Success;
use attempt_error::StreamedError;
pub use batch_account::{BatchAccount, ProviderModel};
use bytes::Bytes;
use early_reply::CallStatus;
pub use fingerprint::Fingerprint;
pub use forecast::{Forecast, ForecastRequest};
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use idempotency::KEY_HEADER;
use key_limits::KeyAdmission;
pub use live_check::TargetCheck;
use relay::Relay;
use reporter::CallReporter;
use retry::{TargetError, TargetResponse};
use retry_state::RetryState;
use tidegate_policy::{CallId, Class, ProviderFeedback, QueuePosition, RowId, Verdict};
use tidegate_wire::{Api, Dialect, Endpoint, Scan, scan_with_cache};
pub use tool::{ServiceRules, ToolCall, ToolError};
use upstream_request::{AskUsage, UpstreamRequest};

use crate::caller::Caller;
use crate::config::Route;
use crate::denial;
use crate::event::Observers;
use crate::guards::GuardedCall;
use crate::hash::short_hash;
use crate::reply::{ATTEMPTS, DROPPED, ERROR, QUEUED_MS, SERVED_BY, TRIED, WARNING, invalid, set_cost};
use crate::route::check_model_name;
use crate::tracker::CallTracker;
use crate::{Engine, Event, Observer, Payload, Refusal, Reply};

/// Bodies above this size are scanned and translated off the async workers.
const LARGE_BODY_BYTES: usize = 1 << 20;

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
    status: &'a CallStatus,
    /// Holds a route that was made for this call, as from a pattern.
    own_route: &'a OnceLock<Box<Route>>,
    /// The header that lists the targets that were skipped or failed.
    tried: Option<HeaderValue>,
    /// The header that holds a guard's warning.
    warning: Option<HeaderValue>,
}

enum CallOutcome<'a> {
    Answered(Box<(UpstreamRequest<'a>, TargetResponse)>),
    Cached(Reply),
    /// A reply that needed no provider.
    Local(Reply),
    Failed(Box<TargetError>),
}

/// Runs `work` on the body. A large body goes to a blocking thread, so that it does not hold up other calls.
async fn process_body<T: Send + 'static, E: ToString>(
    body: &Bytes,
    work: impl FnOnce(&[u8]) -> Result<T, E> + Send + 'static,
) -> Result<T, Refusal> {
    if body.len() <= LARGE_BODY_BYTES {
        return work(body).map_err(invalid);
    }
    let body = body.clone();
    tokio::task::spawn_blocking(move || work(&body).map_err(invalid)).await.map_err(invalid)?
}

impl Engine {
    async fn scan_body(&self, api: Api, body: &Bytes, caller: &Caller) -> Result<Scan, Refusal> {
        let (cache, tenant) = (self.shared.scans.clone(), caller.tenant);
        process_body(body, move |body| scan_with_cache(api, body, &cache, tenant)).await
    }

    /// Runs a call to `api`. Dropping the future or the reply's body cancels it, unless it has an idempotency key.
    pub async fn call(self: &Arc<Self>, endpoint: &Endpoint, api: Api, request: Request<Bytes>) -> Reply {
        let (mut head, body) = request.into_parts();
        let caller = match Caller::identify(&self.settings, &head) {
            Ok(caller) => caller,
            Err(refusal) => return self.refuse(&refusal, endpoint.dialect),
        };
        let idempotency_key = head.headers.remove(KEY_HEADER);
        let request = Request::from_parts(head, body);
        match idempotency_key {
            None => self.call_replying_early(endpoint, api, caller, request).await,
            Some(key) => Box::pin(self.call_idempotent(endpoint, api, caller, key, request)).await,
        }
    }

    async fn run_call(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        api: Api,
        caller: Caller,
        request: Request<Bytes>,
        status: &CallStatus,
    ) -> Reply {
        let (mut head, body) = request.into_parts();
        let tracker: CallTracker = head.extensions.remove().unwrap_or_default();
        let observers = Observers { observer: self.observer.clone(), call_observer: caller.call_observer.clone() };
        let reporter = CallReporter::new(observers, GuardedCall::begin(&self.limiter, &caller), tracker);
        let own_route = OnceLock::new();
        let mut call = Call {
            own_route: &own_route,
            engine: self,
            id: self.limiter.new_call(),
            endpoint,
            api,
            body,
            scan: Scan::default(),
            order: QueuePosition::new(caller.profile.priority, caller.agent_hash, self.limiter.now()),
            retries: RetryState::new(caller.allowance, caller.profile.retry),
            caller,
            status,
            tried: None,
            warning: None,
        };
        call.run(head, reporter).await
    }

    /// Reports a request that was refused before it became a call, and builds its error reply.
    pub fn refuse(&self, refusal: &Refusal, dialect: Dialect) -> Reply {
        self.observer.observe(&Event::Refused { target: "", class: refusal.class, message: &refusal.message });
        self.observer.observe(&Event::Finished { target: "", failure: Some(refusal.class), waited: 0.0 });
        refusal.reply(dialect)
    }

    fn random(&self) -> f64 {
        self.random.lock().f64()
    }
}

fn add_attempt_headers(headers: &mut HeaderMap, retries: &RetryState, target: &str) {
    headers.insert(ATTEMPTS, retries.allowance.attempts.into());
    headers.insert(QUEUED_MS, ((retries.allowance.waited * 1000.0) as u64).into());
    if let Some(label) = HeaderValue::from_str(target).ok().filter(|_| retries.allowance.attempts > 0) {
        headers.entry(SERVED_BY).or_insert(label);
    }
}

/// A header value that lists `items`, or `None` if there are none.
fn list_header(items: &[String]) -> Option<HeaderValue> {
    if items.is_empty() { None } else { items.join(", ").try_into().ok() }
}

/// Runs `work`, but refuses the call if the engine starts draining while no attempt is in flight.
async fn refuse_on_shutdown<T>(
    engine: &Engine,
    status: &CallStatus,
    mut work: Pin<&mut impl Future<Output = Result<T, Refusal>>>,
) -> Result<T, Refusal> {
    let mut shutdown = pin!(engine.shared.shutdown.cancelled());
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Pending if !status.in_flight.load(Relaxed) && shutdown.as_mut().poll(cx).is_ready() => {
            Poll::Ready(Err(Refusal::shutting_down()))
        }
        polled => polled,
    })
    .await
}

impl Call<'_> {
    /// The path of a call, once `Engine::call` has identified its caller.
    async fn run(&mut self, head: Parts, mut reporter: CallReporter) -> Reply {
        let (engine, status) = (self.engine, self.status);
        let outcome = {
            let find_answer = pin!(async {
                self.scan_request(&head, &reporter).await?;
                self.guard(&mut reporter).await?;
                self.set_queue_position().await;
                if self.caller.grant.as_ref().is_some_and(|grant| grant.has_rate_limits()) {
                    Box::pin(self.wait_for_key_limits(&mut reporter)).await?;
                }
                // If the model names a route, `run_route` calls `try_target` for each of its targets in turn.
                if let Some(route) = engine.settings.route_for(self.endpoint, self.model(&head)) {
                    let route = match route {
                        Cow::Borrowed(route) => route,
                        Cow::Owned(route) => self.own_route.get_or_init(|| route.into()),
                    };
                    return Ok(Box::pin(self.run_route(route, &head, &mut reporter)).await);
                }
                let mut upstream = self.direct_request(head).await?;
                // Admit and send, with retries.
                Ok(match self.try_tiers(&mut upstream, TargetLimits::default(), None, &mut reporter).await {
                    Ok(answered) => CallOutcome::Answered(Box::new((upstream, answered))),
                    Err(error) => CallOutcome::Failed(error),
                })
            });
            refuse_on_shutdown(engine, status, find_answer).await
        };
        let outcome = outcome.unwrap_or_else(|refusal| CallOutcome::Failed(self.refused(&refusal)));
        self.relay_and_settle(outcome, reporter)
    }

    /// Scans the body, reports the call's start, and checks that the caller may use the model.
    async fn scan_request(&mut self, head: &Parts, reporter: &CallReporter) -> Result<(), Refusal> {
        let scanned = self.engine.scan_body(self.api, &self.body, &self.caller).await.map(|scan| self.scan = scan);
        self.caller.report_start(Some(self.api), self.model(head), self.scan.demand.output_cap, &self.body);
        scanned?;
        check_model_name(self.model(head))?;
        self.caller.check(|grant| grant.check_route(self.model(head)))?;
        self.scan.demand.streamed |= self.endpoint.streamed;
        reporter.track(|progress| progress.once_only = !self.scan.replayable);
        Ok(())
    }

    fn model<'h>(&'h self, head: &'h Parts) -> &'h str {
        self.endpoint.model_in(&head.uri).or(self.scan.model.as_deref()).unwrap_or_default()
    }

    /// Sets the two times that order the call in a queue: when its task started, and when it first arrived. If the
    /// client is retrying a call that was refused, the latter is the refused call's arrival.
    async fn set_queue_position(&mut self) {
        let (limiter, task) = (&self.engine.limiter, self.caller.task_hash);
        // Hashing a body is slow, so it is done outside the lock, and only if the limiter has saved queue positions.
        let (has_positions, peers_have_positions) = {
            let mut state = limiter.limiter_state();
            (state.prune_saved_positions(self.order.since), state.peers_have_positions())
        };
        if has_positions || peers_have_positions {
            let fingerprint = self.fingerprint();
            if peers_have_positions {
                Box::pin(limiter.fetch(vec![RowId::Positions(fingerprint)])).await;
            }
            if let Some(since) = limiter.with_state(|state, now| state.claim_position(fingerprint, now)) {
                self.order = QueuePosition { since, started: since, returning: true, ..self.order };
            }
        }
        let has_task = task != 0;
        if has_task {
            self.order.started = limiter.limiter_state().task_started(task, self.order.since);
        }
    }

    async fn wait_for_key_limits(&mut self, reporter: &mut CallReporter) -> Result<(), Refusal> {
        let (caller, observers, tracker) = (&self.caller, &reporter.observers, &reporter.tracker);
        let (demand, order, body_bytes) = (self.scan.demand, self.order, self.body.len());
        let admission = KeyAdmission { caller, demand, order, body_bytes, observers, tracker };
        reporter.key_lease = admission.admit(self.engine, &mut self.retries).await?;
        Ok(())
    }

    fn fingerprint(&self) -> u64 {
        short_hash([[self.caller.tenant, self.caller.agent_hash].map(u64::to_le_bytes).as_flattened(), &self.body])
    }

    /// Adds Tidegate's own headers. `upstream` is the request that was answered, if any.
    fn add_headers(&self, headers: &mut HeaderMap, upstream: Option<&UpstreamRequest>, target: &str) {
        if let Some(upstream) = upstream {
            headers.extend(list_header(&upstream.dropped).map(|dropped| (DROPPED, dropped)));
            headers.extend(self.tried.clone().map(|tried| (TRIED, tried)));
        }
        headers.extend(self.warning.clone().map(|warning| (WARNING, warning)));
        add_attempt_headers(headers, &self.retries, target);
    }

    /// Builds the caller's reply and settles the call. A stream is settled later, when its `Relay` ends.
    fn relay_and_settle(&self, outcome: CallOutcome, reporter: CallReporter) -> Reply {
        let (engine, waited, target) = (self.engine, self.retries.allowance.waited, reporter.target.clone());
        let mut reply = match outcome {
            CallOutcome::Answered(answered) => return self.deliver(answered.0, answered.1, reporter),
            CallOutcome::Cached(mut reply) => {
                reporter.observers.observe(&Event::Cached);
                set_cost(reply.headers_mut(), reporter.finish(None, waited));
                self.status.store_response.confirm();
                reply.extensions_mut().insert(self.status.store_response.clone());
                reply
            }
            CallOutcome::Local(mut reply) => {
                set_cost(reply.headers_mut(), reporter.finish(None, waited));
                reply
            }
            CallOutcome::Failed(error) => {
                let TargetError { class, why, retry_in, reply, .. } = *error;
                if reply.extensions().get::<Refusal>().is_some() {
                    reporter.observers.observe(&Event::Refused { target: &target, class, message: &why });
                }
                if matches!(class, Class::Deadline | Class::Throttled) && retry_in.is_some() {
                    let fingerprint = self.fingerprint();
                    engine.limiter.with_state(|state, now| state.save_position(fingerprint, self.order.since, now));
                }
                let mut reply = self.adapt_error_reply(class, reply);
                set_cost(reply.headers_mut(), reporter.finish(Some(class), waited));
                reply
            }
        };
        self.add_headers(reply.headers_mut(), None, &target);
        reply
    }

    /// Adapts an error reply so that the caller's SDK handles it correctly.
    fn adapt_error_reply(&self, class: Class, mut reply: Reply) -> Reply {
        if let Some(refusal) =
            reply.extensions().get().and_then(|refusal| self.caller.with_non_retryable_status(refusal))
        {
            return refusal.reply(self.api.dialect());
        }
        agent_error::adapt(self.caller.coding_agent, self.api.dialect(), &mut reply);
        // The Responses API reports failure in a `response.failed` event, and clients act on its error code.
        let keeps_events = self.api == Api::Responses && !class.is_retryable() && !self.status.is_in_process;
        if let Some(StreamedError { events, .. }) = reply.extensions().get().filter(|_| keeps_events).cloned() {
            (*reply.status_mut(), *reply.body_mut()) = (StatusCode::OK, Payload::Whole(events));
            reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        }
        reply
    }

    fn deliver(
        &self,
        upstream: UpstreamRequest,
        TargetResponse { mut head, success, mut lease, turn }: TargetResponse,
        mut reporter: CallReporter,
    ) -> Reply {
        if upstream.ask_usage == AskUsage::Withdrawn {
            self.engine.quirks.note_rejects_stream_options(&upstream.target);
        }
        self.add_headers(&mut head.headers, Some(&upstream), &upstream.target.label);
        let store_response = &self.status.store_response;
        head.extensions.insert(store_response.clone());
        if !self.scan.replayable || matches!(success, Success::Whole { .. }) {
            store_response.confirm();
        }
        // Nobody reads an abandoned reply, so it is not recorded as the call's answer.
        let is_abandoned = self.status.is_abandoned.load(Relaxed);
        match success {
            Success::Whole { body, usage, is_filtered, readings } => {
                turn.inspect(|turn| turn.record_signatures(&body, &mut lease));
                let (failure, settlement) = (is_filtered.then_some(Class::ContentFilter), lease.note_usage(*usage));
                lease.finish(Some(ProviderFeedback { readings, verdict: Verdict::Accepted }), settlement);
                if is_abandoned {
                    reporter.forget_answer();
                } else {
                    reporter.append_answer(&body);
                    set_cost(&mut head.headers, reporter.finish(failure, self.retries.allowance.waited));
                }
                head.headers.extend(failure.map(|class| (ERROR, HeaderValue::from_static(class.name()))));
                Response::from_parts(head, Payload::Whole(body))
            }
            Success::Streaming(stream) => {
                let relay = Relay::new(self, stream, lease, reporter, turn);
                Response::from_parts(head, Payload::Arriving(Box::pin(relay::UntilUsage(Some(relay)))))
            }
        }
    }
}
