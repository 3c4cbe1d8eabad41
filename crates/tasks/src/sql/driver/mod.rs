//! One blocking interface to SQLite and Postgres.
//!
//! Statements use SQLite's `?1` parameters. Both databases have one writer at a time, so a write transaction sees no
//! concurrent change, and rows become visible in the order of their positions.

mod postgres;
mod sqlite;
mod value;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use postgres::PostgresUrl;
pub use sqlite::remove_store;
pub(super) use value::{Cells, FromRow, Value, values};

use crate::{Error, Name};

/// Where runs are stored.
#[derive(Clone)]
pub enum Location {
    /// A data directory.
    Sqlite(PathBuf),
    Postgres(PostgresUrl),
}

impl Location {
    /// The command-line option that selects this store. It has no password.
    pub(super) fn flag(&self) -> String {
        match self {
            Location::Sqlite(data_dir) => format!("--data-dir {}", data_dir.display()),
            Location::Postgres(url) => format!("--postgres {url}"),
        }
    }

    pub(super) fn is_postgres(&self) -> bool {
        matches!(self, Location::Postgres(_))
    }
}

/// Tells other connections that a commit concerns them. Only Postgres delivers notices; SQLite is polled.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Notice {
    /// A run has mail, or needs a worker now or at a later time.
    Work,
    /// This run has entered a state.
    Transition(Name),
    /// This run's steps have emitted progress.
    Progress(Name),
}

/// Which connection made the commit that a notice is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    This,
    Other,
}

pub(super) type OnNotice = Arc<dyn Fn(Notice, Origin) + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    /// Reads one snapshot.
    Read,
    /// Takes the store's write lock at once.
    Write,
}

pub(super) type Visit<'a> = &'a mut dyn FnMut(&dyn Cells) -> Result<(), Error>;

pub(super) trait Connection {
    fn is_postgres(&self) -> bool;

    fn begin(&self, access: Access) -> Result<(), Error>;

    /// On Postgres, an error leaves it unknown whether the transaction was stored.
    fn commit(&self) -> Result<(), Error>;

    /// Runs a last query and commits, in one round trip.
    fn query_and_commit(&self, sql: &str, visit: Visit) -> Result<(), Error> {
        self.query(sql, &[], visit)?;
        self.commit()
    }

    /// Does nothing outside a transaction.
    fn rollback(&self);

    /// Inside a transaction, the statement may be held back, and its error reported by the next query or the commit.
    fn execute(&self, sql: &str, values: &[Value]) -> Result<(), Error>;

    /// Like `execute`, but the transaction fails as damaged unless the statement changes a row.
    fn execute_expecting_change(&self, sql: &str, values: &[Value]) -> Result<(), Error>;

    fn query(&self, sql: &str, values: &[Value], visit: Visit) -> Result<(), Error>;

    /// Receives the notices of other connections, from the next statement on. Call it outside a transaction.
    fn listen(&self);

    /// Sends `notice` when the transaction commits.
    fn notify(&self, notice: Notice);
}

/// The error of `execute_expecting_change`.
fn unexpected_writer() -> Error {
    Error::Damaged("a run has entries that were not written by the worker that has it".into())
}

/// An open store. Clones share one connection.
#[derive(Clone)]
pub(super) enum Driver {
    Sqlite(Arc<tidegate_store::Database>),
    Postgres(Arc<postgres::Postgres>),
}

impl Driver {
    /// Whether a store has been created at `location`.
    pub fn exists(location: &Location) -> Result<bool, Error> {
        match location {
            Location::Sqlite(data_dir) => sqlite::exists(data_dir),
            Location::Postgres(url) => postgres::exists(url),
        }
    }

    /// Opens the store, and creates or migrates its tables. Postgres ends a transaction of this connection that stands
    /// still for `max_stall`, so that a frozen process cannot keep the write lock.
    pub fn open(location: &Location, max_stall: Duration, on_notice: OnNotice) -> Result<Driver, Error> {
        Ok(match location {
            Location::Sqlite(data_dir) => Driver::Sqlite(sqlite::open(data_dir)?.into()),
            Location::Postgres(url) => Driver::Postgres(postgres::Postgres::open(url, max_stall, on_notice)?.into()),
        })
    }

    /// Runs `work` on the connection, and adds the store's name to its errors.
    pub fn with<T>(&self, work: impl FnOnce(&dyn Connection) -> Result<T, Error>) -> Result<T, Error> {
        match self {
            Driver::Sqlite(database) => {
                let result =
                    database.with(|connection| work(connection)).map_err(|error| Error::Store(error.message))?;
                result.map_err(|error| with_store_name(error, database.name()))
            }
            Driver::Postgres(postgres) => postgres.with(work),
        }
    }
}

fn with_store_name(error: Error, name: impl std::fmt::Display) -> Error {
    match error {
        Error::Store(cause) => Error::Store(format!("{name}: {cause}")),
        Error::Damaged(cause) => Error::Damaged(format!("{name} is damaged: {cause}")),
        other => other,
    }
}
