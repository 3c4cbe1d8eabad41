//! One connection to the current primary. Any failure drops it, and the next command reconnects.
//!
//! The `redis` crate's `ConnectionManager` stays with one address. Its `SentinelClient` has fixed timeouts, opens a new
//! connection to the primary on every lookup, and does not notice a failover on a connection that is already open.

use std::io;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, RedisResult, cmd};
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
        Connection { address, state: Mutex::default() }
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd, time_limit: Duration) -> Result<T, StoreError> {
        let run = async {
            match self.connection().await? {
                RedisConnection::Single(mut connection) => command.query_async(&mut connection).await,
                RedisConnection::Cluster(mut connection) => command.query_async(&mut connection).await,
            }
        };
        within(time_limit, run).await.map_err(|error| {
            if let Ok(mut state) = self.state.try_lock() {
                (state.open, state.sentinel) = (None, None);
            }
            let permanent = error.kind() == ErrorKind::AuthenticationFailed
                || matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"));
            StoreError { message: format!("{}: {error}", self.address), permanent }
        })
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
        // If the user may not run `INFO`, assume that this is not a cluster.
        let info: String = cmd("INFO").arg("cluster").query_async(&mut connection).await.unwrap_or_default();
        if !info.contains("cluster_enabled:1") {
            return Ok(RedisConnection::Single(connection));
        }
        let builder = ClusterClient::builder([self.address.url(host)]).connection_timeout(HOST_TIMEOUT).retries(2);
        Ok(RedisConnection::Cluster(builder.build()?.get_async_connection().await?))
    }
}
