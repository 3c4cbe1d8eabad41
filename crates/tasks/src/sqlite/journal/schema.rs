//! The tables, and opening the file that holds them.

use std::path::Path;
use std::sync::Arc;

use rusqlite::ErrorCode;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use tidegate_store::{Database, Schema};

use super::Journal;
use crate::{Error, State};

const FILE_NAME: &str = "tasks.db";

/// Each migration upgrades the file by one format. Never edit a released one.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, task TEXT NOT NULL, digest TEXT NOT NULL, parent TEXT,
        state TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL, error TEXT, pruned INTEGER NOT NULL DEFAULT 0,
        entries INTEGER NOT NULL DEFAULT 0, head TEXT NOT NULL DEFAULT '',
        -- A run has a worker, or else a time at which it needs one, or else waits for mail.
        owner INTEGER, wake REAL, loss INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX runs_by_state ON runs (state);
    CREATE INDEX runs_by_task ON runs (task);
    CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL;
    CREATE INDEX runs_by_wake ON runs (task, wake) WHERE wake IS NOT NULL;

    -- `state` is set on the entry that enters one.
    CREATE TABLE entries (position INTEGER PRIMARY KEY, run INTEGER NOT NULL, state TEXT, hash TEXT NOT NULL, line TEXT NOT NULL);
    CREATE INDEX entries_by_run ON entries (run);
    CREATE TRIGGER entries_stay BEFORE UPDATE ON entries
        BEGIN SELECT RAISE(ABORT, 'the audit trail is append-only'); END;
    CREATE TRIGGER entries_go_by_pruning BEFORE DELETE ON entries
        WHEN NOT (SELECT pruned FROM runs WHERE number = OLD.run)
        BEGIN SELECT RAISE(ABORT, 'the audit trail is append-only'); END;
    CREATE TABLE stored (run INTEGER NOT NULL, sha256 TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (run, sha256));

    CREATE TABLE items (
        position INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL, step TEXT NOT NULL,
        announce REAL DEFAULT 0, tries INTEGER NOT NULL DEFAULT 0, item TEXT NOT NULL, UNIQUE (run, step)
    );
    CREATE INDEX items_to_announce ON items (announce) WHERE announce IS NOT NULL;
    CREATE TABLE mail (position INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL, command TEXT NOT NULL);
    CREATE INDEX mail_by_run ON mail (run);
    CREATE TABLE workers (id INTEGER PRIMARY KEY AUTOINCREMENT, beat INTEGER NOT NULL DEFAULT 0);
", "
    -- A JSON array of the tasks that the worker has code for.
    ALTER TABLE workers ADD COLUMN tasks TEXT NOT NULL DEFAULT '[]';
    -- The worker's code disagrees with the run's journal.
    CREATE TABLE declined (run INTEGER NOT NULL, worker INTEGER NOT NULL, PRIMARY KEY (run, worker)) WITHOUT ROWID;
    CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
    -- A damaged run gets its item when a worker next fails to load it.
    UPDATE runs SET wake = 0 WHERE state = 'needs_person' AND error IS NOT NULL;
"];

/// The file that holds the tables.
#[derive(Clone)]
pub struct Store(Arc<Database>);

impl Store {
    pub fn exists(data_dir: &Path) -> Result<bool, Error> {
        data_dir.join(FILE_NAME).try_exists().map_err(|error| Error::Store(format!("{}: {error}", data_dir.display())))
    }

    pub fn open(data_dir: &Path) -> Result<Store, Error> {
        let schema = Schema { migrations: MIGRATIONS, synced: true };
        let database =
            Database::open(Some(data_dir), FILE_NAME, schema).map_err(|error| Error::Store(error.message))?;
        Ok(Store(Arc::new(database)))
    }

    pub fn with_journal<T>(&self, work: impl FnOnce(&Journal) -> Result<T, Error>) -> Result<T, Error> {
        self.with(|connection| work(&Journal(connection)))
    }

    /// Runs `work` on one snapshot of the journal.
    pub fn read<T>(&self, work: impl FnOnce(&Journal) -> Result<T, Error>) -> Result<T, Error> {
        self.with_journal(|journal| work(&*journal.begin_read()?))
    }

    /// Runs `work` on the connection, and adds the file's name to its errors.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut rusqlite::Connection) -> Result<T, Error>) -> Result<T, Error> {
        self.0.with(work).map_err(|error| Error::Store(error.message))?.map_err(|error| match error {
            Error::Store(cause) => Error::Store(format!("{}: {cause}", self.0.name())),
            Error::Damaged(cause) => Error::Damaged(format!("{} is damaged: {cause}", self.0.name())),
            other => other,
        })
    }
}

/// Deletes a store that no worker has open, and its directory unless that holds anything else.
pub fn remove_store(data_dir: &Path) -> std::io::Result<()> {
    std::fs::remove_file(data_dir.join(FILE_NAME))?;
    for suffix in ["-wal", "-shm"] {
        let _ = std::fs::remove_file(data_dir.join(format!("{FILE_NAME}{suffix}")));
    }
    let _ = std::fs::remove_dir(data_dir.join("workers")).and_then(|()| std::fs::remove_dir(data_dir));
    Ok(())
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Error {
        match error.sqlite_error_code() {
            None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Error::Damaged(error.to_string()),
            Some(_) => Error::Store(error.to_string()),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        Error::Damaged(format!("a record cannot be read: {error}"))
    }
}

impl ToSql for State {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        self.to_string().as_str().to_sql(assign)
    }
}

impl FromSql for State {
    fn column_result(value: ValueRef) -> FromSqlResult<State> {
        value.as_str()?.parse().map_err(FromSqlError::other)
    }
}
