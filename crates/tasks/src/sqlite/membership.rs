//! Tracks which workers are alive.
//!
//! Each worker locks a file of its own. The operating system releases the lock when the process dies, so a crash shows
//! at once. A frozen worker keeps its lock, and loses its runs once it has missed its heartbeats for a whole lease.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rusqlite::{Connection, TransactionBehavior, params};

use super::routing;
use super::worker::Settings;
use crate::{Error, Name, WorkerLoss};

const HEARTBEATS_PER_LEASE: u32 = 6;

pub(super) struct Membership {
    pub id: i64,
    data_dir: PathBuf,
    _lock: File,
    lease: Duration,
    last_beat: Instant,
    /// Each other worker's heartbeat counter, and when it was last seen to change. No wall clock is involved.
    others: HashMap<i64, (i64, Instant)>,
}

impl WorkerLoss {
    pub(super) fn from_code(code: u8) -> WorkerLoss {
        [WorkerLoss::None, WorkerLoss::Died, WorkerLoss::Froze][usize::from(code.min(2))]
    }
}

fn lock_file(data_dir: &Path, id: i64) -> PathBuf {
    data_dir.join("workers").join(id.to_string())
}

/// Whether the worker's lock has been released. A missing file proves nothing, since someone may have deleted it.
fn is_dead(data_dir: &Path, id: i64) -> bool {
    File::open(lock_file(data_dir, id)).is_ok_and(|file| file.try_lock_shared().is_ok())
}

/// The live workers, each with its tasks.
pub(super) fn live_workers(store: &Connection, data_dir: &Path) -> Result<HashMap<i64, HashSet<Name>>, Error> {
    let (mut select, mut live) = (store.prepare_cached("SELECT id, tasks FROM workers")?, HashMap::new());
    for worker in select.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))? {
        let (id, tasks): (i64, String) = worker?;
        if !is_dead(data_dir, id) {
            live.insert(id, serde_json::from_str(&tasks)?);
        }
    }
    Ok(live)
}

/// Removes a worker and frees its runs, unless its heartbeat has advanced past `beat`. A removed worker cannot commit.
pub(super) fn remove_worker(store: &Connection, id: i64, beat: Option<i64>, loss: WorkerLoss) -> Result<(), Error> {
    if store.execute("DELETE FROM workers WHERE id = ?1 AND beat = coalesce(?2, beat)", params![id, beat])? > 0 {
        free_runs(store, id, loss)?;
        routing::clear_all_declines(store)?;
    }
    Ok(())
}

fn free_runs(store: &Connection, id: i64, loss: WorkerLoss) -> Result<(), Error> {
    let free = "UPDATE runs SET owner = NULL, wake = 0, loss = max(loss, ?2) WHERE owner = ?1";
    store.execute(free, params![id, loss as u8])?;
    Ok(())
}

/// Frees the runs of dead workers, so that a client's command (such as cancel) is applied now instead of being queued
/// for a dead owner. The dead workers' rows and lock files are left for a live worker to remove.
pub(super) fn free_dead_workers_runs(store: &Connection, data_dir: &Path) -> Result<(), Error> {
    let mut select = store.prepare_cached("SELECT id FROM workers")?;
    let ids: Vec<i64> = select.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
    ids.into_iter().filter(|id| is_dead(data_dir, *id)).try_for_each(|id| free_runs(store, id, WorkerLoss::Died))
}

impl Membership {
    pub fn join(
        store: &mut Connection,
        Settings { data_dir, tasks, lease, .. }: &Settings,
    ) -> Result<Membership, Error> {
        let folder = data_dir.join("workers");
        // Commit the row only after taking the lock, or others would take this worker for dead.
        let tx = store.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let id = tx.prepare("INSERT INTO workers (tasks) VALUES (?1)")?.insert([serde_json::to_string(tasks)?])?;
        let lock = || -> std::io::Result<File> {
            std::fs::create_dir_all(&folder)?;
            let file = File::create(lock_file(data_dir, id))?;
            file.try_lock()?;
            Ok(file)
        };
        let _lock =
            lock().map_err(|error| Error::Store(format!("cannot lock a file in {}: {error}", folder.display())))?;
        tx.commit()?;
        Ok(Membership {
            id,
            data_dir: data_dir.clone(),
            _lock,
            lease: *lease,
            last_beat: Instant::now(),
            others: HashMap::new(),
        })
    }

    pub fn is_member(&self, store: &Connection) -> Result<bool, Error> {
        Ok(store.prepare_cached("SELECT 1 FROM workers WHERE id = ?1")?.exists([self.id])?)
    }

    pub fn is_heartbeat_due(&self) -> bool {
        self.last_beat.elapsed() >= self.lease / HEARTBEATS_PER_LEASE
    }

    pub fn beat(&mut self, store: &Connection) -> Result<(), Error> {
        store.prepare_cached("UPDATE workers SET beat = beat + 1 WHERE id = ?1")?.execute([self.id])?;
        self.last_beat = Instant::now();
        Ok(())
    }

    /// The workers that are dead or frozen, each with its last seen heartbeat.
    pub fn find_lost_workers(&mut self, store: &Connection) -> Result<Vec<(i64, i64, WorkerLoss)>, Error> {
        let (mut before, mut lost, now) = (std::mem::take(&mut self.others), Vec::new(), Instant::now());
        let mut select = store.prepare_cached("SELECT id, beat FROM workers WHERE id != ?1")?;
        for worker in select.query_map([self.id], |row| Ok((row.get(0)?, row.get(1)?)))? {
            let (id, beat): (i64, i64) = worker?;
            let since = before.remove(&id).filter(|seen| seen.0 == beat).map_or(now, |seen| seen.1);
            self.others.insert(id, (beat, since));
            if is_dead(&self.data_dir, id) {
                lost.push((id, beat, WorkerLoss::Died));
            } else if now - since >= self.lease {
                lost.push((id, beat, WorkerLoss::Froze));
            }
        }
        Ok(lost)
    }

    /// Deletes a worker's lock file. Call it only after the worker's removal is committed.
    pub fn remove_file(&self, id: i64) {
        let _ = std::fs::remove_file(lock_file(&self.data_dir, id));
    }
}
