//! The outbox: inbox items not yet sent to the webhook. An item's `announce` column says when to send it.

use rusqlite::{OptionalExtension, params};

use super::SqliteClient;
use crate::{Error, Item, Name};

pub struct PendingNotification {
    pub item: Item,
    position: i64,
    /// Delivery attempts before this one.
    pub tries: i32,
}

impl SqliteClient {
    /// Claims the next inbox item whose notification is due, among the runs of the named tasks. Other processes skip it
    /// for `claim_secs`.
    pub fn claim_notification(&self, tasks: &[Name], claim_secs: f64) -> Result<Option<PendingNotification>, Error> {
        let (now, tasks) = ((self.clock)(), serde_json::to_string(tasks)?);
        self.store.with(|store| {
            let mut select = store.prepare_cached(
                "SELECT position, tries, item FROM items INDEXED BY items_to_announce CROSS JOIN runs ON number = run
                 WHERE announce <= ?1 AND task IN (SELECT value FROM json_each(?2)) ORDER BY announce LIMIT 1",
            )?;
            let next = select.query_row(params![now.0, tasks], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)));
            let Some((position, tries, item)): Option<(i64, i32, String)> = next.optional()? else { return Ok(None) };
            let claim = "UPDATE items SET announce = ?3, tries = tries + 1 WHERE position = ?1 AND tries = ?2";
            let is_claimed = store.execute(claim, params![position, tries, now.0 + claim_secs])? > 0;
            is_claimed
                .then(|| Ok(PendingNotification { item: serde_json::from_str(&item)?, position, tries }))
                .transpose()
        })
    }

    /// Schedules a retry in `retry_secs`, or marks the notification as delivered if that is `None`. Retries go on for
    /// as long as the item is open.
    pub fn finish_notification(&self, claimed: &PendingNotification, retry_secs: Option<f64>) -> Result<(), Error> {
        let retry_at = retry_secs.map(|seconds| (self.clock)().0 + seconds);
        let update = "UPDATE items SET announce = ?2 WHERE position = ?1";
        self.store.with(|store| Ok(store.execute(update, params![claimed.position, retry_at]).map(drop)?))
    }
}
