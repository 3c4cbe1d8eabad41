//! Runs the requests of one lane (`stream_id`) in order, each as a streamed HTTP call.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http::request::Parts;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tidegate_engine::{BodyReservation, Engine, Payload, Refusal, Reply};
use tidegate_wire::responses_socket::{Create, History, ResponseEvents, SocketError, interrupt_result};
use tidegate_wire::{Api, Endpoint};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::{Instant, timeout};

use crate::body;
use crate::histories::HeldHistory;
use crate::state::{GatewayState, Shared};

/// The interval between `keepalive` events. Codex gives up after 300 s without an event, and pings do not count.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(60);

pub struct Queued {
    pub create: Box<Create>,
    /// Counts the message, of which `create` holds a part.
    pub memory: BodyReservation,
    pub backlog: OwnedSemaphorePermit,
}

#[derive(Default)]
struct LaneState {
    /// The id of the response that started last.
    latest_id: Option<String>,
    /// Set while that response is under way.
    interrupt: Option<oneshot::Sender<()>>,
    /// The id and history of the last response that can be continued.
    held: Option<(String, HeldHistory)>,
}

/// What the lanes of one socket share.
pub struct SocketState {
    pub shared: Arc<Shared>,
    endpoint: Endpoint,
    head: Parts,
    lanes: Mutex<HashMap<Option<String>, LaneState>>,
}

impl SocketState {
    pub fn new(shared: Arc<Shared>, endpoint: Endpoint, head: Parts) -> SocketState {
        SocketState { shared, endpoint, head, lanes: Mutex::default() }
    }

    /// The name of the lane whose latest response is `id`.
    pub fn lane_of(&self, id: &str) -> Option<String> {
        self.lanes.lock().iter().find(|(_, lane)| lane.latest_id.as_deref() == Some(id))?.0.clone()
    }

    /// Returns whether the response is under way. If so, its lane answers the client.
    pub fn interrupt(&self, id: &str) -> bool {
        let mut lanes = self.lanes.lock();
        let mut matching = lanes.values_mut().filter(|lane| lane.latest_id.as_deref() == Some(id));
        matching.find_map(|lane| lane.interrupt.take()).is_some_and(|interrupt| interrupt.send(()).is_ok())
    }

    fn with_lane<T>(&self, create: &Create, change: impl FnOnce(&mut LaneState) -> T) -> T {
        change(self.lanes.lock().entry(create.lane.clone()).or_default())
    }

    /// Looks in every lane, because a request may continue another lane's response.
    fn earlier(&self, create: &Create) -> Result<History, SocketError> {
        let lanes = self.lanes.lock();
        let own_lane_first = lanes.get(&create.lane).into_iter().chain(lanes.values());
        let mut held = own_lane_first.filter_map(|lane| lane.held.as_ref());
        create.earlier(held.find(|(id, _)| Some(id) == create.previous_id.as_ref()).and_then(|(_, held)| held.get()))
    }
}

pub async fn run(
    socket: Arc<SocketState>,
    mut requests: mpsc::UnboundedReceiver<Queued>,
    out: mpsc::Sender<Vec<String>>,
) {
    while let Some(Queued { create, mut memory, backlog: _backlog }) = requests.recv().await {
        // The settings and the Tidegate keys may have changed since the handshake.
        let (gateway, create) = (socket.shared.state(), &*create);
        let events = ResponseEvents::new(create);
        let mut turn = Turn { socket: &socket, gateway, create, events, out: &out, last_sent_at: Instant::now() };
        if let Err(error) = turn.run(&mut memory).await {
            turn.events.fail(&error);
            turn.send().await;
        }
    }
}

/// One request and its response.
struct Turn<'a> {
    socket: &'a SocketState,
    gateway: Arc<GatewayState>,
    create: &'a Create,
    events: ResponseEvents<'a>,
    out: &'a mpsc::Sender<Vec<String>>,
    last_sent_at: Instant,
}

async fn error_of(reply: Reply) -> SocketError {
    let (head, body) = reply.into_parts();
    let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    SocketError::of_reply(head.status, &head.headers, &body)
}

/// Builds the request, once there is memory for its body.
async fn build_request(
    engine: &Engine,
    mut head: Parts,
    body_parts: &[Bytes],
    memory: &mut BodyReservation,
) -> Result<Request<Bytes>, Refusal> {
    let (size, max_bytes): (usize, _) = (body_parts.iter().map(Bytes::len).sum(), engine.settings().max_body_bytes);
    if size > max_bytes {
        return Err(body::too_large(max_bytes));
    }
    // The message's own reservation is the one that waits, so that the queue knows what its waiters hold.
    let message_size = memory.bytes();
    engine.reserve_body(memory, message_size + size, &mut head).await?;
    let body = engine.memory().count(body_parts.concat().into());
    memory.resize(message_size);
    Ok(Request::from_parts(head, body))
}

impl Turn<'_> {
    async fn run(&mut self, memory: &mut BodyReservation) -> Result<(), SocketError> {
        let (gateway, endpoint, mut head) = (self.gateway.clone(), &self.socket.endpoint, self.socket.head.clone());
        let engine = &gateway.engine;
        head.headers.extend(self.create.headers.clone());
        let grant = match gateway.authorize_call(&mut head) {
            Ok(grant) => grant,
            Err(refusal) => return Err(error_of(engine.refuse(&refusal, endpoint.dialect)).await),
        };
        let earlier = self.socket.earlier(self.create)?;
        if !self.create.generate {
            self.events.prepare(fastrand::u128(..), engine.now().0 as u64);
            self.hold_history(&earlier);
            self.send().await;
            return Ok(());
        }
        let recorder = gateway.monitor.record_call(&mut head);
        let body_parts = self.create.body_parts(&earlier);
        let shared = &self.socket.shared;
        let call = async move {
            match build_request(engine, head, &body_parts, memory).await {
                Ok(request) => shared.call(engine, endpoint, Api::Responses, request).await,
                Err(refusal) => engine.refuse(&refusal, endpoint.dialect),
            }
        };
        let reply = self.keep_alive_during(call).await;
        if let Some(refusal) = reply.extensions().get() {
            recorder.record_refusal(grant.as_deref(), refusal);
        }
        if !reply.status().is_success() {
            return Err(error_of(reply).await);
        }
        self.events.start(reply.headers());
        self.relay(reply.into_body(), &earlier).await;
        Ok(())
    }

    async fn keep_alive_during(&mut self, call: impl Future<Output = Reply>) -> Reply {
        let mut call = pin!(call);
        loop {
            match timeout(KEEP_ALIVE_INTERVAL, &mut call).await {
                Ok(reply) => return reply,
                Err(_) => self.keep_alive(),
            }
        }
    }

    /// Never waits for the client, because a queued call must keep running.
    fn keep_alive(&mut self) {
        self.events.keep_alive();
        let _ = self.out.try_send(self.events.take());
        self.last_sent_at = Instant::now();
    }

    async fn send(&mut self) {
        let events = self.events.take();
        if !events.is_empty() {
            let _ = self.out.send(events).await;
            self.last_sent_at = Instant::now();
        }
    }

    /// Call this before the response's last event is sent, since the client may continue from it at once.
    fn hold_history(&self, earlier: &History) {
        let Some((id, history)) = self.events.id().zip(self.events.history_after(earlier)) else { return };
        self.socket.with_lane(self.create, |lane| {
            // Release the old history first, so that no other is forgotten to make room for both.
            lane.held = None;
            lane.held = self.socket.shared.histories.hold(&self.gateway.engine, history).map(|held| (id.into(), held));
        });
    }

    async fn relay(&mut self, mut body: Payload, earlier: &History) {
        let (interrupt, mut interrupted) = oneshot::channel();
        let (mut interrupt, mut is_interrupted) = (Some(interrupt), false);
        let mut output_memory = self.gateway.engine.memory().reservation();
        while !self.events.has_ended() {
            if let Some(id) = self.events.id().filter(|_| interrupt.is_some()) {
                self.socket.with_lane(self.create, |lane| {
                    (lane.latest_id, lane.interrupt) = (Some(id.into()), interrupt.take());
                });
            }
            self.send().await;
            // Only bytes from the engine lead here, so a silent provider still runs down the client's own timeout.
            if self.last_sent_at.elapsed() >= KEEP_ALIVE_INTERVAL {
                self.keep_alive();
            }
            tokio::select! {
                frame = body.frame() => match frame {
                    Some(Ok(frame)) => self.events.push(frame.data_ref().map_or(&[], |data| data)),
                    Some(Err(_)) | None => {
                        self.events.finish();
                        body = Payload::Whole(Bytes::new());
                    }
                },
                Ok(()) = &mut interrupted => {
                    self.events.interrupt();
                    (body, is_interrupted) = (Payload::Whole(Bytes::new()), true);
                }
            }
            output_memory.resize(self.events.output_bytes());
        }
        self.socket.with_lane(self.create, |lane| {
            (lane.latest_id, lane.interrupt) = (self.events.id().map(Into::into), None);
        });
        self.hold_history(earlier);
        // An interrupt that arrived just as the response ended is owed an answer too.
        if let Some(id) = self.events.id().filter(|_| is_interrupted || interrupted.try_recv().is_ok()) {
            let _ = self.out.send(vec![interrupt_result(id, true, self.create.lane.as_deref())]).await;
        }
        self.send().await;
        // Reading to the end settles the call before the lane's next one, and frees the provider's connection for it.
        while let Some(Ok(_)) = body.frame().await {}
    }
}
