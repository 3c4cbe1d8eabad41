//! The entries of each run, and the state transitions among them.

use std::collections::BTreeMap;

use tidegate_policy::Time;

use super::{Journal, Notice, Row, values};
use crate::chain::{Head, Line, damaged};
use crate::{Entry, Error, Event, Json, Name, Run, RunWithResult, State, Transition};

/// To write fewer rows, one row of the `entries` table holds up to this many consecutive entries of a commit, one per
/// line. An entry that changes the run's state is always the last in its row.
pub(super) const MAX_ROW_ENTRIES: usize = 8;
const TRANSITIONS_PER_PAGE: usize = 1000;

/// An entry's line and its hash, as stored.
type StoredEntry = (String, String);

/// Consecutive entries, as one row of the `entries` table holds them.
pub(super) struct EntryRow<'a> {
    pub hashes: String,
    pub lines: String,
    /// The values for the `stored` table, by their hashes.
    pub large_values: BTreeMap<String, &'a str>,
}

impl<'a> EntryRow<'a> {
    /// Also advances `head`.
    pub fn encode(id: &Name, head: &mut Head, entries: &'a [Entry]) -> EntryRow<'a> {
        let (mut lines, mut hashes) = (Vec::with_capacity(entries.len()), Vec::with_capacity(entries.len()));
        let mut large_values = BTreeMap::new();
        for entry in entries {
            let (line, stored) = head.append(id, entry);
            large_values.extend(stored.zip(entry.value.as_ref().map(Json::as_str)));
            lines.push(line);
            hashes.push(head.hash.clone());
        }
        EntryRow { hashes: hashes.join("\n"), lines: lines.join("\n"), large_values }
    }
}

pub(super) fn state_entered_by(entry: &Entry) -> Option<State> {
    if let Event::Entered { state } = entry.event { Some(state) } else { None }
}

impl Journal<'_> {
    pub fn head(&self, run_number: i64) -> Result<Head, Error> {
        let (entries, hash) = self.one("SELECT entries, head FROM runs WHERE number = ?1", values![run_number])?;
        Ok(Head { entries, hash })
    }

    pub fn stored_value(&self, run_number: i64, sha256: &str) -> Result<Option<String>, Error> {
        self.first("SELECT value FROM stored WHERE run = ?1 AND sha256 = ?2", values![run_number, sha256])
    }

    /// Passes a run's stored entries to `read`, without verifying them.
    pub fn with_stored_entries<T>(
        &self,
        run_number: i64,
        newest_first: bool,
        read: impl FnOnce(&mut dyn Iterator<Item = Result<StoredEntry, Error>>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // A reader that starts at the end usually needs only the last few entries.
        let (comparison, order, page_size) = if newest_first { ("<", "DESC", 4) } else { (">", "ASC", 500) };
        let select = format!(
            "SELECT position, line, hash FROM entries WHERE run = ?1 AND position {comparison} ?2
             ORDER BY position {order} LIMIT {page_size}"
        );
        let mut cursor = Some(if newest_first { i64::MAX } else { 0 });
        let pages = std::iter::from_fn(|| {
            let rows = match self.all::<(i64, String, String)>(&select, values![run_number, cursor.take()?]) {
                Ok(rows) => rows,
                Err(error) => return Some(vec![Err(error)]),
            };
            cursor = rows.last().filter(|_| rows.len() == page_size).map(|(position, ..)| *position);
            let mut entries = Vec::new();
            for (_, lines, hashes) in &rows {
                let (start, hashes) = (entries.len(), hashes.split('\n').chain(std::iter::repeat("")));
                entries.extend(lines.split('\n').zip(hashes).map(|(line, hash)| Ok((line.into(), hash.into()))));
                if newest_first {
                    entries[start..].reverse();
                }
            }
            Some(entries)
        });
        read(&mut pages.flatten())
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
        let insert = "INSERT INTO entries (run, state, hash, line) VALUES (?1, ?2, ?3, ?4)";
        let rows = entries.split_inclusive(|entry| state_entered_by(entry).is_some());
        for row in rows.flat_map(|row| row.chunks(MAX_ROW_ENTRIES)) {
            let EntryRow { hashes, lines, large_values } = EntryRow::encode(id, head, row);
            for (sha256, value) in large_values {
                let insert = "INSERT INTO stored VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING";
                self.execute(insert, values![run_number, sha256, value])?;
            }
            let state = row.last().and_then(state_entered_by);
            self.execute(insert, values![run_number, state, hashes, lines])?;
            entered = state.or(entered);
        }
        // `loss` records that the run's last worker died or froze. A new entry clears it.
        let update =
            "UPDATE runs SET entries = ?2, head = ?3, updated = ?4, loss = 0 WHERE number = ?1 AND entries = ?5";
        self.0.execute_expecting_change(update, values![run_number, head.entries, &*head.hash, last.at, before])?;
        if entered.is_some() {
            self.0.notify(Notice::Transition(id.clone()));
        }
        Ok(entered)
    }

    /// A position in the `entries` table that no stored transition comes after.
    pub fn last_position(&self) -> Result<i64, Error> {
        self.one(self.select_last_position(), &[])
    }

    pub(super) fn select_last_position(&self) -> &'static str {
        match self.0.is_postgres() {
            true => "SELECT coalesce(max(position), 0) FROM entries WHERE state IS NOT NULL",
            false => "SELECT coalesce(max(position), 0) FROM entries",
        }
    }

    /// A page of the transitions in rows `after + 1..=last` of `entries`, and the `after` for the next page.
    pub fn transitions(&self, after: i64, last: i64) -> Result<(Vec<Transition>, i64), Error> {
        let select = format!(
            "SELECT position, id, task, entries.state, line FROM entries CROSS JOIN runs
             WHERE number = run AND position > ?1 AND position <= ?2 AND entries.state IS NOT NULL
             ORDER BY position LIMIT {TRANSITIONS_PER_PAGE}"
        );
        let rows: Vec<(i64, Name, Name, State, String)> = self.all(&select, values![after, last])?;
        let next = rows.get(TRANSITIONS_PER_PAGE - 1).map_or(last, |(position, ..)| *position);
        let page = rows.into_iter().map(|(_, run, task, state, lines)| {
            let line = serde_json::from_str::<Line>(lines.lines().next_back().unwrap_or_default());
            Transition { run, task, state, at: line.map_or(Time::default(), |line| line.at) }
        });
        Ok((page.collect(), next))
    }

    pub fn has_entries_of_later_runs(&self, run_number: i64) -> Result<bool, Error> {
        self.exists("SELECT 1 FROM entries WHERE run > ?1 LIMIT 1", values![run_number])
    }
}
