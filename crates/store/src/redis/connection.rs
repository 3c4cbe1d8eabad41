//! One connection to the current primary. A failure drops it, and the next command reconnects.
//!
//! The `redis` crate's `ConnectionManager` stays with one address. Its `SentinelClient` has fixed timeouts, opens a new
//! connection to the primary on every lookup, and does not notice a failover on a connection that is already open.

use std::io;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, RedisError, RedisResult, ToRedisArgs, Value, cmd,
};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::RedisAddress;
use crate::StoreError;

/// How long one host has to connect and answer. It is short, so that a dead host leaves time to try the next.
const HOST_TIMEOUT: Duration = Duration::from_millis(700);
/// A demoted primary goes on accepting writes for a while, so the sentinels are asked again this often.
const SENTINEL_RECHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
enum RedisConnection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

struct OpenConnection {
    connection: RedisConnection,
    host: String,
    checked_at: Instant,
}

#[derive(Default)]
struct State {
    open: Option<OpenConnection>,
    sentinel: Option<MultiplexedConnection>,
    /// Counts connection attempts, so that successive attempts rotate through the hosts.
    connect_attempts: usize,
}

pub(super) struct Connection {
    address: RedisAddress,
    state: Mutex<State>,
    /// The latest error for a command or key that the user may not use.
    denial: parking_lot::Mutex<Option<String>>,
}

pub(super) struct Script {
    text: &'static str,
    hash: String,
}

impl Script {
    pub fn new(text: &'static str) -> Script {
        Script { text, hash: redis::Script::new(text).get_hash().into() }
    }
}

/// Each version of Redis words a denial inside a script differently.
fn is_denial(error: &RedisError) -> bool {
    let text = error.to_string();
    error.code() == Some("NOPERM")
        || ["NOPERM", "ACL failure", "user executing the script"].iter().any(|words| text.contains(words))
}

async fn connect(url: &str) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new().set_connection_timeout(Some(HOST_TIMEOUT)).set_response_timeout(None);
    Client::open(url)?.get_multiplexed_async_connection_with_config(&config).await
}

async fn within<T>(time_limit: Duration, work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    timeout(time_limit, work).await.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "no answer in time"))?
}

impl Connection {
    pub fn new(address: RedisAddress) -> Connection {
        Connection { address, state: Mutex::default(), denial: Default::default() }
    }

    pub fn take_denial(&self) -> Option<String> {
        self.denial.lock().take()
    }

    pub async fn is_cluster(&self) -> bool {
        matches!(self.state.lock().await.open, Some(OpenConnection { connection: RedisConnection::Cluster(_), .. }))
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd, time_limit: Duration) -> Result<T, StoreError> {
        within(time_limit, self.send(command)).await.map_err(|error| self.handle_error(&error))
    }

    /// Runs a script by its hash, and sends its text only to a server that lacks it.
    pub async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[String],
        arguments: &(impl ToRedisArgs + Sync),
        time_limit: Duration,
    ) -> Result<T, StoreError> {
        let run = async {
            match self.send(cmd("EVALSHA").arg(&script.hash).arg(keys.len()).arg(keys).arg(arguments)).await {
                Err(error) if error.code() == Some("NOSCRIPT") => {
                    self.send(cmd("EVAL").arg(script.text).arg(keys.len()).arg(keys).arg(arguments)).await
                }
                result => result,
            }
        };
        within(time_limit, run).await.map_err(|error| self.handle_error(&error))
    }

    async fn send<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.connection().await? {
            RedisConnection::Single(mut connection) => command.query_async(&mut connection).await,
            RedisConnection::Cluster(mut connection) => command.query_async(&mut connection).await,
        }
    }

    fn handle_error(&self, error: &RedisError) -> StoreError {
        let (message, is_denied) = (format!("{}: {error}", self.address), is_denial(error));
        if is_denied {
            *self.denial.lock() = Some(message.clone());
        } else if !message.contains("OOM")
            && let Ok(mut state) = self.state.try_lock()
        {
            (state.open, state.sentinel) = (None, None);
        }
        let is_unauthorized =
            error.kind() == ErrorKind::AuthenticationFailed || matches!(error.code(), Some("NOAUTH" | "WRONGPASS"));
        StoreError { message, permanent: is_denied || is_unauthorized }
    }

    async fn connection(&self) -> RedisResult<RedisConnection> {
        let state = &mut *self.state.lock().await;
        if let Some(open) = &state.open
            && (self.address.primary.is_none() || open.checked_at.elapsed() < SENTINEL_RECHECK_INTERVAL)
        {
            return Ok(open.connection.clone());
        }
        state.connect_attempts += 1;
        let mut host = self.address.hosts[state.connect_attempts % self.address.hosts.len()].clone();
        if let Some(name) = &self.address.primary {
            let lookup = within(HOST_TIMEOUT, self.find_primary(&mut state.sentinel, &host, name)).await;
            host = match (lookup, &state.open) {
                (Ok(primary), _) => primary,
                // Keep a working primary even if the sentinel fails.
                (Err(_), Some(open)) => open.host.clone(),
                (Err(error), None) => return Err(error),
            };
        }
        let connection = match state.open.take().filter(|open| open.host == host) {
            Some(open) => open.connection,
            None => self.open(&host).await?,
        };
        state.open = Some(OpenConnection { connection: connection.clone(), host, checked_at: Instant::now() });
        Ok(connection)
    }

    async fn find_primary(
        &self,
        cached: &mut Option<MultiplexedConnection>,
        host: &str,
        name: &str,
    ) -> RedisResult<String> {
        let [with_login, without_login] = self.address.sentinel_urls(host);
        let mut sentinel = match cached.take() {
            Some(sentinel) => sentinel,
            None => match connect(&with_login).await {
                Err(error) if !error.is_io_error() => connect(&without_login).await?,
                other => other?,
            },
        };
        let found: Option<(String, u16)> =
            cmd("SENTINEL").arg("get-master-addr-by-name").arg(name).query_async(&mut sentinel).await?;
        let (host, port) =
            found.ok_or((ErrorKind::InvalidClientConfig, "the sentinels know no primary of that name"))?;
        *cached = Some(sentinel);
        Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    async fn open(&self, host: &str) -> RedisResult<RedisConnection> {
        let mut connection = connect(&self.address.url(host)).await?;
        // A single server refuses this. Unlike `INFO`, it is a command that every client of a cluster needs.
        let slots: RedisResult<Value> = cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await;
        if let Err(error) = slots {
            if error.is_io_error() {
                return Err(error);
            }
            return Ok(RedisConnection::Single(connection));
        }
        let builder = ClusterClient::builder([self.address.url(host)]).connection_timeout(HOST_TIMEOUT).retries(2);
        Ok(RedisConnection::Cluster(builder.build()?.get_async_connection().await?))
    }
}
