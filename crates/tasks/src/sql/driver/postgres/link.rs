//! One network connection to Postgres.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::types::Type;
use tokio_postgres::{AsyncMessage, Client, Statement};

use super::super::{Notice, OnNotice, Origin};
use super::io::IoRuntime;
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
    is_listening: bool,
    statements: HashMap<String, Statement>,
    runtime: IoRuntime,
}

fn parse_notice(text: &str) -> Option<Notice> {
    match text.split_at_checked(1)? {
        ("w", _) => Some(Notice::Work),
        ("t", run) => Some(Notice::Transition(run.into())),
        ("p", run) => Some(Notice::Progress(run.into())),
        _ => None,
    }
}

/// Waits for `request`, for at most `limit`.
async fn within<T>(
    limit: Duration,
    request: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T, Error> {
    Ok(tokio::time::timeout(limit, request).await.map_err(|_| Error::Store("no answer in time".into()))??)
}

impl Link {
    pub fn connect(url: &PostgresUrl, on_notice: OnNotice) -> Result<Link, Error> {
        let tls = tls::connector(&url.verification)?;
        let runtime = IoRuntime::start().map_err(|error| Error::Store(error.to_string()))?;
        let (client, mut connection) = runtime.block_on(within(CONNECT_TIMEOUT, url.config.connect(tls)))?;
        let token = format!("{:016x}", fastrand::u64(..));
        let own_token = token.clone();
        runtime.spawn(async move {
            while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                if let AsyncMessage::Notification(notification) = message
                    && let Some((token, notice)) = notification.payload().split_once(' ')
                    && token != own_token
                {
                    parse_notice(notice).into_iter().for_each(|notice| on_notice(notice, Origin::Other));
                }
            }
        });
        Ok(Link { client: Arc::new(client), token, is_listening: false, statements: HashMap::new(), runtime })
    }

    pub fn listen(&mut self) -> Result<(), Error> {
        if !self.is_listening {
            self.wait(self.client.batch_execute(&format!("LISTEN {CHANNEL}")))?;
            self.is_listening = true;
        }
        Ok(())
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
    pub fn wait<T>(&self, request: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T, Error> {
        self.runtime.block_on(within(REQUEST_TIMEOUT, request))
    }

    pub fn prepare(&mut self, sql: &str, types: impl Iterator<Item = Type>) -> Result<Statement, Error> {
        if let Some(statement) = self.statements.get(sql) {
            return Ok(statement.clone());
        }
        let (translated, types) = (schema::translate(sql), types.collect::<Vec<_>>());
        let statement = self.wait(self.client.prepare_typed(&translated, &types))?;
        self.statements.insert(sql.into(), statement.clone());
        Ok(statement)
    }
}
