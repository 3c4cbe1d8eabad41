//! An SQLite file in the data directory, with a versioned schema.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, TransactionBehavior};

use crate::StoreError;
use crate::fork::{self, Slot};

/// How long to wait for another process's write. A `synced` database uses `retry_when_busy` instead.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Schema {
    /// The statements that upgrade each schema version (`format`) to the next. The version counts those applied.
    pub migrations: &'static [&'static str],
    /// If set, commits are synced to disk and survive a power cut. Otherwise a commit only survives a killed process.
    pub synced: bool,
}

pub struct Database {
    name: String,
    path: PathBuf,
    schema: Schema,
    connection: Slot,
}

type Cause = Box<dyn std::error::Error>;

/// A busy handler that retries for about 10 s. SQLite's default handler sleeps so long that it would seldom get the
/// lock between a busy worker's commits.
fn retry_when_busy(tries: i32) -> bool {
    std::thread::sleep(Duration::from_micros(400));
    tries < 20_000
}

fn migrate(connection: &mut Connection, migrations: &[&str]) -> Result<(), Cause> {
    let pending = |connection: &Connection| -> Result<_, Cause> {
        let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        let latest = migrations.len();
        let too_new_error =
            || format!("written by a newer Tidegate (format {format}; this one reads up to {latest})").into();
        migrations.get(format as usize..).ok_or_else(too_new_error)
    };
    if !pending(connection)?.is_empty() {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        pending(&transaction)?.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
        transaction.pragma_update(None, "user_version", migrations.len() as u32)?;
        transaction.commit()?;
    }
    Ok(())
}

/// Creates the file with owner-only permissions, or removes other users' permissions from it. SQLite copies the
/// permissions to its WAL and shared-memory files.
fn restrict_to_owner(dir: &Path, path: &Path) -> io::Result<()> {
    if !path.try_exists()? {
        // Close the file before renaming it, since closing a file drops the process's locks on it. If another process
        // creates the file first, that one is kept.
        let _ = tempfile::NamedTempFile::new_in(dir)?.into_temp_path().persist_noclobber(path);
    }
    for suffix in ["", "-wal", "-shm"] {
        let mut file = path.as_os_str().to_owned();
        file.push(suffix);
        // Ignore failures: some file systems have no modes, and the file may belong to another user.
        let _ = fs::metadata(&file)
            .and_then(|found| fs::set_permissions(&file, Permissions::from_mode(found.permissions().mode() & 0o700)));
    }
    Ok(())
}

fn connect(path: &Path, schema: Schema) -> Result<Connection, Cause> {
    let mut connection = Connection::open(path)?;
    if schema.synced { connection.busy_handler(Some(retry_when_busy)) } else { connection.busy_timeout(BUSY_TIMEOUT) }?;
    connection.set_prepared_statement_cache_capacity(64);
    // Processes that start together race to switch to WAL mode, and SQLite's busy timeout does not retry this step.
    let mut tries = 0..100;
    while let Err(error) = connection.pragma_update(None, "journal_mode", "WAL") {
        if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || tries.next().is_none() {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    connection.pragma_update(None, "synchronous", if schema.synced { "FULL" } else { "NORMAL" })?;
    // On macOS a plain sync leaves the data in the drive's cache.
    connection.pragma_update(None, "fullfsync", schema.synced)?;
    migrate(&mut connection, schema.migrations)?;
    Ok(connection)
}

impl Database {
    /// Opens the database. Without a directory, it is temporary and private to this process. Blocks.
    pub fn open(data_dir: Option<&Path>, file_name: &str, schema: Schema) -> Result<Database, StoreError> {
        let path = data_dir.map(|dir| dir.join(file_name)).unwrap_or_default();
        let name = data_dir.map_or("the temporary store".into(), |_| path.display().to_string());
        let open = || -> Result<Connection, Cause> {
            // Restrict access, since answers and task results are stored here.
            if let Some(dir) = data_dir {
                DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
                restrict_to_owner(dir, &path)?;
            }
            connect(&path, schema)
        };
        let _fork_guard = fork::block_forks();
        let connection = open().map_err(|cause| StoreError { message: format!("{name}: {cause}"), permanent: true })?;
        Ok(Database { name, path, schema, connection: fork::slot(connection, data_dir.is_some()) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> StoreError {
        StoreError { message: format!("{}: {cause}", self.name), permanent: false }
    }

    /// Runs `work` on the connection. Blocks, and delays any fork until `work` is done.
    pub fn with<T>(&self, work: impl FnOnce(&mut Connection) -> T) -> Result<T, StoreError> {
        let _fork_guard = fork::block_forks();
        let mut slot = match self.schema.synced {
            true => self.connection.lock(),
            false => self.connection.try_lock_for(2 * BUSY_TIMEOUT).ok_or_else(|| self.error("the store is busy"))?,
        };
        let connection =
            slot.take().map_or_else(|| connect(&self.path, self.schema), Ok).map_err(|cause| self.error(cause))?;
        Ok(work(slot.insert(connection)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMATS: &[&str] = &[
        "CREATE TABLE notes (text); INSERT INTO notes VALUES ('kept')",
        "ALTER TABLE notes ADD author DEFAULT 'none'",
    ];

    fn open(dir: &Path, migrations: &'static [&'static str]) -> Result<Database, StoreError> {
        Database::open(Some(dir), "notes.db", Schema { migrations, synced: true })
    }

    fn read(database: &Database, query: &str) -> String {
        database.with(|connection| connection.query_row(query, [], |row| row.get(0))).unwrap().unwrap()
    }

    #[test]
    fn an_older_file_is_migrated_whole_or_not_at_all_and_a_newer_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        open(dir.path(), &FORMATS[..1]).unwrap();
        assert!(open(dir.path(), &["", "DELETE FROM notes; nonsense"]).is_err());
        assert_eq!(
            read(&open(dir.path(), FORMATS).unwrap(), "SELECT group_concat(text || author) FROM notes"),
            "keptnone"
        );
        let refusal = open(dir.path(), &FORMATS[..1]).err().unwrap().message;
        assert!(refusal.contains("newer Tidegate (format 2; this one reads up to 1)"), "{refusal}");
    }

    #[test]
    fn a_corrupt_file_is_refused_by_name_and_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("notes.db");
        std::fs::write(&file, "not a database, but precious to someone").unwrap();
        assert!(open(dir.path(), FORMATS).err().unwrap().message.contains("notes.db"));
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "not a database, but precious to someone");
    }
}
