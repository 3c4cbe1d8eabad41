//! Accepts connections, and drains them at the end.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tidegate_engine::{Engine, Io};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;

use crate::routes;

/// Also how long a connection may sit idle. It outlasts the SDKs' own idle times, so they close first.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// A whole fleet connects in the same instant.
const BACKLOG: u32 = 4096;

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

#[derive(Clone)]
pub struct Gateway {
    engine: Arc<Engine>,
    /// Each connection holds a receiver, so the sender also knows when all have closed.
    draining: watch::Sender<bool>,
}

impl Gateway {
    pub fn new(engine: Arc<Engine>) -> Gateway {
        Gateway { engine, draining: watch::Sender::new(false) }
    }

    /// Accepts connections until the future is dropped.
    pub async fn serve(&self, listener: TcpListener) -> Infallible {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let _ = stream.set_nodelay(true);
                    self.accept(stream);
                }
                Err(error) => {
                    // Usually out of file descriptors, which finishing calls will free.
                    tracing::warn!("could not accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }

    /// Serves one connection on a task of its own. A caller that hangs up cancels its call.
    pub fn accept(&self, io: impl Io + 'static) {
        let (engine, mut draining) = (self.engine.clone(), self.draining.subscribe());
        tokio::spawn(async move {
            let service = service_fn(move |request| {
                let engine = engine.clone();
                async move { Ok::<_, Infallible>(routes::handle(&engine, request).await) }
            });
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
            let mut connection = pin!(builder.serve_connection(TokioIo::new(io), service).with_upgrades());
            tokio::select! {
                biased;
                _ = connection.as_mut() => return,
                Ok(()) = draining.changed() => connection.as_mut().graceful_shutdown(),
            }
            let _ = connection.await;
        });
    }

    /// Lets the calls that have begun finish, and closes each connection after its call.
    pub async fn drain(&self) {
        self.draining.send_replace(true);
        self.draining.closed().await;
        self.engine.keyed_calls_done().await;
    }
}
