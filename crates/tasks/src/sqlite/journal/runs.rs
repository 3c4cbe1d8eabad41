//! Reads and writes runs. Functions that write must be called inside a transaction.

use rusqlite::{Connection, OptionalExtension, params};
use tidegate_policy::Time;

use crate::chain::{Head, Line, damaged};
use crate::{
    Command, Commit, Entry, Error, Event, Item, Name, Outcome, Run, RunMessage, RunView, RunWithResult, Signature,
    Start, State,
};

pub(super) const COLUMNS: &str =
    "number, id, task, state, parent, created, updated, error, pruned, digest, owner, wake";

/// A row of `entries` holds consecutive entries of one commit, one to a line, since each row has a cost. An entry that
/// enters a state ends its row.
const MAX_ROW_ENTRIES: usize = 8;

pub(super) struct Row {
    pub number: i64,
    pub view: RunView,
    digest: String,
    pub owner: Option<i64>,
    pub wake: Option<Time>,
}

/// A run's changes since it was last stored.
pub(super) struct Change {
    pub number: i64,
    id: Name,
    commit: Commit,
    error: Option<String>,
    /// Set if the worker releases the run, with the time at which it must be loaded again.
    pub release: Option<Option<Time>>,
    /// The run has applied its queued commands up to this position.
    pub mail_position: i64,
    /// The worker's code does not match the run's journal.
    pub has_mismatch: bool,
    pub has_ended: bool,
}

impl Change {
    pub fn take(number: i64, run: &mut Run) -> Change {
        let commit = run.commit();
        let (error, has_mismatch, has_ended) = (run.error(), run.has_mismatch(), run.state().is_final());
        Change { number, id: run.id().clone(), commit, error, release: None, mail_position: 0, has_mismatch, has_ended }
    }

    /// Takes the changes of a run that no worker owns.
    pub fn take_unowned(number: i64, run: &mut Run) -> Change {
        Change { release: Some(run.wake_at()), ..Change::take(number, run) }
    }

    pub fn sends_messages(&self) -> bool {
        !self.commit.messages.is_empty()
    }

    pub fn opened_items(&self) -> impl Iterator<Item = &Item> {
        self.commit.items.iter().filter_map(|(_, item)| item.as_ref())
    }
}

impl Row {
    pub fn read(row: &rusqlite::Row) -> rusqlite::Result<Row> {
        let view = RunView {
            id: row.get(1)?,
            task: row.get(2)?,
            state: row.get(3)?,
            parent: row.get(4)?,
            created_at: Time(row.get(5)?),
            updated_at: Time(row.get(6)?),
            error: row.get(7)?,
            pruned: row.get(8)?,
            waiting_for_worker: false,
        };
        let wake = row.get::<_, Option<f64>>(11)?.map(Time);
        Ok(Row { number: row.get(0)?, view, digest: row.get(9)?, owner: row.get(10)?, wake })
    }

    pub fn check_matches(&self, start: &Start) -> Result<(), Error> {
        start.check_matches(&self.view, &self.digest)
    }
}

pub(super) fn find(store: &Connection, id: &str) -> Result<Option<Row>, Error> {
    let mut select = store.prepare_cached(&format!("SELECT {COLUMNS} FROM runs WHERE id = ?1"))?;
    Ok(select.query_row([id], Row::read).optional()?)
}

pub(super) fn get(store: &Connection, id: &str) -> Result<Row, Error> {
    find(store, id)?.ok_or_else(|| Error::NoSuchRun(id.into()))
}

pub(super) fn head(store: &Connection, number: i64) -> Result<Head, Error> {
    let mut select = store.prepare_cached("SELECT entries, head FROM runs WHERE number = ?1")?;
    Ok(select.query_row([number], |row| Ok(Head { entries: row.get::<_, u32>(0)?.into(), hash: row.get(1)? }))?)
}

pub(super) fn stored_value(store: &Connection, number: i64, sha256: &str) -> Result<Option<String>, Error> {
    let mut select = store.prepare_cached("SELECT value FROM stored WHERE run = ?1 AND sha256 = ?2")?;
    Ok(select.query_row(params![number, sha256], |row| row.get(0)).optional()?)
}

/// An entry's line and its hash, as stored.
pub(super) type StoredEntry = (String, String);

/// Passes a run's stored entries to `read`, without verifying them.
pub(super) fn with_stored_entries<T>(
    store: &Connection,
    number: i64,
    newest_first: bool,
    read: impl FnOnce(&mut dyn Iterator<Item = Result<StoredEntry, Error>>) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut select = store.prepare_cached(match newest_first {
        true => "SELECT line, hash FROM entries WHERE run = ?1 ORDER BY position DESC",
        false => "SELECT line, hash FROM entries WHERE run = ?1 ORDER BY position",
    })?;
    let rows = select.query_map([number], |row| {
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
pub(super) fn with_entries<T>(
    store: &Connection,
    number: i64,
    id: &str,
    read: impl FnOnce(&mut dyn Iterator<Item = Result<Entry, Error>>) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut verified = Head::default();
    let value = with_stored_entries(store, number, false, |entries| {
        read(&mut entries.map(|entry| {
            let (line, hash) = entry?;
            verified.follow(id, &line, &hash)?.into_entry(|sha256| stored_value(store, number, sha256))
        }))
    })?;
    match verified == head(store, number)? {
        true => Ok(value),
        false => Err(damaged(id, verified.entries + 1, "is missing")),
    }
}

pub(super) fn load(store: &Connection, number: i64, id: &Name) -> Result<Run, Error> {
    with_entries(store, number, id, |entries| Run::load(id.clone(), entries, fastrand::u64(..)))
}

/// The run, with its result if it has completed. Reads the journal from the end, so the cost does not grow with its
/// length.
pub(super) fn with_result(store: &Connection, Row { number, view, .. }: Row) -> Result<RunWithResult, Error> {
    if view.state != State::Completed || view.pruned {
        return Ok((view, None));
    }
    let result = with_stored_entries(store, number, true, |entries| {
        while let Some((text, hash)) = entries.next().transpose()? {
            let line: Line = serde_json::from_str(&text)?;
            if let Event::Closing { .. } = line.event {
                let (_, previous) = entries.next().transpose()?.unwrap_or_default();
                let line =
                    Head { entries: line.entry.saturating_sub(1), hash: previous }.follow(&view.id, &text, &hash)?;
                return Ok(line.into_entry(|sha256| stored_value(store, number, sha256))?.value);
            }
        }
        Err(Error::Damaged(format!("the result of the run {:?} is missing", view.id)))
    })?;
    Ok((view, result))
}

/// Creates a run. With no `owner`, any worker that has the task may claim it.
pub(super) fn create(store: &Connection, start: &Start, owner: Option<i64>, now: Time) -> Result<(i64, Run), Error> {
    let insert = "INSERT INTO runs (id, task, digest, parent, state, created, updated, owner, wake)
                  VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, ?7, ?8)";
    let Start { id, run_options, input } = start;
    let (parent, wake) = (run_options.parent.as_ref().map(|parent| &parent.run), owner.is_none().then_some(now.0));
    let row = params![id, run_options.task, input.digest(), parent, State::Running, now.0, owner, wake];
    let number = store.prepare_cached(insert)?.insert(row)?;
    let mut run = Run::create(id.clone(), run_options.clone(), input.clone(), fastrand::u64(..), now);
    write_at(store, &Change::take(number, &mut run), &mut Head::default(), now)?;
    Ok((number, run))
}

/// Appends entries to the journal that ends at `head`, and advances `head`. Returns the last state that they enter.
pub(super) fn append(
    store: &Connection,
    number: i64,
    id: &Name,
    head: &mut Head,
    entries: &[Entry],
) -> Result<Option<State>, Error> {
    let Some(last) = entries.last() else { return Ok(None) };
    let (before, mut entered) = (last.number - entries.len() as u64, None);
    let mut insert = store.prepare_cached("INSERT INTO entries (run, state, hash, line) VALUES (?1, ?2, ?3, ?4)")?;
    let state_of = |entry: &Entry| if let Event::Entered { state } = entry.event { Some(state) } else { None };
    for row in entries.split_inclusive(|entry| state_of(entry).is_some()).flat_map(|row| row.chunks(MAX_ROW_ENTRIES)) {
        let (mut lines, mut hashes) = (Vec::with_capacity(row.len()), Vec::with_capacity(row.len()));
        for entry in row {
            let (line, stored) = head.append(id, entry);
            if let Some((sha256, value)) = stored.zip(entry.value.as_ref()) {
                let mut insert = store.prepare_cached("INSERT OR IGNORE INTO stored VALUES (?1, ?2, ?3)")?;
                insert.execute(params![number, sha256, value.as_str()])?;
            }
            lines.push(line);
            hashes.push(head.hash.clone());
        }
        let state = row.last().and_then(state_of);
        insert.execute(params![number, state, hashes.join("\n"), lines.join("\n")])?;
        entered = state.or(entered);
    }
    let update = "UPDATE runs SET entries = ?2, head = ?3, updated = ?4, loss = 0 WHERE number = ?1 AND entries = ?5";
    match store.prepare_cached(update)?.execute(params![
        number,
        head.entries as i64,
        head.hash,
        last.at.0,
        before as i64
    ])? {
        0 => Err(damaged(id, before + 1, "was not written by the worker that has the run")),
        _ => Ok(entered),
    }
}

pub(super) fn write(store: &Connection, change: &Change, now: Time) -> Result<(), Error> {
    write_at(store, change, &mut head(store, change.number)?, now)
}

/// Like `write`, for a caller that knows the run's `head`.
pub(super) fn write_at(store: &Connection, change: &Change, head: &mut Head, now: Time) -> Result<(), Error> {
    let Change { number, id, commit, error, release, mail_position, .. } = change;
    if let Some(state) = append(store, *number, id, head, &commit.entries)? {
        let update = "UPDATE runs SET state = ?2, error = ?3 WHERE number = ?1";
        store.prepare_cached(update)?.execute(params![number, state, error])?;
    }
    commit.items.iter().try_for_each(|(step, item)| set_item(store, *number, step, item.as_ref()))?;
    if *mail_position > 0 {
        store.prepare_cached("DELETE FROM mail WHERE run = ?1 AND position <= ?2")?.execute([number, mail_position])?;
    }
    if let Some(wake) = release {
        let update = "UPDATE runs SET owner = NULL, wake = iif(EXISTS (SELECT 1 FROM mail WHERE run = ?1), 0, ?2)
                      WHERE number = ?1";
        store.prepare_cached(update)?.execute(params![number, wake.map(|wake| wake.0)])?;
    }
    commit.messages.iter().try_for_each(|message| send(store, message, now))
}

/// `None` closes the step's item.
pub(super) fn set_item(store: &Connection, number: i64, step: &str, item: Option<&Item>) -> Result<(), Error> {
    store.prepare_cached("DELETE FROM items WHERE run = ?1 AND step = ?2")?.execute(params![number, step])?;
    if let Some(item) = item {
        let insert = "INSERT INTO items (run, step, item) VALUES (?1, ?2, ?3)";
        store.prepare_cached(insert)?.execute(params![number, step, serde_json::to_string(item)?])?;
    }
    Ok(())
}

/// Queues a command for the run's current or next worker. Returns its position.
pub(super) fn post(store: &Connection, number: i64, command: &Command) -> Result<i64, Error> {
    store.prepare_cached("UPDATE runs SET wake = 0 WHERE number = ?1 AND owner IS NULL")?.execute([number])?;
    let mut insert = store.prepare_cached("INSERT INTO mail (run, command) VALUES (?1, ?2)")?;
    Ok(insert.insert(params![number, serde_json::to_string(command)?])?)
}

pub(super) fn mail(store: &Connection, number: i64) -> Result<Vec<(i64, Command)>, Error> {
    let mut select = store.prepare_cached("SELECT position, command FROM mail WHERE run = ?1 ORDER BY position")?;
    select
        .query_and_then([number], |row| Ok((row.get(0)?, serde_json::from_str(&row.get::<_, String>(1)?)?)))?
        .collect()
}

/// Returns `false` on a store error, which the next read will report.
pub(super) fn has_mail(store: &Connection, id: &str) -> bool {
    let select = store.prepare_cached("SELECT 1 FROM runs JOIN mail ON run = number WHERE id = ?1");
    select.and_then(|mut select| select.exists([id])).unwrap_or(false)
}

pub(super) fn post_if_active(store: &Connection, id: &str, command: &Command) -> Result<(), Error> {
    let active = find(store, id)?.filter(|row| !row.view.state.is_final());
    active.map_or(Ok(()), |row| post(store, row.number, command).map(drop))
}

fn send(store: &Connection, message: &RunMessage, now: Time) -> Result<(), Error> {
    let start = match message.clone() {
        RunMessage::Tell { id, command } => return post_if_active(store, &id, &command),
        RunMessage::Start { id, run_options, input, .. } => Start { id, run_options, input },
    };
    let Some(row) = find(store, &start.id)? else { return create(store, &start, None, now).map(drop) };
    let outcome = match row.check_matches(&start).and_then(|()| restart_child(store, row, now)) {
        Ok(outcome) => outcome,
        Err(error @ Error::Store(_)) => return Err(error),
        Err(refusal) => Some(Outcome::Failed(refusal.to_string())),
    };
    let ended = start.run_options.parent.zip(outcome);
    ended.map_or(Ok(()), |(parent, outcome)| {
        post_if_active(store, &parent.run, &Command::ChildEnded { step: parent.step, outcome })
    })
}

/// Restarts an existing child whose parent has been retried. `None` means that the child will report its own end.
fn restart_child(store: &Connection, row: Row, now: Time) -> Result<Option<Outcome>, Error> {
    match row.view.state {
        _ if row.view.pruned => Err(Error::Conflict(format!("the run {:?} has been pruned", row.view.id))),
        State::Completed => Ok(with_result(store, row)?.1.map(Outcome::Done)),
        State::Failed | State::Cancelled => {
            let mut run = load(store, row.number, &row.view.id)?;
            run.command(Command::Retry(Signature::of_parent()), now)?;
            write(store, &Change::take_unowned(row.number, &mut run), now).map(|()| None)
        }
        _ => Ok(None),
    }
}
