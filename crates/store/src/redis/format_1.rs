//! Reads the snapshot and the log of format 1.

use redis::cmd;
use tidegate_policy::Replica;

use super::BULK_TIMEOUT;
use super::connection::Connection;
use crate::{Format1, StoreError};

const LOG: &str = "{tidegate}:log";
const SNAPSHOT: &str = "{tidegate}:snapshot";
const BATCHES_PER_READ: usize = 1024;

/// A stream entry's id, and its fields `a` (the author), `n` (the number) and `b` (the body), each after its name.
type Entry = (String, (String, u32, String, u64, String, Vec<u8>));

pub(super) async fn read(connection: &Connection, known_mark: &str) -> Result<Option<Format1>, StoreError> {
    let position: Option<String> = connection.query(cmd("HGET").arg(SNAPSHOT).arg("position"), BULK_TIMEOUT).await?;
    let last: Vec<Entry> =
        connection.query(cmd("XREVRANGE").arg(LOG).arg(&["+", "-", "COUNT", "1"]), BULK_TIMEOUT).await?;
    let end = last.first().map_or("0", |(id, _)| id);
    let mark = format!("{} {end}", position.as_deref().unwrap_or("0"));
    if (position.is_none() && last.is_empty()) || mark == known_mark {
        return Ok(None);
    }
    let (position, snapshot): (Option<String>, Option<Vec<u8>>) =
        connection.query(cmd("HMGET").arg(SNAPSHOT).arg(&["position", "body"]), BULK_TIMEOUT).await?;
    let (mut after, mut batches) = (position.unwrap_or_else(|| "0-0".into()), Vec::new());
    loop {
        let mut command = cmd("XRANGE");
        command.arg(LOG).arg(format!("({after}")).arg(end).arg("COUNT").arg(BATCHES_PER_READ);
        let entries: Vec<Entry> = connection.query(&command, BULK_TIMEOUT).await?;
        let Some((id, _)) = entries.last() else { return Ok(Some(Format1 { mark, snapshot, batches })) };
        after = id.clone();
        batches.extend(entries.into_iter().map(|(_, (_, author, _, number, _, body))| (Replica(author), number, body)));
    }
}
