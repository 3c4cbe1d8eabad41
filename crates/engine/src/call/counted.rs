//! Reads what passed-through replies say of money, on their way to the caller.

use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, Limited};
use tidegate_policy::Class;
use tidegate_wire::{Endpoint, Product, ReplySummary, is_event_stream};

use super::attempt::LARGEST_REPLY;
use super::forward::Upload;
use super::{CallTracker, Caller, denial};
use crate::billing::{EventTap, NamedJob, PassThroughBill};
use crate::event::Observers;
use crate::reply::set_cost;
use crate::route::Target;
use crate::{Engine, Event, Observer, Payload, Receipt, Refusal, Reply};

/// Tells that a request has ended, or that its caller has left first.
struct FinishGuard {
    observers: Observers,
    target: Arc<str>,
    /// The class of its failure, if any, once it has a reply.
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
    /// The reply, read whole, with its body if that is JSON that reports a success.
    pub(super) async fn read_json(&self, reply: Reply, endpoint: &Endpoint) -> (Reply, Option<Bytes>) {
        let kind = reply.headers().get(CONTENT_TYPE).map_or(&[][..], |kind| kind.as_bytes());
        let is_json = kind.strip_prefix(b"application/json").is_some_and(|rest| !rest.starts_with(b"l"));
        if !is_json || !reply.status().is_success() {
            return (reply, None);
        }
        let (head, body) = reply.into_parts();
        match Limited::new(body, LARGEST_REPLY).collect().await.map(|body| self.memory().count(body.to_bytes())) {
            Ok(json) => (Response::from_parts(head, Payload::Whole(json.clone())), Some(json)),
            Err(_) => {
                let refusal = Refusal::new(Class::ServerError, "the provider's reply could not be read");
                (Refusal { is_final: false, ..refusal }.reply(endpoint.dialect), None)
            }
        }
    }

    /// Settles a job by a reply that a caller has asked for.
    pub(super) async fn overhear(
        self: &Arc<Self>,
        reply: Reply,
        job: Option<NamedJob>,
        target: &Target<'_>,
        endpoint: &Endpoint,
    ) -> Reply {
        let Some(job) = job.filter(|_| reply.status().is_success()) else { return reply };
        self.note_job_touched(job.key, target, false);
        if !job.is_asked_for {
            return reply;
        }
        let (reply, json) = self.read_json(reply, endpoint).await;
        if let Some(json) = json {
            self.hear_of_job(job.key, &ReplySummary::of(&json)).await;
        }
        reply
    }

    pub(super) async fn pass_counted(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        product: Product,
        caller: Caller,
        target: &Target<'_>,
        upload: Upload,
        job: Option<NamedJob>,
    ) -> Reply {
        let body = match &upload {
            Upload::Repeatable(bytes) | Upload::Once(Some(Payload::Whole(bytes))) => Ok(bytes.clone()),
            Upload::Once(body) => Err(body.as_ref().map_or(0, |body| body.size_hint().lower())),
        };
        self.lend_key_to_jobs(&caller, target);
        caller.introduce(None, target.uri.path(), None, &Bytes::new());
        let observers = Observers { observer: self.observer.clone(), call_observer: caller.call_observer.clone() };
        let (mut ending, tracker) =
            (FinishGuard { observers, target: target.label.clone(), outcome: None }, CallTracker::default());
        let opened = PassThroughBill::open(
            self,
            product,
            target,
            &caller,
            body.as_ref().map_err(|bytes| *bytes),
            tracker.clone(),
        );
        let mut bill = match opened.await {
            Ok(bill) => bill,
            Err(admission_error) => {
                self.note_spent_budget(&admission_error);
                let refusal =
                    denial::refusal(&admission_error, &target.label, caller.allowance.max_wait(), self.fleet.now());
                let (class, message) = (refusal.class, &*refusal.message);
                ending.observers.observe(&Event::Refused { target: &target.label, class, message });
                ending.outcome = Some(Some(class));
                return caller.in_other_form(&refusal).unwrap_or(refusal).reply(endpoint.dialect);
            }
        };
        ending.target = bill.target().clone();
        caller.call_observer.iter().for_each(|call_observer| call_observer.aim(&ending.target, None, target.provider));
        ending.observers.observe(&Event::Sent { target: &ending.target, attempt: 1 });
        let (mut reply, may_have_acted) = self.pass(endpoint, &caller, target, upload).await;
        ending.outcome = Some(Receipt::of(reply.headers()).error);
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            reply.extensions_mut().insert(bill.into_socket_meter(caller));
        } else if !may_have_acted || product == Product::WebSocket || reply.status().is_redirection() {
            bill.cancel();
        } else if let Some(job) = job.filter(|_| product == Product::Session) {
            bill.cancel();
            self.note_job_touched(job.key, target, true);
        } else if is_event_stream(reply.headers()) {
            return reply.map(|body| EventTap::on(body, bill));
        } else {
            let json;
            (reply, json) = self.read_json(reply, endpoint).await;
            json.inspect(|json| bill.hear(json));
            drop(bill);
            set_cost(reply.headers_mut(), tracker.progress().charge);
        }
        reply
    }
}
