//! Workers, and their claims on runs.
//!
//! A worker whose code does not match a run's journal *declines* the run, which passes it to the workers that have not
//! tried it. The last worker to try parks the run.

use std::collections::{HashMap, HashSet};

use rusqlite::params;
use tidegate_policy::Time;

use super::Journal;
use crate::{Error, Name, WorkerLoss};

/// A run that needs a worker.
#[derive(Clone)]
pub struct DueRun {
    wake: Time,
    pub number: i64,
    pub id: Name,
    pub loss: WorkerLoss,
}

impl Journal<'_> {
    /// Returns the new worker's id.
    pub fn add_worker(&self, tasks: &[Name]) -> Result<i64, Error> {
        Ok(self.0.prepare("INSERT INTO workers (tasks) VALUES (?1)")?.insert([serde_json::to_string(tasks)?])?)
    }

    pub fn has_worker(&self, worker: i64) -> Result<bool, Error> {
        self.exists("SELECT 1 FROM workers WHERE id = ?1", [worker])
    }

    pub fn worker_ids(&self) -> Result<Vec<i64>, Error> {
        self.0.prepare_cached("SELECT id FROM workers")?.query_and_then([], |row| Ok(row.get(0)?))?.collect()
    }

    /// The tasks of each worker whose id satisfies `is_wanted`.
    pub fn worker_tasks(&self, is_wanted: impl Fn(i64) -> bool) -> Result<HashMap<i64, HashSet<Name>>, Error> {
        let (mut select, mut workers) = (self.0.prepare_cached("SELECT id, tasks FROM workers")?, HashMap::new());
        for worker in select.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))? {
            let (id, tasks): (i64, String) = worker?;
            if is_wanted(id) {
                workers.insert(id, serde_json::from_str(&tasks)?);
            }
        }
        Ok(workers)
    }

    pub fn record_heartbeat(&self, worker: i64) -> Result<(), Error> {
        self.execute_cached("UPDATE workers SET beat = beat + 1 WHERE id = ?1", [worker])
    }

    /// The id and the heartbeat counter of every worker but `worker`.
    pub fn other_heartbeats(&self, worker: i64) -> Result<Vec<(i64, i64)>, Error> {
        let mut select = self.0.prepare_cached("SELECT id, beat FROM workers WHERE id != ?1")?;
        select.query_and_then([worker], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    }

    /// Removes a worker and frees its runs, unless its heartbeat counter has changed from `beat`. A removed worker
    /// cannot commit.
    pub fn remove_worker(&self, worker: i64, beat: Option<i64>, loss: WorkerLoss) -> Result<(), Error> {
        if self.0.execute("DELETE FROM workers WHERE id = ?1 AND beat = coalesce(?2, beat)", params![worker, beat])? > 0
        {
            self.free_runs(worker, loss)?;
            // A run may have been waiting for the removed worker, as the only one that had not declined it.
            self.0.execute("DELETE FROM declined", [])?;
        }
        Ok(())
    }

    pub fn free_runs(&self, worker: i64, loss: WorkerLoss) -> Result<(), Error> {
        let free = "UPDATE runs SET owner = NULL, wake = 0, loss = max(loss, ?2) WHERE owner = ?1";
        self.0.execute(free, params![worker, loss as u8])?;
        Ok(())
    }

    pub fn wake_parked(&self, task: &Name) -> Result<(), Error> {
        let wake = "UPDATE runs SET wake = 0 WHERE owner IS NULL AND error IS NULL AND task = ?1
                    AND number IN (SELECT run FROM items WHERE step = '')";
        self.0.execute(wake, [task])?;
        Ok(())
    }

    /// The runs of `tasks` that are due and that `worker` has not declined, the longest-waiting first.
    pub fn due_runs(&self, worker: i64, tasks: &[Name], max_per_task: usize, now: Time) -> Result<Vec<DueRun>, Error> {
        let mut select = self.0.prepare_cached(
            "SELECT wake, number, id, loss FROM runs INDEXED BY runs_by_wake WHERE task = ?1 AND wake <= ?2
             AND NOT EXISTS (SELECT 1 FROM declined WHERE run = number AND worker = ?3) ORDER BY wake",
        )?;
        let read = |row: &rusqlite::Row| {
            let loss = match row.get::<_, u8>(3)? {
                0 => WorkerLoss::None,
                1 => WorkerLoss::Died,
                _ => WorkerLoss::Froze,
            };
            Ok(DueRun { wake: Time(row.get(0)?), number: row.get(1)?, id: row.get(2)?, loss })
        };
        let mut due = Vec::new();
        for task in tasks {
            for run in select.query_map(params![task, now.0, worker], read)?.take(max_per_task) {
                due.push(run?);
            }
        }
        due.sort_by_key(|run| run.wake);
        Ok(due)
    }

    pub fn claim(&self, run: i64, worker: i64) -> Result<(), Error> {
        self.execute_cached("UPDATE runs SET owner = ?2, wake = NULL WHERE number = ?1", [run, worker])
    }

    /// Whether a worker other than `worker` has the run's task, and has not declined the run.
    pub fn has_untried_worker(&self, run: i64, worker: i64) -> Result<bool, Error> {
        let select = "SELECT 1 FROM workers, json_each(workers.tasks) AS served
            WHERE workers.id != ?2 AND served.value = (SELECT task FROM runs WHERE number = ?1)
            AND NOT EXISTS (SELECT 1 FROM declined WHERE run = ?1 AND worker = workers.id)";
        self.exists(select, [run, worker])
    }

    /// Offers the other workers a run that `worker` has just released because its code does not match.
    pub fn decline(&self, run: i64, worker: i64) -> Result<(), Error> {
        if !self.has_untried_worker(run, worker)? {
            // Every worker has declined. Let any of them claim the run when a timer or a command is due.
            return self.clear_declines(run);
        }
        self.execute_cached("INSERT OR IGNORE INTO declined VALUES (?1, ?2)", [run, worker])?;
        self.execute_cached("UPDATE runs SET wake = 0 WHERE number = ?1", [run])
    }

    pub fn clear_declines(&self, run: i64) -> Result<(), Error> {
        self.execute_cached("DELETE FROM declined WHERE run = ?1", [run])
    }
}
