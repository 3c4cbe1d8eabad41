//! Rows in Redis. They are spread over shards, each with its own hash tag, so that a cluster spreads them over its nodes.

use std::sync::LazyLock;

use futures_util::future::try_join_all;
use redis::cmd;
use tidegate_policy::{Index, Report, View};

use super::RENEWAL_TIMEOUT;
use super::connection::{Connection, Script};
use crate::{Changes, Cursor, MAX_KEYS_PER_READ, StoreError};

/// Part of the stored format: a row is found by the CRC-16 of its key, modulo this.
pub(super) const SHARDS: u16 = 16;

static RENEW: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("renew.lua")));

pub(super) fn prefix(shard: u16) -> String {
    format!("tidegate:{{{shard}}}:")
}

/// Every replica reads the notices as they change, so they are all in one shard.
fn shards_of(index: Option<Index>) -> u16 {
    if index == Some(Index::Notices) { 1 } else { SHARDS }
}

pub(super) async fn renew(connection: &Connection, report: &Report) -> Result<View, StoreError> {
    let shards = shards_of(report.index);
    let prefix = prefix(crc16::State::<crc16::XMODEM>::calculate(report.key.as_bytes()) % shards);
    let mut keys = ["row", "parts", "ranks"].map(|kind| format!("{prefix}{kind}:{}", report.key)).to_vec();
    let indexes = |index: Index| ["versions", "expiries"].map(|kind| format!("{prefix}{kind}:{}", index.name()));
    keys.extend(report.index.map(indexes).into_iter().flatten());
    let packed = rmp_serde::to_vec_named(report).expect("plain data written to memory");
    let (epoch, max_rows) = (fastrand::u32(1..), Index::MAX_ROWS / usize::from(shards));
    let arguments = (packed, epoch, &report.key, &prefix, max_rows, report.value.as_deref().unwrap_or_default());
    let mut reply =
        connection.run::<Vec<Vec<u8>>>(&RENEW, &keys, &(arguments, &report.events), RENEWAL_TIMEOUT).await?.into_iter();
    let view: View =
        rmp_serde::from_slice(&reply.next().unwrap_or_default()).map_err(tidegate_policy::DecodeError::from)?;
    Ok(View { value: reply.next().filter(|value| !value.is_empty()), events: reply.collect(), ..view })
}

pub(super) async fn changes(connection: &Connection, index: Index, after: &Cursor) -> Result<Changes, StoreError> {
    let read = async |shard: u16| {
        let after = after.0.get(usize::from(shard)).copied().unwrap_or(0);
        let mut command = cmd("ZRANGEBYSCORE");
        command.arg(format!("{}versions:{}", prefix(shard), index.name())).arg(format!("({after}")).arg("+inf");
        command.arg("WITHSCORES").arg("LIMIT").arg(0).arg(MAX_KEYS_PER_READ);
        let rows: Vec<(String, f64)> = connection.query(&command, RENEWAL_TIMEOUT).await?;
        Ok::<_, StoreError>((rows.last().map_or(after, |(_, version)| *version as u64), rows))
    };
    let (versions, rows): (Vec<_>, Vec<_>) =
        try_join_all((0..shards_of(Some(index))).map(read)).await?.into_iter().unzip();
    let has_more = rows.iter().any(|rows| rows.len() == MAX_KEYS_PER_READ);
    Ok(Changes { keys: rows.into_iter().flatten().map(|(key, _)| key).collect(), cursor: Cursor(versions), has_more })
}
