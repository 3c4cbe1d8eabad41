//! One call to a model, from its request to its last event.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_core::Stream;
use http::HeaderMap;
use http::request::Parts;
use http_body_util::BodyExt;
use tidegate_engine::{CallTracker, Engine, Payload, wall_time};
use tidegate_policy::Class;
use tidegate_wire::direct::{self, EncodedRequest, ParseResult, ReplyParser};
use tidegate_wire::{Endpoint, Translation, is_event_stream, status_of};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::hub::HubState;
use crate::reservation_state::ReservationState;
use crate::resolved::ResolvedBackend;
use crate::retry_class::RetryClass;
use crate::runtime::Task;
use crate::{BackendTransportError, Error, Event, Reply, Request, Scope, StreamBrokenError};

/// Caps the size of a streamed answer, since all of it is kept in memory.
const MAX_STREAM_BYTES: usize = 256 << 20;

/// A validated call that has not started.
pub struct Call {
    hub_state: Arc<HubState>,
    resolved: Arc<ResolvedBackend>,
    scope: Scope,
    head: Parts,
    encoded: EncodedRequest,
}

/// Lives as long as the caller waits for the call. On drop, tells enclosing `with_retry` layers whether the call may
/// have had a side effect, and whether it was cancelled while retrying.
struct CallGuard {
    scope: Scope,
    tracker: CallTracker,
    has_outcome: bool,
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        let progress = self.tracker.progress();
        if progress.once_only {
            self.scope.record_side_effect();
        }
        if progress.failed_attempts > 0 && !self.has_outcome {
            self.scope.add_to_retrying_count(1);
        }
    }
}

impl Call {
    pub(crate) fn new(
        hub_state: Arc<HubState>,
        resolved: Arc<ResolvedBackend>,
        scope: Scope,
        mut request: Request,
    ) -> Result<Call, Error> {
        request.check()?;
        hub_state.profile(scope.profile_name(), None, None)?;
        let max_bytes = resolved.max_body_bytes();
        if request.options.iter().map(|(_, json)| json.len()).sum::<usize>() + request.messages.len() > max_bytes {
            return Err(Error::invalid("messages", format!("the request is over the {max_bytes} bytes of `max_body`")));
        }
        let translation = Translation { model: &resolved.model, streamed: request.streamed, ..resolved.translation };
        let encoded = direct::request(&translation, &request.messages, &request.options)?;
        let mut head = resolved.head(scope.headers(), request.streamed);
        head.headers.extend(request.headers);
        Ok(Call { hub_state, resolved, scope, head, encoded })
    }

    fn start(self, on_texts: impl FnMut(Vec<String>) + Send + 'static) -> Result<(Task<Reply>, CallGuard), Error> {
        let scope = self.scope.clone();
        let tracker = CallTracker::with_charge_callback(move |charge| scope.record_cost(charge.usd));
        let guard = CallGuard { scope: self.scope.clone(), tracker: tracker.clone(), has_outcome: false };
        Ok((self.hub_state.clone().spawn(|engine| self.run(engine, tracker, on_texts))?, guard))
    }

    /// Returns the complete answer, without waking the caller for each chunk.
    pub async fn complete(self) -> Result<Reply, Error> {
        let (task, mut guard) = self.start(drop)?;
        let reply = task.await;
        guard.has_outcome = true;
        reply
    }

    /// Streams the answer as events.
    pub fn chat(self) -> Chat {
        Chat::new(Ok(self))
    }

    async fn run(
        self,
        hub_engine: Arc<Engine>,
        tracker: CallTracker,
        on_texts: impl FnMut(Vec<String>),
    ) -> Result<Reply, Error> {
        let Call { resolved, scope, mut head, encoded: EncodedRequest { body, dropped, translator, .. }, .. } = self;
        let reservation = scope.unsent_reservation(Some(&resolved));
        head.headers.extend(reservation.map(ReservationState::header));
        head.extensions.insert(tracker.clone());
        let endpoint = Endpoint::of(&head.method, &head.uri, &head.headers);
        let endpoint = endpoint.ok_or_else(|| Error::invalid("model", "is not valid in a path"))?;
        let engine = resolved.engine(&hub_engine);
        let response = engine.call(&endpoint, resolved.translation.to, http::Request::from_parts(head, body)).await;
        if tracker.progress().once_only {
            scope.record_side_effect();
        }
        let (head, body) = response.into_parts();
        if !head.status.is_success() {
            return Err(Error::from_reply(head, collect_body(body).await));
        }
        reservation.inspect(|reservation| reservation.record_made_at(&resolved, engine));
        let mut parser = ReplyParser::new(translator, wall_time());
        let parsed = read_reply(&mut parser, &head.headers, body, on_texts).await;
        let reply = Reply::new(parser.reply(), head.headers, dropped, tracker.progress().charge);
        scope.record_reply();
        match parsed {
            Ok(()) => Ok(reply),
            Err((class, message)) => Err(stream_broken_error(class, message, reply)),
        }
    }
}

async fn collect_body(body: Payload) -> Bytes {
    body.collect().await.map(|body| body.to_bytes()).unwrap_or_default()
}

/// Feeds the body to `parser`, and passes each batch of new text to `on_texts`.
async fn read_reply(
    parser: &mut ReplyParser,
    headers: &HeaderMap,
    mut body: Payload,
    mut on_texts: impl FnMut(Vec<String>),
) -> ParseResult {
    let mut parse_and_emit = |parse: &mut dyn FnMut(&mut Vec<String>) -> ParseResult| {
        let mut texts = Vec::new();
        let parsed = parse(&mut texts);
        if !texts.is_empty() {
            on_texts(texts);
        }
        parsed
    };
    if is_event_stream(headers) {
        let mut size = 0;
        while let Some(Ok(frame)) = body.frame().await {
            let bytes = frame.into_data().unwrap_or_default();
            size += bytes.len();
            if size > MAX_STREAM_BYTES {
                return Err((Class::TooLarge, format!("the answer is over {} MB", MAX_STREAM_BYTES >> 20)));
            }
            parse_and_emit(&mut |texts| parser.push(&bytes, texts))?;
        }
    } else {
        let body = collect_body(body).await;
        parse_and_emit(&mut |texts| parser.whole(&body, texts))?;
    }
    parse_and_emit(&mut |texts| parser.end(texts))
}

fn stream_broken_error(class: Class, message: String, partial: Reply) -> Error {
    let message =
        format!("the answer from {} broke off: {}", partial.served_by, message.trim_start_matches("Tidegate: "));
    let (status, headers, attempts) = (status_of(class), partial.headers.clone(), partial.attempts);
    let transport = BackendTransportError { class, message, status, headers, body: Bytes::new(), attempts };
    // If a rate limit broke the stream, the engine has already paused the pool, so no wait is passed on.
    let retry_class = if class.is_retryable() { RetryClass::UNKNOWN } else { RetryClass::Final };
    Error::StreamBroken(Box::new(StreamBrokenError { partial, transport, retry_class }))
}

enum Stage {
    Unstarted(Box<Result<Call, Error>>),
    Running { texts: UnboundedReceiver<Vec<String>>, task: Task<Reply>, guard: CallGuard },
    Finished,
}

/// The event stream of one answer. It always ends with [`Event::End`] or an error.
#[must_use = "a call starts when its stream is first polled"]
pub struct Chat {
    stage: Stage,
    buffered: VecDeque<Event>,
}

impl Chat {
    pub(crate) fn new(call: Result<Call, Error>) -> Chat {
        Chat { stage: Stage::Unstarted(Box::new(call)), buffered: VecDeque::new() }
    }

    /// Waits for the next event. Returns `None` after the end.
    pub async fn next(&mut self) -> Option<Result<Event, Error>> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// Buffers more events, unless the answer has ended.
    fn poll_more(&mut self, cx: &mut Context) -> Poll<Result<(), Error>> {
        if let Stage::Unstarted(_) = self.stage
            && let Stage::Unstarted(call) = std::mem::replace(&mut self.stage, Stage::Finished)
        {
            let (sender, texts) = unbounded_channel();
            let (task, guard) = (*call)?.start(move |texts| drop(sender.send(texts)))?;
            self.stage = Stage::Running { texts, task, guard };
        }
        let Stage::Running { texts, task, guard } = &mut self.stage else { return Poll::Ready(Ok(())) };
        if !task.is_inherited()
            && let Some(texts) = ready!(texts.poll_recv(cx))
        {
            self.buffered.extend(texts.into_iter().map(Event::Text));
            return Poll::Ready(Ok(()));
        }
        let reply = ready!(Pin::new(task).poll(cx));
        guard.has_outcome = true;
        self.stage = Stage::Finished;
        let reply = reply?;
        self.buffered.extend(reply.tool_calls.iter().cloned().map(Event::ToolCall));
        self.buffered.push_back(Event::End(Box::new(reply)));
        Poll::Ready(Ok(()))
    }
}

impl Stream for Chat {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Event, Error>>> {
        if self.buffered.is_empty() {
            ready!(self.poll_more(cx))?;
        }
        Poll::Ready(self.buffered.pop_front().map(Ok))
    }
}
