//! One network connection to Postgres. A thread of its own does its I/O and receives its notices.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio_postgres::types::Type;
use tokio_postgres::{AsyncMessage, Client, Statement};

use super::super::{Notice, OnNotice};
use super::{PostgresUrl, schema, tls};
use crate::Error;

pub const CHANNEL: &str = "tidegate";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A server that has not answered by then counts as unreachable.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Link {
    pub client: Arc<Client>,
    /// Marks this connection's own notices.
    token: String,
    runtime: Handle,
    statements: HashMap<String, Statement>,
    /// Dropping it closes the socket.
    _close: oneshot::Sender<()>,
}

fn parse_notice(text: &str) -> Option<Notice> {
    match text.split_at_checked(1)? {
        ("w", _) => Some(Notice::Work),
        ("t", run) => Some(Notice::Transition(run.into())),
        ("p", run) => Some(Notice::Progress(run.into())),
        _ => None,
    }
}

fn timed_out<T>(_: tokio::time::error::Elapsed) -> Result<T, Error> {
    Err(Error::Store("no answer in time".into()))
}

impl Link {
    pub fn connect(url: &PostgresUrl, on_notice: OnNotice) -> Result<Link, Error> {
        let io_error = |error: std::io::Error| Error::Store(error.to_string());
        let (config, tls) = (url.config.clone(), tls::connector(&url.verification)?);
        let ((send_client, connected), (_close, closed)) = (oneshot::channel(), oneshot::channel());
        let token = format!("{:016x}", fastrand::u64(..));
        let own_token = token.clone();
        let serve = async move {
            let connecting = tokio::time::timeout(CONNECT_TIMEOUT, async { Ok(config.connect(tls).await?) });
            let (client, mut connection) = match connecting.await.unwrap_or_else(timed_out) {
                Ok(connected) => connected,
                Err(error) => return drop(send_client.send(Err(error))),
            };
            drop(send_client.send(Ok((client, Handle::current()))));
            let receive = async {
                while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                    if let AsyncMessage::Notification(notification) = message
                        && let Some((token, notice)) = notification.payload().split_once(' ')
                        && token != own_token
                    {
                        parse_notice(notice).into_iter().for_each(&*on_notice);
                    }
                }
                drop(connection);
                // The runtime's timers must outlast the requests that use them.
                std::future::pending().await
            };
            tokio::select! { biased; () = receive => {}, _ = closed => {} }
        };
        let thread = std::thread::Builder::new().name("tidegate-postgres".into());
        thread
            .spawn(move || Builder::new_current_thread().enable_all().build().map(|runtime| runtime.block_on(serve)))
            .map_err(io_error)?;
        let (client, runtime) = block_on(connected).map_err(|_| Error::Store("cannot start its thread".into()))??;
        let link = Link { client: Arc::new(client), token, runtime, statements: HashMap::new(), _close };
        link.wait(async { Ok(link.client.batch_execute(&format!("LISTEN {CHANNEL}")).await?) })?;
        Ok(link)
    }

    /// The payload that other connections read as `notice`.
    pub fn payload(&self, notice: &Notice) -> String {
        match notice {
            Notice::Work => format!("{} w", self.token),
            Notice::Transition(run) => format!("{} t{run}", self.token),
            Notice::Progress(run) => format!("{} p{run}", self.token),
        }
    }

    /// Blocks until `request` is answered.
    pub fn wait<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let _timers = self.runtime.enter();
        block_on(tokio::time::timeout(REQUEST_TIMEOUT, request)).unwrap_or_else(timed_out)
    }

    pub fn prepare(&mut self, sql: &str, types: impl Iterator<Item = Type>) -> Result<Statement, Error> {
        if let Some(statement) = self.statements.get(sql) {
            return Ok(statement.clone());
        }
        let (translated, types) = (schema::translate(sql), types.collect::<Vec<_>>());
        let statement = self.wait(async { Ok(self.client.prepare_typed(&translated, &types).await?) })?;
        self.statements.insert(sql.into(), statement.clone());
        Ok(statement)
    }
}

/// The caller may be inside a Tokio task, whose budget for polling is not refilled while it blocks.
fn block_on<T>(work: impl Future<Output = T>) -> T {
    pollster::block_on(tokio::task::unconstrained(work))
}
