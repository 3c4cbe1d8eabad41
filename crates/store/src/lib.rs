//! Storage that replicas share and that survives restarts: rows of counters (see
//! [`Row`](tidegate_policy::Row)), expiring records, tables with a size cap, and mailboxes.
//!
//! Start with the [`Store`] trait. [`Sqlite`] implements it for the processes of one machine, and [`Redis`] for many
//! machines. The usage ledger has its own trait, [`LedgerStore`].

mod database;
mod fork;
mod ledger;
mod redis;
mod sqlite;
mod sqlite_ledger;

use std::time::Duration;

use async_trait::async_trait;
use tidegate_policy::{DecodeError, Index, Replica, Report, View};

pub use crate::database::{Database, Schema};
pub use crate::fork::{SqlitePause, close_for_fork};
pub use crate::ledger::{Block, LedgerStore, LogEntry};
pub use crate::redis::{Redis, RedisAddress, RedisLedger};
pub use crate::sqlite::{Sqlite, WallClock};
pub use crate::sqlite_ledger::SqliteLedger;

/// The most keys that one read of an index returns from one shard.
const MAX_KEYS_PER_READ: usize = 128;

/// Bytes added to the size of each entry in a capped table, to account for its key and indexes.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// A failed store operation. The message never holds a password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    pub message: String,
    /// Trying again will not help.
    pub permanent: bool,
}

impl From<DecodeError> for StoreError {
    fn from(error: DecodeError) -> StoreError {
        StoreError { message: error.to_string(), permanent: true }
    }
}

impl From<tokio::task::JoinError> for StoreError {
    fn from(error: tokio::task::JoinError) -> StoreError {
        StoreError { message: error.to_string(), permanent: false }
    }
}

/// How far an index has been read, in each of its shards.
#[derive(Clone, Debug, Default)]
pub struct Cursor(Vec<u64>);

/// The keys of rows that were written after a [`Cursor`].
#[derive(Debug)]
pub struct Changes {
    pub keys: Vec<String>,
    pub cursor: Cursor,
    pub has_more: bool,
}

/// The snapshot and the log in which format 1 kept limits and spending.
#[derive(Debug)]
pub struct Format1 {
    /// Changes when either is written to.
    pub mark: String,
    pub snapshot: Option<Vec<u8>>,
    /// Each batch with its author, and its number among the author's.
    pub batches: Vec<(Replica, u64, Vec<u8>)>,
}

/// Why a store that still answers cannot be trusted to keep everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StoreWarning {
    Full,
    Evicting,
    Denying,
}

impl StoreWarning {
    pub const ALL: [StoreWarning; 3] = [StoreWarning::Full, StoreWarning::Evicting, StoreWarning::Denying];
}

#[derive(Debug, PartialEq, Eq)]
pub enum Swap {
    Done,
    /// The record did not match the expected value. Holds the actual value.
    Found(Option<Vec<u8>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Peek,
    /// Removes the messages that it returns.
    Take,
}

/// A table whose entries total at most `max_bytes`. The entries that expire soonest are evicted to make room.
#[derive(Clone, Copy, Debug)]
pub struct CappedTable {
    pub name: &'static str,
    pub max_bytes: usize,
}

impl CappedTable {
    pub fn can_hold(&self, body_bytes: usize) -> bool {
        body_bytes + ENTRY_OVERHEAD_BYTES <= self.max_bytes
    }
}

/// A shared store. Every method returns within a few seconds, even if the store hangs.
#[async_trait]
pub trait Store: Send + Sync {
    /// Whether the store is on this machine, and so cannot become unreachable.
    fn is_local(&self) -> bool {
        false
    }

    /// Applies each report to its row atomically, and returns the views in the same order. After an error, any of the
    /// reports may have been applied.
    async fn renew(&self, reports: &[Report]) -> Result<Vec<View>, StoreError>;

    async fn changes(&self, index: Index, after: &Cursor) -> Result<Changes, StoreError>;

    /// Returns `None` if the store has no such data, or if its mark is `known_mark`.
    async fn format_1(&self, known_mark: &str) -> Result<Option<Format1>, StoreError>;

    /// Examines the store. Returns what is wrong with it, or was a moment ago, each with its cause.
    async fn warnings(&self) -> Vec<(StoreWarning, String)> {
        Vec::new()
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError>;

    /// Compare-and-swap: replaces a record if it equals `old`. `None` means no record; a record is never empty.
    async fn swap(&self, key: &str, old: Option<&[u8]>, new: Option<&[u8]>, ttl: Duration) -> Result<Swap, StoreError>;

    /// Leaves a message in a mailbox, in place of the sender's last one there.
    async fn post(&self, mailbox: &str, sender: u32, body: &[u8], ttl: Duration) -> Result<(), StoreError>;

    /// Returns the messages that have not expired, each with its sender.
    async fn read_mailbox(&self, mailbox: &str, reading: Reading) -> Result<Vec<(u32, Vec<u8>)>, StoreError>;

    async fn get_capped(&self, table: CappedTable, key: &str) -> Result<Option<Vec<u8>>, StoreError>;

    /// Adds or replaces an entry, unless the entry alone exceeds the table's cap.
    async fn put_capped(&self, table: CappedTable, key: &str, body: &[u8], ttl: Duration) -> Result<(), StoreError>;
}
