//! All the SQL for durable tasks. The rest of the `sqlite` module reads and writes through [`Journal`].

mod damaged;
mod entries;
mod items;
mod mail;
mod outbox;
mod runs;
mod schema;
mod workers;

use std::ops::Deref;

pub(super) use mail::deliver_mail;
pub use outbox::PendingNotification;
pub(super) use runs::{Change, Row};
use rusqlite::{Connection, Params, TransactionBehavior};
pub(super) use schema::Store;
pub use schema::remove_store;
pub(super) use workers::DueRun;

// `outbox` adds methods to the client.
use super::SqliteClient;
use crate::Error;

/// A connection to the whole tasks database. It holds the workers and every run's journal entries, queued commands
/// (mail) and inbox items.
///
/// A method that executes several statements is atomic only if it is called on a [`Transaction`].
pub(super) struct Journal<'a>(&'a Connection);

/// A [`Journal`] whose reads see one snapshot, and whose writes are rolled back unless they are committed.
pub(super) struct Transaction<'a> {
    journal: &'a Journal<'a>,
    transaction: rusqlite::Transaction<'a>,
}

impl Journal<'_> {
    pub fn begin_read(&self) -> Result<Transaction<'_>, Error> {
        Ok(Transaction { journal: self, transaction: self.0.unchecked_transaction()? })
    }

    /// Takes the store's write lock at once.
    pub fn begin_write(&self) -> Result<Transaction<'_>, Error> {
        let transaction = rusqlite::Transaction::new_unchecked(self.0, TransactionBehavior::Immediate)?;
        Ok(Transaction { journal: self, transaction })
    }

    /// SQLite's check of the file's structure: `ok`, or the first problem.
    pub fn quick_check(&self) -> Result<String, Error> {
        Ok(self.0.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?)
    }

    fn execute_cached(&self, sql: &str, values: impl Params) -> Result<(), Error> {
        self.0.prepare_cached(sql)?.execute(values)?;
        Ok(())
    }

    fn exists(&self, sql: &str, values: impl Params) -> Result<bool, Error> {
        Ok(self.0.prepare_cached(sql)?.exists(values)?)
    }
}

impl Transaction<'_> {
    pub fn commit(self) -> Result<(), Error> {
        Ok(self.transaction.commit()?)
    }
}

impl<'a> Deref for Transaction<'a> {
    type Target = Journal<'a>;

    fn deref(&self) -> &Journal<'a> {
        self.journal
    }
}
