//! Stored schedules.

use tidegate_policy::Time;

use super::{SqlClient, values};
use crate::{Error, Name, Schedule};

impl SqlClient {
    /// All schedules, or the one with this name, each with the time for which it last started a run.
    pub(crate) fn schedules(&self, name: Option<&Name>) -> Result<Vec<(Schedule, Option<Time>)>, Error> {
        let select = "SELECT definition, fired FROM schedules WHERE ?1 IS NULL OR name = ?1";
        let rows = self.store.with_journal(|journal| journal.all::<(String, _)>(select, values![name]))?;
        rows.into_iter().map(|(definition, fired)| Ok((serde_json::from_str(&definition)?, fired))).collect()
    }

    pub(crate) fn put_schedule(&self, schedule: &Schedule) -> Result<(), Error> {
        let upsert = "INSERT INTO schedules VALUES (?1, ?2, NULL) ON CONFLICT (name) DO UPDATE SET definition = ?2";
        self.store.write(|journal| journal.execute(upsert, values![&schedule.name, serde_json::to_string(schedule)?]))
    }

    pub(crate) fn delete_schedule(&self, name: &Name) -> Result<bool, Error> {
        self.store.write(|journal| journal.exists("DELETE FROM schedules WHERE name = ?1 RETURNING 1", values![name]))
    }

    pub(crate) fn mark_fired(&self, name: &Name, time: Time) -> Result<(), Error> {
        let update = "UPDATE schedules SET fired = ?2 WHERE name = ?1 AND coalesce(fired, 0) < ?2";
        self.store.write(|journal| journal.execute(update, values![name, time]))
    }
}
