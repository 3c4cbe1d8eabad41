//! One connection to whichever server is the primary now. Any failure drops it, and the next command finds it anew.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, RedisError, RedisResult, cmd};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::RedisAddress;
use crate::StoreError;

/// For one host to accept a connection and answer. Short, so that a dead one leaves time to try the next.
const PER_HOST: Duration = Duration::from_millis(700);
/// A demoted primary goes on accepting writes for a while, so the sentinels are asked again this often.
const RECHECK: Duration = Duration::from_secs(1);

#[derive(Clone)]
enum RedisConnection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

struct OpenConnection {
    link: RedisConnection,
    host: String,
    checked: Instant,
}

#[derive(Default)]
struct State {
    open: Option<OpenConnection>,
    sentinel: Option<MultiplexedConnection>,
    /// Counts attempts to connect, so that each starts at another host.
    turn: usize,
}

pub(super) struct Connection {
    address: RedisAddress,
    state: Mutex<State>,
}

async fn connect(url: &str) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new().set_connection_timeout(Some(PER_HOST)).set_response_timeout(None);
    Client::open(url)?.get_multiplexed_async_connection_with_config(&config).await
}

fn timed_out() -> RedisError {
    std::io::Error::new(std::io::ErrorKind::TimedOut, "no answer in time").into()
}

impl Connection {
    pub fn new(address: RedisAddress) -> Connection {
        Connection { address, state: Mutex::default() }
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd, patience: Duration) -> Result<T, StoreError> {
        let ask = async {
            match self.link().await? {
                RedisConnection::Single(mut link) => command.query_async(&mut link).await,
                RedisConnection::Cluster(mut link) => command.query_async(&mut link).await,
            }
        };
        timeout(patience, ask).await.unwrap_or_else(|_| Err(timed_out())).map_err(|error| {
            if let Ok(mut state) = self.state.try_lock() {
                (state.open, state.sentinel) = (None, None);
            }
            let permanent = error.kind() == ErrorKind::AuthenticationFailed
                || matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"));
            StoreError { message: format!("{}: {error}", self.address), permanent }
        })
    }

    async fn link(&self) -> RedisResult<RedisConnection> {
        let state = &mut *self.state.lock().await;
        if let Some(open) =
            state.open.as_mut().filter(|open| self.address.primary.is_none() || open.checked.elapsed() < RECHECK)
        {
            return Ok(open.link.clone());
        }
        state.turn += 1;
        let mut host = self.address.hosts[state.turn % self.address.hosts.len()].clone();
        if let Some(name) = &self.address.primary {
            let named = timeout(PER_HOST, self.primary(&mut state.sentinel, &host, name)).await;
            host = match (named.unwrap_or_else(|_| Err(timed_out())), &state.open) {
                (Ok(primary), _) => primary,
                // A sentinel's trouble is no reason to leave a primary that works.
                (Err(_), Some(open)) => open.host.clone(),
                (Err(error), None) => return Err(error),
            };
        }
        let link = match state.open.take().filter(|open| open.host == host) {
            Some(open) => open.link,
            None => self.open(&host).await?,
        };
        state.open = Some(OpenConnection { link: link.clone(), host, checked: Instant::now() });
        Ok(link)
    }

    async fn primary(&self, kept: &mut Option<MultiplexedConnection>, host: &str, name: &str) -> RedisResult<String> {
        let [with_login, without] = self.address.sentinel_urls(host);
        let mut sentinel = match kept.take() {
            Some(sentinel) => sentinel,
            None => match connect(&with_login).await {
                Err(error) if !error.is_io_error() => connect(&without).await?,
                other => other?,
            },
        };
        let found: Option<(String, u16)> =
            cmd("SENTINEL").arg("get-master-addr-by-name").arg(name).query_async(&mut sentinel).await?;
        let (host, port) =
            found.ok_or((ErrorKind::InvalidClientConfig, "the sentinels know no primary of that name"))?;
        *kept = Some(sentinel);
        Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    async fn open(&self, host: &str) -> RedisResult<RedisConnection> {
        let mut link = connect(&self.address.url(host)).await?;
        // A user may be denied `INFO`, which is no sign of a cluster.
        let info: String = cmd("INFO").arg("cluster").query_async(&mut link).await.unwrap_or_default();
        if !info.contains("cluster_enabled:1") {
            return Ok(RedisConnection::Single(link));
        }
        let builder = ClusterClient::builder([self.address.url(host)]).connection_timeout(PER_HOST).retries(2);
        Ok(RedisConnection::Cluster(builder.build()?.get_async_connection().await?))
    }
}
