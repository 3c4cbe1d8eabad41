//! The values that a run's steps have emitted, in batches.

use super::{Journal, Notice, values};
use crate::progress::{self, Emitted};
use crate::{Error, Name, ProgressCursor, ProgressPage};

const BATCHES_PER_PAGE: usize = 100;

impl Journal<'_> {
    pub(super) fn append_progress(&self, run_number: i64, id: &Name, emitted: &[Emitted]) -> Result<(), Error> {
        let insert = "INSERT INTO progress
            VALUES (?1, (SELECT coalesce(max(through), 0) FROM progress WHERE run = ?1) + ?2, ?3)";
        for batch in progress::batches(emitted) {
            self.execute(insert, values![run_number, batch.len() as u64, serde_json::to_string(batch)?])?;
            self.0.notify(Notice::Progress(id.clone()));
        }
        Ok(())
    }

    /// The run's next page of progress.
    pub fn progress(&self, id: &str, cursor: ProgressCursor) -> Result<ProgressPage, Error> {
        let row = self.get(id)?;
        let select = format!(
            "SELECT through, batch FROM progress WHERE run = ?1 AND through > ?2 ORDER BY through LIMIT {BATCHES_PER_PAGE}"
        );
        let batches: Vec<(u64, String)> = self.all(&select, values![row.number, cursor.after])?;
        let mut page = ProgressPage::new(cursor);
        page.ended = Some(row.view.state).filter(|state| state.is_final() && batches.len() < BATCHES_PER_PAGE);
        for (through, batch) in batches {
            page.add_batch(serde_json::from_str(&batch)?, through);
        }
        Ok(page)
    }
}
