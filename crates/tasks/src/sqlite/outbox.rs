//! The items that a webhook has not been told of yet.

use rusqlite::{OptionalExtension, params};

use super::SqliteClient;
use crate::{Error, Item};

/// Seconds for which a delivery is left to the process that has begun it.
const CLAIM: f64 = 15.0;
/// Retries start after a second and double up to this many, for as long as the item is open.
const LONGEST_BACKOFF: f64 = 300.0;

pub struct PendingNotification {
    pub item: Item,
    position: i64,
    tries: i32,
}

impl SqliteClient {
    /// Claims the next item of `tasks` that is due to be announced.
    pub fn next_announcement(&self, tasks: &[crate::Name]) -> Result<Option<PendingNotification>, Error> {
        let (now, tasks) = ((self.clock)(), serde_json::to_string(tasks)?);
        self.store.with(|store| {
            let mut select = store.prepare_cached(
                "SELECT position, tries, item FROM items INDEXED BY items_to_announce CROSS JOIN runs ON number = run
                 WHERE announce <= ?1 AND task IN (SELECT value FROM json_each(?2)) ORDER BY announce LIMIT 1",
            )?;
            let next = select.query_row(params![now.0, tasks], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)));
            let Some((position, tries, item)): Option<(i64, i32, String)> = next.optional()? else { return Ok(None) };
            let claim = "UPDATE items SET announce = ?3, tries = tries + 1 WHERE position = ?1 AND tries = ?2";
            let is_mine = store.execute(claim, params![position, tries, now.0 + CLAIM])? > 0;
            is_mine.then(|| Ok(PendingNotification { item: serde_json::from_str(&item)?, position, tries })).transpose()
        })
    }

    pub fn announced(&self, announcement: &PendingNotification, delivered: bool) -> Result<(), Error> {
        let again = (!delivered).then(|| (self.clock)().0 + 2_f64.powi(announcement.tries).min(LONGEST_BACKOFF));
        let update = "UPDATE items SET announce = ?2 WHERE position = ?1";
        self.store.with(|store| Ok(store.execute(update, params![announcement.position, again]).map(drop)?))
    }
}
