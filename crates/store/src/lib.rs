//! Storage that replicas share and that survives restarts: a log, a snapshot that replaces the log's older part,
//! expiring records, and tables with a size cap. All values are opaque bytes.
//!
//! Start with the [`Store`] trait. [`Sqlite`] implements it for the processes of one machine, and [`Redis`] for many
//! machines.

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

pub const MAX_BATCHES_PER_READ: usize = 256;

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

/// A position in the log; later ones are greater. It is a Redis stream id, or an SQLite row id and zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub u64, pub u64);

/// What one replica appends to the log at one time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub author: Replica,
    /// The batch's sequence number among its author's batches.
    pub number: u64,
    /// Empty when the replica that wrote the batch reads it back.
    pub body: Vec<u8>,
}

/// The result of [`Store::exchange`]: the batches after a position in the log.
#[derive(Debug)]
pub struct Tail {
    /// Changes when the store has lost its data.
    pub epoch: u64,
    /// The store's clock, which all replicas follow.
    pub now: Time,
    pub batches: Vec<(Position, Batch)>,
    /// The log ends before the position that was asked for, as it can after a failover.
    pub rewound: bool,
    /// The log was trimmed past the position that was asked for. The snapshot covers the missing part.
    pub trimmed: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Swap {
    Done,
    /// The record did not match the expected value. Holds the actual value.
    Found(Option<Vec<u8>>),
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

    /// Appends `batches`, and then reads up to [`MAX_BATCHES_PER_READ`] batches that follow the position `after`.
    async fn exchange(&self, me: Replica, batches: &[Batch], after: Position) -> Result<Tail, StoreError>;

    async fn snapshot(&self) -> Result<Option<(Position, Vec<u8>)>, StoreError>;

    /// Stores a snapshot taken at position `at`, unless a later one is stored. Trims the log before `keep_from`.
    async fn save_snapshot(&self, at: Position, body: Vec<u8>, keep_from: Position) -> Result<(), StoreError>;

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError>;

    /// Compare-and-swap: replaces a record if it equals `old`. `None` means no record; a record is never empty.
    async fn swap(&self, key: &str, old: Option<&[u8]>, new: Option<&[u8]>, ttl: Duration) -> Result<Swap, StoreError>;

    async fn get_capped(&self, table: CappedTable, key: &str) -> Result<Option<Vec<u8>>, StoreError>;

    /// Adds or replaces an entry, unless the entry alone exceeds the table's cap.
    async fn put_capped(&self, table: CappedTable, key: &str, body: &[u8], ttl: Duration) -> Result<(), StoreError>;
}
