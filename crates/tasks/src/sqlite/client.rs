//! Sends commands to runs and prunes them, with or without a worker. Every method blocks.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rusqlite::{Connection, TransactionBehavior, params};
use tidegate_policy::Time;

use super::journal::{self, COLUMNS, Change, Row};
use super::schema::{FILE_NAME, Store};
use super::{damaged, membership};
use crate::command::DELIVERY_TIMEOUT;
use crate::{Choice, Command, Entry, Error, Event, Receipt, Run, RunView, Signature, State};

/// Runs pruned per transaction, so that workers can write in between.
const PRUNE_BATCH: u32 = 200;

pub struct SqliteClient {
    pub(super) store: Store,
    pub(super) data_dir: PathBuf,
    pub(super) clock: fn() -> Time,
}

fn load(store: &Connection, row: &Row) -> Result<Run, Error> {
    match row.view.pruned {
        true => {
            Err(Error::Conflict(format!("the run {:?} ended as {}, and has been pruned", row.view.id, row.view.state)))
        }
        false => journal::load(store, row.number, &row.view.id),
    }
}

/// Applies a command, or queues it if a worker owns the run. Returns the queue position, if any, and whether the
/// command answers a question that has not been asked yet.
fn apply(store: &Connection, row: &Row, mut command: Command, now: Time) -> Result<(Option<i64>, bool), Error> {
    let mut run = match (load(store, row), damaged::cancel_signature(&command)) {
        (Err(Error::Damaged(_)), Some(signature)) if row.owner.is_none() && !row.view.state.is_final() => {
            return damaged::cancel(store, row, signature, now).map(|()| (None, false));
        }
        (loaded, _) => loaded?,
    };
    if row.is_marked_damaged() {
        damaged::restore(store, row, &run)?;
        match &command {
            Command::Retry(_) => return Ok((None, false)),
            Command::Answer(answer) if answer.choice == Choice::Retry => return Ok((None, false)),
            _ => command = damaged::cancel_signature(&command).cloned().map_or(command, Command::Cancel),
        }
    }
    let mut mail_position = 0;
    for (position, earlier) in journal::mail(store, row.number)? {
        run.deliver(earlier, now);
        mail_position = position;
    }
    let early_before = run.early_answers();
    run.command(command.clone(), now)?;
    let queued_at = row.owner.map(|_| journal::post(store, row.number, &command.accepted())).transpose()?;
    if queued_at.is_none() {
        // Writing resets `loss`, but the next worker still needs to know how the last one was lost.
        let loss: u8 = store.query_row("SELECT loss FROM runs WHERE number = ?1", [row.number], |row| row.get(0))?;
        let mut change = Change::take_unowned(row.number, &mut run);
        change.mail_position = mail_position;
        journal::write(store, &change, now)?;
        store.execute("UPDATE runs SET loss = ?2 WHERE number = ?1", params![row.number, loss])?;
    }
    Ok((queued_at, run.early_answers() > early_before))
}

impl SqliteClient {
    /// Returns `None` if the directory has no store, so that a mistyped path does not create one.
    pub fn open(data_dir: &Path, clock: fn() -> Time) -> Result<Option<SqliteClient>, Error> {
        let exists = data_dir.join(FILE_NAME).try_exists();
        let exists = exists.map_err(|error| Error::Store(format!("{}: {error}", data_dir.display())))?;
        exists.then(|| Ok(SqliteClient { store: Store::open(data_dir)?, data_dir: data_dir.into(), clock })).transpose()
    }

    /// Sends a command, or fails if the run's state does not allow it. It is applied exactly once: now, or when the
    /// run's worker reads it.
    pub fn command(&self, id: &str, command: Command) -> Result<Receipt, Error> {
        let (queued_at, early) = self.store.with(|store| {
            let tx = store.transaction_with_behavior(TransactionBehavior::Immediate)?;
            membership::free_dead_workers_runs(&tx, &self.data_dir)?;
            let applied = apply(&tx, &journal::get(&tx, id)?, command, (self.clock)())?;
            tx.commit()?;
            Ok(applied)
        })?;
        let (deadline, select_queued) = (Instant::now() + DELIVERY_TIMEOUT, "SELECT 1 FROM mail WHERE position = ?1");
        while Instant::now() < deadline
            && self.store.with(|store| Ok(store.prepare_cached(select_queued)?.exists([queued_at])?))?
        {
            std::thread::sleep(Duration::from_millis(5));
        }
        let RunView { id, state, waiting_for_worker, .. } =
            self.store.with(|store| self.view_of(&*store.transaction()?, id))?;
        Ok(Receipt { run: id, state, early, waiting_for_worker })
    }

    /// Deletes the journals of the runs that ended over `age` seconds ago, and returns their number. Their ids are
    /// kept.
    pub fn prune(&self, age: f64, signature: &Signature) -> Result<u64, Error> {
        let (now, mut count, mut after) = ((self.clock)(), 0, 0);
        loop {
            let pruned = self.store.with(|store| {
                store.pragma_update(None, "secure_delete", true)?;
                let tx = store.transaction_with_behavior(TransactionBehavior::Immediate)?;
                let select = format!(
                    "SELECT {COLUMNS} FROM runs AS run NOT INDEXED
                     WHERE number > ?1 AND NOT pruned AND owner IS NULL AND updated <= ?2 AND state IN (?3, ?4, ?5)
                     AND NOT EXISTS (SELECT 1 FROM runs WHERE id = run.parent AND state NOT IN (?3, ?4, ?5))
                     ORDER BY number LIMIT {PRUNE_BATCH}"
                );
                let values = params![after, now.0 - age, State::Completed, State::Failed, State::Cancelled];
                let rows: Vec<Row> = tx.prepare(&select)?.query_map(values, Row::read)?.collect::<Result<_, _>>()?;
                rows.iter().try_for_each(|row| prune(&tx, row, signature, now))?;
                tx.commit()?;
                Ok(rows)
            })?;
            let Some(last) = pruned.last() else { return Ok(count) };
            (count, after) = (count + pruned.len() as u64, last.number);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn prune(store: &Connection, Row { number, view, .. }: &Row, signature: &Signature, now: Time) -> Result<(), Error> {
    let mut head = journal::head(store, *number)?;
    let event = Event::Pruned { after: head.hash.clone(), signature: signature.clone() };
    // Append before deleting, so that SQLite never reuses a position.
    let entry = Entry { number: head.entries + 1, at: now, event, value: None };
    journal::append(store, *number, &view.id, &mut head, &[entry])?;
    for statement in [
        "UPDATE runs SET pruned = 1, error = NULL, wake = NULL WHERE number = ?1",
        "DELETE FROM entries WHERE run = ?1 AND position < (SELECT max(position) FROM entries WHERE run = ?1)",
        "DELETE FROM stored WHERE run = ?1",
        "DELETE FROM mail WHERE run = ?1",
    ] {
        store.prepare_cached(statement)?.execute([number])?;
    }
    Ok(())
}
