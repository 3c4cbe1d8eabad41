//! The usage ledger in an SQLite file of its own, so that a long report never locks the rate limits' file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};

use crate::ledger::MAX_ENTRIES_PER_READ;
use crate::{Block, Database, LedgerStore, LogEntry, Schema, StoreError};

const FILE_NAME: &str = "usage.db";

/// `AUTOINCREMENT` remembers the highest position after the log has been trimmed.
const SCHEMA: &str = "
    CREATE TABLE log (position INTEGER PRIMARY KEY AUTOINCREMENT, body BLOB);
    CREATE TABLE blocks (month INTEGER, number INTEGER, through INTEGER, body BLOB, PRIMARY KEY (month, number));
";
const ADD_ENTRY_IDS: &str = "CREATE TABLE entry_ids (id INTEGER PRIMARY KEY);";

pub struct SqliteLedger {
    data_dir: PathBuf,
    database: Arc<Mutex<Option<Arc<Database>>>>,
    /// The writer and number of the last entry. A write goes on even if its caller stops waiting for it.
    last_appended: Arc<Mutex<Option<(u64, u64)>>>,
}

impl SqliteLedger {
    /// The file is opened on first use, so a damaged ledger does not stop calls.
    pub fn new(data_dir: &Path) -> SqliteLedger {
        SqliteLedger { data_dir: data_dir.into(), database: Arc::default(), last_appended: Arc::default() }
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (slot, data_dir) = (self.database.clone(), self.data_dir.clone());
        let run = move || {
            let schema = Schema { migrations: &[SCHEMA, ADD_ENTRY_IDS], synced: false };
            let open = || Database::open(Some(&data_dir), FILE_NAME, schema).map(Arc::new);
            let known = slot.lock().clone();
            let database = known.map_or_else(open, Ok)?;
            *slot.lock() = Some(database.clone());
            database.with(work)?.map_err(|error| database.error(error))
        };
        tokio::task::spawn_blocking(run).await?
    }
}

/// Returns the entry's position.
fn insert_entry(connection: &Connection, body: &[u8]) -> rusqlite::Result<u64> {
    let insert =
        "INSERT INTO log SELECT coalesce(max(seq), 0) + length(?1), ?1 FROM sqlite_sequence WHERE name = 'log'";
    connection.prepare_cached(insert)?.execute([body])?;
    Ok(connection.last_insert_rowid() as u64)
}

fn read_block(connection: &Connection, month: u32, number: u32) -> rusqlite::Result<Option<Block>> {
    let mut select = connection.prepare_cached("SELECT through, body FROM blocks WHERE month = ?1 AND number = ?2")?;
    let block = |row: &rusqlite::Row| Ok(Block { through: row.get::<_, i64>(0)? as u64, body: row.get(1)? });
    select.query_row((month, number), block).optional()
}

#[async_trait]
impl LedgerStore for SqliteLedger {
    async fn append(&self, writer: u64, number: u64, body: &[u8]) -> Result<Option<u64>, StoreError> {
        let (body, last_appended) = (body.to_vec(), self.last_appended.clone());
        self.run(move |connection| {
            if *last_appended.lock() == Some((writer, number)) {
                return Ok(None);
            }
            let position = insert_entry(connection, &body)?;
            *last_appended.lock() = Some((writer, number));
            Ok(Some(position))
        })
        .await
    }

    async fn append_once(&self, id: u64, body: &[u8]) -> Result<Option<u64>, StoreError> {
        let body = body.to_vec();
        self.run(move |connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let is_new = transaction.execute("INSERT OR IGNORE INTO entry_ids VALUES (?1)", [id as i64])? == 1;
            let position = is_new.then(|| insert_entry(&transaction, &body)).transpose()?;
            transaction.commit().map(|()| position)
        })
        .await
    }

    async fn read_log(&self, after: u64) -> Result<Vec<LogEntry>, StoreError> {
        self.run(move |connection| {
            let mut select =
                connection.prepare_cached("SELECT position, body FROM log WHERE position > ?1 ORDER BY position")?;
            let entry =
                |row: &rusqlite::Row| Ok(LogEntry { position: row.get::<_, i64>(0)? as u64, body: row.get(1)? });
            select.query_map([after as i64], entry)?.take(MAX_ENTRIES_PER_READ).collect()
        })
        .await
    }

    async fn trim_log(&self, through: u64) -> Result<(), StoreError> {
        self.run(move |connection| {
            connection.execute("DELETE FROM log WHERE position <= ?1", [through as i64]).map(drop)
        })
        .await
    }

    async fn months(&self) -> Result<Vec<u32>, StoreError> {
        self.run(|connection| {
            let mut select = connection.prepare_cached("SELECT DISTINCT month FROM blocks ORDER BY month")?;
            select.query_map([], |row| row.get(0))?.collect()
        })
        .await
    }

    async fn read_blocks(&self, month: u32, numbers: &[u32]) -> Result<Vec<Option<Block>>, StoreError> {
        let numbers = numbers.to_vec();
        self.run(move |connection| {
            let transaction = connection.transaction()?;
            numbers.iter().map(|number| read_block(&transaction, month, *number)).collect()
        })
        .await
    }

    async fn swap_block(&self, month: u32, number: u32, old_through: u64, new: Block) -> Result<bool, StoreError> {
        self.run(move |connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let replace = "
                REPLACE INTO blocks SELECT ?1, ?2, position, ?5 FROM log WHERE position = ?4
                AND ?3 = coalesce((SELECT through FROM blocks WHERE month = ?1 AND number = ?2), 0)";
            let values = (month, number, old_through as i64, new.through as i64, new.body);
            let changed = transaction.prepare_cached(replace)?.execute(values)?;
            transaction.commit().map(|()| changed > 0)
        })
        .await
    }

    async fn delete_month(&self, month: u32) -> Result<(), StoreError> {
        self.run(move |connection| connection.execute("DELETE FROM blocks WHERE month = ?1", [month]).map(drop)).await
    }
}
