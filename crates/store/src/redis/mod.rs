//! The store for many machines: Redis 6.2 or later, or Valkey. The Lua scripts treat values as opaque bytes.

mod address;
mod connection;

use std::time::Duration;

pub use address::RedisAddress;
use async_trait::async_trait;
use connection::Connection;
use redis::{Cmd, cmd};
use tidegate_policy::{Replica, Time};

use crate::{Batch, CappedTable, ENTRY_OVERHEAD_BYTES, MAX_BATCHES_PER_READ, Position, Store, StoreError, Swap, Tail};

// The prefix in braces is a Redis hash tag, which keeps these keys on one node of a cluster.
const LOG: &str = "{tidegate}:log";
const EPOCH: &str = "{tidegate}:epoch";
const SNAPSHOT: &str = "{tidegate}:snapshot";
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout for snapshots and stored answers, which can be megabytes.
const BULK_TIMEOUT: Duration = Duration::from_secs(3);

/// KEYS: log, epoch. ARGV: the epoch to use if there is none, this replica, the id to read from, the most entries to
/// read, and then each new batch's number and body. An entry's fields are `a`uthor, `n`umber and `b`ody.
const EXCHANGE: &str = "
    local epoch = redis.call('GET', KEYS[2])
    if not epoch then epoch = ARGV[1]; redis.call('SET', KEYS[2], epoch) end
    for i = 5, #ARGV, 2 do redis.call('XADD', KEYS[1], '*', 'a', ARGV[2], 'n', ARGV[i], 'b', ARGV[i + 1]) end
    local batches = {}
    for i, entry in ipairs(redis.call('XRANGE', KEYS[1], ARGV[3], '+', 'COUNT', ARGV[4])) do
        local fields = entry[2]
        batches[i] = {entry[1], fields[2], fields[4], (fields[2] == ARGV[2] or entry[1] == ARGV[3]) and '' or fields[6]}
    end
    return {epoch, redis.call('TIME'), batches}";
/// KEYS: log, snapshot. ARGV: the snapshot's position, its body, and the first log id to keep.
const SAVE_SNAPSHOT: &str = "
    if (redis.call('HGET', KEYS[2], 'position') or '') <= ARGV[1] then
        redis.call('HSET', KEYS[2], 'position', ARGV[1], 'body', ARGV[2])
    end
    redis.call('XTRIM', KEYS[1], 'MINID', ARGV[3])";
/// ARGV: the expected value, the new value, and its lifetime in milliseconds. An empty value means no record.
const SWAP: &str = "
    local found = redis.call('GET', KEYS[1]) or ''
    if found ~= ARGV[1] then return found end
    if ARGV[2] == '' then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end";
// A capped table is a hash of bodies plus a sorted set of their expiry times. The hash's field "" is the total size.
const GET_CAPPED: &str = "
    local time = redis.call('TIME')
    if tonumber(redis.call('ZSCORE', KEYS[2], ARGV[1]) or 0) > time[1] * 1e6 + time[2] then
        return redis.call('HGET', KEYS[1], ARGV[1])
    end";
const PUT_CAPPED: &str = "
    local key, body, keep, cap, overhead = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
    local time = redis.call('TIME')
    local now = time[1] * 1e6 + time[2]
    if redis.call('EXISTS', KEYS[1], KEYS[2]) == 1 then redis.call('UNLINK', KEYS[1], KEYS[2]) end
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
    end";

pub struct Redis(Connection);

impl Redis {
    /// Connects lazily, on the first operation.
    pub fn new(address: RedisAddress) -> Redis {
        Redis(Connection::new(address))
    }
}

fn script(text: &str, keys: &[&str]) -> Cmd {
    let mut command = cmd("EVAL");
    command.arg(text).arg(keys.len()).arg(keys);
    command
}

fn table_script(text: &str, table: CappedTable) -> Cmd {
    let [bodies, expiries] = ["bodies", "expiries"].map(|part| format!("{{tidegate}}:{}:{part}", table.name));
    script(text, &[&bodies, &expiries])
}

fn stream_id(position: Position) -> String {
    format!("{}-{}", position.0, position.1)
}

fn parse_stream_id(id: &str) -> Position {
    let (time, count) = id.split_once('-').unwrap_or_default();
    Position(time.parse().unwrap_or(0), count.parse().unwrap_or(0))
}

fn record_key(key: &str) -> String {
    format!("tidegate:{key}")
}

#[async_trait]
impl Store for Redis {
    async fn exchange(&self, me: Replica, batches: &[Batch], after: Position) -> Result<Tail, StoreError> {
        let mut command = script(EXCHANGE, &[LOG, EPOCH]);
        // The range includes the last entry read. If that entry is missing, the log was trimmed or rewound.
        command.arg(fastrand::u64(1..)).arg(me.0).arg(stream_id(after)).arg(MAX_BATCHES_PER_READ + 1);
        for batch in batches {
            command.arg(batch.number).arg(&batch.body);
        }
        type Entry = (String, u32, u64, Vec<u8>);
        let (epoch, (seconds, micros), entries): (u64, (f64, f64), Vec<Entry>) =
            self.0.query(&command, EXCHANGE_TIMEOUT).await?;
        let rewound = entries.is_empty() && after != Position::default();
        let trimmed =
            after != Position::default() && entries.first().is_some_and(|(id, ..)| parse_stream_id(id) > after);
        let read =
            |(id, author, number, body): Entry| (parse_stream_id(&id), Batch { author: Replica(author), number, body });
        let unread = entries.into_iter().map(read).filter(|(position, _)| *position > after);
        let batches = unread.take(MAX_BATCHES_PER_READ).collect();
        Ok(Tail { epoch, now: Time(seconds + micros / 1e6), batches, rewound, trimmed })
    }

    async fn snapshot(&self) -> Result<Option<(Position, Vec<u8>)>, StoreError> {
        let mut command = cmd("HMGET");
        command.arg(SNAPSHOT).arg("position").arg("body");
        let (position, body): (Option<String>, Option<Vec<u8>>) = self.0.query(&command, BULK_TIMEOUT).await?;
        Ok(position.as_deref().map(parse_stream_id).zip(body))
    }

    async fn save_snapshot(&self, at: Position, body: Vec<u8>, keep_from: Position) -> Result<(), StoreError> {
        let mut command = script(SAVE_SNAPSHOT, &[LOG, SNAPSHOT]);
        // Padded, so that positions compare as text.
        command.arg(format!("{:020}-{:020}", at.0, at.1)).arg(body).arg(stream_id(keep_from));
        self.0.query(&command, BULK_TIMEOUT).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.0.query(cmd("GET").arg(record_key(key)), BULK_TIMEOUT).await
    }

    async fn swap(&self, key: &str, old: Option<&[u8]>, new: Option<&[u8]>, ttl: Duration) -> Result<Swap, StoreError> {
        let mut command = script(SWAP, &[&record_key(key)]);
        command.arg(old.unwrap_or_default()).arg(new.unwrap_or_default()).arg((ttl.as_millis() as u64).max(1));
        let found: Option<Vec<u8>> = self.0.query(&command, BULK_TIMEOUT).await?;
        Ok(found.map_or(Swap::Done, |found| Swap::Found(Some(found).filter(|found| !found.is_empty()))))
    }

    async fn get_capped(&self, table: CappedTable, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.0.query(table_script(GET_CAPPED, table).arg(key), BULK_TIMEOUT).await
    }

    async fn put_capped(&self, table: CappedTable, key: &str, body: &[u8], ttl: Duration) -> Result<(), StoreError> {
        if !table.can_hold(body.len()) {
            return Ok(());
        }
        let mut command = table_script(PUT_CAPPED, table);
        command.arg(key).arg(body).arg((ttl.as_millis() as u64).max(1)).arg(table.max_bytes).arg(ENTRY_OVERHEAD_BYTES);
        self.0.query(&command, BULK_TIMEOUT).await
    }
}
