//! Accepts connections, and drains them at shutdown.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::RwLock;
use tidegate_engine::config::Settings;
use tidegate_engine::{Engine, Io};
use tidegate_monitor::{Monitor, Options};
use tidegate_tasks::RunStore;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::resume::AnswerStore;
use crate::socket::{Phase, Socket};
use crate::state::{GatewayState, Shared};
use crate::{ListenerSecurity, routes};

/// The time allowed for a request's headers, and also the idle timeout. It is longer than the SDKs' idle timeouts, so
/// that the client closes an idle connection before the gateway does.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// At shutdown, how long a connection that has not yet sent a whole request head is kept open.
const DRAIN_HEADER_TIMEOUT: Duration = Duration::from_secs(1);
/// Large, because a whole fleet of agents may connect at once.
const LISTEN_BACKLOG: u32 = 4096;

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}

/// The HTTP server. Clones share the same state.
#[derive(Clone)]
pub struct Gateway {
    shared: Arc<Shared>,
}

impl Gateway {
    /// Creates a gateway that requires no Tidegate key. Use it only on a loopback address.
    pub fn new(engine: Arc<Engine>) -> Gateway {
        Gateway::with(engine, ListenerSecurity::default(), Options::default(), None)
    }

    pub fn with(
        engine: Arc<Engine>,
        security: ListenerSecurity,
        options: Options,
        run_store: Option<RunStore>,
    ) -> Gateway {
        let state = GatewayState { monitor: Monitor::new(engine.clone(), options), engine, security, run_store };
        let (current, draining) = (RwLock::new(Arc::new(state)), watch::Sender::new(false));
        Gateway { shared: Arc::new(Shared { current, draining, histories: Arc::default(), answers: OnceLock::new() }) }
    }

    /// Serves the answers in `store` again, and adds new ones to it. A gateway keeps the first store that it is given.
    pub fn resume_from(&self, store: Arc<AnswerStore>) {
        let _ = self.shared.answers.set(store);
    }

    fn state(&self) -> Arc<GatewayState> {
        self.shared.state()
    }

    /// Applies `settings` to later requests. On error, nothing changes.
    pub fn reload(&self, settings: Settings) -> Result<(), String> {
        let (old, security) = (self.state(), ListenerSecurity::from_settings(&settings)?);
        if settings.listen != old.engine.settings().listen || security.scheme() != old.security.scheme() {
            return Err("changing the address, or switching TLS on or off, needs a restart".into());
        }
        if old.security.keys().is_some() && security.keys().is_none() {
            return Err("the new settings have no Tidegate keys; running without keys needs a restart".into());
        }
        let (engine, monitor, run_store) = (old.engine.reloaded(settings)?, old.monitor.clone(), old.run_store.clone());
        *self.shared.current.write() = Arc::new(GatewayState { engine, security, monitor, run_store });
        Ok(())
    }

    /// Accepts connections until the future is dropped.
    pub async fn serve(&self, listener: TcpListener) -> Infallible {
        let monitor = self.state().monitor.clone();
        tokio::select! { never = self.accept_loop(listener) => never, never = monitor.run() => never }
    }

    async fn accept_loop(&self, listener: TcpListener) -> Infallible {
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    // The usual cause is running out of file descriptors. Calls free some as they finish.
                    tracing::warn!("could not accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                    continue;
                }
            };
            let _ = stream.set_nodelay(true);
            let Some(config) = self.state().security.tls.as_ref().map(|tls| tls.current()) else {
                self.accept(stream);
                continue;
            };
            let (gateway, handshake) = (self.clone(), TlsAcceptor::from(config).accept(stream));
            tokio::spawn(async move {
                if let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await {
                    gateway.accept(stream);
                }
            });
        }
    }

    /// Serves one connection on its own task. If the caller disconnects, its call is cancelled.
    pub fn accept(&self, io: impl Io + 'static) {
        let socket = Socket::new(io, self.state().engine.settings().unread_timeout);
        // A connection accepted during the drain does not subscribe to `draining`, so it cannot delay the shutdown. It
        // is still served, so that its caller learns of the shutdown.
        let mut draining = (!*self.shared.draining.borrow()).then(|| self.shared.draining.subscribe());
        let shared = self.shared.clone();
        tokio::spawn(async move {
            let service_socket = socket.clone();
            let service = service_fn(move |request| {
                let (shared, socket) = (shared.clone(), service_socket.clone());
                socket.set_phase(Phase::Handling);
                async move {
                    let reply = routes::handle(shared, request).await;
                    socket.set_phase(Phase::Replied);
                    Ok::<_, Infallible>(reply)
                }
            });
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).keep_alive(draining.is_some());
            // `Socket` can distinguish a half-close from a disconnect, which hyper cannot.
            builder.half_close(true);
            let mut connection = pin!(builder.serve_connection(TokioIo::new(socket.clone()), service).with_upgrades());
            let mut disconnect = poll_fn(|cx| socket.poll_disconnect(cx));
            if let Some(draining) = &mut draining {
                tokio::select! {
                    biased;
                    _ = connection.as_mut() => return,
                    () = &mut disconnect => return,
                    Ok(()) = draining.changed() => connection.as_mut().graceful_shutdown(),
                }
            }
            let has_no_request = async {
                tokio::time::sleep(DRAIN_HEADER_TIMEOUT).await;
                socket.phase() == Phase::New
            };
            tokio::select! { biased; _ = connection => {}, () = disconnect => {}, true = has_no_request => {} }
        });
    }

    /// Waits for calls in progress to finish, and closes each connection after its call.
    pub async fn drain(&self) {
        self.shared.draining.send_replace(true);
        self.shared.draining.closed().await;
        self.state().engine.wait_for_idempotency_key_calls().await;
    }
}
