//! The usage ledger in Redis. The log is a sorted set, and each month is a hash. Neither has an expiry, so a `volatile`
//! eviction policy leaves them alone.

use std::sync::LazyLock;

use async_trait::async_trait;
use redis::cmd;
use tidegate_policy::Time;

use super::connection::{Connection, Script};
use super::{BULK_TIMEOUT, RedisAddress};
use crate::ledger::MAX_ENTRIES_PER_READ;
use crate::{Block, LedgerStore, LogEntry, StoreError};

const WRITER_TTL_SECS: u64 = 86_400;
const ID_TTL_SECS: u64 = 90 * 86_400;

/// KEYS: the log, its last position, and the writer's last number. ARGV: the number, the body and the number's lifetime.
static APPEND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "
    if redis.call('GET', KEYS[3]) == ARGV[1] then return false end
    -- Positions start at the time, so that they still rise if Redis loses the last one and keeps the blocks.
    local time = redis.call('TIME')
    local position = string.format('%.0f', (redis.call('GET', KEYS[2]) or time[1] * 1e6) + #ARGV[2])
    redis.call('ZADD', KEYS[1], position, position .. ' ' .. ARGV[2])
    redis.call('SET', KEYS[2], position)
    redis.call('SET', KEYS[3], ARGV[1], 'EX', ARGV[3])
    return position",
    )
});

/// KEYS: the log, the list of months, and the month. ARGV: the month, the number, the two positions and the body.
static SWAP_BLOCK: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "
    local field = ARGV[2] .. ':through'
    if (redis.call('HGET', KEYS[3], field) or '0') ~= ARGV[3] then return 0 end
    if not redis.call('ZRANGEBYSCORE', KEYS[1], ARGV[4], ARGV[4])[1] then return 0 end
    redis.call('HSET', KEYS[3], field, ARGV[4], ARGV[2], ARGV[5])
    redis.call('ZADD', KEYS[2], ARGV[1], ARGV[1])
    return 1",
    )
});

static TRIM_LOG: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "
    for _, entry in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], 0, ARGV[1])) do redis.call('ZREM', KEYS[1], entry) end",
    )
});

pub struct RedisLedger(Connection);

impl RedisLedger {
    /// Connects lazily, on the first operation.
    pub fn new(address: RedisAddress) -> RedisLedger {
        RedisLedger(Connection::new(address))
    }
}

fn key(name: impl std::fmt::Display) -> String {
    format!("{{tidegate}}:usage:{name}")
}

#[async_trait]
impl LedgerStore for RedisLedger {
    async fn append(&self, writer: u64, number: u64, body: &[u8]) -> Result<Option<u64>, StoreError> {
        let keys = [key("log"), key("position"), key(format_args!("writer:{writer:x}"))];
        self.0.run(&APPEND, &keys, &(number, body, WRITER_TTL_SECS), BULK_TIMEOUT).await
    }

    async fn append_once(&self, id: u64, body: &[u8]) -> Result<Option<u64>, StoreError> {
        let keys = [key("log"), key("position"), key(format_args!("once:{id:x}"))];
        self.0.run(&APPEND, &keys, &(0, body, ID_TTL_SECS), BULK_TIMEOUT).await
    }

    async fn read_log(&self, after: u64) -> Result<Vec<LogEntry>, StoreError> {
        let mut command = cmd("ZRANGEBYSCORE");
        command.arg(key("log")).arg(format!("({after}")).arg("+inf").arg("WITHSCORES");
        command.arg("LIMIT").arg(0).arg(MAX_ENTRIES_PER_READ);
        let members: Vec<(Vec<u8>, f64)> = self.0.query(&command, BULK_TIMEOUT).await?;
        // A member starts with its position, since a set would merge two entries with the same body.
        let entry = |(member, score): (Vec<u8>, f64)| LogEntry {
            position: score as u64,
            body: member.splitn(2, |byte| *byte == b' ').nth(1).unwrap_or_default().into(),
        };
        Ok(members.into_iter().map(entry).collect())
    }

    async fn trim_log(&self, through: u64) -> Result<(), StoreError> {
        self.0.run(&TRIM_LOG, &[key("log")], &through, BULK_TIMEOUT).await
    }

    async fn months(&self) -> Result<Vec<u32>, StoreError> {
        self.0.query(cmd("ZRANGE").arg(key("months")).arg(0).arg(-1), BULK_TIMEOUT).await
    }

    async fn read_blocks(&self, month: u32, numbers: &[u32]) -> Result<Vec<Option<Block>>, StoreError> {
        let fields: Vec<_> = numbers.iter().map(|number| (format!("{number}:through"), number)).collect();
        let values: Vec<(Option<u64>, Option<Vec<u8>>)> =
            self.0.query(cmd("HMGET").arg(key(month)).arg(fields), BULK_TIMEOUT).await?;
        Ok(values.into_iter().map(|(through, body)| Some(Block { through: through?, body: body? })).collect())
    }

    async fn swap_block(&self, month: u32, number: u32, old_through: u64, new: Block) -> Result<bool, StoreError> {
        let arguments = (month, number, old_through, new.through, new.body);
        self.0.run(&SWAP_BLOCK, &[key("log"), key("months"), key(month)], &arguments, BULK_TIMEOUT).await
    }

    async fn note_loss(&self, at: Time) -> Result<(), StoreError> {
        self.0.query(cmd("SET").arg(key("lost")).arg(at.0), BULK_TIMEOUT).await
    }

    async fn last_loss(&self) -> Result<Option<Time>, StoreError> {
        Ok(self.0.query::<Option<f64>>(cmd("GET").arg(key("lost")), BULK_TIMEOUT).await?.map(Time))
    }

    async fn delete_month(&self, month: u32) -> Result<(), StoreError> {
        self.0.query::<()>(cmd("UNLINK").arg(key(month)), BULK_TIMEOUT).await?;
        self.0.query(cmd("ZREM").arg(key("months")).arg(month), BULK_TIMEOUT).await
    }
}
