//! Sends a reply's headers before the call's outcome is known.
//!
//! A provider's headers and pings keep its client from timing out, so the caller must get both too. The call continues
//! inside the reply's body, where it can still be retried or fall back to another target.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{Request, Response};
use http_body::{Body, Frame};
use parking_lot::Mutex;
use tidegate_policy::Class;
use tidegate_wire::{Api, Endpoint, classify, error_event, is_event_stream, keep_alive};
use tokio::runtime::Handle;
use tokio::time::{Interval, MissedTickBehavior, interval};

use super::attempt_error::StreamedError;
use super::idempotency::StoreResponse;
use super::{CallTracker, Caller};
use crate::{Engine, Payload, Receipt, Reply};

/// The interval between keep-alives while a call waits in Tidegate rather than for a provider.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// State shared by a call and its early reply. One task polls both, so no waker is needed.
#[derive(Default)]
pub(super) struct CallStatus {
    /// The caller is in this process, as its request's [`CallTracker`] shows, so it needs no early reply.
    pub is_in_process: bool,
    /// An attempt is in flight at a provider.
    pub in_flight: AtomicBool,
    /// The attempt runs to completion even if the caller leaves, since only the full reply gives its cost.
    pub outlasts_caller: AtomicBool,
    /// The caller has left, or has its reply from another target.
    pub is_abandoned: AtomicBool,
    pub store_response: StoreResponse,
    has_replied: AtomicBool,
    head: Mutex<Option<Parts>>,
    handed_over: Mutex<Option<Reply>>,
    /// The provider has sent something since the last keep-alive.
    is_alive: AtomicBool,
}

impl CallStatus {
    pub fn has_replied(&self) -> bool {
        self.has_replied.load(Relaxed)
    }

    pub fn reply_early(&self, mut head: Parts) {
        head.extensions.insert(self.store_response.clone());
        *self.head.lock() = Some(head);
        self.has_replied.store(true, Relaxed);
        self.note_alive();
    }

    /// Gives the caller its reply, while the call keeps waiting for an earlier attempt to finish.
    pub fn hand_over(&self, reply: Reply) {
        *self.handed_over.lock() = Some(reply);
        self.is_abandoned.store(true, Relaxed);
    }

    /// Notes that the provider has sent something that cannot be relayed yet, so the caller is due a keep-alive.
    pub fn note_alive(&self) {
        self.is_alive.store(true, Relaxed);
    }
}

/// Dropping it cancels the call, unless an attempt is in flight and `CallStatus::outlasts_caller` is set.
struct RunningCall {
    future: Option<Pin<Box<dyn Future<Output = Reply> + Send>>>,
    status: Arc<CallStatus>,
}

impl RunningCall {
    fn poll(&mut self, cx: &mut Context) -> Poll<Reply> {
        let polled = self.future.as_mut().expect("polled after its end").as_mut().poll(cx);
        let handed_over =
            self.status.is_abandoned.load(Relaxed).then(|| self.status.handed_over.lock().take()).flatten();
        match (polled, handed_over) {
            (Poll::Pending, None) => Poll::Pending,
            (Poll::Pending, Some(reply)) => {
                self.future.take().map(tokio::spawn);
                Poll::Ready(reply)
            }
            (Poll::Ready(reply), handed_over) => {
                self.future = None;
                Poll::Ready(handed_over.unwrap_or(reply))
            }
        }
    }
}

impl Drop for RunningCall {
    fn drop(&mut self) {
        let must_finish = self.status.in_flight.load(Relaxed) && self.status.outlasts_caller.load(Relaxed);
        if let Some(call) = self.future.take().filter(|_| must_finish)
            && let Ok(runtime) = Handle::try_current()
        {
            self.status.is_abandoned.store(true, Relaxed);
            runtime.spawn(call);
        }
    }
}

impl Engine {
    /// Runs a call, and returns as soon as there are headers for the caller.
    pub(super) async fn call_replying_early(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        api: Api,
        caller: Caller,
        request: Request<Bytes>,
    ) -> Reply {
        let is_in_process = request.extensions().get::<CallTracker>().is_some();
        let status = Arc::new(CallStatus { is_in_process, ..CallStatus::default() });
        let (engine, endpoint, call_status) = (self.clone(), endpoint.clone(), status.clone());
        let call = Box::pin(async move { engine.run_call(&endpoint, api, caller, request, &call_status).await });
        let mut running = RunningCall { future: Some(call), status: status.clone() };
        let reply_or_early_head = std::future::poll_fn(|cx| match running.poll(cx) {
            Poll::Ready(reply) => Poll::Ready(Ok(reply)),
            Poll::Pending => status.head.lock().take().map_or(Poll::Pending, |head| Poll::Ready(Err(head))),
        });
        reply_or_early_head.await.unwrap_or_else(|head| {
            let mut ticks = interval(KEEP_ALIVE_INTERVAL);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            let stream_api = is_event_stream(&head.headers).then_some(api);
            let body = EarlyBody { stage: Stage::Running(running), stream_api, ticks };
            Response::from_parts(head, Payload::Arriving(Box::pin(body)))
        })
    }
}

enum Stage {
    Running(RunningCall),
    Finished(Payload),
}

struct EarlyBody {
    stage: Stage,
    /// `None` if the reply is not a stream.
    stream_api: Option<Api>,
    ticks: Interval,
}

/// Converts the final reply into the body of a response that has already been sent with status 200.
fn remaining_body(reply: Reply, stream_api: Option<Api>) -> io::Result<Payload> {
    let (head, body) = reply.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    // A JSON body cannot report a late failure, so break the connection, which the SDKs retry.
    let api = stream_api.ok_or_else(|| io::Error::other("the call failed after its headers had gone out"))?;
    let class = Receipt::of(&head.headers).error.unwrap_or(Class::ServerError);
    let message = match &body {
        Payload::Whole(bytes) => classify(head.status, &head.headers, bytes, Default::default()).message,
        Payload::Arriving(_) => String::new(),
    };
    let message = if message.is_empty() { format!("Tidegate: the provider replied {}", head.status) } else { message };
    let error_bytes = error_event(api, class, &message);
    Ok(Payload::Whole(match head.extensions.get::<StreamedError>() {
        Some(StreamedError { events, sdk_raises: true }) => events.clone(),
        Some(StreamedError { events, .. }) => [&events[..], &error_bytes].concat().into(),
        None => error_bytes,
    }))
}

impl Body for EarlyBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = &mut *self;
        loop {
            let running = match &mut this.stage {
                Stage::Finished(body) => return Pin::new(body).poll_frame(cx),
                Stage::Running(running) => running,
            };
            if let Poll::Ready(reply) = running.poll(cx) {
                // The first assignment ends the body if `remaining_body` fails.
                this.stage = Stage::Finished(Payload::Whole(Bytes::new()));
                this.stage = Stage::Finished(remaining_body(reply, this.stream_api)?);
                continue;
            }
            // While an attempt is in flight, send a keep-alive only if the provider sent something.
            if !running.status.is_alive.swap(false, Relaxed) {
                if running.status.in_flight.load(Relaxed) {
                    return Poll::Pending;
                }
                ready!(this.ticks.poll_tick(cx));
            }
            let keep_alive_bytes = this.stream_api.map_or(Bytes::from_static(b"\n"), |api| keep_alive(api.dialect()));
            return Poll::Ready(Some(Ok(Frame::data(keep_alive_bytes))));
        }
    }
}
