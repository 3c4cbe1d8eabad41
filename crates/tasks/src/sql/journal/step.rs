//! The commit between two steps of one run, as a single statement on Postgres.
//!
//! The server answers each statement of a transaction with a packet of its own. For a run that shares its commits with
//! no other, that costs more than the writes do.

use super::entries::{EntryRow, MAX_ROW_ENTRIES, state_entered_by};
use super::{Change, Heartbeat, Journal, values};
use crate::chain::Head;
use crate::{Commit, Error};

impl Journal<'_> {
    /// Whether `commit_step` can store all of `change`.
    pub fn can_commit_step(&self, change: &Change) -> bool {
        let Commit { entries, items, messages } = &change.commit;
        self.0.is_postgres()
            && (1..=MAX_ROW_ENTRIES).contains(&entries.len())
            && entries.iter().all(|entry| state_entered_by(entry).is_none())
            && items.is_empty()
            && messages.is_empty()
            && change.progress.is_empty()
            && change.release.is_none()
            && change.mail_position == 0
    }

    /// Does what a transaction of `record_heartbeat` and `write` does. Call it outside a transaction.
    pub fn commit_step(&self, heartbeat: Heartbeat, change: &Change, head: &mut Head) -> Result<(), Error> {
        let entries = &change.commit.entries;
        let [first, last] = [&entries[0], &entries[entries.len() - 1]];
        let EntryRow { hashes, lines, large_values } = EntryRow::encode(&change.id, head, entries);
        let Heartbeat { worker, beat, lease_secs } = heartbeat;
        self.execute(
            "SELECT tidegate.commit_step(?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)",
            values![
                worker,
                beat,
                lease_secs,
                change.number,
                first.number - 1,
                head.entries,
                &*head.hash,
                last.at,
                hashes,
                lines,
                serde_json::to_string(&large_values)?,
            ],
        )
    }
}
