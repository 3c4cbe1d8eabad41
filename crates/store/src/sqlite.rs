//! The store for a single machine: an SQLite file in the data directory.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rusqlite::{Connection, OptionalExtension, Params, TransactionBehavior, params};
use tidegate_policy::{Replica, Time};

use crate::{
    Batch, CappedTable, Database, ENTRY_OVERHEAD_BYTES, MAX_BATCHES_PER_READ, Position, Schema, Store, StoreError,
    Swap, Tail,
};

const FILE_NAME: &str = "tidegate.db";
const SCHEMA: &str = "
    CREATE TABLE log (position INTEGER PRIMARY KEY AUTOINCREMENT, author INTEGER, number INTEGER, body BLOB);
    CREATE TABLE snapshot (id INTEGER PRIMARY KEY CHECK (id = 0), position INTEGER, body BLOB);
    CREATE TABLE records (key TEXT PRIMARY KEY, expires REAL, body BLOB);
    CREATE INDEX records_by_expiry ON records (expires);
";
/// These tables are created outside the migrations, so that the schema version stays the same and an older Tidegate can
/// still open the file.
const CAPPED_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS capped (name TEXT, key TEXT, expires REAL, size INTEGER, body BLOB, PRIMARY KEY (name, key));
    CREATE INDEX IF NOT EXISTS capped_by_expiry ON capped (name, expires);
    CREATE TABLE IF NOT EXISTS capped_sizes (name TEXT PRIMARY KEY, size INTEGER);
    CREATE TRIGGER IF NOT EXISTS capped_insert AFTER INSERT ON capped BEGIN
        INSERT INTO capped_sizes VALUES (new.name, new.size) ON CONFLICT DO UPDATE SET size = size + new.size;
    END;
    CREATE TRIGGER IF NOT EXISTS capped_delete AFTER DELETE ON capped BEGIN
        UPDATE capped_sizes SET size = size - old.size WHERE name = old.name;
    END;
";

pub type WallClock = Arc<dyn Fn() -> Time + Send + Sync>;

pub struct Sqlite {
    database: Arc<Database>,
    wall: WallClock,
}

impl Sqlite {
    /// Opens the store. Without a directory, it is temporary and private to this process. Blocks.
    pub fn open(data_dir: Option<&Path>, wall: WallClock) -> Result<Sqlite, StoreError> {
        let database = Database::open(data_dir, FILE_NAME, Schema { migrations: &[SCHEMA], synced: false })?;
        database.with(|connection| connection.execute_batch(CAPPED_TABLES))?.map_err(|error| database.error(error))?;
        Ok(Sqlite { database: Arc::new(database), wall })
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

#[async_trait]
impl Store for Sqlite {
    fn is_local(&self) -> bool {
        true
    }

    async fn exchange(&self, me: Replica, batches: &[Batch], after: Position) -> Result<Tail, StoreError> {
        let outgoing = batches.to_vec();
        self.run(move |connection, now| {
            for Batch { author, number, body } in outgoing {
                let mut insert = connection.prepare_cached("INSERT INTO log (author, number, body) VALUES (?1, ?2, ?3)")?;
                insert.execute(params![author.0, number as i64, body])?;
            }
            // The limit is inlined: as a parameter, it would make SQLite plan the query again on every run.
            let mut select = connection.prepare_cached(&format!(
                "SELECT position, author, number, iif(author = ?1, x'', body) FROM log WHERE position > ?2 ORDER BY position LIMIT {MAX_BATCHES_PER_READ}",
            ))?;
            let rows = select.query_map(params![me.0, after.0 as i64], |row| {
                let batch = Batch { author: Replica(row.get(1)?), number: row.get::<_, i64>(2)? as u64, body: row.get(3)? };
                Ok((Position(row.get::<_, i64>(0)? as u64, 0), batch))
            })?;
            let batches: Vec<_> = rows.collect::<Result<_, _>>()?;
            let trimmed = batches.first().is_some_and(|(first, _)| first.0 > after.0 + 1);
            Ok(Tail { epoch: 0, now, batches, rewound: false, trimmed })
        })
        .await
    }

    async fn snapshot(&self) -> Result<Option<(Position, Vec<u8>)>, StoreError> {
        let read = |row: &rusqlite::Row| Ok((Position(row.get::<_, i64>(0)? as u64, 0), row.get(1)?));
        self.run(move |connection, _| connection.query_row("SELECT position, body FROM snapshot", [], read).optional())
            .await
    }

    async fn save_snapshot(&self, at: Position, body: Vec<u8>, keep_from: Position) -> Result<(), StoreError> {
        self.run(move |connection, now| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            transaction.execute(
                "INSERT INTO snapshot VALUES (0, ?1, ?2) ON CONFLICT DO UPDATE SET position = ?1, body = ?2 WHERE position <= ?1",
                params![at.0 as i64, body],
            )?;
            transaction.execute("DELETE FROM log WHERE position < ?1", [keep_from.0 as i64])?;
            transaction.execute("DELETE FROM records WHERE expires <= ?1", [now.0])?;
            transaction.execute("DELETE FROM capped WHERE name IN (SELECT name FROM capped_sizes) AND expires <= ?1", [now.0])?;
            transaction.commit()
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
