//! The outbox: inbox items not yet sent to the webhook. An item's `announce` column says when to send it.

use super::{SqlClient, values};
use crate::{Error, Item, Name};

pub struct PendingNotification {
    pub item: Item,
    position: i64,
    /// Delivery attempts before this one.
    pub tries: i32,
}

impl SqlClient {
    /// Claims the next inbox item whose notification is due, among the runs of the named tasks. Other processes skip it
    /// for `claim_secs`.
    pub fn claim_notification(&self, tasks: &[Name], claim_secs: f64) -> Result<Option<PendingNotification>, Error> {
        let (now, tasks) = ((self.clock)(), serde_json::to_string(tasks)?);
        self.store.with_journal(|journal| {
            let select = format!(
                "SELECT position, tries, item FROM items {} CROSS JOIN runs
                 WHERE number = run AND announce <= ?1 AND task IN {} ORDER BY announce LIMIT 1",
                journal.hint("INDEXED BY items_to_announce"),
                journal.strings_in("?2")
            );
            let next = journal.first::<(i64, i64, String)>(&select, values![now, tasks])?;
            let Some((position, tries, item)) = next else { return Ok(None) };
            let claim =
                "UPDATE items SET announce = ?3, tries = tries + 1 WHERE position = ?1 AND tries = ?2 RETURNING 1";
            let is_claimed = journal.exists(claim, values![position, tries, now + claim_secs])?;
            is_claimed
                .then(|| Ok(PendingNotification { item: serde_json::from_str(&item)?, position, tries: tries as i32 }))
                .transpose()
        })
    }

    /// Schedules a retry in `retry_secs`, or marks the notification as delivered if that is `None`. Retries go on for
    /// as long as the item is open.
    pub fn finish_notification(&self, claimed: &PendingNotification, retry_secs: Option<f64>) -> Result<(), Error> {
        let retry_at = retry_secs.map(|seconds| (self.clock)() + seconds);
        let update = "UPDATE items SET announce = ?2 WHERE position = ?1";
        self.store.with_journal(|journal| journal.execute(update, values![claimed.position, retry_at]))
    }
}
