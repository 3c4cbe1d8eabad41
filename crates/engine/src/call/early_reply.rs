//! A reply whose headers go out before its call is decided.
//!
//! A provider that has sent headers and pings keeps its client's timers alive, so the caller must get both too. The
//! call goes on inside the reply's body, where it can still be retried or move to another target.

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
use tidegate_wire::{Api, Dialect, Endpoint, classify, error_event, is_event_stream, keep_alive};
use tokio::time::{Interval, MissedTickBehavior, interval};

use super::idempotency::Lasting;
use super::setback::StreamedError;
use super::{Caller, Tracker};
use crate::{Engine, Payload, Receipt, Reply};

/// Between the keep-alives of a call that waits in Tidegate, and not for a provider.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// What a call tells the reply that may have to go ahead of it. Both are polled by one task, so nobody needs waking.
#[derive(Default)]
pub(super) struct CallStatus {
    /// The caller reads the reply over a connection, and so has timers to keep alive.
    pub may_reply_early: bool,
    /// A provider has the call now.
    pub in_flight: AtomicBool,
    pub lasting: Lasting,
    has_replied: AtomicBool,
    head: Mutex<Option<Parts>>,
    is_alive: AtomicBool,
}

impl CallStatus {
    pub fn has_replied(&self) -> bool {
        self.has_replied.load(Relaxed)
    }

    pub fn reply_early(&self, mut head: Parts) {
        head.extensions.insert(self.lasting.clone());
        *self.head.lock() = Some(head);
        self.has_replied.store(true, Relaxed);
        self.note_alive();
    }

    /// The provider has sent something that the caller cannot be given yet.
    pub fn note_alive(&self) {
        self.is_alive.store(true, Relaxed);
    }
}

type Running = Pin<Box<dyn Future<Output = Reply> + Send>>;

impl Engine {
    /// Carries a call through, and returns as soon as there are headers for the caller.
    pub(super) async fn call_replying_early(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        api: Api,
        caller: Caller,
        mut request: Request<Bytes>,
    ) -> Reply {
        let may_reply_early = request.extensions().get::<Tracker>().is_none();
        let status = Arc::new(CallStatus { may_reply_early, ..CallStatus::default() });
        request.extensions_mut().insert(status.clone());
        let (engine, endpoint) = (self.clone(), endpoint.clone());
        let mut running: Running = Box::pin(async move { engine.call_as(&endpoint, api, caller, request).await });
        let first = std::future::poll_fn(|cx| match running.as_mut().poll(cx) {
            Poll::Ready(reply) => Poll::Ready(Ok(reply)),
            Poll::Pending => status.head.lock().take().map_or(Poll::Pending, |head| Poll::Ready(Err(head))),
        });
        first.await.unwrap_or_else(|head| {
            let mut ticks = interval(KEEP_ALIVE_INTERVAL);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            let stream_of = is_event_stream(&head.headers).then(|| api.dialect());
            let body = EarlyBody { stage: Stage::Running(running), status, stream_of, ticks };
            Response::from_parts(head, Payload::Arriving(Box::pin(body)))
        })
    }
}

enum Stage {
    Running(Running),
    Decided(Payload),
}

struct EarlyBody {
    stage: Stage,
    status: Arc<CallStatus>,
    /// Missing if the reply is not a stream.
    stream_of: Option<Dialect>,
    ticks: Interval,
}

/// The rest of a body whose headers have said 200.
fn rest_of(reply: Reply, stream_of: Option<Dialect>) -> io::Result<Payload> {
    let (head, body) = reply.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    // JSON has no way to fail halfway, and a broken connection is what SDKs retry.
    let dialect = stream_of.ok_or_else(|| io::Error::other("the call failed after its headers had gone out"))?;
    let class = Receipt::of(&head.headers).error.unwrap_or(Class::ServerError);
    let message = match &body {
        Payload::Whole(bytes) => classify(head.status, &head.headers, bytes, Default::default()).message,
        Payload::Arriving(_) => String::new(),
    };
    let message = if message.is_empty() { format!("Tidegate: the provider replied {}", head.status) } else { message };
    let ending = error_event(dialect, class, &message);
    Ok(Payload::Whole(match head.extensions.get::<StreamedError>() {
        Some(StreamedError { events, raises: true }) => events.clone(),
        Some(StreamedError { events, .. }) => [&events[..], &ending].concat().into(),
        None => ending,
    }))
}

impl Body for EarlyBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = &mut *self;
        loop {
            let running = match &mut this.stage {
                Stage::Decided(body) => return Pin::new(body).poll_frame(cx),
                Stage::Running(running) => running,
            };
            if let Poll::Ready(reply) = running.as_mut().poll(cx) {
                this.stage = Stage::Decided(Payload::Whole(Bytes::new()));
                this.stage = Stage::Decided(rest_of(reply, this.stream_of)?);
                continue;
            }
            // While a provider has the call, the caller hears only as much as the provider says.
            if !this.status.is_alive.swap(false, Relaxed) {
                if this.status.in_flight.load(Relaxed) {
                    return Poll::Pending;
                }
                ready!(this.ticks.poll_tick(cx));
            }
            return Poll::Ready(Some(Ok(Frame::data(this.stream_of.map_or(Bytes::from_static(b"\n"), keep_alive)))));
        }
    }
}
