//! A connection pool for each origin (scheme, host and port).
//!
//! A connection is driven by the task that uses it, not by a task of its own. That saves a task switch for every chunk.
//! Dropping a call also closes its connection, which tells the provider to stop.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::HOST;
use http::{Request, Response, Uri};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::connection::HttpConnection;
use super::dial::{Dial, is_certificate_rejected};
use crate::config::{Provider, Settings};
use crate::error_chain::describe;
use crate::{BoxError, Payload};

/// Load balancers commonly close an idle connection after a minute, so this is shorter.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);
const REAP_INTERVAL: Duration = Duration::from_secs(5);
const MAX_FETCH_BYTES: usize = 64 << 20;
const MAX_IDLE_CONNECTIONS: usize = 1024;
/// Once this many origins are known, those that no provider uses are dropped.
const ORIGIN_PRUNE_THRESHOLD: usize = 64;

#[derive(Debug)]
pub(crate) enum SendError {
    /// The provider never saw the request.
    NotSent { cause: String, permanent: bool },
    /// The provider may have seen the request.
    Broken { cause: String },
}

pub(crate) struct Origin {
    uri: Uri,
    dial: Arc<dyn Dial>,
    pub connect_timeout: Duration,
    idle: Mutex<VecDeque<(HttpConnection, Instant)>>,
}

/// Every origin in use, so that providers at one address share their connections.
pub(crate) struct Origins {
    pub dial: Arc<dyn Dial>,
    known: Mutex<HashMap<(Uri, Duration), Arc<Origin>>>,
}

impl Origins {
    pub fn new(dial: Arc<dyn Dial>) -> Origins {
        Origins { dial, known: Mutex::default() }
    }

    /// Periodically drops connections that have idled too long or that the provider closed, and all at shutdown.
    pub async fn reap(self: Arc<Self>, closing: CancellationToken) {
        let mut is_open = true;
        while is_open {
            is_open = timeout(REAP_INTERVAL, closing.cancelled()).await.is_err();
            for origin in self.known.lock().values() {
                origin.idle.lock().retain_mut(|(connection, since)| {
                    is_open && since.elapsed() < IDLE_TIMEOUT && connection.is_reusable()
                });
            }
        }
    }

    /// Gets or creates each provider's origin, in the order of `settings.providers`. May drop unused origins.
    pub fn for_providers(&self, settings: &Settings) -> Vec<Arc<Origin>> {
        let mut known = self.known.lock();
        if known.len() >= ORIGIN_PRUNE_THRESHOLD {
            known.retain(|_, origin| Arc::strong_count(origin) > 1);
        }
        let new = |(uri, timeout): &(Uri, Duration)| Origin::new(uri, self.dial.clone(), *timeout);
        let origin = |provider: &Provider| {
            let connect_timeout = provider.timeouts.or(settings.timeouts).connect();
            known.entry((provider.base.origin().clone(), connect_timeout)).or_insert_with_key(new).clone()
        };
        settings.providers.iter().map(origin).collect()
    }
}

impl Origin {
    pub fn new(uri: &Uri, dial: Arc<dyn Dial>, connect_timeout: Duration) -> Arc<Origin> {
        Arc::new(Origin { uri: uri.clone(), dial, connect_timeout, idle: Mutex::default() })
    }

    fn take_idle(&self) -> Option<HttpConnection> {
        loop {
            let (mut connection, since) = self.idle.lock().pop_back()?;
            if since.elapsed() < IDLE_TIMEOUT && connection.is_reusable() {
                return Some(connection);
            }
        }
    }

    fn put_idle(&self, connection: HttpConnection) {
        let (mut idle, now) = (self.idle.lock(), Instant::now());
        while idle.len() >= MAX_IDLE_CONNECTIONS || idle.front().is_some_and(|(_, since)| now - *since >= IDLE_TIMEOUT)
        {
            idle.pop_front();
        }
        idle.push_back((connection, now));
    }

    async fn connect(&self) -> Result<HttpConnection, SendError> {
        let open = async { Ok::<_, BoxError>(HttpConnection::open(self.dial.dial(&self.uri).await?).await?) };
        let timeout_error = || Err(format!("no connection within {:?}", self.connect_timeout).into());
        timeout(self.connect_timeout, open).await.unwrap_or_else(|_| timeout_error()).map_err(|error| {
            SendError::NotSent {
                cause: format!("could not connect to {}: {}", self.uri, describe(&*error)),
                permanent: is_certificate_rejected(&error),
            }
        })
    }

    /// Sends a request. `on_connected` is called just before the provider can first see it.
    pub async fn send(
        self: &Arc<Self>,
        mut request: Request<Payload>,
        mut on_connected: impl FnMut(),
    ) -> Result<Response<Download>, SendError> {
        loop {
            let (mut connection, reused) = match self.take_idle() {
                Some(connection) => (connection, true),
                None => (Box::pin(self.connect()).await?, false),
            };
            on_connected();
            // `unconstrained` stops Tokio from forcing a yield when the reply is ready. Only the connection wakes this
            // task, so after such a yield it would never be polled again.
            let mut sending = pin!(unconstrained(connection.sender.try_send_request(request)));
            match poll_fn(|cx| connection.poll(cx, |cx| sending.as_mut().poll(cx))).await {
                Ok(reply) => {
                    return Ok(reply.map(|body| Download { body, connection: Some(connection), origin: self.clone() }));
                }
                Err(mut error) => match error.take_message() {
                    // The provider had closed an idle connection, and nothing was written to it.
                    Some(unsent) if reused => request = unsent,
                    _ => return Err(SendError::Broken { cause: describe(&error.into_error()) }),
                },
            }
        }
    }
}

/// Makes one request, whose URI is absolute, on a connection of its own.
pub async fn fetch(
    dial: Arc<dyn Dial>,
    request: Request<Bytes>,
    time_limit: Duration,
) -> Result<Response<Bytes>, BoxError> {
    let (mut head, body) = request.into_parts();
    let (scheme, authority) = head.uri.scheme().zip(head.uri.authority()).ok_or("the URL names no host")?;
    let origin = Origin::new(&format!("{scheme}://{authority}").parse()?, dial, time_limit);
    head.headers.insert(HOST, authority.as_str().parse()?);
    head.uri = head.uri.path_and_query().map_or("/", |path| path.as_str()).parse()?;
    let exchange = async {
        let sent = origin.send(Request::from_parts(head, Payload::Whole(body)), || ()).await;
        let (head, body) =
            sent.map_err(|(SendError::NotSent { cause, .. } | SendError::Broken { cause })| cause)?.into_parts();
        Ok(Response::from_parts(head, Limited::new(body, MAX_FETCH_BYTES).collect().await?.to_bytes()))
    };
    timeout(time_limit, exchange).await.map_err(|_| format!("no answer within {time_limit:?}"))?
}

/// A reply's body. Its connection is used again if it is read to the end, and closed otherwise.
pub(crate) struct Download {
    body: Incoming,
    connection: Option<HttpConnection>,
    origin: Arc<Origin>,
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = &mut *self;
        let mut next = |cx: &mut Context| Pin::new(&mut this.body).poll_frame(cx);
        let polled = if let Some(connection) = &mut this.connection { connection.poll(cx, next) } else { next(cx) };
        if (matches!(polled, Poll::Ready(None)) || this.body.is_end_stream())
            && let Some(mut connection) = this.connection.take()
            && connection.is_reusable()
        {
            this.origin.put_idle(connection);
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
