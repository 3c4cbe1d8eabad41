//! The thread that commits the changes of all of a worker's runs in batches, and claims the runs that are due.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use tidegate_policy::Time;

use super::driver::Driver;
use super::journal::{Change, DueRun, Journal};
use super::membership::{LostWorker, Membership};
use super::watchers::{Reply, Watchers};
use super::worker::{CLOSED, Settings, WorkerInner, WorkerState};
use crate::chain::Head;
use crate::error::OUTAGE_TIMEOUT;
use crate::host::INTERRUPT_TIMEOUT;
use crate::{Error, HostCommand, Item, SpinWait, Start, WorkerLoss};

/// How often SQLite is polled for changes by other processes.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Postgres announces changes. It is polled only to find lost workers, and in case a pooler drops the notices.
const POSTGRES_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between polls, however many notices arrive.
const MIN_POLL_GAP: Duration = Duration::from_millis(5);
/// How long to retry a failing SQLite file before the worker stops. Postgres is retried for as long as it takes.
/// Results are kept in memory meanwhile.
const STORE_RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_CLAIM_BATCH: usize = 200;

pub(super) struct Committer {
    store: Driver,
    state: CommitState,
}

/// Pending writes and claimed runs. They stay here until the store operation succeeds, so that it can be retried.
struct CommitState {
    settings: Settings,
    inner: Arc<WorkerInner>,
    membership: Membership,
    watchers: Watchers,
    /// Where the journals of the runs in memory end, by run number.
    heads: HashMap<i64, Head>,
    changes: Vec<Change>,
    after_commit: Vec<HostCommand>,
    starts: Vec<(Start, Reply<bool>)>,
    claimed: Vec<DueRun>,
    last_poll: Instant,
    /// When the watchers that nobody waits for were last dropped.
    last_sweep: Instant,
    next_poll: Instant,
    failing_since: Option<Instant>,
    /// More runs were due than there was capacity for.
    over_capacity: bool,
    has_interrupted_attempts: bool,
    spin_wait: SpinWait,
}

impl Committer {
    pub fn open(settings: Settings, inner: Arc<WorkerInner>) -> Result<Committer, Error> {
        let listener = inner.clone();
        let on_notice = Arc::new(move |notice, origin| listener.receive(notice, origin));
        let store = Driver::open(&settings.location, settings.lease / 3, on_notice)?;
        let (position, membership) = store.with_journal(|journal| {
            journal.listen();
            let position = journal.begin_read()?.last_position()?;
            Ok((position, Membership::join(journal, &settings)?))
        })?;
        inner.state.lock().position = position;
        let state = CommitState {
            settings,
            inner,
            membership,
            watchers: Watchers::new(position),
            heads: HashMap::new(),
            changes: Vec::new(),
            after_commit: Vec::new(),
            starts: Vec::new(),
            claimed: Vec::new(),
            last_poll: Instant::now(),
            last_sweep: Instant::now(),
            next_poll: Instant::now(),
            failing_since: None,
            over_capacity: false,
            has_interrupted_attempts: false,
            spin_wait: SpinWait::default(),
        };
        Ok(Committer { store, state })
    }

    pub fn run(mut self) {
        let result = loop {
            let is_drained = self.state.wait_for_work();
            match self.store.with_journal(|journal| self.state.run_cycle(journal)) {
                Ok(()) if is_drained && self.state.is_empty() => {
                    break self.store.with_journal(|journal| self.state.leave(journal));
                }
                Ok(()) => self.state.failing_since = None,
                Err(error @ Error::Store(_)) if !is_drained && !self.state.must_give_up() => {
                    self.state.wait_to_retry(&error);
                }
                Err(error) => break Err(error),
            }
        };
        let inner = self.state.inner.clone();
        inner.state.lock().stopped = Some(result.clone().err().unwrap_or(CLOSED));
        result.as_ref().err().into_iter().for_each(|error| self.state.warn_of_failure(error));
        self.state.fail_waiters(result.as_ref().err().unwrap_or(&CLOSED));
        // While an attempt may be running, keep the file lock, so that this worker is not treated as dead.
        if inner.state.lock().runs.running_attempts().is_empty() {
            drop(self)
        } else {
            std::mem::forget(self.state.membership)
        }
        let mut shared = inner.state.lock();
        shared.runs.clear();
        inner.exit_result.send_replace(Some(result));
        shared.host_waker.take().into_iter().for_each(Waker::wake);
    }
}

impl CommitState {
    fn now(&self) -> Time {
        (self.settings.clock)()
    }

    fn with_state<T>(&self, change: impl FnOnce(&mut WorkerState) -> T) -> T {
        let mut shared = self.inner.state.lock();
        let value = change(&mut shared);
        if shared.closing.is_some() {
            shared.runs.wind_down(self.now());
        }
        let has_commands = !shared.runs.ready.is_empty();
        let host_waker = shared.host_waker.take_if(|_| has_commands);
        drop(shared);
        host_waker.into_iter().for_each(Waker::wake);
        value
    }

    fn is_empty(&self) -> bool {
        self.claimed.is_empty() && self.with_state(|shared| shared.runs.len() == 0)
    }

    /// Waits for work and collects it. Returns whether the worker is closing and has no runs left.
    fn wait_for_work(&mut self) -> bool {
        let inner = self.inner.clone();
        self.spin_wait.begin_wait();
        let (mut shared, mut dirty_since) = (inner.state.lock(), None);
        loop {
            if std::mem::take(&mut shared.has_work) {
                self.next_poll = self.next_poll.min(self.last_poll + MIN_POLL_GAP);
            }
            let is_urgent = self.failing_since.is_some() || shared.runs.urgent || shared.has_transitions;
            let has_requests = !shared.starts.is_empty() || !shared.watch_requests.is_empty();
            if is_urgent || has_requests || std::mem::take(&mut shared.wake_requested) {
                break;
            }
            let (now, wall) = (Instant::now(), self.now());
            let timer = shared.runs.next_timer().map(|due| now + Duration::from_secs_f64(due.since(wall).min(1.0)));
            let flush = shared.runs.flush_delay().map(|delay| *dirty_since.get_or_insert(now) + delay);
            let due = timer
                .into_iter()
                .chain(flush)
                .chain(shared.closing.filter(|deadline| *deadline > now))
                .fold(self.next_poll, Instant::min);
            if due <= now {
                break;
            }
            match self.spin_wait.should_spin() {
                true => MutexGuard::unlocked(&mut shared, std::thread::yield_now),
                false => MutexGuard::unlocked(&mut shared, || std::thread::park_timeout(due - now)),
            }
        }
        self.spin_wait.end_wait();
        let now = self.now();
        shared.runs.tick(now);
        if let Some(overdue) = shared.closing.and_then(|deadline| Instant::now().checked_duration_since(deadline)) {
            if !std::mem::replace(&mut self.has_interrupted_attempts, true) {
                shared.runs.interrupt_all();
            } else if overdue > INTERRUPT_TIMEOUT {
                shared.runs.abandon_attempts(now);
            }
        }
        let (changes, after_commit) = shared.runs.take_changes();
        self.changes.extend(changes);
        self.after_commit.extend(after_commit);
        self.starts.append(&mut shared.starts);
        shared.closing.is_some() && shared.runs.len() == 0
    }

    fn must_give_up(&self) -> bool {
        let has_timed_out = self.failing_since.is_some_and(|since| since.elapsed() > STORE_RETRY_TIMEOUT);
        self.has_interrupted_attempts || (has_timed_out && !self.settings.location.is_postgres())
    }

    fn warn_of_failure(&self, error: &Error) {
        self.with_state(|shared| shared.runs.warn(format!("no step can start, because the store fails: {error}")));
    }

    /// Callers wait through a restart of Postgres. A failure of SQLite, such as a full disk, is reported at once.
    fn wait_to_retry(&mut self, error: &Error) {
        if self.failing_since.is_none() {
            self.warn_of_failure(error);
        }
        let outage = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        if outage > OUTAGE_TIMEOUT || !self.settings.location.is_postgres() {
            self.fail_waiters(error);
        }
        std::thread::sleep(RETRY_DELAY);
    }

    /// Fails every waiting caller with `error`. The runs' uncommitted changes are kept for a retry.
    fn fail_waiters(&mut self, error: &Error) {
        let (starts, watch_requests) =
            self.with_state(|shared| (std::mem::take(&mut shared.starts), std::mem::take(&mut shared.watch_requests)));
        self.starts.drain(..).chain(starts).for_each(|(_, reply)| drop(reply.send(Err(error.clone()))));
        watch_requests.into_iter().for_each(|request| request.fail(error));
        self.watchers.fail_all(error);
    }

    fn run_cycle(&mut self, journal: &Journal) -> Result<(), Error> {
        let frees_capacity = self.over_capacity && self.changes.iter().any(|change| change.release.is_some());
        let sends_messages = self.changes.iter().any(|change| !change.commit.messages.is_empty());
        let (should_poll, now) = (Instant::now() >= self.next_poll || frees_capacity || sends_messages, self.now());
        let lost = if should_poll { self.membership.find_lost_workers(journal)? } else { Vec::new() };
        let must_write = !self.changes.is_empty()
            || !self.starts.is_empty()
            || !lost.is_empty()
            || self.membership.is_heartbeat_due();
        if must_write || (should_poll && !self.due_runs(journal, 1)?.is_empty()) {
            match self.commit(journal, &lost, should_poll) {
                Err(Error::Damaged(_)) if journal.heartbeat(self.membership.id)?.is_none() => self.rejoin(journal)?,
                committed => committed?,
            }
        }
        let after_commit = std::mem::take(&mut self.after_commit);
        self.with_state(|shared| shared.runs.mark_commit_stored(after_commit));
        if should_poll {
            self.read_mail(journal)?;
            // This visits every watcher, which is too much work for each poll.
            if self.last_sweep.elapsed() >= self.membership.heartbeat_interval() {
                self.watchers.drop_abandoned();
                self.last_sweep = Instant::now();
            }
            self.last_poll = Instant::now();
            self.next_poll = self.last_poll + self.poll_interval(journal, now)?;
        }
        self.load_claimed(journal)?;
        let mut shared = self.inner.state.lock();
        for request in std::mem::take(&mut shared.watch_requests) {
            self.watchers.add(request, |id| shared.runs.state_of(id));
        }
        let has_transitions = std::mem::take(&mut shared.has_transitions);
        drop(shared);
        if should_poll || has_transitions || self.watchers.needs_catch_up() {
            self.watchers.catch_up(&*journal.begin_read()?)?;
            self.with_state(|shared| shared.position = self.watchers.last_position);
        }
        Ok(())
    }

    /// The time until the next poll. The runs that were due by `polled_at` have been seen.
    fn poll_interval(&self, journal: &Journal, polled_at: Time) -> Result<Duration, Error> {
        if self.claimed.len() == MAX_CLAIM_BATCH {
            return Ok(Duration::ZERO);
        }
        let is_closing = self.with_state(|shared| shared.closing.is_some());
        if !self.settings.location.is_postgres() || self.over_capacity || is_closing || self.watchers.needs_catch_up() {
            return Ok(POLL_INTERVAL);
        }
        let interval = POSTGRES_POLL_INTERVAL.min(self.membership.heartbeat_interval());
        let until_wake = journal.next_wake(&self.settings.tasks, polled_at)?.map(|wake| wake.since(self.now()));
        Ok(Duration::from_secs_f64(interval.as_secs_f64().min(until_wake.unwrap_or(f64::MAX))).max(MIN_POLL_GAP))
    }

    fn free_capacity(&self) -> usize {
        self.with_state(|shared| match shared.closing {
            Some(_) => 0,
            None => self.settings.concurrency.saturating_sub(shared.runs.len() + self.claimed.len()),
        })
    }

    /// The longest-waiting due runs, up to the free capacity. If more are due, unloads idle runs to make room.
    fn due_runs(&mut self, journal: &Journal, max: usize) -> Result<Vec<DueRun>, Error> {
        let (now, free_capacity) = (self.now(), self.free_capacity());
        let limit = max.min(free_capacity);
        let mut due = journal.due_runs(self.membership.id, &self.settings.tasks, limit + 1, now)?;
        self.over_capacity = due.len() > free_capacity;
        if self.over_capacity {
            self.with_state(|shared| shared.runs.make_room(now));
        }
        due.truncate(limit);
        Ok(due)
    }

    fn commit(&mut self, journal: &Journal, lost: &[LostWorker], should_claim: bool) -> Result<(), Error> {
        if let ([change], [], [], false) = (&self.changes[..], &self.starts[..], lost, should_claim)
            && journal.can_commit_step(change)
            && let Some((number, mut head)) = self.heads.remove_entry(&change.number)
        {
            let result = journal.commit_step(self.membership.next_heartbeat(), change, &mut head);
            self.confirm_commit(journal, result)?;
            self.heads.insert(number, head);
            self.changes.clear();
            return Ok(());
        }
        let (tx, now) = (journal.begin_write()?, self.now());
        // Restore the cached heads only if the commit succeeds: after a rollback, they would be ahead of the store.
        let mut heads = std::mem::take(&mut self.heads);
        if !self.membership.check_in(&tx)? {
            drop(tx);
            return self.rejoin(journal);
        }
        lost.iter().try_for_each(|(id, beat, loss)| tx.remove_worker(*id, Some(*beat), *loss))?;
        for change in &self.changes {
            let mut head = heads.remove(&change.number).map_or_else(|| tx.head(change.number), Ok)?;
            tx.write(change, &mut head, now)?;
            heads.extend(change.release.is_none().then_some((change.number, head)));
            match change.release {
                Some(_) if change.code_cannot_continue => tx.decline(change.number, self.membership.id)?,
                Some(_) if change.has_ended => tx.clear_declines(change.number)?,
                _ => {}
            }
        }
        let claimed = if should_claim { self.due_runs(&tx, MAX_CLAIM_BATCH)? } else { Vec::new() };
        claimed.iter().try_for_each(|run| tx.claim(run.number, self.membership.id))?;
        // Do not claim new runs while older ones are waiting for capacity.
        let free_capacity = if self.over_capacity || self.starts.is_empty() {
            0
        } else {
            self.free_capacity().saturating_sub(claimed.len())
        };
        let (mut replies, mut created, mut has_other_workers) = (Vec::new(), Vec::new(), HashMap::new());
        for (start, _) in &self.starts {
            let task = &start.run_options.task;
            let runs_here = created.len() < free_capacity && self.settings.tasks.contains(task);
            replies.push(match tx.create(start, runs_here.then_some(self.membership.id), now)? {
                None => tx.get(&start.id)?.check_matches(start).map(|()| false),
                Some((number, mut run, head)) if runs_here => {
                    // Nobody has declined a new run, so the answer is the same for all new runs of a task.
                    run.set_other_workers(match has_other_workers.entry(task) {
                        Entry::Occupied(known) => *known.get(),
                        Entry::Vacant(new) => *new.insert(tx.has_untried_worker(number, self.membership.id)?),
                    });
                    heads.insert(number, head);
                    created.push((number, run));
                    Ok(true)
                }
                Some(_) => Ok(true),
            });
        }
        let position = self.confirm_commit(journal, tx.commit_and_get_position())?;
        self.heads = heads;
        for (id, ..) in lost.iter().filter(|(.., loss)| *loss == WorkerLoss::Died) {
            self.membership.remove_lock_file(*id);
        }
        self.claimed.extend(claimed);
        self.with_state(|shared| {
            match position {
                Some(position) => shared.position = position,
                None => shared.has_transitions = true,
            }
            for (number, run) in created {
                shared.runs.admit(number, run, WorkerLoss::None, Vec::new(), now);
            }
        });
        self.starts.drain(..).zip(replies).for_each(|((_, sender), reply)| drop(sender.send(reply)));
        let changes = std::mem::take(&mut self.changes);
        position.into_iter().for_each(|position| self.watchers.note_commit(&changes, position));
        changes.iter().flat_map(|change| change.commit.opened_items()).for_each(|item| self.warn_about(item));
        Ok(())
    }

    /// Finds out whether a commit that failed was stored all the same, as when the connection is lost after the
    /// server has it. Returns `None` if it was, and the commit's error if it was not.
    fn confirm_commit<T>(&mut self, journal: &Journal, result: Result<T, Error>) -> Result<Option<T>, Error> {
        let error = match result {
            Err(error @ Error::Store(_)) if self.settings.location.is_postgres() => error,
            known => return known.map(Some),
        };
        // These callers keep waiting, since their runs may exist.
        let starts = std::mem::take(&mut self.starts);
        let stored_beat = loop {
            // Taking the write lock waits until the server has ended the lost transaction.
            match journal.begin_write().and_then(|tx| tx.heartbeat(self.membership.id)) {
                Ok(stored_beat) => break stored_beat,
                Err(_)
                    if self.with_state(|shared| shared.closing.is_some_and(|deadline| deadline <= Instant::now())) =>
                {
                    self.has_interrupted_attempts = true;
                    break None;
                }
                Err(error) => self.wait_to_retry(&error),
            }
        };
        self.starts = starts;
        if stored_beat == Some(self.membership.beat) { Ok(None) } else { Err(error) }
    }

    fn warn_about(&mut self, item: &Item) {
        self.after_commit.extend(HostCommand::warning_for(item, &self.settings.location.flag()));
    }

    /// Joins again after another worker has declared this one lost. Everything uncommitted is discarded.
    fn rejoin(&mut self, journal: &Journal) -> Result<(), Error> {
        (self.changes, self.after_commit, self.claimed) = (Vec::new(), Vec::new(), Vec::new());
        self.heads.clear();
        // Another worker may have ended a run while it still seemed to be running here.
        self.watchers.recheck_all();
        self.with_state(|shared| {
            shared.runs.clear();
            if !self.settings.tasks.is_empty() {
                shared
                    .runs
                    .warn("this worker was frozen or cut off for so long that another has taken its runs".into());
            }
            shared.wake_requested = true;
        });
        self.membership.remove_lock_file(self.membership.id);
        self.membership = Membership::join(journal, &self.settings)?;
        Ok(())
    }

    fn read_mail(&self, journal: &Journal) -> Result<(), Error> {
        journal.read_mail(self.membership.id, |number, mail| {
            let now = self.now();
            self.with_state(|shared| {
                mail.into_iter().for_each(|(position, command)| shared.runs.deliver(number, position, command, now))
            });
        })
    }

    fn load_claimed(&mut self, journal: &Journal) -> Result<(), Error> {
        self.claimed.reverse();
        while let Some(DueRun { number, id, loss, .. }) = self.claimed.last().cloned() {
            match journal.load(number, &id).and_then(|run| Ok((run, journal.mail(number)?))) {
                Ok((mut run, mail)) => {
                    run.set_other_workers(journal.has_untried_worker(number, self.membership.id)?);
                    let row = journal.get(&id)?;
                    if row.is_marked_damaged() {
                        journal.clear_damaged_mark(&row, &run)?;
                    }
                    self.with_state(|shared| shared.runs.admit(number, run, loss, mail, self.now()));
                }
                // One damaged run must not stop the others.
                Err(Error::Damaged(cause)) => {
                    let tx = journal.begin_write()?;
                    // If another worker has taken the run, its journal only grew while it was being read.
                    let row = Some(tx.get(&id)?).filter(|row| row.owner == Some(self.membership.id));
                    let item = row.map_or(Ok(None), |row| tx.mark_damaged(&row, &cause, self.now()))?;
                    tx.commit()?;
                    if let Some(item) = item {
                        self.warn_about(&item);
                        self.watchers.fail_run(&id, &Error::Damaged(item.message));
                    }
                }
                Err(error) => return Err(error),
            }
            self.claimed.pop();
        }
        Ok(())
    }

    fn leave(&self, journal: &Journal) -> Result<(), Error> {
        let tx = journal.begin_write()?;
        tx.remove_worker(self.membership.id, None, WorkerLoss::Died)?;
        tx.commit()?;
        self.membership.remove_lock_file(self.membership.id);
        Ok(())
    }
}
