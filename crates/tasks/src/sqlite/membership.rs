//! Tracks which workers are alive.
//!
//! Each worker locks a file of its own. The operating system releases the lock when the process dies, so a crash shows
//! at once. A frozen worker keeps its lock, and loses its runs once it has missed its heartbeats for a whole lease.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::journal::Journal;
use super::worker::Settings;
use crate::{Error, Name, WorkerLoss};

const HEARTBEATS_PER_LEASE: u32 = 6;

/// A worker's id, its last seen heartbeat, and how it was lost.
pub(super) type LostWorker = (i64, i64, WorkerLoss);

pub(super) struct Membership {
    pub id: i64,
    data_dir: PathBuf,
    _lock: File,
    lease: Duration,
    last_beat: Instant,
    /// Each other worker's heartbeat counter, and when it was last seen to change. No wall clock is involved.
    other_beats: HashMap<i64, (i64, Instant)>,
}

fn lock_file(data_dir: &Path, id: i64) -> PathBuf {
    data_dir.join("workers").join(id.to_string())
}

/// Whether the worker's lock has been released. A missing file proves nothing, since someone may have deleted it.
fn is_dead(data_dir: &Path, id: i64) -> bool {
    File::open(lock_file(data_dir, id)).is_ok_and(|file| file.try_lock_shared().is_ok())
}

/// The tasks of each live worker, by its id.
pub(super) fn live_workers(journal: &Journal, data_dir: &Path) -> Result<HashMap<i64, HashSet<Name>>, Error> {
    journal.worker_tasks(|id| !is_dead(data_dir, id))
}

/// Frees the runs of dead workers, so that a client's command (such as cancel) is applied now instead of being queued
/// for a dead owner. The dead workers' rows and lock files are left for a live worker to remove.
pub(super) fn free_dead_workers_runs(journal: &Journal, data_dir: &Path) -> Result<(), Error> {
    let mut dead = journal.worker_ids()?.into_iter().filter(|id| is_dead(data_dir, *id));
    dead.try_for_each(|id| journal.free_runs(id, WorkerLoss::Died))
}

impl Membership {
    pub fn join(journal: &Journal, Settings { data_dir, tasks, lease, .. }: &Settings) -> Result<Membership, Error> {
        let folder = data_dir.join("workers");
        // Commit the row only after taking the lock, or other workers would treat this one as dead.
        let tx = journal.begin_write()?;
        let id = tx.add_worker(tasks)?;
        let lock = || -> std::io::Result<File> {
            std::fs::create_dir_all(&folder)?;
            let file = File::create(lock_file(data_dir, id))?;
            file.try_lock()?;
            Ok(file)
        };
        let _lock =
            lock().map_err(|error| Error::Store(format!("cannot lock a file in {}: {error}", folder.display())))?;
        tx.commit()?;
        let (data_dir, lease) = (data_dir.clone(), *lease);
        Ok(Membership { id, data_dir, _lock, lease, last_beat: Instant::now(), other_beats: HashMap::new() })
    }

    pub fn is_heartbeat_due(&self) -> bool {
        self.last_beat.elapsed() >= self.lease / HEARTBEATS_PER_LEASE
    }

    pub fn beat(&mut self, journal: &Journal) -> Result<(), Error> {
        journal.record_heartbeat(self.id)?;
        self.last_beat = Instant::now();
        Ok(())
    }

    /// The workers that are dead or frozen.
    pub fn find_lost_workers(&mut self, journal: &Journal) -> Result<Vec<LostWorker>, Error> {
        let (mut previous_beats, mut lost, now) = (std::mem::take(&mut self.other_beats), Vec::new(), Instant::now());
        for (id, beat) in journal.other_heartbeats(self.id)? {
            let since =
                previous_beats.remove(&id).filter(|(last_beat, _)| *last_beat == beat).map_or(now, |(_, since)| since);
            self.other_beats.insert(id, (beat, since));
            if is_dead(&self.data_dir, id) {
                lost.push((id, beat, WorkerLoss::Died));
            } else if now - since >= self.lease {
                lost.push((id, beat, WorkerLoss::Froze));
            }
        }
        Ok(lost)
    }

    /// Deletes a worker's lock file. Call it only after the worker's removal is committed.
    pub fn remove_lock_file(&self, id: i64) {
        let _ = std::fs::remove_file(lock_file(&self.data_dir, id));
    }
}
