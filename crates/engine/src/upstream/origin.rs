//! Keeps connections to one origin.
//!
//! A connection is driven by the task that uses it, not by one of its own. That spares a task switch for every chunk,
//! and dropping a call closes its connection, which is how a provider learns that it may stop.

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
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, timeout};

use super::connection::HttpConnection;
use super::dial::{Dial, is_untrusted};
use crate::config::{Provider, Settings};
use crate::{BoxError, Payload};

/// Under the minute after which load balancers commonly close an idle connection.
const IDLE: Duration = Duration::from_secs(50);
const REAP_INTERVAL: Duration = Duration::from_secs(5);
const LARGEST_FETCHED: usize = 64 << 20;
const MOST_IDLE: usize = 1024;
/// From this many on, origins that no provider has any more are closed.
const MANY_ORIGINS: usize = 64;

#[derive(Debug)]
pub(crate) enum SendError {
    /// The provider never saw the request.
    NotSent { cause: String, permanent: bool },
    /// It may have.
    Broken { cause: String },
}

/// An error with its causes.
pub(crate) fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

pub(crate) struct Origin {
    uri: Uri,
    dial: Arc<dyn Dial>,
    connect_timeout: Duration,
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

    /// Closes the connections that have idled too long, and those that the provider has closed. At the end, closes all.
    pub async fn reap(self: Arc<Self>, mut closing: oneshot::Receiver<()>) {
        let mut is_open = true;
        while is_open {
            is_open = timeout(REAP_INTERVAL, &mut closing).await.is_err();
            for origin in self.known.lock().values() {
                origin.idle.lock().retain_mut(|(link, since)| is_open && since.elapsed() < IDLE && link.is_reusable());
            }
        }
    }

    /// The origin of each provider, in their order.
    pub fn of(&self, settings: &Settings) -> Vec<Arc<Origin>> {
        let mut known = self.known.lock();
        if known.len() >= MANY_ORIGINS {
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

    fn reuse(&self) -> Option<HttpConnection> {
        loop {
            let (mut link, since) = self.idle.lock().pop_back()?;
            if since.elapsed() < IDLE && link.is_reusable() {
                return Some(link);
            }
        }
    }

    fn keep(&self, link: HttpConnection) {
        let (mut idle, now) = (self.idle.lock(), Instant::now());
        while idle.len() >= MOST_IDLE || idle.front().is_some_and(|(_, since)| now - *since >= IDLE) {
            idle.pop_front();
        }
        idle.push_back((link, now));
    }

    async fn connect(&self) -> Result<HttpConnection, SendError> {
        let open = async { Ok::<_, BoxError>(HttpConnection::open(self.dial.dial(&self.uri).await?).await?) };
        let late = || Err(format!("no connection within {:?}", self.connect_timeout).into());
        timeout(self.connect_timeout, open).await.unwrap_or_else(|_| late()).map_err(|error| SendError::NotSent {
            cause: format!("could not connect to {}: {}", self.uri, describe(&*error)),
            permanent: is_untrusted(&error),
        })
    }

    /// Sends a request. `on_connected` is called just before the provider can first see it.
    pub async fn send(
        self: &Arc<Self>,
        mut request: Request<Payload>,
        mut on_connected: impl FnMut(),
    ) -> Result<Response<Download>, SendError> {
        loop {
            let (mut link, reused) = match self.reuse() {
                Some(link) => (link, true),
                None => (Box::pin(self.connect()).await?, false),
            };
            on_connected();
            // Only the connection wakes this task, so Tokio must not put off a reply that is there.
            let mut sending = pin!(unconstrained(link.sender.try_send_request(request)));
            match poll_fn(|cx| link.poll(cx, |cx| sending.as_mut().poll(cx))).await {
                Ok(reply) => return Ok(reply.map(|body| Download { body, link: Some(link), origin: self.clone() })),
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
    patience: Duration,
) -> Result<Response<Bytes>, BoxError> {
    let (mut head, body) = request.into_parts();
    let (scheme, authority) = head.uri.scheme().zip(head.uri.authority()).ok_or("the URL names no host")?;
    let origin = Origin::new(&format!("{scheme}://{authority}").parse()?, dial, patience);
    head.headers.insert(HOST, authority.as_str().parse()?);
    head.uri = head.uri.path_and_query().map_or("/", |path| path.as_str()).parse()?;
    let exchange = async {
        let sent = origin.send(Request::from_parts(head, Payload::Whole(body)), || ()).await;
        let (head, body) =
            sent.map_err(|(SendError::NotSent { cause, .. } | SendError::Broken { cause })| cause)?.into_parts();
        Ok(Response::from_parts(head, Limited::new(body, LARGEST_FETCHED).collect().await?.to_bytes()))
    };
    timeout(patience, exchange).await.map_err(|_| format!("no answer within {patience:?}"))?
}

/// A reply's body. Its connection is used again if it is read to the end, and closed otherwise.
pub(crate) struct Download {
    body: Incoming,
    link: Option<HttpConnection>,
    origin: Arc<Origin>,
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = &mut *self;
        let mut next = |cx: &mut Context| Pin::new(&mut this.body).poll_frame(cx);
        let polled = if let Some(link) = &mut this.link { link.poll(cx, next) } else { next(cx) };
        if (matches!(polled, Poll::Ready(None)) || this.body.is_end_stream())
            && let Some(mut link) = this.link.take()
            && link.is_reusable()
        {
            this.origin.keep(link);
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
