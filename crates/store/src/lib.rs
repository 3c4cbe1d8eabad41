//! What replicas share, and what outlives them: a log, a snapshot that stands for its older part, and records that
//! expire, some in tables of a capped size. SQLite serves the processes of one machine, and Redis those of many. Neither
//! knows what the bytes mean.

mod database;
mod fork;
mod redis;
mod sqlite;

use std::time::Duration;

use async_trait::async_trait;
use tidegate_policy::{Replica, Time};

pub use crate::database::{Database, Schema};
pub use crate::fork::{SqlitePause, close_for_fork};
pub use crate::redis::{Redis, RedisAddress};
pub use crate::sqlite::{Sqlite, WallClock};

/// The most batches that one exchange returns.
pub const PAGE: usize = 256;

/// What an entry of a capped table counts for besides its body: its key and its indexes.
const ENTRY_OVERHEAD: usize = 256;

/// Never holds a password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    pub message: String,
    /// Trying again will not help.
    pub permanent: bool,
}

/// A place in the log. Later entries have greater positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub u64, pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub author: Replica,
    pub number: u64,
    /// Empty when it is read back by its author.
    pub body: Vec<u8>,
}

#[derive(Debug)]
pub struct Tail {
    /// Changes when the store has lost its data.
    pub epoch: u64,
    /// The store's own clock, which all replicas go by.
    pub now: Time,
    pub batches: Vec<(Position, Batch)>,
    /// The log ends before the position that was asked for, as it can after a failover.
    pub rewound: bool,
    /// The log no longer reaches back to it. What is missing is in the snapshot.
    pub cut: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Swap {
    Done,
    /// The record was not as expected, but this.
    Found(Option<Vec<u8>>),
}

/// A table whose entries take at most `max_bytes` together. Those that expire first make room for a new one.
#[derive(Clone, Copy, Debug)]
pub struct CappedTable {
    pub name: &'static str,
    pub max_bytes: usize,
}

impl CappedTable {
    pub fn can_hold(&self, body_bytes: usize) -> bool {
        body_bytes + ENTRY_OVERHEAD <= self.max_bytes
    }
}

/// Every call ends within a few seconds, whatever the store does.
#[async_trait]
pub trait Store: Send + Sync {
    /// Whether it is on this machine, so that what it has taken can always be read.
    fn is_local(&self) -> bool {
        false
    }

    /// Appends `batches`, and then reads up to [`PAGE`] from after `after`.
    async fn exchange(&self, me: Replica, batches: &[Batch], after: Position) -> Result<Tail, StoreError>;

    async fn snapshot(&self) -> Result<Option<(Position, Vec<u8>)>, StoreError>;

    /// Stores a snapshot as of `at` unless there is a later one, and drops the log before `keep_from`.
    async fn save_snapshot(&self, at: Position, body: Vec<u8>, keep_from: Position) -> Result<(), StoreError>;

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError>;

    /// Replaces a record if it is `old`. `None` stands for no record; a record is never empty.
    async fn swap(&self, key: &str, old: Option<&[u8]>, new: Option<&[u8]>, keep: Duration)
    -> Result<Swap, StoreError>;

    async fn get_capped(&self, table: CappedTable, key: &str) -> Result<Option<Vec<u8>>, StoreError>;

    /// Adds or replaces an entry, unless the table cannot hold it.
    async fn put_capped(&self, table: CappedTable, key: &str, body: &[u8], keep: Duration) -> Result<(), StoreError>;
}
