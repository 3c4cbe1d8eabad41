//! The tables in SQLite, and the file that holds them.

use std::path::Path;

use rusqlite::types::{Assign, ToSql};
use rusqlite::{ErrorCode, params_from_iter};
use tidegate_store::{Database, Schema};

use super::{Access, Cells, Connection, Notice, Value, Visit, unexpected_writer};
use crate::Error;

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
", "
    ALTER TABLE items ADD COLUMN entry INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE items ADD COLUMN reason TEXT NOT NULL DEFAULT '';
    UPDATE items SET entry = coalesce(item ->> 'entry', 0), reason = coalesce(item ->> 'reason', '') WHERE json_valid(item);
    -- `through` is the number of the batch's last value.
    CREATE TABLE progress (run INTEGER NOT NULL, through INTEGER NOT NULL, batch TEXT NOT NULL, PRIMARY KEY (run, through));
    CREATE TABLE schedules (name TEXT PRIMARY KEY, definition TEXT NOT NULL, fired REAL);
"];

pub fn exists(data_dir: &Path) -> Result<bool, Error> {
    data_dir.join(FILE_NAME).try_exists().map_err(|error| Error::Store(format!("{}: {error}", data_dir.display())))
}

pub fn open(data_dir: &Path) -> Result<Database, Error> {
    let schema = Schema { migrations: MIGRATIONS, synced: true };
    Database::open(Some(data_dir), FILE_NAME, schema).map_err(|error| Error::Store(error.message))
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

impl ToSql for Value<'_> {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        match self {
            Value::Integer(value) => value.to_sql(assign),
            Value::Real(value) => value.to_sql(assign),
            Value::Text(value) => value.as_deref().to_sql(assign),
        }
    }
}

impl Cells for rusqlite::Row<'_> {
    fn integer(&self, column: usize) -> Result<Option<i64>, Error> {
        Ok(self.get(column)?)
    }

    fn real(&self, column: usize) -> Result<Option<f64>, Error> {
        Ok(self.get(column)?)
    }

    fn text(&self, column: usize) -> Result<Option<&str>, Error> {
        Ok(self.get_ref(column)?.as_str_or_null().map_err(rusqlite::Error::from)?)
    }
}

impl Connection for rusqlite::Connection {
    fn is_postgres(&self) -> bool {
        false
    }

    fn begin(&self, access: Access) -> Result<(), Error> {
        Connection::execute(self, if access == Access::Write { "BEGIN IMMEDIATE" } else { "BEGIN" }, &[])
    }

    fn commit(&self) -> Result<(), Error> {
        Connection::execute(self, "COMMIT", &[])
    }

    fn rollback(&self) {
        if !self.is_autocommit() {
            let _ = Connection::execute(self, "ROLLBACK", &[]);
        }
    }

    fn execute(&self, sql: &str, values: &[Value]) -> Result<(), Error> {
        self.prepare_cached(sql)?.execute(params_from_iter(values))?;
        Ok(())
    }

    fn execute_expecting_change(&self, sql: &str, values: &[Value]) -> Result<(), Error> {
        Connection::execute(self, sql, values)?;
        if self.changes() == 0 { Err(unexpected_writer()) } else { Ok(()) }
    }

    fn query(&self, sql: &str, values: &[Value], visit: Visit) -> Result<(), Error> {
        self.prepare_cached(sql)?.query_and_then(params_from_iter(values), |row| visit(row))?.collect()
    }

    fn listen(&self) {}

    fn notify(&self, _: Notice) {}
}
