//! Sends commands to runs and prunes them, with or without a worker. Every method blocks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_policy::Time;
use tokio::sync::broadcast;

use super::driver::{Driver, Location, Notice};
use super::journal::{Change, Journal, Row, deliver_mail};
use super::membership;
use crate::command::DELIVERY_TIMEOUT;
use crate::{Attribution, Choice, Command, Error, Name, ProgressCursor, ProgressPage, Receipt, RunView, Start};

/// How long a client that freezes in a transaction can keep the workers from writing.
const MAX_STALL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct SqlClient {
    pub(super) store: Driver,
    pub(super) location: Location,
    pub(super) clock: fn() -> Time,
    /// The ids of the runs that have entered a state or emitted progress.
    changed_runs: broadcast::Sender<Name>,
}

/// What became of a command.
#[derive(Default)]
struct Applied {
    /// Its position in the mail, if a worker owns the run.
    queue_position: Option<i64>,
    early: bool,
    duplicate: bool,
}

/// Applies a command, or queues it if a worker owns the run.
fn apply(journal: &Journal, row: &Row, mut command: Command, now: Time) -> Result<Applied, Error> {
    if row.view.pruned {
        let RunView { id, state, .. } = &row.view;
        return Err(Error::Conflict(format!("the run {id:?} ended as {state}, and has been pruned")));
    }
    let mut run = match (journal.load(row.number, &row.view.id), command.cancel_attribution()) {
        (Err(Error::Damaged(_)), Some(attribution)) if row.owner.is_none() && !row.view.state.is_final() => {
            return journal.cancel_damaged(row, attribution, now).map(|()| Applied::default());
        }
        (loaded, _) => loaded?,
    };
    if row.is_marked_damaged() {
        journal.clear_damaged_mark(row, &run)?;
        match &command {
            Command::Retry(_) => return Ok(Applied::default()),
            Command::Answer(answer) if answer.choice == Choice::Retry => return Ok(Applied::default()),
            _ => command = command.cancel_attribution().cloned().map_or(command, Command::Cancel),
        }
    }
    let mail_position = deliver_mail(&mut run, journal.mail(row.number)?, now);
    if run.is_duplicate(&command) {
        return Ok(Applied { duplicate: true, ..Applied::default() });
    }
    let early_before = run.early_answer_count();
    run.command(command.clone(), now)?;
    let queue_position = row.owner.map(|_| journal.post(row.number, &command.accepted())).transpose()?;
    if queue_position.is_none() {
        let mut change = Change::take_unowned(row.number, &mut run);
        change.mail_position = mail_position;
        journal.write_keeping_worker_loss(&change, now)?;
    }
    Ok(Applied { queue_position, early: run.early_answer_count() > early_before, duplicate: false })
}

impl SqlClient {
    /// Opens the store, and creates it if there is none.
    pub fn open(location: &Location, clock: fn() -> Time) -> Result<SqlClient, Error> {
        let changed_runs = broadcast::Sender::new(1024);
        let sender = changed_runs.clone();
        let on_notice = move |notice, _| {
            if let Notice::Transition(run) | Notice::Progress(run) = notice {
                let _ = sender.send(run);
            }
        };
        let store = Driver::open(location, MAX_STALL, Arc::new(on_notice))?;
        Ok(SqlClient { store, location: location.clone(), clock, changed_runs })
    }

    /// Returns `None` if there is no store, so that a mistyped location does not create one.
    pub fn open_existing(location: &Location, clock: fn() -> Time) -> Result<Option<SqlClient>, Error> {
        Driver::exists(location)?.then(|| SqlClient::open(location, clock)).transpose()
    }

    /// Creates a run for any worker to claim. Returns whether it is new.
    pub fn start(&self, start: &Start) -> Result<bool, Error> {
        self.store.write(|journal| match journal.create(start, None, (self.clock)())? {
            Some(_) => Ok(true),
            None => journal.get(&start.id)?.check_matches(start).map(|()| false),
        })
    }

    pub(crate) fn progress(&self, id: &str, cursor: ProgressCursor) -> Result<ProgressPage, Error> {
        self.store.with_journal(|journal| {
            // Only readers of progress need notices, and each listening connection adds work to the workers' commits.
            journal.listen();
            journal.begin_read()?.progress(id, cursor)
        })
    }

    /// `None` if the store has to be polled instead.
    pub(crate) fn subscribe(&self) -> Option<broadcast::Receiver<Name>> {
        self.location.is_postgres().then(|| self.changed_runs.subscribe())
    }

    /// Sends a command, or fails if the run's state does not allow it. It is applied exactly once: now, or when the
    /// run's worker reads it.
    pub fn command(&self, id: &str, command: Command) -> Result<Receipt, Error> {
        // The sender of an event only needs to know that it is stored.
        let waits_for_worker = !matches!(command, Command::Send(_));
        let Applied { queue_position, early, duplicate } = self.store.write(|journal| {
            membership::free_dead_workers_runs(journal, &self.location)?;
            apply(journal, &journal.get(id)?, command, (self.clock)())
        })?;
        let deadline = Instant::now() + DELIVERY_TIMEOUT;
        while let Some(position) = queue_position.filter(|_| waits_for_worker && Instant::now() < deadline)
            && self.store.with_journal(|journal| journal.is_queued(position))?
        {
            std::thread::sleep(Duration::from_millis(5));
        }
        let RunView { id, state, waiting_for_worker, .. } = self.store.read(|journal| self.view_of(journal, id))?;
        Ok(Receipt { run: id, state, early, duplicate, waiting_for_worker })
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
