//! Workers, and their claims on runs.
//!
//! A worker whose code does not match a run's journal *declines* the run, which passes it to the workers that have not
//! tried it. The last worker to try parks the run.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tidegate_policy::Time;

use super::{Journal, Notice, values};
use crate::{Error, Name, WorkerLoss};

/// A run that needs a worker.
#[derive(Clone)]
pub struct DueRun {
    wake: Time,
    pub number: i64,
    pub id: Name,
    pub loss: WorkerLoss,
}

/// A new value for a worker's heartbeat counter, which renews its lease.
pub struct Heartbeat {
    pub(super) worker: i64,
    pub(super) beat: i64,
    pub(super) lease_secs: u64,
}

impl Heartbeat {
    pub fn new(worker: i64, beat: i64, lease: Duration) -> Heartbeat {
        Heartbeat { worker, beat, lease_secs: lease.as_secs().min(u32::MAX.into()) }
    }
}

impl Journal<'_> {
    /// Returns the new worker's id.
    pub fn add_worker(&self, tasks: &[Name]) -> Result<i64, Error> {
        self.one("INSERT INTO workers (tasks) VALUES (?1) RETURNING id", values![serde_json::to_string(tasks)?])
    }

    /// The worker's heartbeat counter, or `None` if the worker has been removed.
    pub fn heartbeat(&self, worker: i64) -> Result<Option<i64>, Error> {
        self.first("SELECT beat FROM workers WHERE id = ?1", values![worker])
    }

    /// Sets the worker's heartbeat counter. If the worker has been removed, the transaction fails as damaged.
    pub fn record_heartbeat(&self, Heartbeat { worker, beat, lease_secs }: Heartbeat) -> Result<(), Error> {
        if !self.0.is_postgres() {
            return self
                .0
                .execute_expecting_change("UPDATE workers SET beat = ?2 WHERE id = ?1", values![worker, beat]);
        }
        let update = "UPDATE workers SET beat = ?2, expires = now() + ?3 * interval '1 second' WHERE id = ?1";
        self.0.execute_expecting_change(update, values![worker, beat, lease_secs])
    }

    /// The id and the heartbeat counter of every worker.
    pub fn heartbeats(&self) -> Result<Vec<(i64, i64)>, Error> {
        self.all("SELECT id, beat FROM workers", &[])
    }

    /// The tasks of each worker whose id satisfies `is_wanted`. On Postgres, a worker whose lease has ended is left
    /// out, since no other worker may be running to remove it.
    pub fn worker_tasks(&self, is_wanted: impl Fn(i64) -> bool) -> Result<HashMap<i64, HashSet<Name>>, Error> {
        let condition = if self.0.is_postgres() { "WHERE expires > now()" } else { "" };
        let workers = self.all::<(i64, String)>(&format!("SELECT id, tasks FROM workers {condition}"), &[])?;
        let wanted = workers.iter().filter(|(id, _)| is_wanted(*id));
        wanted.map(|(id, tasks)| Ok((*id, serde_json::from_str(tasks)?))).collect()
    }

    /// Removes a worker and frees its runs, unless its heartbeat counter has changed from `beat`. A removed worker
    /// cannot commit.
    pub fn remove_worker(&self, worker: i64, beat: Option<i64>, loss: WorkerLoss) -> Result<(), Error> {
        let remove = "DELETE FROM workers WHERE id = ?1 AND beat = coalesce(?2, beat) RETURNING 1";
        if self.exists(remove, values![worker, beat])? {
            self.free_runs(worker, loss)?;
            // A run may have been waiting for the removed worker, as the only one that had not declined it.
            self.execute("DELETE FROM declined", &[])?;
        }
        Ok(())
    }

    pub fn free_runs(&self, worker: i64, loss: WorkerLoss) -> Result<(), Error> {
        let free = "UPDATE runs SET owner = NULL, wake = 0, loss = CASE WHEN loss > ?2 THEN loss ELSE ?2 END
                    WHERE owner = ?1";
        self.0.notify(Notice::Work);
        self.execute(free, values![worker, loss as i64])
    }

    pub fn wake_parked(&self, task: &Name) -> Result<(), Error> {
        let wake = "UPDATE runs SET wake = 0 WHERE owner IS NULL AND error IS NULL AND task = ?1
                    AND number IN (SELECT run FROM items WHERE step = '')";
        self.execute(wake, values![task])
    }

    /// The runs of `tasks` that are due and that `worker` has not declined, the longest-waiting first.
    pub fn due_runs(&self, worker: i64, tasks: &[Name], max_per_task: usize, now: Time) -> Result<Vec<DueRun>, Error> {
        // Without the `+ 0`, SQLite would compile the statement again for each limit.
        let select = format!(
            "SELECT wake, number, id, loss FROM runs {} WHERE task = ?1 AND wake <= ?2
             AND NOT EXISTS (SELECT 1 FROM declined WHERE run = number AND worker = ?3) ORDER BY wake LIMIT ?4 + 0",
            self.hint("INDEXED BY runs_by_wake")
        );
        let mut due = Vec::new();
        for task in tasks {
            for (wake, number, id, loss) in self.all(&select, values![task, now, worker, max_per_task as u64])? {
                let loss = match loss {
                    0_i64 => WorkerLoss::None,
                    1 => WorkerLoss::Died,
                    _ => WorkerLoss::Froze,
                };
                due.push(DueRun { wake, number, id, loss });
            }
        }
        due.sort_by_key(|run| run.wake);
        Ok(due)
    }

    /// The first time after `now` at which a run of `tasks` needs a worker.
    pub fn next_wake(&self, tasks: &[Name], now: Time) -> Result<Option<Time>, Error> {
        let select = format!(
            "SELECT min((SELECT min(wake) FROM runs WHERE task = served.value AND wake > ?2)) FROM {} AS served",
            self.strings_in("?1")
        );
        self.one(&select, values![serde_json::to_string(tasks)?, now])
    }

    pub fn claim(&self, run: i64, worker: i64) -> Result<(), Error> {
        self.execute("UPDATE runs SET owner = ?2, wake = NULL WHERE number = ?1", values![run, worker])
    }

    /// Whether a worker other than `worker` has the run's task, and has not declined the run.
    pub fn has_untried_worker(&self, run: i64, worker: i64) -> Result<bool, Error> {
        let select = format!(
            "SELECT 1 FROM workers WHERE id != ?2 AND (SELECT task FROM runs WHERE number = ?1) IN {}
             AND NOT EXISTS (SELECT 1 FROM declined WHERE run = ?1 AND worker = workers.id) LIMIT 1",
            self.strings_in("workers.tasks")
        );
        self.exists(&select, values![run, worker])
    }

    /// Offers the other workers a run that `worker` has just released because its code does not match.
    pub fn decline(&self, run: i64, worker: i64) -> Result<(), Error> {
        if !self.has_untried_worker(run, worker)? {
            // Every worker has declined. Let any of them claim the run when a timer or a command is due.
            return self.clear_declines(run);
        }
        self.execute("INSERT INTO declined VALUES (?1, ?2) ON CONFLICT DO NOTHING", values![run, worker])?;
        self.execute("UPDATE runs SET wake = 0 WHERE number = ?1", values![run])
    }

    pub fn clear_declines(&self, run: i64) -> Result<(), Error> {
        self.execute("DELETE FROM declined WHERE run = ?1", values![run])
    }
}
