//! Finds out whether Redis is full or evicting keys, and how much memory it has.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::RENEWAL_TIMEOUT;
use super::connection::{Connection, Script};
use super::rows::{SHARDS, prefix};
use crate::StoreWarning;

/// How long a warning lasts after its cause was last seen. In a cluster it takes longer to examine every node again.
const WARNING_TIME: Duration = Duration::from_secs(5);
const CLUSTER_WARNING_TIME: Duration = Duration::from_secs(40);
/// Evictions and denials come only with some calls, so their warnings last longer.
const LONG_WARNING_TIME: Duration = Duration::from_secs(60);

/// Tries a write that needs memory, and with ARGV[1] asks for the server's figures. `INFO` is often denied.
static EXAMINE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "
    local write = redis.pcall('SET', KEYS[1], '', 'PX', 1)
    local function info(section)
        local text = ARGV[1] == '1' and redis.pcall('INFO', section)
        return type(text) == 'string' and text or ''
    end
    return {write.err or '', info('memory') .. info('stats')}",
    )
});

#[derive(Default)]
struct State {
    checks: u16,
    is_info_denied: bool,
    max_memory: Option<usize>,
    /// By shard: the server's count of evicted keys.
    evicted: HashMap<u16, u64>,
    /// Each warning's cause, and when the warning ends.
    warnings: Vec<(StoreWarning, String, Instant)>,
}

#[derive(Default)]
pub(super) struct MemoryMonitor(Mutex<State>);

fn field(info: &str, name: &str) -> Option<u64> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse().ok())
}

impl MemoryMonitor {
    /// The server's `maxmemory`, if it has one and will say.
    pub fn max_memory(&self) -> Option<usize> {
        self.0.lock().max_memory
    }

    pub async fn examine(&self, connection: &Connection) -> Vec<(StoreWarning, String)> {
        let is_cluster = connection.is_cluster().await;
        let (shard, wants_info) = {
            let mut state = self.0.lock();
            state.checks = (state.checks + 1) % SHARDS;
            (if is_cluster { state.checks } else { 0 }, !state.is_info_denied)
        };
        let keys = [format!("{}probe", prefix(shard))];
        let reply = connection.run::<(String, String)>(&EXAMINE, &keys, &wants_info, RENEWAL_TIMEOUT).await;
        let (mut state, now) = (self.0.lock(), Instant::now());
        let mut found = Vec::new();
        if let Ok((write_error, info)) = reply {
            let time = if is_cluster { CLUSTER_WARNING_TIME } else { WARNING_TIME };
            found.extend(write_error.contains("OOM").then_some((StoreWarning::Full, write_error, now + time)));
            state.is_info_denied = info.is_empty();
            state.max_memory = field(&info, "maxmemory").filter(|bytes| *bytes > 0).map(|bytes| bytes as usize);
            let evicted = field(&info, "evicted_keys").unwrap_or(0);
            if let Some(before) = state.evicted.insert(shard, evicted).filter(|before| *before < evicted) {
                let cause = format!("it has evicted {} keys", evicted - before);
                found.push((StoreWarning::Evicting, cause, now + LONG_WARNING_TIME));
            }
        }
        found.extend(connection.take_denial().map(|cause| (StoreWarning::Denying, cause, now + LONG_WARNING_TIME)));
        state.warnings.retain(|(kind, _, ends)| now < *ends && found.iter().all(|(new, ..)| new != kind));
        state.warnings.extend(found);
        state.warnings.iter().map(|(kind, cause, _)| (*kind, cause.clone())).collect()
    }
}
