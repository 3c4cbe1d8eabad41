//! Finds, creates, updates and prunes runs.

use tidegate_policy::Time;

use super::entries::state_entered_by;
use super::{Cells, FromRow, Journal, Notice, values};
use crate::chain::Head;
use crate::progress::Emitted;
use crate::view::DEFAULT_PAGE_SIZE;
use crate::{
    Attribution, Command, Commit, Entry, Error, Event, Filter, Name, Outcome, Run, RunMessage, RunOptions, RunView,
    RunWithResult, Start, State, Until,
};

const COLUMNS: &str = "number, id, task, state, parent, created, updated, error, pruned, digest, owner, wake";
/// Runs pruned per transaction, so that workers can write in between.
const PRUNE_BATCH: u32 = 200;
const RUNS_PER_READ: u32 = 1000;

/// What the store knows of a run without reading its entries.
pub struct Row {
    /// The run's key in the other tables.
    pub number: i64,
    pub view: RunView,
    input_digest: String,
    pub owner: Option<i64>,
    /// When the run needs a worker. `None` if a worker (`owner`) has it, or if only a command can wake it.
    pub wake: Option<Time>,
}

/// A run's changes since it was last stored.
pub struct Change {
    pub number: i64,
    pub id: Name,
    pub commit: Commit,
    error: Option<String>,
    /// Set if the worker releases the run. Holds when to load it again, or `None` if only a command wakes it.
    pub release: Option<Option<Time>>,
    /// The run has applied its queued commands up to this position.
    pub mail_position: i64,
    /// The worker's code has a bug or does not match the run's journal.
    pub code_cannot_continue: bool,
    pub has_ended: bool,
    pub progress: Vec<Emitted>,
    /// What `with_result` returns once this is stored, if the run both closes and completes in it.
    pub completion: Option<RunWithResult>,
}

fn completion(run: &Run, entries: &[Entry]) -> Option<RunWithResult> {
    let last = entries.last().filter(|_| run.state() == State::Completed)?;
    let closing = entries.iter().rfind(|entry| matches!(entry.event, Event::Closing { .. }))?;
    let RunOptions { task, parent, .. } = &**run.run_options();
    let view = RunView {
        id: run.id().clone(),
        task: task.clone(),
        state: State::Completed,
        parent: parent.as_ref().map(|parent| parent.run.clone()),
        created_at: run.created_at(),
        updated_at: last.at,
        error: None,
        pruned: false,
        waiting_for_worker: false,
    };
    Some((view, closing.value.clone()))
}

impl Change {
    pub fn take(number: i64, run: &mut Run) -> Change {
        let commit = run.take_commit();
        let (error, code_cannot_continue, has_ended) =
            (run.error(), run.code_cannot_continue(), run.state().is_final());
        Change {
            number,
            id: run.id().clone(),
            completion: completion(run, &commit.entries),
            commit,
            error,
            release: None,
            mail_position: 0,
            code_cannot_continue,
            has_ended,
            progress: Vec::new(),
        }
    }

    /// Whether the run ends in it, or comes to need a person.
    pub fn halts(&self) -> bool {
        self.commit.entries.iter().filter_map(state_entered_by).any(|state| Until::Halted.is_met_by(state))
    }

    pub fn take_unowned(number: i64, run: &mut Run) -> Change {
        Change { release: Some(run.wake_at()), ..Change::take(number, run) }
    }
}

impl FromRow for Row {
    fn from_row(row: &dyn Cells) -> Result<Row, Error> {
        let view = RunView {
            id: row.get(1)?,
            task: row.get(2)?,
            state: row.get(3)?,
            parent: row.get(4)?,
            created_at: row.get(5)?,
            updated_at: row.get(6)?,
            error: row.get(7)?,
            pruned: row.get(8)?,
            waiting_for_worker: false,
        };
        Ok(Row { number: row.get(0)?, view, input_digest: row.get(9)?, owner: row.get(10)?, wake: row.get(11)? })
    }
}

impl Row {
    /// Whether the run's journal was found to be unreadable. The mark is an error on a run that has not ended.
    pub fn is_marked_damaged(&self) -> bool {
        self.view.error.is_some() && !self.view.state.is_final()
    }

    pub fn check_matches(&self, start: &Start) -> Result<(), Error> {
        start.check_matches(&self.view, &self.input_digest)
    }
}

impl Journal<'_> {
    pub fn find(&self, id: &str) -> Result<Option<Row>, Error> {
        self.first(&format!("SELECT {COLUMNS} FROM runs WHERE id = ?1"), values![id])
    }

    pub fn get(&self, id: &str) -> Result<Row, Error> {
        self.find(id)?.ok_or_else(|| Error::NoSuchRun(id.into()))
    }

    /// Visits every run, oldest first.
    pub fn each_run(&self, mut visit: impl FnMut(Row) -> Result<(), Error>) -> Result<(), Error> {
        let select = format!("SELECT {COLUMNS} FROM runs WHERE number > ?1 ORDER BY number LIMIT {RUNS_PER_READ}");
        let mut after = i64::MIN;
        loop {
            let rows: Vec<Row> = self.all(&select, values![after])?;
            let Some(last) = rows.last() else { return Ok(()) };
            after = last.number;
            rows.into_iter().try_for_each(&mut visit)?;
        }
    }

    /// The page of runs that `filter` selects, newest first.
    pub fn list(&self, filter: &Filter) -> Result<Vec<Row>, Error> {
        let before = filter.after.as_ref().map_or(Ok(i64::MAX), |id| self.get(id).map(|row| row.number))?;
        // Use different SQL when a filter is unset, since `?2 IS NULL OR state = ?2` would not use an index.
        let state = if filter.state.is_some() { "state = ?2" } else { "?2 IS NULL" };
        let parent = if filter.parent.is_some() { "parent = ?3" } else { "?3 IS NULL" };
        let (hint, task) = match (&filter.task, filter.state) {
            (None, _) => ("", "?4 IS NULL"),
            (Some(_), None | Some(State::Completed)) => ("", "task = ?4"),
            // Few runs are in any other state, so the `+` keeps SQLite from choosing the task index.
            (Some(_), Some(_)) => (self.hint("+"), "task = ?4"),
        };
        let select = format!(
            "SELECT {COLUMNS} FROM runs WHERE number < ?1 AND {state} AND {parent} AND {hint}{task}
             AND (?5 IS NULL OR instr(id, ?5) > 0) ORDER BY number DESC LIMIT ?6"
        );
        let Filter { state, parent, task, search, limit, .. } = filter;
        let limit = limit.unwrap_or(DEFAULT_PAGE_SIZE);
        self.all(&select, values![before, *state, parent.as_ref(), task.as_ref(), search.as_deref(), limit])
    }

    pub fn runs_with_mail_and_items(&self) -> Result<Vec<Row>, Error> {
        let condition = "number IN (SELECT run FROM mail) AND number IN (SELECT run FROM items)";
        self.all(&format!("SELECT {COLUMNS} FROM runs WHERE {condition}"), &[])
    }

    /// Creates a run, or returns `None` if its id is taken. With no `owner`, any worker that has the task may claim it.
    pub fn create(&self, start: &Start, owner: Option<i64>, now: Time) -> Result<Option<(i64, Run, Head)>, Error> {
        // A sequence would leave gaps, which the audit reports as missing runs.
        let insert = "INSERT INTO runs (number, id, task, digest, parent, state, created, updated, owner, wake)
                      VALUES ((SELECT coalesce(max(number), 0) + 1 FROM runs), ?1, ?2, ?3, ?4, ?5, ?6, ?6, ?7, ?8)
                      ON CONFLICT (id) DO NOTHING RETURNING number";
        let Start { id, run_options, input } = start;
        let (parent, wake) = (run_options.parent.as_ref().map(|parent| &parent.run), owner.is_none().then_some(now));
        let row = values![id, &run_options.task, input.digest(), parent, State::Running, now, owner, wake];
        let Some(number) = self.first(insert, row)? else { return Ok(None) };
        let mut run = Run::create(id.clone(), run_options.clone(), input.clone(), fastrand::u64(..), now);
        let mut head = Head::default();
        self.append(number, id, &mut head, &run.take_commit().entries)?;
        if owner.is_none() {
            self.0.notify(Notice::Work);
        }
        Ok(Some((number, run, head)))
    }

    /// Stores the changes of a run that no worker owns, and keeps the record of how its last worker was lost.
    pub fn write_keeping_worker_loss(&self, change: &Change, now: Time) -> Result<(), Error> {
        let number = change.number;
        let loss: i64 = self.one("SELECT loss FROM runs WHERE number = ?1", values![number])?;
        self.write(change, &mut self.head(number)?, now)?;
        self.execute("UPDATE runs SET loss = ?2 WHERE number = ?1", values![number, loss])
    }

    /// Stores a run's changes after `head`, and advances `head`.
    pub fn write(&self, change: &Change, head: &mut Head, now: Time) -> Result<(), Error> {
        let Change { number, id, commit, error, release, mail_position, progress, .. } = change;
        self.append_progress(*number, id, progress)?;
        if let Some(state) = self.append(*number, id, head, &commit.entries)? {
            let update = "UPDATE runs SET state = ?2, error = ?3 WHERE number = ?1";
            self.execute(update, values![*number, state, error.as_deref()])?;
        }
        commit.items.iter().try_for_each(|(step, item)| self.set_item(*number, step, item.as_ref()))?;
        if *mail_position > 0 {
            self.execute("DELETE FROM mail WHERE run = ?1 AND position <= ?2", values![*number, *mail_position])?;
        }
        if let Some(wake) = release {
            let update = "UPDATE runs SET owner = NULL,
                wake = CASE WHEN EXISTS (SELECT 1 FROM mail WHERE run = ?1) THEN 0 ELSE ?2 END WHERE number = ?1";
            self.execute(update, values![*number, *wake])?;
            if wake.is_some() || !change.has_ended {
                self.0.notify(Notice::Work);
            }
        }
        commit.messages.iter().try_for_each(|message| self.send(message, now))
    }

    fn send(&self, message: &RunMessage, now: Time) -> Result<(), Error> {
        let start = match message.clone() {
            RunMessage::Tell { id, command } => return self.post_if_active(&id, &command),
            RunMessage::Start { id, run_options, input, .. } => Start { id, run_options, input },
        };
        if self.create(&start, None, now)?.is_some() {
            return Ok(());
        }
        let row = self.get(&start.id)?;
        let outcome = match row.check_matches(&start).and_then(|()| self.restart_child(row, now)) {
            Ok(outcome) => outcome,
            Err(error @ Error::Store(_)) => return Err(error),
            Err(refusal) => Some(Outcome::Failed(refusal.to_string())),
        };
        let ended = start.run_options.parent.zip(outcome);
        ended.map_or(Ok(()), |(parent, outcome)| {
            self.post_if_active(&parent.run, &Command::ChildEnded { step: parent.step, outcome })
        })
    }

    /// Restarts an existing child whose parent has been retried. `None` means that the child will report its own end.
    fn restart_child(&self, row: Row, now: Time) -> Result<Option<Outcome>, Error> {
        match row.view.state {
            _ if row.view.pruned => Err(Error::Conflict(format!("the run {:?} has been pruned", row.view.id))),
            State::Completed => Ok(self.with_result(row)?.1.map(Outcome::Done)),
            State::Failed | State::Cancelled => {
                let mut run = self.load(row.number, &row.view.id)?;
                run.command(Command::Retry(Attribution::of_parent()), now)?;
                self.write(&Change::take_unowned(row.number, &mut run), &mut self.head(row.number)?, now).map(|()| None)
            }
            _ => Ok(None),
        }
    }

    /// In one transaction, prunes and returns a batch of the runs that ended by `cutoff` and are numbered over `after`.
    pub fn prune_batch(
        &self,
        after: i64,
        cutoff: Time,
        attribution: &Attribution,
        now: Time,
    ) -> Result<Vec<Row>, Error> {
        if !self.0.is_postgres() {
            self.exists("PRAGMA secure_delete = 1", &[])?;
        }
        let tx = self.begin_write()?;
        let select = format!(
            "SELECT {COLUMNS} FROM runs AS run {}
             WHERE number > ?1 AND pruned = 0 AND owner IS NULL AND updated <= ?2 AND state IN (?3, ?4, ?5)
             AND NOT EXISTS (SELECT 1 FROM runs WHERE id = run.parent AND state NOT IN (?3, ?4, ?5))
             ORDER BY number LIMIT {PRUNE_BATCH}",
            self.hint("NOT INDEXED")
        );
        let rows: Vec<Row> =
            tx.all(&select, values![after, cutoff, State::Completed, State::Failed, State::Cancelled])?;
        rows.iter().try_for_each(|row| tx.prune(row, attribution, now))?;
        tx.commit()?;
        Ok(rows)
    }

    fn prune(&self, Row { number, view, .. }: &Row, attribution: &Attribution, now: Time) -> Result<(), Error> {
        let mut head = self.head(*number)?;
        let event = Event::Pruned { after: head.hash.clone(), attribution: attribution.clone() };
        // Append before deleting, so that SQLite never reuses a position.
        let entry = Entry { number: head.entries + 1, at: now, event, value: None };
        self.append(*number, &view.id, &mut head, &[entry])?;
        for statement in [
            "UPDATE runs SET pruned = 1, error = NULL, wake = NULL WHERE number = ?1",
            "DELETE FROM entries WHERE run = ?1 AND position < (SELECT max(position) FROM entries WHERE run = ?1)",
            "DELETE FROM stored WHERE run = ?1",
            "DELETE FROM mail WHERE run = ?1",
            "DELETE FROM progress WHERE run = ?1",
        ] {
            self.execute(statement, values![*number])?;
        }
        Ok(())
    }
}
