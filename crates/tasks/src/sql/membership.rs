//! Tracks which workers are alive.
//!
//! Each worker locks a file of its own. The operating system releases the lock when the process dies, so a crash shows
//! at once. A frozen worker keeps its lock, and loses its runs once it has missed its heartbeats for a whole lease.
//! So does a worker on another machine, whose lock file cannot be seen.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::driver::Location;
use super::journal::{Heartbeat, Journal};
use super::worker::Settings;
use crate::{Error, Name, WorkerLoss};

const HEARTBEATS_PER_LEASE: u32 = 6;

/// A worker's id, its last seen heartbeat, and how it was lost.
pub(super) type LostWorker = (i64, i64, WorkerLoss);

pub(super) struct Membership {
    pub id: i64,
    location: Location,
    _lock: Option<File>,
    lease: Duration,
    /// The heartbeat counter that this worker last tried to store.
    pub beat: i64,
    last_beat: Instant,
    last_check: Instant,
    /// Each other worker's heartbeat counter, and when it was last seen to change. No wall clock is involved.
    other_beats: HashMap<i64, (i64, Instant)>,
}

fn lock_file(location: &Location, id: i64) -> PathBuf {
    match location {
        Location::Sqlite(data_dir) => data_dir.join("workers").join(id.to_string()),
        Location::Postgres(_) => std::env::temp_dir().join(format!("tidegate-worker-{id}")),
    }
}

fn lock(location: &Location, id: i64) -> Result<Option<File>, Error> {
    let path = lock_file(location, id);
    let lock = || -> std::io::Result<File> {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let file = File::create(&path)?;
        file.try_lock()?;
        Ok(file)
    };
    match lock() {
        Ok(file) => Ok(Some(file)),
        // A container may have nowhere to write. The worker's death then shows when its lease ends.
        Err(_) if location.is_postgres() && !is_dead(location, id) => Ok(None),
        Err(error) => Err(Error::Store(format!("cannot lock {}: {error}", path.display()))),
    }
}

/// Whether the worker's lock has been released. A missing file proves nothing, since someone may have deleted it.
fn is_dead(location: &Location, id: i64) -> bool {
    File::open(lock_file(location, id)).is_ok_and(|file| file.try_lock_shared().is_ok())
}

/// The tasks of each live worker, by its id.
pub(super) fn live_workers(journal: &Journal, location: &Location) -> Result<HashMap<i64, HashSet<Name>>, Error> {
    journal.worker_tasks(|id| !is_dead(location, id))
}

/// Frees the runs of dead workers, so that a client's command (such as cancel) is applied now instead of being queued
/// for a dead owner. The dead workers' rows and lock files are left for a live worker to remove.
pub(super) fn free_dead_workers_runs(journal: &Journal, location: &Location) -> Result<(), Error> {
    let mut dead = journal.heartbeats()?.into_iter().map(|(id, _)| id).filter(|id| is_dead(location, *id));
    dead.try_for_each(|id| journal.free_runs(id, WorkerLoss::Died))
}

impl Membership {
    pub fn join(journal: &Journal, Settings { location, tasks, lease, .. }: &Settings) -> Result<Membership, Error> {
        // Commit the row only after taking the lock, or other workers would treat this one as dead.
        let tx = journal.begin_write()?;
        let id = tx.add_worker(tasks)?;
        tx.record_heartbeat(Heartbeat::new(id, 0, *lease))?;
        let _lock = lock(location, id)?;
        // This worker may have the code that a parked run has been waiting for.
        tasks.iter().try_for_each(|task| tx.wake_parked(task))?;
        tx.commit()?;
        let (location, lease, now) = (location.clone(), *lease, Instant::now());
        Ok(Membership {
            id,
            location,
            _lock,
            lease,
            beat: 0,
            last_beat: now,
            last_check: now,
            other_beats: HashMap::new(),
        })
    }

    pub fn heartbeat_interval(&self) -> Duration {
        self.lease / HEARTBEATS_PER_LEASE
    }

    pub fn is_heartbeat_due(&self) -> bool {
        self.last_beat.elapsed() >= self.heartbeat_interval()
    }

    /// Begins a commit. Returns `false` if this worker has been declared lost and must not write.
    ///
    /// On Postgres every commit sets the heartbeat counter, which shows whether a commit that got no answer was stored.
    /// To save a round trip, a lost worker is then usually found out by the failure of its transaction.
    pub fn check_in(&mut self, journal: &Journal) -> Result<bool, Error> {
        let (is_due, is_postgres) = (self.is_heartbeat_due(), self.location.is_postgres());
        if (is_due || !is_postgres) && journal.heartbeat(self.id)?.is_none() {
            return Ok(false);
        }
        if is_due || is_postgres {
            journal.record_heartbeat(self.next_heartbeat())?;
        }
        Ok(true)
    }

    /// Advances the heartbeat counter. The caller must store it.
    pub fn next_heartbeat(&mut self) -> Heartbeat {
        (self.beat, self.last_beat) = (self.beat + 1, Instant::now());
        Heartbeat::new(self.id, self.beat, self.lease)
    }

    /// The workers that are dead or frozen.
    pub fn find_lost_workers(&mut self, journal: &Journal) -> Result<Vec<LostWorker>, Error> {
        let (heartbeats, mut lost, now) = (journal.heartbeats()?, Vec::new(), Instant::now());
        let mut previous_beats = std::mem::take(&mut self.other_beats);
        // If the store could not be read for long, the other workers probably could not write to it either.
        if now - std::mem::replace(&mut self.last_check, now) > self.lease / 2 {
            previous_beats.clear();
        }
        for (id, beat) in heartbeats.into_iter().filter(|(id, _)| *id != self.id) {
            let since =
                previous_beats.remove(&id).filter(|(last_beat, _)| *last_beat == beat).map_or(now, |(_, since)| since);
            self.other_beats.insert(id, (beat, since));
            if is_dead(&self.location, id) {
                lost.push((id, beat, WorkerLoss::Died));
            } else if now - since >= self.lease {
                lost.push((id, beat, WorkerLoss::Froze));
            }
        }
        Ok(lost)
    }

    /// Deletes a worker's lock file. Call it only after the worker's removal is committed.
    pub fn remove_lock_file(&self, id: i64) {
        let _ = std::fs::remove_file(lock_file(&self.location, id));
    }
}
