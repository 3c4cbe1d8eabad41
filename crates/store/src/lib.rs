//! What Tidegate remembers across restarts, in one SQLite file.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, TransactionBehavior, params};
use tidegate_policy::{Memory, Time};

const FILE_NAME: &str = "tidegate.db";
const FORMAT: u32 = 1;
/// Pools unused for this many seconds are forgotten, and so are all but the most recent `MOST_POOLS`.
const RETENTION: f64 = 30.0 * 86_400.0;
const MOST_POOLS: u32 = 10_000;

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct StoreError {
    path: PathBuf,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Sql(#[from] rusqlite::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("written by a newer Tidegate (format {0}; this one reads up to {FORMAT})")]
    Newer(u32),
}

/// All calls block, so they belong on a thread of their own.
pub struct Store {
    path: PathBuf,
    connection: Connection,
}

impl Store {
    pub fn open(data_dir: &Path) -> Result<Store, StoreError> {
        let path = data_dir.join(FILE_NAME);
        let open = || -> Result<Connection, Cause> {
            std::fs::create_dir_all(data_dir)?;
            let mut connection = Connection::open(&path)?;
            connection.busy_timeout(Duration::from_secs(5))?;
            use_write_ahead_log(&connection)?;
            let setup = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            match setup.pragma_query_value(None, "user_version", |row| row.get(0))? {
                0 => {
                    setup.execute_batch(
                        "CREATE TABLE pools (key TEXT PRIMARY KEY, memory TEXT NOT NULL, saved REAL NOT NULL)",
                    )?;
                    setup.pragma_update(None, "user_version", FORMAT)?;
                }
                FORMAT => {}
                newer => return Err(Cause::Newer(newer)),
            }
            setup.commit()?;
            Ok(connection)
        };
        match open() {
            Ok(connection) => Ok(Store { path, connection }),
            Err(cause) => Err(StoreError { path, cause }),
        }
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut Connection) -> Result<T, Cause>) -> Result<T, StoreError> {
        work(&mut self.connection).map_err(|cause| StoreError { path: self.path.clone(), cause })
    }

    /// Every pool that is remembered, by key.
    pub fn load_pools(&mut self, now: Time) -> Result<HashMap<String, Memory>, StoreError> {
        self.with(|connection| {
            connection.execute(
                "DELETE FROM pools WHERE saved < ?1 OR key NOT IN (SELECT key FROM pools ORDER BY saved DESC LIMIT ?2)",
                params![now.0 - RETENTION, MOST_POOLS],
            )?;
            let mut select = connection.prepare("SELECT key, memory FROM pools")?;
            let rows = select.query_map([], |row| Ok((row.get::<_, String>(0)?, row.get::<_, String>(1)?)))?;
            rows.map(|row| {
                let (key, json) = row?;
                Ok((key, serde_json::from_str(&json)?))
            })
            .collect()
        })
    }

    pub fn save_pools(&mut self, pools: &[(&str, Memory)], now: Time) -> Result<(), StoreError> {
        self.with(|connection| {
            let batch = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            for (key, memory) in pools {
                let mut upsert = batch.prepare_cached("INSERT OR REPLACE INTO pools VALUES (?1, ?2, ?3)")?;
                upsert.execute(params![key, serde_json::to_string(memory)?, now.0])?;
            }
            Ok(batch.commit()?)
        })
    }
}

fn use_write_ahead_log(connection: &Connection) -> rusqlite::Result<()> {
    // SQLite does not apply its busy timeout to this switch, and processes that start together race for it.
    for _ in 0..100 {
        match connection.pragma_update(None, "journal_mode", "WAL") {
            Err(error) if error.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseBusy) => {
                std::thread::sleep(Duration::from_millis(20));
            }
            other => {
                other?;
                break;
            }
        }
    }
    // Survives a killed process. A power cut may lose the last moments, which the provider's replies soon teach again.
    connection.pragma_update(None, "synchronous", "NORMAL")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pools_come_back_until_they_are_a_month_old() {
        let dir = tempfile::tempdir().unwrap();
        Store::open(dir.path()).unwrap().save_pools(&[("a", Memory::default())], Time(0.0)).unwrap();
        let mut reopened = Store::open(dir.path()).unwrap();
        assert!(reopened.load_pools(Time(86_400.0)).unwrap().contains_key("a"));
        assert!(reopened.load_pools(Time(RETENTION + 1.0)).unwrap().is_empty());
    }

    #[test]
    fn a_newer_or_corrupt_file_is_refused_by_name_and_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        Store::open(dir.path()).unwrap().connection.pragma_update(None, "user_version", FORMAT + 1).unwrap();
        assert!(Store::open(dir.path()).err().unwrap().to_string().contains("newer Tidegate"));

        let file = dir.path().join(FILE_NAME);
        std::fs::write(&file, "not a database, but precious to someone").unwrap();
        assert!(Store::open(dir.path()).err().unwrap().to_string().contains(FILE_NAME));
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "not a database, but precious to someone");
    }
}
