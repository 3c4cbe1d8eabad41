//! Mailboxes in Redis: a hash of bodies, and a sorted set of their expiry times.

use std::sync::LazyLock;
use std::time::Duration;

use super::connection::{Connection, Script};
use super::{BULK_TIMEOUT, milliseconds};
use crate::{Reading, StoreError};

/// ARGV: the sender, the body, and its lifetime in milliseconds. The first write frees memory, so a full server runs
/// it.
static POST: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "
    local time = redis.call('TIME')
    local now = time[1] * 1e3 + math.floor(time[2] / 1e3)
    redis.call('HDEL', KEYS[1], ARGV[1])
    for _, sender in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], 0, now)) do
        redis.call('HDEL', KEYS[1], sender)
        redis.call('ZREM', KEYS[2], sender)
    end
    redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
    redis.call('ZADD', KEYS[2], now + ARGV[3], ARGV[1])
    if redis.call('PTTL', KEYS[2]) < tonumber(ARGV[3]) then
        redis.call('PEXPIRE', KEYS[1], ARGV[3])
        redis.call('PEXPIRE', KEYS[2], ARGV[3])
    end",
    )
});

/// ARGV: whether to empty the mailbox.
static READ: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "
    local time, messages = redis.call('TIME'), {}
    for _, sender in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], time[1] * 1e3 + math.floor(time[2] / 1e3), '+inf')) do
        messages[#messages + 1] = sender
        messages[#messages + 1] = redis.call('HGET', KEYS[1], sender) or ''
    end
    if ARGV[1] == '1' then redis.call('UNLINK', KEYS[1], KEYS[2]) end
    return messages",
    )
});

fn keys(mailbox: &str) -> [String; 2] {
    ["bodies", "expiries"].map(|part| format!("tidegate:{{mailbox:{mailbox}}}:{part}"))
}

pub(super) async fn post(
    connection: &Connection,
    mailbox: &str,
    sender: u32,
    body: &[u8],
    ttl: Duration,
) -> Result<(), StoreError> {
    connection.run(&POST, &keys(mailbox), &(sender, body, milliseconds(ttl)), BULK_TIMEOUT).await
}

pub(super) async fn read(
    connection: &Connection,
    mailbox: &str,
    reading: Reading,
) -> Result<Vec<(u32, Vec<u8>)>, StoreError> {
    connection.run(&READ, &keys(mailbox), &(reading == Reading::Take), BULK_TIMEOUT).await
}
