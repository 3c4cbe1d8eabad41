//! The entries of each run, and the state transitions among them.

use rusqlite::{OptionalExtension, params};
use tidegate_policy::Time;

use super::{Journal, Row};
use crate::chain::{Head, Line, damaged};
use crate::{Entry, Error, Event, Name, Run, RunWithResult, State, Transition};

/// To write fewer rows, one row of the `entries` table holds up to this many consecutive entries of a commit, one per
/// line. An entry that changes the run's state is always the last in its row.
const MAX_ROW_ENTRIES: usize = 8;
const TRANSITIONS_PER_PAGE: usize = 1000;

/// An entry's line and its hash, as stored.
type StoredEntry = (String, String);

impl Journal<'_> {
    pub fn head(&self, run_number: i64) -> Result<Head, Error> {
        let mut select = self.0.prepare_cached("SELECT entries, head FROM runs WHERE number = ?1")?;
        Ok(select
            .query_row([run_number], |row| Ok(Head { entries: row.get::<_, u32>(0)?.into(), hash: row.get(1)? }))?)
    }

    pub fn stored_value(&self, run_number: i64, sha256: &str) -> Result<Option<String>, Error> {
        let mut select = self.0.prepare_cached("SELECT value FROM stored WHERE run = ?1 AND sha256 = ?2")?;
        Ok(select.query_row(params![run_number, sha256], |row| row.get(0)).optional()?)
    }

    /// Passes a run's stored entries to `read`, without verifying them.
    pub fn with_stored_entries<T>(
        &self,
        run_number: i64,
        newest_first: bool,
        read: impl FnOnce(&mut dyn Iterator<Item = Result<StoredEntry, Error>>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut select = self.0.prepare_cached(match newest_first {
            true => "SELECT line, hash FROM entries WHERE run = ?1 ORDER BY position DESC",
            false => "SELECT line, hash FROM entries WHERE run = ?1 ORDER BY position",
        })?;
        let rows = select.query_map([run_number], |row| {
            let hashes = row.get_ref(1)?.as_str()?.split('\n').chain(std::iter::repeat(""));
            let entries = row.get_ref(0)?.as_str()?.split('\n').zip(hashes);
            let mut entries: Vec<_> = entries.map(|(line, hash)| Ok((line.to_owned(), hash.to_owned()))).collect();
            if newest_first {
                entries.reverse();
            }
            Ok(entries)
        })?;
        read(&mut rows.flat_map(|row| row.unwrap_or_else(|error| vec![Err(error.into())])))
    }

    /// Passes a run's entries to `read`. Verifies each entry's hash, and that the chain ends at the run's stored head.
    pub fn with_entries<T>(
        &self,
        run_number: i64,
        id: &str,
        read: impl FnOnce(&mut dyn Iterator<Item = Result<Entry, Error>>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut verified = Head::default();
        let value = self.with_stored_entries(run_number, false, |entries| {
            read(&mut entries.map(|entry| {
                let (line, hash) = entry?;
                verified.follow(id, &line, &hash)?.into_entry(|sha256| self.stored_value(run_number, sha256))
            }))
        })?;
        match verified == self.head(run_number)? {
            true => Ok(value),
            false => Err(damaged(id, verified.entries + 1, "is missing")),
        }
    }

    pub fn load(&self, run_number: i64, id: &Name) -> Result<Run, Error> {
        self.with_entries(run_number, id, |entries| Run::load(id.clone(), entries, fastrand::u64(..)))
    }

    /// The run, with its result if it has completed. Reads from the end, so a long journal is no slower.
    pub fn with_result(&self, Row { number: run_number, view, .. }: Row) -> Result<RunWithResult, Error> {
        if view.state != State::Completed || view.pruned {
            return Ok((view, None));
        }
        let result = self.with_stored_entries(run_number, true, |entries| {
            while let Some((text, hash)) = entries.next().transpose()? {
                let line: Line = serde_json::from_str(&text)?;
                if let Event::Closing { .. } = line.event {
                    let (_, previous) = entries.next().transpose()?.unwrap_or_default();
                    let line = Head { entries: line.entry.saturating_sub(1), hash: previous }
                        .follow(&view.id, &text, &hash)?;
                    return Ok(line.into_entry(|sha256| self.stored_value(run_number, sha256))?.value);
                }
            }
            Err(Error::Damaged(format!("the result of the run {:?} is missing", view.id)))
        })?;
        Ok((view, result))
    }

    /// Appends entries to the journal that ends at `head`, and advances `head`. Returns the last state that they enter.
    pub(super) fn append(
        &self,
        run_number: i64,
        id: &Name,
        head: &mut Head,
        entries: &[Entry],
    ) -> Result<Option<State>, Error> {
        let Some(last) = entries.last() else { return Ok(None) };
        let (before, mut entered) = (last.number - entries.len() as u64, None);
        let mut insert =
            self.0.prepare_cached("INSERT INTO entries (run, state, hash, line) VALUES (?1, ?2, ?3, ?4)")?;
        let state_of = |entry: &Entry| if let Event::Entered { state } = entry.event { Some(state) } else { None };
        for row in
            entries.split_inclusive(|entry| state_of(entry).is_some()).flat_map(|row| row.chunks(MAX_ROW_ENTRIES))
        {
            let (mut lines, mut hashes) = (Vec::with_capacity(row.len()), Vec::with_capacity(row.len()));
            for entry in row {
                let (line, stored) = head.append(id, entry);
                if let Some((sha256, value)) = stored.zip(entry.value.as_ref()) {
                    let insert = "INSERT OR IGNORE INTO stored VALUES (?1, ?2, ?3)";
                    self.execute_cached(insert, params![run_number, sha256, value.as_str()])?;
                }
                lines.push(line);
                hashes.push(head.hash.clone());
            }
            let state = row.last().and_then(state_of);
            insert.execute(params![run_number, state, hashes.join("\n"), lines.join("\n")])?;
            entered = state.or(entered);
        }
        // `loss` records that the run's last worker died or froze. A new entry clears it.
        let update =
            "UPDATE runs SET entries = ?2, head = ?3, updated = ?4, loss = 0 WHERE number = ?1 AND entries = ?5";
        let values = params![run_number, head.entries as i64, head.hash, last.at.0, before as i64];
        match self.0.prepare_cached(update)?.execute(values)? {
            0 => Err(damaged(id, before + 1, "was not written by the worker that has the run")),
            _ => Ok(entered),
        }
    }

    pub fn last_position(&self) -> Result<i64, Error> {
        Ok(self.0.prepare_cached("SELECT coalesce(max(position), 0) FROM entries")?.query_row([], |row| row.get(0))?)
    }

    /// A page of the transitions in rows `after + 1..=last` of `entries`, and the `after` for the next page.
    pub fn transitions(&self, after: i64, last: i64) -> Result<(Vec<Transition>, i64), Error> {
        let mut select = self.0.prepare_cached(
            "SELECT position, id, task, entries.state, line FROM entries CROSS JOIN runs ON number = run
         WHERE position > ?1 AND position <= ?2 AND entries.state IS NOT NULL ORDER BY position",
        )?;
        let (mut rows, mut page) = (select.query([after, last])?, Vec::new());
        while let Some(row) = rows.next()? {
            let line = serde_json::from_str::<Line>(row.get::<_, String>(4)?.lines().next_back().unwrap_or_default());
            let at = line.map_or(Time::default(), |line| line.at);
            page.push(Transition { run: row.get(1)?, task: row.get(2)?, state: row.get(3)?, at });
            if page.len() == TRANSITIONS_PER_PAGE {
                return Ok((page, row.get(0)?));
            }
        }
        Ok((page, last))
    }

    pub fn has_entries_of_later_runs(&self, run_number: i64) -> Result<bool, Error> {
        Ok(self.0.prepare("SELECT 1 FROM entries WHERE run > ?1")?.exists([run_number])?)
    }
}
