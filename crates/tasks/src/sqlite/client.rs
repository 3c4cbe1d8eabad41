//! Sends commands to runs and prunes them, with or without a worker. Every method blocks.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tidegate_policy::Time;

use super::journal::{Change, Journal, Row, Store, deliver_mail};
use super::membership;
use crate::command::DELIVERY_TIMEOUT;
use crate::{Attribution, Choice, Command, Error, Receipt, RunView};

#[derive(Clone)]
pub struct SqliteClient {
    pub(super) store: Store,
    pub(super) data_dir: PathBuf,
    pub(super) clock: fn() -> Time,
}

/// Applies a command, or queues it if a worker owns the run. Returns its position if it was queued, and whether the
/// command answers a question that has not been asked yet.
fn apply(journal: &Journal, row: &Row, mut command: Command, now: Time) -> Result<(Option<i64>, bool), Error> {
    if row.view.pruned {
        let RunView { id, state, .. } = &row.view;
        return Err(Error::Conflict(format!("the run {id:?} ended as {state}, and has been pruned")));
    }
    let mut run = match (journal.load(row.number, &row.view.id), command.cancel_attribution()) {
        (Err(Error::Damaged(_)), Some(attribution)) if row.owner.is_none() && !row.view.state.is_final() => {
            return journal.cancel_damaged(row, attribution, now).map(|()| (None, false));
        }
        (loaded, _) => loaded?,
    };
    if row.is_marked_damaged() {
        journal.clear_damaged_mark(row, &run)?;
        match &command {
            Command::Retry(_) => return Ok((None, false)),
            Command::Answer(answer) if answer.choice == Choice::Retry => return Ok((None, false)),
            _ => command = command.cancel_attribution().cloned().map_or(command, Command::Cancel),
        }
    }
    let mail_position = deliver_mail(&mut run, journal.mail(row.number)?, now);
    let early_before = run.early_answer_count();
    run.command(command.clone(), now)?;
    let queue_position = row.owner.map(|_| journal.post(row.number, &command.accepted())).transpose()?;
    if queue_position.is_none() {
        let mut change = Change::take_unowned(row.number, &mut run);
        change.mail_position = mail_position;
        journal.write_keeping_worker_loss(&change, now)?;
    }
    Ok((queue_position, run.early_answer_count() > early_before))
}

impl SqliteClient {
    /// Returns `None` if the directory has no store, so that a mistyped path does not create one.
    pub fn open(data_dir: &Path, clock: fn() -> Time) -> Result<Option<SqliteClient>, Error> {
        if !Store::exists(data_dir)? {
            return Ok(None);
        }
        Ok(Some(SqliteClient { store: Store::open(data_dir)?, data_dir: data_dir.into(), clock }))
    }

    /// Sends a command, or fails if the run's state does not allow it. It is applied exactly once: now, or when the
    /// run's worker reads it.
    pub fn command(&self, id: &str, command: Command) -> Result<Receipt, Error> {
        let (queue_position, early) = self.store.with_journal(|journal| {
            let tx = journal.begin_write()?;
            membership::free_dead_workers_runs(&tx, &self.data_dir)?;
            let applied = apply(&tx, &tx.get(id)?, command, (self.clock)())?;
            tx.commit()?;
            Ok(applied)
        })?;
        let deadline = Instant::now() + DELIVERY_TIMEOUT;
        while Instant::now() < deadline && self.store.with_journal(|journal| journal.is_queued(queue_position))? {
            std::thread::sleep(Duration::from_millis(5));
        }
        let RunView { id, state, waiting_for_worker, .. } = self.store.read(|journal| self.view_of(journal, id))?;
        Ok(Receipt { run: id, state, early, waiting_for_worker })
    }

    /// Deletes the journals of the runs that ended over `age` seconds ago, and returns how many. Their ids are kept.
    pub fn prune(&self, age: f64, attribution: &Attribution) -> Result<u64, Error> {
        let (now, mut count, mut after) = ((self.clock)(), 0, 0);
        loop {
            let pruned =
                self.store.with_journal(|journal| journal.prune_batch(after, Time(now.0 - age), attribution, now))?;
            let Some(last) = pruned.last() else { return Ok(count) };
            (count, after) = (count + pruned.len() as u64, last.number);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
