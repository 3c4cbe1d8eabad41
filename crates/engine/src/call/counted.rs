//! Bills pass-through requests, reading usage from their replies on the way to the caller.

use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, Limited};
use tidegate_policy::{Class, Demand, QueuePosition};
use tidegate_wire::{Endpoint, Product, ReplySummary, is_event_stream};

use super::attempt::MAX_REPLY_BYTES;
use super::forward::Upload;
use super::key_limits::KeyAdmission;
use super::{CallTracker, Caller, RetryState, denial};
use crate::billing::{EventTap, NamedJob, PassThroughBill};
use crate::event::Observers;
use crate::reply::set_cost;
use crate::route::Target;
use crate::{Engine, Event, Observer, Payload, Receipt, Refusal, Reply};

/// On drop, reports that the request has finished, or that its caller left first.
struct FinishGuard {
    observers: Observers,
    target: Arc<str>,
    /// `None` until there is a reply. Then `Some(None)` for a success, or `Some(Some(class))` for a failure.
    outcome: Option<Option<Class>>,
}

impl Drop for FinishGuard {
    fn drop(&mut self) {
        let target = &*self.target;
        let finished = |failure| Event::Finished { target, failure, waited: 0.0 };
        self.observers.observe(&self.outcome.map_or(Event::Abandoned { target }, finished));
    }
}

impl Engine {
    /// Buffers a successful JSON reply and returns its body too. Any other reply is returned unread.
    pub(super) async fn read_json(&self, reply: Reply, endpoint: &Endpoint) -> (Reply, Option<Bytes>) {
        let content_type = reply.headers().get(CONTENT_TYPE).map_or(&[][..], |content_type| content_type.as_bytes());
        // `application/jsonl` is not one JSON document.
        let is_json = content_type.strip_prefix(b"application/json").is_some_and(|rest| !rest.starts_with(b"l"));
        if !is_json || !reply.status().is_success() {
            return (reply, None);
        }
        let (head, body) = reply.into_parts();
        match Limited::new(body, MAX_REPLY_BYTES).collect().await.map(|body| self.memory().count(body.to_bytes())) {
            Ok(json) => (Response::from_parts(head, Payload::Whole(json.clone())), Some(json)),
            Err(_) => {
                let refusal = Refusal::new(Class::ServerError, "the provider's reply could not be read");
                (Refusal { is_final: false, ..refusal }.reply(endpoint.dialect), None)
            }
        }
    }

    /// If the request fetched a tracked job, such as a batch, charges any cost that the reply reports for it.
    pub(super) async fn settle_named_job(
        self: &Arc<Self>,
        reply: Reply,
        job: Option<NamedJob>,
        target: &Target<'_>,
        endpoint: &Endpoint,
    ) -> Reply {
        let Some(job) = job.filter(|_| reply.status().is_success()) else { return reply };
        self.billing.note_job_accessed(job.key, target, false);
        if !job.is_job_itself {
            return reply;
        }
        let (reply, json) = self.read_json(reply, endpoint).await;
        if let Some(json) = json {
            self.billing.settle_job_from_reply(job.key, &ReplySummary::of(&json)).await;
        }
        reply
    }

    pub(super) async fn forward_billed(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        product: Product,
        caller: Caller,
        target: &Target<'_>,
        upload: Upload,
        job: Option<NamedJob>,
    ) -> Reply {
        let body_or_length = match &upload {
            Upload::Repeatable(bytes) | Upload::Once(Payload::Whole(bytes)) => Ok(bytes),
            Upload::Once(body) => Err(body.size_hint().lower()),
        };
        self.billing.resume_jobs_with_api_key(&caller, target);
        caller.report_start(None, target.uri.path(), None, &Bytes::new());
        let observers = Observers { observer: self.observer.clone(), call_observer: caller.call_observer.clone() };
        let mut finish_guard = FinishGuard { observers, target: target.label.clone(), outcome: None };
        let tracker = CallTracker::default();
        let opened = async {
            let order = QueuePosition::new(caller.profile.priority, caller.agent_hash, self.limiter.now());
            let (demand, observers) = (Demand { output_cap: Some(0.0), ..Demand::default() }, &finish_guard.observers);
            let admission =
                KeyAdmission { caller: &caller, demand, order, body_bytes: 0, observers, tracker: &tracker };
            let key_lease = admission.admit(self, &mut RetryState::new(caller.allowance, caller.profile.retry)).await?;
            let opened =
                PassThroughBill::open(&self.billing, product, target, &caller, body_or_length, tracker.clone());
            opened.await.map(|bill| (bill, key_lease)).map_err(|admission_error| {
                self.billing.note_spent_budget(&admission_error);
                denial::refusal(&admission_error, &target.label, caller.allowance.max_wait(), self.limiter.now())
            })
        };
        let (mut bill, _key_lease) = match opened.await {
            Ok(opened) => opened,
            Err(refusal) => {
                let (class, message) = (refusal.class, &*refusal.message);
                finish_guard.observers.observe(&Event::Refused { target: &target.label, class, message });
                finish_guard.outcome = Some(Some(class));
                return caller.with_non_retryable_status(&refusal).unwrap_or(refusal).reply(endpoint.dialect);
            }
        };
        finish_guard.target = bill.target().clone();
        if let Some(call_observer) = &caller.call_observer {
            call_observer.set_target(&finish_guard.target, None, target.provider);
        }
        finish_guard.observers.observe(&Event::Sent { target: &finish_guard.target, attempt: 1 });
        let (mut reply, may_have_acted) = self.send_pass_through(endpoint, &caller, target, upload).await;
        finish_guard.outcome = Some(Receipt::of(reply.headers()).error);
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            reply.extensions_mut().insert(bill.into_socket_meter(caller));
        } else if !may_have_acted || product == Product::WebSocket || reply.status().is_redirection() {
            bill.cancel();
        } else if let Some(job) = job.filter(|_| product == Product::Session) {
            bill.cancel();
            self.billing.note_job_accessed(job.key, target, true);
        } else if is_event_stream(reply.headers()) {
            return reply.map(|body| EventTap::wrap(body, bill));
        } else {
            let json;
            (reply, json) = self.read_json(reply, endpoint).await;
            json.inspect(|json| bill.record_reply(json));
            drop(bill);
            set_cost(reply.headers_mut(), tracker.progress().charge);
        }
        reply
    }
}
