//! Serves one governed socket: hands each message to its lane, writes the lanes' events, and closes the socket.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Sink, SinkExt, Stream, StreamExt};
use http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tidegate_policy::Class;
use tidegate_wire::Endpoint;
use tidegate_wire::responses_socket::{ClientEvent, Create, SocketError, interrupt_result};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::{Error, Message};

use super::frames::{close_message, config};
use super::lane::{self, Queued, SocketState};
use super::upload::{CountingReader, Upload};
use crate::body;
use crate::state::Shared;

/// More than OpenAI allows.
const MAX_LANES: usize = 128;
/// The least that an unanswered request counts as, so that their number is bounded too.
const MIN_REQUEST_BYTES: usize = 4 << 10;
/// OpenAI closes even a busy socket after this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long input is discarded after the close frame. Otherwise a client that is still sending could miss that frame.
const LINGER: Duration = Duration::from_secs(2);

struct Connection {
    state: Arc<SocketState>,
    events: mpsc::Sender<Vec<String>>,
    queues: HashMap<Option<String>, mpsc::UnboundedSender<Queued>>,
    /// Dropping it cancels the calls.
    lanes: JoinSet<()>,
    /// Has a permit for each KB of requests that may be unanswered at once.
    backlog: Arc<Semaphore>,
    max_backlog_kb: usize,
    /// Set once the socket takes no more requests. It is closed when its lanes have finished.
    closing: Option<(CloseCode, &'static str)>,
}

/// `head` is the head of each call. The gateway's drain waits until `draining` is dropped.
pub async fn serve(
    upgrade: OnUpgrade,
    shared: Arc<Shared>,
    mut draining: watch::Receiver<bool>,
    endpoint: Endpoint,
    head: Parts,
) {
    let Ok(upgraded) = upgrade.await else { return };
    let (max_bytes, upload) = (shared.state().engine.settings().max_body_bytes, Upload::default());
    let (reader, writer) = tokio::io::split(TokioIo::new(upgraded));
    let mut io = tokio::io::join(CountingReader { reader, upload: upload.clone(), shared: shared.clone() }, writer);
    let socket = WebSocketStream::from_raw_socket(&mut io, Role::Server, Some(config(max_bytes))).await;
    let ((sink, messages), (events, outgoing)) = (socket.split(), mpsc::channel(1));
    let max_backlog_kb = 2 * max_bytes.max(MIN_REQUEST_BYTES).div_ceil(1 << 10);
    let connection = Connection {
        state: Arc::new(SocketState::new(shared, endpoint, head)),
        events,
        queues: HashMap::new(),
        lanes: JoinSet::new(),
        backlog: Arc::new(Semaphore::new(max_backlog_kb)),
        max_backlog_kb,
        closing: None,
    };
    // Reading and writing go on side by side, so a client that sends before it reads cannot block itself.
    let read = async { Ok(connection.read(messages, &upload, &mut draining).await) };
    let Ok((close, mut sink)) = tokio::try_join!(read, write(sink, outgoing)) else { return };
    let _ = match close {
        Some(close) => sink.send(close).await,
        None => sink.close().await,
    };
    drop((sink, draining));
    upload.end();
    let (CountingReader { mut reader, .. }, mut writer) = io.into_inner();
    let _ = writer.shutdown().await;
    let _ = timeout(LINGER, tokio::io::copy(&mut reader, &mut tokio::io::sink())).await;
}

/// Writes events until the connection and its lanes have ended.
async fn write<S: Sink<Message> + Unpin>(
    mut sink: S,
    mut outgoing: mpsc::Receiver<Vec<String>>,
) -> Result<S, S::Error> {
    while let Some(events) = outgoing.recv().await {
        for event in events {
            sink.feed(Message::text(event)).await?;
        }
        sink.flush().await?;
    }
    Ok(sink)
}

impl Connection {
    /// Handles messages until the socket is to be closed. Returns the close frame, unless the client has left.
    async fn read(
        mut self,
        mut messages: impl Stream<Item = Result<Message, Error>> + Unpin,
        upload: &Upload,
        draining: &mut watch::Receiver<bool>,
    ) -> Option<Message> {
        let mut idle_at = Instant::now() + IDLE_TIMEOUT;
        loop {
            let is_open = self.closing.is_none();
            let message = tokio::select! {
                message = messages.next() => message?,
                _ = draining.wait_for(|is_draining| *is_draining), if is_open => {
                    self.begin_close(CloseCode::Restart, "this gateway is shutting down");
                    continue;
                }
                () = sleep_until(idle_at), if is_open => {
                    self.begin_close(CloseCode::Away, "this connection had no request for an hour");
                    continue;
                }
                ended = self.lanes.join_next(), if !is_open || !self.lanes.is_empty() => match ended {
                    Some(Ok(())) => continue,
                    Some(Err(_)) => return Some(close_message(CloseCode::Error, "an internal error occurred")),
                    None => return self.closing.map(|(code, why)| close_message(code, why)),
                },
            };
            match message {
                Ok(Message::Close(_)) => return None,
                Ok(Message::Ping(payload) | Message::Pong(payload)) => upload.skip_control_frame(payload.len()),
                Ok(message) => {
                    upload.end();
                    idle_at = Instant::now() + IDLE_TIMEOUT;
                    if let Some(reply) = self.handle(&message.into_data()) {
                        self.events.send(vec![reply]).await.ok()?;
                    }
                }
                Err(error) => return self.close_for(&error),
            }
        }
    }

    fn begin_close(&mut self, code: CloseCode, why: &'static str) {
        self.closing = Some((code, why));
        self.queues.clear();
    }

    fn close_for(&self, error: &Error) -> Option<Message> {
        let engine = &self.state.shared.state().engine;
        Some(match error {
            Error::Capacity(_) => {
                close_message(CloseCode::Size, &body::too_large(engine.settings().max_body_bytes).message)
            }
            Error::Io(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                close_message(CloseCode::Again, &engine.memory().refusal("this message does not fit").message)
            }
            Error::Io(error) if error.kind() == io::ErrorKind::TimedOut => {
                close_message(CloseCode::Policy, "the message stopped arriving, or came too slowly")
            }
            Error::Io(_) => return None,
            _ => close_message(CloseCode::Protocol, "the client broke the WebSocket protocol"),
        })
    }

    /// Returns the event that answers the message, if it is answered at once.
    fn handle(&mut self, message: &Bytes) -> Option<String> {
        match ClientEvent::parse(message) {
            Ok(ClientEvent::Create(create)) => {
                let lane = create.lane.clone();
                self.enqueue(create, message.len()).err().map(|error| error.to_event(lane.as_deref()))
            }
            Ok(ClientEvent::Interrupt { response_id: id }) => {
                (!self.state.interrupt(&id)).then(|| interrupt_result(&id, false, self.state.lane_of(&id).as_deref()))
            }
            Ok(ClientEvent::Amend(amendment)) => {
                Some(amendment.to_failure(self.state.lane_of(&amendment.response_id).as_deref()))
            }
            Ok(ClientEvent::Notice) => None,
            Err(event) => Some(event),
        }
    }

    fn enqueue(&mut self, create: Box<Create>, size: usize) -> Result<(), SocketError> {
        if let Some((_, why)) = self.closing {
            return Err(SocketError::new(Class::Overloaded, &format!("{why}; connect and send the request again")));
        }
        if self.queues.len() == MAX_LANES && !self.queues.contains_key(&create.lane) {
            return Err(SocketError::invalid(&format!("a connection may have at most {MAX_LANES} lanes")));
        }
        let (engine, size) = (&self.state.shared.state().engine, size.max(MIN_REQUEST_BYTES));
        let has_unanswered = self.backlog.available_permits() < self.max_backlog_kb;
        // A socket's only request waits for memory in its lane, as it would over HTTP.
        if has_unanswered && engine.memory().used() + size > engine.settings().max_body_memory_bytes {
            let refusal = engine.memory().refusal("this connection has unanswered requests");
            return Err(SocketError::new(refusal.class, &refusal.message));
        }
        let size_kb = size.div_ceil(1 << 10).try_into().unwrap_or(u32::MAX);
        let backlog = self.backlog.clone().try_acquire_many_owned(size_kb).map_err(|_| {
            SocketError::new(Class::Throttled, "this connection's unanswered requests already hold twice `max_body`")
        })?;
        let queue = self.queues.entry(create.lane.clone()).or_insert_with(|| {
            let (queue, requests) = mpsc::unbounded_channel();
            // Each lane is a task, so that its call keeps running while the socket is blocked.
            self.lanes.spawn(lane::run(self.state.clone(), requests, self.events.clone()));
            queue
        });
        let mut memory = engine.memory().reservation();
        memory.resize(size);
        let _ = queue.send(Queued { create, memory, backlog });
        Ok(())
    }
}
