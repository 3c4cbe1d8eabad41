//! The store for many machines: Redis 6.2 or later, or Valkey.

mod address;
mod connection;
mod format_1;
mod ledger;
mod mailbox;
mod memory;
mod rows;

use std::sync::LazyLock;
use std::time::Duration;

pub use address::RedisAddress;
use async_trait::async_trait;
use connection::{Connection, Script};
use futures_util::future::try_join_all;
pub use ledger::RedisLedger;
use memory::MemoryMonitor;
use redis::cmd;
use tidegate_policy::{Index, Report, View};

use crate::{
    CappedTable, Changes, Cursor, ENTRY_OVERHEAD_BYTES, Format1, Reading, Store, StoreError, StoreWarning, Swap,
};

const RENEWAL_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout for stored answers, which can be megabytes.
const BULK_TIMEOUT: Duration = Duration::from_secs(3);
/// A capped table takes at most this part of the server's memory, so that it cannot crowd out counters.
const MAX_TABLE_SHARE: usize = 4;

/// ARGV: the expected value, the new value, and its lifetime in milliseconds. An empty value means no record.
/// A full server runs a script whose first write frees memory, so a call is never repeated for want of its record.
static SWAP: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "
    local found = redis.call('GET', KEYS[1]) or ''
    if found ~= ARGV[1] then return found end
    redis.call('DEL', KEYS[1])
    if ARGV[2] ~= '' then redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end",
    )
});
// A capped table is a hash of bodies plus a sorted set of their expiry times. The hash's field "" is the total size.
static GET_CAPPED: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "
    local time = redis.call('TIME')
    if tonumber(redis.call('ZSCORE', KEYS[2], ARGV[1]) or 0) > time[1] * 1e6 + time[2] then
        return redis.call('HGET', KEYS[1], ARGV[1])
    end",
    )
});
static PUT_CAPPED: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "
    local key, body, keep, cap, overhead = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
    local time = redis.call('TIME')
    local now = time[1] * 1e6 + time[2]
    -- A full server refuses this write, and so the script. It would not refuse one that follows a deletion.
    redis.call('HINCRBY', KEYS[1], '', 0)
    if redis.call('HLEN', KEYS[1]) - 1 ~= redis.call('ZCARD', KEYS[2]) then redis.call('UNLINK', KEYS[1], KEYS[2]) end
    local function drop(key)
        local size = redis.call('HSTRLEN', KEYS[1], key) + overhead
        if redis.call('HDEL', KEYS[1], key) == 1 then redis.call('HINCRBY', KEYS[1], '', -size) end
        redis.call('ZREM', KEYS[2], key)
    end
    if redis.call('ZSCORE', KEYS[2], key) then drop(key) end
    while true do
        local first = redis.call('ZRANGE', KEYS[2], 0, 0, 'WITHSCORES')
        local fits = tonumber(redis.call('HGET', KEYS[1], '') or 0) + #body + overhead <= cap
        if not first[1] or (fits and tonumber(first[2]) > now) then break end
        drop(first[1])
    end
    redis.call('HSET', KEYS[1], key, body)
    redis.call('HINCRBY', KEYS[1], '', #body + overhead)
    redis.call('ZADD', KEYS[2], string.format('%.0f', now + keep * 1000), key)
    if redis.call('PTTL', KEYS[2]) < keep then
        redis.call('PEXPIRE', KEYS[1], ARGV[3])
        redis.call('PEXPIRE', KEYS[2], ARGV[3])
    end",
    )
});

pub struct Redis {
    connection: Connection,
    /// Messages can be megabytes, and must not delay renewals.
    mailbox_connection: Connection,
    memory: MemoryMonitor,
}

impl Redis {
    /// Connects lazily, on the first operation.
    pub fn new(address: RedisAddress) -> Redis {
        let mailbox_connection = Connection::new(address.clone());
        Redis { connection: Connection::new(address), mailbox_connection, memory: MemoryMonitor::default() }
    }
}

/// The prefix in braces is a hash tag, which keeps both keys on one node of a cluster.
fn table_keys(table: CappedTable) -> [String; 2] {
    ["bodies", "expiries"].map(|part| format!("{{tidegate}}:{}:{part}", table.name))
}

fn record_key(key: &str) -> String {
    format!("tidegate:{key}")
}

fn milliseconds(ttl: Duration) -> u64 {
    (ttl.as_millis() as u64).max(1)
}

#[async_trait]
impl Store for Redis {
    async fn renew(&self, reports: &[Report]) -> Result<Vec<View>, StoreError> {
        try_join_all(reports.iter().map(|report| rows::renew(&self.connection, report))).await
    }

    async fn changes(&self, index: Index, after: &Cursor) -> Result<Changes, StoreError> {
        rows::changes(&self.connection, index, after).await
    }

    async fn format_1(&self, known_mark: &str) -> Result<Option<Format1>, StoreError> {
        format_1::read(&self.connection, known_mark).await
    }

    async fn warnings(&self) -> Vec<(StoreWarning, String)> {
        self.memory.examine(&self.connection).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.connection.query(cmd("GET").arg(record_key(key)), BULK_TIMEOUT).await
    }

    async fn swap(&self, key: &str, old: Option<&[u8]>, new: Option<&[u8]>, ttl: Duration) -> Result<Swap, StoreError> {
        let arguments = (old.unwrap_or_default(), new.unwrap_or_default(), milliseconds(ttl));
        let found: Option<Vec<u8>> = self.connection.run(&SWAP, &[record_key(key)], &arguments, BULK_TIMEOUT).await?;
        Ok(found.map_or(Swap::Done, |found| Swap::Found(Some(found).filter(|found| !found.is_empty()))))
    }

    async fn post(&self, mailbox: &str, sender: u32, body: &[u8], ttl: Duration) -> Result<(), StoreError> {
        mailbox::post(&self.mailbox_connection, mailbox, sender, body, ttl).await
    }

    async fn read_mailbox(&self, mailbox: &str, reading: Reading) -> Result<Vec<(u32, Vec<u8>)>, StoreError> {
        mailbox::read(&self.mailbox_connection, mailbox, reading).await
    }

    async fn get_capped(&self, table: CappedTable, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.connection.run(&GET_CAPPED, &table_keys(table), &key, BULK_TIMEOUT).await
    }

    async fn put_capped(&self, table: CappedTable, key: &str, body: &[u8], ttl: Duration) -> Result<(), StoreError> {
        let share = self.memory.max_memory().map_or(usize::MAX, |bytes| bytes / MAX_TABLE_SHARE);
        let table = CappedTable { max_bytes: table.max_bytes.min(share), ..table };
        if !table.can_hold(body.len()) {
            return Ok(());
        }
        let arguments = (key, body, milliseconds(ttl), table.max_bytes, ENTRY_OVERHEAD_BYTES);
        self.connection.run(&PUT_CAPPED, &table_keys(table), &arguments, BULK_TIMEOUT).await
    }
}
