//! The store for a single machine: an SQLite file in the data directory.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Params, TransactionBehavior, params};
use tidegate_policy::{Index, Replica, Report, Row, Time, View, decode, encode};

use crate::{
    CappedTable, Changes, Cursor, Database, ENTRY_OVERHEAD_BYTES, Format1, MAX_KEYS_PER_READ, Reading, Schema, Store,
    StoreError, Swap,
};

const FILE_NAME: &str = "tidegate.db";
/// Only format 1 writes to `log` and `snapshot`.
const SCHEMA: &str = "
    CREATE TABLE log (position INTEGER PRIMARY KEY AUTOINCREMENT, author INTEGER, number INTEGER, body BLOB);
    CREATE TABLE snapshot (id INTEGER PRIMARY KEY CHECK (id = 0), position INTEGER, body BLOB);
    CREATE TABLE records (key TEXT PRIMARY KEY, expires REAL, body BLOB);
    CREATE INDEX records_by_expiry ON records (expires);
";
/// These tables are created outside the migrations, so that the schema version stays the same and an older Tidegate can
/// still open the file.
const LATER_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS capped (name TEXT, key TEXT, expires REAL, size INTEGER, body BLOB, PRIMARY KEY (name, key));
    CREATE INDEX IF NOT EXISTS capped_by_expiry ON capped (name, expires);
    CREATE TABLE IF NOT EXISTS capped_sizes (name TEXT PRIMARY KEY, size INTEGER);
    CREATE TRIGGER IF NOT EXISTS capped_insert AFTER INSERT ON capped BEGIN
        INSERT INTO capped_sizes VALUES (new.name, new.size) ON CONFLICT DO UPDATE SET size = size + new.size;
    END;
    CREATE TRIGGER IF NOT EXISTS capped_delete AFTER DELETE ON capped BEGIN
        UPDATE capped_sizes SET size = size - old.size WHERE name = old.name;
    END;
    CREATE TABLE IF NOT EXISTS shared_rows (
        version INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, list TEXT, expires REAL, body BLOB
    );
    CREATE INDEX IF NOT EXISTS shared_rows_by_list ON shared_rows (list, version, expires);
    CREATE TABLE IF NOT EXISTS messages (
        mailbox TEXT, sender INTEGER, expires REAL, body BLOB, UNIQUE (mailbox, sender)
    );
";
/// How often expired rows, records and answers are deleted.
const CLEANUP_SECS: f64 = 60.0;

pub type WallClock = Arc<dyn Fn() -> Time + Send + Sync>;

pub struct Sqlite {
    database: Arc<Database>,
    wall: WallClock,
    cleaned_at: Mutex<Time>,
}

impl Sqlite {
    /// Opens the store. Without a directory, it is temporary and private to this process. Blocks.
    pub fn open(data_dir: Option<&Path>, wall: WallClock) -> Result<Sqlite, StoreError> {
        let database = Database::open(data_dir, FILE_NAME, Schema { migrations: &[SCHEMA], synced: false })?;
        database.with(|connection| connection.execute_batch(LATER_TABLES))?.map_err(|error| database.error(error))?;
        Ok(Sqlite { database: Arc::new(database), wall, cleaned_at: Mutex::default() })
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection, Time) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (database, wall) = (self.database.clone(), self.wall.clone());
        let run = move || database.with(|connection| work(connection, wall()))?.map_err(|error| database.error(error));
        tokio::task::spawn_blocking(run).await.unwrap_or_else(|error| Err(self.database.error(error)))
    }
}

fn execute_cached(connection: &Connection, statement: &str, values: impl Params) -> rusqlite::Result<usize> {
    connection.prepare_cached(statement)?.execute(values)
}

fn read_record(connection: &Connection, key: &str, now: Time) -> rusqlite::Result<Option<Vec<u8>>> {
    let mut select = connection.prepare_cached("SELECT body FROM records WHERE key = ?1 AND expires > ?2")?;
    select.query_row(params![key, now.0], |row| row.get(0)).optional()
}

fn renew_row(connection: &Connection, report: &Report, store_time: Time) -> rusqlite::Result<View> {
    let mut select = connection.prepare_cached("SELECT body FROM shared_rows WHERE key = ?1 AND expires > ?2")?;
    let body: Option<Vec<u8>> = select.query_row((&report.key, report.now.0), |row| row.get(0)).optional()?;
    let damaged = |error| rusqlite::Error::FromSqlConversionFailure(0, rusqlite::types::Type::Blob, Box::new(error));
    let mut row: Row = body.map(|body| decode(&body)).transpose().map_err(damaged)?.unwrap_or_default();
    let (view, has_changed) = row.renew(report, fastrand::u32(1..), store_time);
    if has_changed {
        let values = (&report.key, report.index.map_or("", Index::name), report.now.0 + report.keep, encode(&row));
        execute_cached(
            connection,
            "REPLACE INTO shared_rows (key, list, expires, body) VALUES (?1, ?2, ?3, ?4)",
            values,
        )?;
    }
    Ok(view)
}

fn clean_up(connection: &Connection, now: Time) -> rusqlite::Result<()> {
    for list in Index::ALL.map(Index::name).into_iter().chain([""]) {
        execute_cached(connection, "DELETE FROM shared_rows WHERE list = ?1 AND expires <= ?2", (list, now.0))?;
        let evict = "
            DELETE FROM shared_rows WHERE list = ?1
            AND version <= (SELECT version FROM shared_rows WHERE list = ?1 ORDER BY version DESC LIMIT 1 OFFSET ?2)";
        execute_cached(connection, evict, (list, Index::MAX_ROWS as i64))?;
    }
    connection.execute("DELETE FROM records WHERE expires <= ?1", [now.0])?;
    connection
        .execute("DELETE FROM capped WHERE name IN (SELECT name FROM capped_sizes) AND expires <= ?1", [now.0])?;
    Ok(())
}

#[async_trait]
impl Store for Sqlite {
    fn is_local(&self) -> bool {
        true
    }

    async fn renew(&self, reports: &[Report]) -> Result<Vec<View>, StoreError> {
        let (reports, now) = (reports.to_vec(), (self.wall)());
        let needs_cleanup = {
            let mut cleaned_at = self.cleaned_at.lock();
            ((now - *cleaned_at).abs() >= CLEANUP_SECS).then(|| *cleaned_at = now).is_some()
        };
        self.run(move |connection, now| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            if needs_cleanup {
                clean_up(&transaction, now)?;
            }
            let views = reports.iter().map(|report| renew_row(&transaction, report, now)).collect::<Result<_, _>>()?;
            transaction.commit().map(|()| views)
        })
        .await
    }

    async fn changes(&self, index: Index, after: &Cursor) -> Result<Changes, StoreError> {
        let after = after.0.first().copied().unwrap_or(0);
        self.run(move |connection, _| {
            // The limit is inlined: as a parameter, it would make SQLite plan the query again on every run.
            let mut select = connection.prepare_cached(&format!(
                "SELECT key, version FROM shared_rows WHERE list = ?1 AND version > ?2 ORDER BY version LIMIT {MAX_KEYS_PER_READ}"
            ))?;
            let rows = select.query_map((index.name(), after as i64), |row| Ok((row.get(0)?, row.get::<_, i64>(1)?)))?;
            let (keys, versions): (Vec<String>, Vec<i64>) = rows.collect::<Result<_, _>>()?;
            let cursor = Cursor(vec![versions.last().map_or(after, |version| *version as u64)]);
            Ok(Changes { has_more: keys.len() == MAX_KEYS_PER_READ, keys, cursor })
        })
        .await
    }

    async fn format_1(&self, known_mark: &str) -> Result<Option<Format1>, StoreError> {
        let known_mark = known_mark.to_owned();
        self.run(move |connection, _| {
            let transaction = connection.transaction()?;
            let positions = "SELECT (SELECT position FROM snapshot), (SELECT max(position) FROM log)";
            let (at, end): (Option<i64>, Option<i64>) = transaction.query_row(positions, [], |row| row.try_into())?;
            let mark = format!("{} {}", at.unwrap_or(0), end.unwrap_or(0));
            if at.or(end).is_none() || mark == known_mark {
                return Ok(None);
            }
            let snapshot = transaction.query_row("SELECT body FROM snapshot", [], |row| row.get(0)).optional()?;
            let mut select =
                transaction.prepare("SELECT author, number, body FROM log WHERE position > ?1 ORDER BY position")?;
            let read = |row: &rusqlite::Row| Ok((Replica(row.get(0)?), row.get::<_, i64>(1)? as u64, row.get(2)?));
            let batches = select.query_map([at.unwrap_or(0)], read)?.collect::<Result<_, _>>()?;
            Ok(Some(Format1 { mark, snapshot, batches }))
        })
        .await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let key = key.to_owned();
        self.run(move |connection, now| read_record(connection, &key, now)).await
    }

    async fn swap(&self, key: &str, old: Option<&[u8]>, new: Option<&[u8]>, ttl: Duration) -> Result<Swap, StoreError> {
        let (key, old, new) = (key.to_owned(), old.map(<[u8]>::to_vec), new.map(<[u8]>::to_vec));
        self.run(move |connection, now| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let found = read_record(&transaction, &key, now)?;
            if found != old {
                return Ok(Swap::Found(found));
            }
            execute_cached(&transaction, "DELETE FROM records WHERE key = ?1 OR expires <= ?2", (&key, now.0))?;
            if let Some(body) = new {
                let expires = now.0 + ttl.as_secs_f64();
                execute_cached(&transaction, "INSERT INTO records VALUES (?1, ?2, ?3)", (&key, expires, body))?;
            }
            transaction.commit().map(|()| Swap::Done)
        })
        .await
    }

    async fn post(&self, mailbox: &str, sender: u32, body: &[u8], ttl: Duration) -> Result<(), StoreError> {
        let (mailbox, body) = (mailbox.to_owned(), body.to_vec());
        self.run(move |connection, now| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            execute_cached(&transaction, "DELETE FROM messages WHERE expires <= ?1", [now.0])?;
            let row = (mailbox, sender, now.0 + ttl.as_secs_f64(), body);
            execute_cached(&transaction, "REPLACE INTO messages VALUES (?1, ?2, ?3, ?4)", row)?;
            transaction.commit()
        })
        .await
    }

    async fn read_mailbox(&self, mailbox: &str, reading: Reading) -> Result<Vec<(u32, Vec<u8>)>, StoreError> {
        let mailbox = mailbox.to_owned();
        self.run(move |connection, now| {
            let mut statement = connection.prepare_cached(match reading {
                Reading::Peek => "SELECT sender, body FROM messages WHERE mailbox = ?1 AND expires > ?2",
                Reading::Take => "DELETE FROM messages WHERE mailbox = ?1 AND expires > ?2 RETURNING sender, body",
            })?;
            statement.query_map((mailbox, now.0), |row| row.try_into())?.collect()
        })
        .await
    }

    async fn get_capped(&self, table: CappedTable, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let key = key.to_owned();
        self.run(move |connection, now| {
            let mut select =
                connection.prepare_cached("SELECT body FROM capped WHERE name = ?1 AND key = ?2 AND expires > ?3")?;
            select.query_row(params![table.name, key, now.0], |row| row.get(0)).optional()
        })
        .await
    }

    async fn put_capped(&self, table: CappedTable, key: &str, body: &[u8], ttl: Duration) -> Result<(), StoreError> {
        if !table.can_hold(body.len()) {
            return Ok(());
        }
        let (key, size, body) = (key.to_owned(), (body.len() + ENTRY_OVERHEAD_BYTES) as i64, body.to_vec());
        self.run(move |connection, now| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            execute_cached(&transaction, "DELETE FROM capped WHERE name = ?1 AND key = ?2", (table.name, &key))?;
            let evict = "
                DELETE FROM capped WHERE rowid = (SELECT rowid FROM capped WHERE name = ?1 ORDER BY expires LIMIT 1)
                AND (expires <= ?2 OR (SELECT size FROM capped_sizes WHERE name = ?1) > ?3)";
            while execute_cached(&transaction, evict, (table.name, now.0, table.max_bytes as i64 - size))? > 0 {}
            let row = (table.name, key, now.0 + ttl.as_secs_f64(), size, body);
            execute_cached(&transaction, "INSERT INTO capped VALUES (?1, ?2, ?3, ?4, ?5)", row)?;
            transaction.commit()
        })
        .await
    }
}
