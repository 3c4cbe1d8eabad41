//! Mail: the commands that wait for a run's worker.

use tidegate_policy::Time;

use super::{Journal, Notice, values};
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
        self.execute("UPDATE runs SET wake = 0 WHERE number = ?1 AND owner IS NULL", values![run_number])?;
        self.0.notify(Notice::Work);
        let insert = "INSERT INTO mail (run, command) VALUES (?1, ?2) RETURNING position";
        self.one(insert, values![run_number, serde_json::to_string(command)?])
    }

    pub(super) fn post_if_active(&self, id: &str, command: &Command) -> Result<(), Error> {
        let active = self.find(id)?.filter(|row| !row.view.state.is_final());
        active.map_or(Ok(()), |row| self.post(row.number, command).map(drop))
    }

    /// The run's queued commands, each with its position.
    pub fn mail(&self, run_number: i64) -> Result<Vec<(i64, Command)>, Error> {
        let select = "SELECT position, command FROM mail WHERE run = ?1 ORDER BY position";
        let mail = self.all::<(i64, String)>(select, values![run_number])?;
        mail.iter().map(|(position, command)| Ok((*position, serde_json::from_str(command)?))).collect()
    }

    /// Passes `deliver` the run number and the mail of each of the worker's runs that has mail.
    pub fn read_mail(&self, worker: i64, mut deliver: impl FnMut(i64, Vec<(i64, Command)>)) -> Result<(), Error> {
        let select = "SELECT number FROM runs
            WHERE owner = ?1 AND EXISTS (SELECT 1 FROM mail) AND EXISTS (SELECT 1 FROM mail WHERE run = number)";
        for run_number in self.all(select, values![worker])? {
            deliver(run_number, self.mail(run_number)?);
        }
        Ok(())
    }

    pub fn has_mail(&self, id: &str) -> Result<bool, Error> {
        self.exists("SELECT 1 FROM runs JOIN mail ON run = number WHERE id = ?1 LIMIT 1", values![id])
    }

    pub fn is_queued(&self, position: i64) -> Result<bool, Error> {
        self.exists("SELECT 1 FROM mail WHERE position = ?1", values![position])
    }
}
