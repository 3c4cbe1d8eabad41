//! The thread that commits for all of a worker's runs at once, and takes up those that are due.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use rusqlite::{Connection, TransactionBehavior, params};
use tidegate_policy::Time;

use super::journal::{self, Change};
use super::membership::{self, Membership};
use super::schema::Store;
use super::watchers::{Reply, Watchers, last_position};
use super::worker::{CLOSED, Settings, Shared, WorkerShared};
use super::{damaged, routing};
use crate::host::UNWINDING;
use crate::{Error, HostCommand, Item, Name, Run, SpinWait, Start, WorkerLoss};

/// How often the store is looked at for what other processes have done.
const POLL: Duration = Duration::from_millis(50);
/// How long a step's result waits for the next step's intent.
const COMPANY: Duration = Duration::from_millis(2);
/// Results stay in memory and are offered to a store that fails for this long. Then the worker stops.
const PATIENCE: Duration = Duration::from_secs(60);
const BETWEEN_TRIES: Duration = Duration::from_millis(250);
const MOST_CLAIMED_AT_ONCE: usize = 200;

pub(super) struct Committer {
    store: Store,
    round: CommitState,
}

/// What is on its way into or out of the store. It stays here until that has worked.
struct CommitState {
    settings: Settings,
    link: Arc<WorkerShared>,
    membership: Membership,
    watchers: Watchers,
    changes: Vec<Change>,
    gated: Vec<HostCommand>,
    starts: Vec<(Start, Reply<bool>)>,
    claimed: Vec<(i64, Name, WorkerLoss)>,
    next_poll: Instant,
    /// Runs were due that there was no room for.
    crowded: bool,
    interrupted: bool,
    pace: SpinWait,
}

impl Committer {
    pub fn open(settings: Settings, link: Arc<WorkerShared>) -> Result<Committer, Error> {
        let (store, mut watchers) = (Store::open(&settings.data_dir)?, Watchers::default());
        let membership = store.with(|store| {
            // This worker may have the code that a parked run has been waiting for.
            let wake = "UPDATE runs SET wake = 0 WHERE owner IS NULL AND error IS NULL AND task = ?1
                        AND number IN (SELECT run FROM items WHERE step = '')";
            settings.tasks.iter().try_for_each(|task| store.execute(wake, [task]).map(drop))?;
            watchers.position = last_position(store)?;
            Membership::join(store, &settings)
        })?;
        link.shared.lock().position = watchers.position;
        let (changes, gated, starts, claimed, next_poll) = (vec![], vec![], vec![], vec![], Instant::now());
        let round = CommitState {
            settings,
            link,
            membership,
            watchers,
            changes,
            gated,
            starts,
            claimed,
            next_poll,
            crowded: false,
            interrupted: false,
            pace: SpinWait::default(),
        };
        Ok(Committer { store, round })
    }

    pub fn run(mut self) {
        let mut failing_since = None;
        let ending = loop {
            let is_over = self.round.gather(failing_since.is_some());
            match self.store.with(|store| self.round.go(store)) {
                Ok(()) if is_over && self.round.is_empty() => break self.store.with(|store| self.round.leave(store)),
                Ok(()) => failing_since = None,
                Err(error) => {
                    let is_first = failing_since.is_none();
                    let is_spent = failing_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE;
                    if is_spent || self.round.interrupted || is_over || !matches!(error, Error::Store(_)) {
                        break Err(error);
                    }
                    self.round.report(&error, is_first);
                    std::thread::sleep(BETWEEN_TRIES);
                }
            }
        };
        let link = self.round.link.clone();
        link.shared.lock().stopped = Some(ending.clone().err().unwrap_or(CLOSED));
        self.round.report(ending.as_ref().err().unwrap_or(&CLOSED), ending.is_err());
        // While an attempt may still be running, this worker must not look dead.
        if link.shared.lock().runs.jobs().is_empty() {
            drop(self)
        } else {
            std::mem::forget(self.round.membership)
        }
        let mut shared = link.shared.lock();
        shared.runs.clear();
        link.ended.send_replace(Some(ending));
        shared.host.take().into_iter().for_each(Waker::wake);
    }
}

impl CommitState {
    fn now(&self) -> Time {
        (self.settings.clock)()
    }

    fn share<T>(&self, change: impl FnOnce(&mut Shared) -> T) -> T {
        let mut shared = self.link.shared.lock();
        let value = change(&mut shared);
        if shared.closing.is_some() {
            shared.runs.wind_down(self.now());
        }
        let has_orders = !shared.runs.ready.is_empty();
        let host = shared.host.take_if(|_| has_orders);
        drop(shared);
        host.into_iter().for_each(Waker::wake);
        value
    }

    fn is_empty(&self) -> bool {
        self.claimed.is_empty() && self.share(|shared| shared.runs.len() == 0)
    }

    /// Waits until there is something to do, and takes it. Says whether the worker has nothing left but to leave.
    fn gather(&mut self, at_once: bool) -> bool {
        let link = self.link.clone();
        self.pace.begin_wait();
        let (mut shared, mut dirty_since) = (link.shared.lock(), None);
        while !(at_once || shared.runs.urgent || std::mem::take(&mut shared.nudged))
            && shared.starts.is_empty()
            && shared.wishes.is_empty()
        {
            let (now, wall) = (Instant::now(), self.now());
            let timer = shared.runs.next_timer().map(|due| now + Duration::from_secs_f64(due.since(wall).min(1.0)));
            let flush = shared.runs.is_dirty().then(|| *dirty_since.get_or_insert(now) + COMPANY);
            let due = timer.into_iter().chain(flush).fold(self.next_poll, Instant::min);
            if due <= now {
                break;
            }
            match self.pace.stays_awake() {
                true => MutexGuard::unlocked(&mut shared, std::thread::yield_now),
                false => _ = link.work.wait_until(&mut shared, due),
            }
        }
        self.pace.end_wait();
        let now = self.now();
        shared.runs.tick(now);
        if let Some(late) = shared.closing.and_then(|deadline| Instant::now().checked_duration_since(deadline)) {
            if !std::mem::replace(&mut self.interrupted, true) {
                shared.runs.interrupt_all();
            } else if late > UNWINDING {
                shared.runs.write_off_all(now);
            }
        }
        let (changes, gated) = shared.runs.take();
        self.changes.extend(changes);
        self.gated.extend(gated);
        self.starts.append(&mut shared.starts);
        shared.closing.is_some() && shared.runs.len() == 0
    }

    /// Tells all who wait. What the runs have decided is kept for another try.
    fn report(&mut self, error: &Error, warns: bool) {
        let (starts, wishes) = self.share(|shared| {
            shared.runs.ready.extend(
                warns.then(|| HostCommand::Warn(format!("no step can start, because the store fails: {error}"))),
            );
            (std::mem::take(&mut shared.starts), std::mem::take(&mut shared.wishes))
        });
        self.starts.drain(..).chain(starts).for_each(|(_, reply)| drop(reply.send(Err(error.clone()))));
        wishes.into_iter().for_each(|wish| wish.fail(error));
        self.watchers.fail_all(error);
    }

    fn go(&mut self, store: &mut Connection) -> Result<(), Error> {
        let frees_room = self.crowded && self.changes.iter().any(|change| change.release.is_some());
        let looks = Instant::now() >= self.next_poll || frees_room || self.changes.iter().any(Change::sends_letters);
        let lost = if looks { self.membership.look_around(store)? } else { Vec::new() };
        let must_write =
            !self.changes.is_empty() || !self.starts.is_empty() || !lost.is_empty() || self.membership.is_due_to_beat();
        if must_write || (looks && !self.due(store, 1)?.is_empty()) {
            self.commit(store, &lost, looks)?;
        }
        let gated = std::mem::take(&mut self.gated);
        let wishes = self.share(|shared| {
            shared.runs.release(gated);
            std::mem::take(&mut shared.wishes)
        });
        wishes.into_iter().for_each(|wish| self.watchers.add(store, wish));
        if looks {
            self.next_poll =
                Instant::now() + if self.claimed.len() == MOST_CLAIMED_AT_ONCE { Duration::ZERO } else { POLL };
            self.read_mail(store)?;
        }
        self.load_claimed(store)?;
        self.watchers.catch_up(store)?;
        self.share(|shared| shared.position = self.watchers.position);
        Ok(())
    }

    fn room(&self) -> usize {
        self.share(|shared| match shared.closing {
            Some(_) => 0,
            None => self.settings.concurrency.saturating_sub(shared.runs.len() + self.claimed.len()),
        })
    }

    /// The runs that have waited longest for a worker, as far as there is room. Idle ones make way for the rest.
    fn due(&mut self, store: &Connection, most: usize) -> Result<Vec<(i64, Name, WorkerLoss)>, Error> {
        let (now, room, mut due) = (self.now(), self.room(), Vec::new());
        let mut select = store.prepare_cached(
            "SELECT wake, number, id, loss FROM runs INDEXED BY runs_by_wake WHERE task = ?1 AND wake <= ?2
             AND NOT EXISTS (SELECT 1 FROM declined WHERE run = number AND worker = ?3) ORDER BY wake",
        )?;
        for task in &self.settings.tasks {
            let read = |row: &rusqlite::Row| {
                Ok((Time(row.get(0)?), (row.get(1)?, row.get(2)?, WorkerLoss::of_code(row.get(3)?))))
            };
            for run in select.query_map(params![task, now.0, self.membership.id], read)?.take(most.min(room) + 1) {
                due.push(run?);
            }
        }
        self.crowded = due.len() > room;
        if self.crowded {
            self.share(|shared| shared.runs.make_room(now));
        }
        due.sort_by_key(|(wake, _)| *wake);
        Ok(due.into_iter().take(most.min(room)).map(|(_, run)| run).collect())
    }

    fn commit(&mut self, store: &mut Connection, lost: &[(i64, i64, WorkerLoss)], claims: bool) -> Result<(), Error> {
        let (writing, now) = (store.transaction_with_behavior(TransactionBehavior::Immediate)?, self.now());
        if !self.membership.is_member(&writing)? {
            drop(writing);
            return self.rejoin(store);
        }
        if self.membership.is_due_to_beat() {
            self.membership.beat(&writing)?;
            self.watchers.sweep();
        }
        lost.iter().try_for_each(|(id, beat, loss)| membership::dismiss(&writing, *id, Some(*beat), *loss))?;
        for change in &self.changes {
            journal::write(&writing, change, now)?;
            match change.release {
                Some(_) if change.disagrees => routing::decline(&writing, change.number, self.membership.id)?,
                Some(_) if change.has_ended => routing::forget(&writing, change.number)?,
                _ => {}
            }
        }
        let claimed = if claims { self.due(&writing, MOST_CLAIMED_AT_ONCE)? } else { Vec::new() };
        for (number, ..) in &claimed {
            let claim = "UPDATE runs SET owner = ?2, wake = NULL WHERE number = ?1";
            writing.prepare_cached(claim)?.execute([*number, self.membership.id])?;
        }
        // New runs do not overtake those that wait for room.
        let room = if self.crowded || self.starts.is_empty() { 0 } else { self.room().saturating_sub(claimed.len()) };
        let (mut answers, mut created) = (Vec::new(), Vec::new());
        for (start, _) in &self.starts {
            let is_mine = created.len() < room && self.settings.tasks.contains(&start.origin.task);
            answers.push(match journal::find(&writing, &start.id)? {
                Some(row) => row.check_is(start).map(|()| false),
                None => {
                    let (number, run) = journal::create(&writing, start, is_mine.then_some(self.membership.id), now)?;
                    if is_mine {
                        created.push((number, self.with_peers(&writing, number, run)?));
                    }
                    Ok(true)
                }
            });
        }
        writing.commit()?;
        lost.iter()
            .filter(|(.., loss)| *loss == WorkerLoss::Died)
            .for_each(|(id, ..)| self.membership.remove_file(*id));
        self.claimed.extend(claimed);
        self.share(|shared| {
            created
                .into_iter()
                .for_each(|(number, run)| shared.runs.admit(number, run, WorkerLoss::None, Vec::new(), now))
        });
        self.starts.drain(..).zip(answers).for_each(|((_, reply), answer)| drop(reply.send(answer)));
        let changes = std::mem::take(&mut self.changes);
        changes.iter().flat_map(Change::opened_items).for_each(|item| self.warn_of(item));
        Ok(())
    }

    fn with_peers(&self, store: &Connection, number: i64, mut run: Run) -> Result<Run, Error> {
        run.set_other_workers(routing::has_untried_worker(store, number, self.membership.id)?);
        Ok(run)
    }

    fn warn_of(&mut self, item: &Item) {
        self.gated.extend(HostCommand::about(item, &format!("--data-dir {}", self.settings.data_dir.display())));
    }

    /// This worker was taken for lost, so whatever it has not stored is void.
    fn rejoin(&mut self, store: &mut Connection) -> Result<(), Error> {
        (self.changes, self.gated, self.claimed) = (Vec::new(), Vec::new(), Vec::new());
        self.share(|shared| {
            shared.runs.clear();
            shared
                .runs
                .ready
                .push(HostCommand::Warn("this worker stood still for so long that another has taken its runs".into()));
            shared.nudged = true;
        });
        self.membership.remove_file(self.membership.id);
        self.membership = Membership::join(store, &self.settings)?;
        Ok(())
    }

    fn read_mail(&self, store: &Connection) -> Result<(), Error> {
        let mut select = store.prepare_cached(
            "SELECT number FROM runs WHERE owner = ?1 AND EXISTS (SELECT 1 FROM mail) AND EXISTS (SELECT 1 FROM mail WHERE run = number)",
        )?;
        for number in select.query_map([self.membership.id], |row| row.get(0))? {
            let (number, now) = (number?, self.now());
            let mail = journal::mail(store, number)?;
            self.share(|shared| {
                mail.into_iter().for_each(|(position, command)| shared.runs.deliver(number, position, command, now))
            });
        }
        Ok(())
    }

    fn load_claimed(&mut self, store: &mut Connection) -> Result<(), Error> {
        self.claimed.reverse();
        while let Some((number, id, loss)) = self.claimed.last().cloned() {
            match journal::load(store, number, &id).and_then(|run| Ok((run, journal::mail(store, number)?))) {
                Ok((run, mail)) => {
                    let (row, run) = (journal::get(store, &id)?, self.with_peers(store, number, run)?);
                    if row.is_set_aside() {
                        damaged::restore(store, &row, &run)?;
                    }
                    self.share(|shared| shared.runs.admit(number, run, loss, mail, self.now()));
                }
                // The other runs go on.
                Err(Error::Damaged(cause)) => {
                    let writing = store.transaction_with_behavior(TransactionBehavior::Immediate)?;
                    let item = damaged::set_aside(&writing, &journal::get(&writing, &id)?, &cause, self.now())?;
                    writing.commit()?;
                    if let Some(item) = item {
                        self.warn_of(&item);
                        self.watchers.fail_run(&id, &Error::Damaged(item.message));
                    }
                }
                Err(error) => return Err(error),
            }
            self.claimed.pop();
        }
        Ok(())
    }

    fn leave(&self, store: &mut Connection) -> Result<(), Error> {
        let leaving = store.transaction_with_behavior(TransactionBehavior::Immediate)?;
        membership::dismiss(&leaving, self.membership.id, None, WorkerLoss::Died)?;
        leaving.commit()?;
        self.membership.remove_file(self.membership.id);
        Ok(())
    }
}
