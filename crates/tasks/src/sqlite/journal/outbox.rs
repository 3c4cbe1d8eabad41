//! The outbox: inbox items that have not been sent to the webhook yet.

use rusqlite::{OptionalExtension, params};

use super::SqliteClient;
use crate::{Error, Item};

/// How long a delivery is reserved for the process that has claimed it.
const CLAIM_SECS: f64 = 15.0;
/// The retry delay starts at a second and doubles up to this. Retries go on for as long as the item is open.
const MAX_BACKOFF_SECS: f64 = 300.0;

pub struct PendingNotification {
    pub item: Item,
    position: i64,
    tries: i32,
}

impl SqliteClient {
    /// Claims the next item of `tasks` whose notification is due.
    pub fn claim_next_notification(&self, tasks: &[crate::Name]) -> Result<Option<PendingNotification>, Error> {
        let (now, tasks) = ((self.clock)(), serde_json::to_string(tasks)?);
        self.store.with(|store| {
            let mut select = store.prepare_cached(
                "SELECT position, tries, item FROM items INDEXED BY items_to_announce CROSS JOIN runs ON number = run
                 WHERE announce <= ?1 AND task IN (SELECT value FROM json_each(?2)) ORDER BY announce LIMIT 1",
            )?;
            let next = select.query_row(params![now.0, tasks], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)));
            let Some((position, tries, item)): Option<(i64, i32, String)> = next.optional()? else { return Ok(None) };
            let claim = "UPDATE items SET announce = ?3, tries = tries + 1 WHERE position = ?1 AND tries = ?2";
            let is_claimed = store.execute(claim, params![position, tries, now.0 + CLAIM_SECS])? > 0;
            is_claimed
                .then(|| Ok(PendingNotification { item: serde_json::from_str(&item)?, position, tries }))
                .transpose()
        })
    }

    /// Marks the notification as delivered, or else schedules a retry.
    pub fn record_delivery_attempt(&self, notification: &PendingNotification, delivered: bool) -> Result<(), Error> {
        let retry_at = (!delivered).then(|| (self.clock)().0 + 2_f64.powi(notification.tries).min(MAX_BACKOFF_SECS));
        let update = "UPDATE items SET announce = ?2 WHERE position = ?1";
        self.store.with(|store| Ok(store.execute(update, params![notification.position, retry_at]).map(drop)?))
    }
}
