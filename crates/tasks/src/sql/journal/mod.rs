//! The queries for durable tasks. The rest of the `sql` module reads and writes through [`Journal`].

mod damaged;
mod entries;
mod items;
mod mail;
mod outbox;
mod progress;
mod runs;
mod schedules;
mod step;
mod workers;

use std::ops::Deref;

pub(super) use mail::deliver_mail;
pub use outbox::PendingNotification;
pub(super) use runs::{Change, Row};
pub(super) use workers::{DueRun, Heartbeat};

// `outbox` and `schedules` add methods to the client.
use super::SqlClient;
use super::driver::{Access, Cells, Connection, Driver, FromRow, Notice, Value, values};
use crate::Error;

/// A connection to the whole tasks database. It holds the workers and every run's journal entries, queued commands
/// (mail) and inbox items.
///
/// A method that executes several statements is atomic only if it is called on a [`Transaction`].
pub(super) struct Journal<'a>(&'a dyn Connection);

/// A [`Journal`] whose reads see one snapshot, and whose writes are rolled back unless they are committed.
pub(super) struct Transaction<'a>(&'a Journal<'a>);

impl Driver {
    pub fn with_journal<T>(&self, work: impl FnOnce(&Journal) -> Result<T, Error>) -> Result<T, Error> {
        self.with(|connection| work(&Journal(connection)))
    }

    /// Runs `work` on one snapshot of the journal.
    pub fn read<T>(&self, work: impl FnOnce(&Journal) -> Result<T, Error>) -> Result<T, Error> {
        self.with_journal(|journal| work(&*journal.begin_read()?))
    }

    /// Runs `work` in a write transaction.
    pub fn write<T>(&self, work: impl FnOnce(&Journal) -> Result<T, Error>) -> Result<T, Error> {
        self.with_journal(|journal| {
            let tx = journal.begin_write()?;
            let value = work(&tx)?;
            tx.commit().map(|()| value)
        })
    }
}

impl Journal<'_> {
    pub fn begin_read(&self) -> Result<Transaction<'_>, Error> {
        self.0.begin(Access::Read).map(|()| Transaction(self))
    }

    /// Takes the store's write lock at once.
    pub fn begin_write(&self) -> Result<Transaction<'_>, Error> {
        self.0.begin(Access::Write).map(|()| Transaction(self))
    }

    /// Asks for the notices of other connections.
    pub fn listen(&self) {
        self.0.listen();
    }

    /// The first problem in the structure of SQLite's file, if it has one.
    pub fn file_damage(&self) -> Result<Option<String>, Error> {
        let found: Option<String> = if self.0.is_postgres() { None } else { self.first("PRAGMA quick_check(1)", &[])? };
        Ok(found.filter(|found| found != "ok"))
    }

    fn execute(&self, sql: &str, values: &[Value]) -> Result<(), Error> {
        self.0.execute(sql, values)
    }

    fn all<T: FromRow>(&self, sql: &str, values: &[Value]) -> Result<Vec<T>, Error> {
        let mut rows = Vec::new();
        self.0.query(sql, values, &mut |row| T::from_row(row).map(|row| rows.push(row)))?;
        Ok(rows)
    }

    fn first<T: FromRow>(&self, sql: &str, values: &[Value]) -> Result<Option<T>, Error> {
        Ok(self.all(sql, values)?.into_iter().next())
    }

    fn one<T: FromRow>(&self, sql: &str, values: &[Value]) -> Result<T, Error> {
        self.first(sql, values)?.ok_or_else(|| Error::Damaged("a record is missing".into()))
    }

    fn exists(&self, sql: &str, values: &[Value]) -> Result<bool, Error> {
        Ok(self.first::<()>(sql, values)?.is_some())
    }

    /// A hint for SQLite's planner, which has no statistics.
    fn hint(&self, hint: &'static str) -> &'static str {
        if self.0.is_postgres() { "" } else { hint }
    }

    /// A subquery for the strings in `array`, an expression whose value is a JSON array.
    fn strings_in(&self, array: &str) -> String {
        match self.0.is_postgres() {
            true => format!("(SELECT json_array_elements_text({array}::json) AS value)"),
            false => format!("(SELECT value FROM json_each({array}))"),
        }
    }
}

impl Transaction<'_> {
    pub fn commit(self) -> Result<(), Error> {
        self.0.0.commit()
    }

    /// Commits, and returns what `last_position` then is.
    pub fn commit_and_get_position(self) -> Result<i64, Error> {
        let mut position = 0;
        self.0.0.query_and_commit(self.select_last_position(), &mut |row| row.get(0).map(|last| position = last))?;
        Ok(position)
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        self.0.0.rollback();
    }
}

impl<'a> Deref for Transaction<'a> {
    type Target = Journal<'a>;

    fn deref(&self) -> &Journal<'a> {
        self.0
    }
}
