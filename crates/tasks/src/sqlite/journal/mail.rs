//! Mail: the commands that wait for a run's worker.

use rusqlite::params;
use tidegate_policy::Time;

use super::Journal;
use crate::{Command, Error, Run};

/// Applies queued commands to a run. Returns the position of the last, or 0 if there is none.
pub fn deliver_mail(run: &mut Run, mail: Vec<(i64, Command)>, now: Time) -> i64 {
    let mut last_position = 0;
    for (position, command) in mail {
        run.deliver(command, now);
        last_position = position;
    }
    last_position
}

impl Journal<'_> {
    /// Queues a command for the run's current or next worker. Returns its position (its key in the `mail` table).
    pub fn post(&self, run_number: i64, command: &Command) -> Result<i64, Error> {
        self.execute_cached("UPDATE runs SET wake = 0 WHERE number = ?1 AND owner IS NULL", [run_number])?;
        let mut insert = self.0.prepare_cached("INSERT INTO mail (run, command) VALUES (?1, ?2)")?;
        Ok(insert.insert(params![run_number, serde_json::to_string(command)?])?)
    }

    pub(super) fn post_if_active(&self, id: &str, command: &Command) -> Result<(), Error> {
        let active = self.find(id)?.filter(|row| !row.view.state.is_final());
        active.map_or(Ok(()), |row| self.post(row.number, command).map(drop))
    }

    /// The run's queued commands, each with its position.
    pub fn mail(&self, run_number: i64) -> Result<Vec<(i64, Command)>, Error> {
        let mut select =
            self.0.prepare_cached("SELECT position, command FROM mail WHERE run = ?1 ORDER BY position")?;
        let read = |row: &rusqlite::Row| Ok((row.get(0)?, serde_json::from_str(&row.get::<_, String>(1)?)?));
        select.query_and_then([run_number], read)?.collect()
    }

    /// Passes `deliver` the run number and the mail of each of the worker's runs that has mail.
    pub fn read_mail(&self, worker: i64, mut deliver: impl FnMut(i64, Vec<(i64, Command)>)) -> Result<(), Error> {
        let mut select = self.0.prepare_cached(
            "SELECT number FROM runs WHERE owner = ?1 AND EXISTS (SELECT 1 FROM mail) AND EXISTS (SELECT 1 FROM mail WHERE run = number)",
        )?;
        for run_number in select.query_map([worker], |row| row.get(0))? {
            let run_number = run_number?;
            deliver(run_number, self.mail(run_number)?);
        }
        Ok(())
    }

    /// Returns `false` on a store error, which the next read will report.
    pub fn has_mail(&self, id: &str) -> bool {
        self.exists("SELECT 1 FROM runs JOIN mail ON run = number WHERE id = ?1", [id]).unwrap_or(false)
    }

    pub fn is_queued(&self, position: Option<i64>) -> Result<bool, Error> {
        self.exists("SELECT 1 FROM mail WHERE position = ?1", [position])
    }
}
