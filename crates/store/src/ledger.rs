//! The storage under the usage ledger: a log of new entries, and the blocks that they are merged into.

use async_trait::async_trait;
use tidegate_policy::Time;

use crate::StoreError;

/// The most entries that one read of the log returns.
pub(crate) const MAX_ENTRIES_PER_READ: usize = 256;

/// An entry of the log. Its position is that of the entry before it, plus its own size in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogEntry {
    pub position: u64,
    pub body: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// The block has all that belongs in it from the log's entries up to this position.
    pub through: u64,
    pub body: Vec<u8>,
}

/// Blocks are grouped by month, and numbered within it. No method shares a connection with the rate limits.
#[async_trait]
pub trait LedgerStore: Send + Sync {
    /// Adds an entry to the log, and returns its position. After an error, repeat the call with the same `writer` and
    /// `number`: if the entry was added after all, that returns `None`.
    async fn append(&self, writer: u64, number: u64, body: &[u8]) -> Result<Option<u64>, StoreError>;

    /// Like `append`, but returns `None` if any process has added an entry with this `id` in the last 90 days.
    async fn append_once(&self, id: u64, body: &[u8]) -> Result<Option<u64>, StoreError>;

    /// The next entries after a position. Empty at the end of the log.
    async fn read_log(&self, after: u64) -> Result<Vec<LogEntry>, StoreError>;

    async fn trim_log(&self, through: u64) -> Result<(), StoreError>;

    /// The months that have blocks, oldest first.
    async fn months(&self) -> Result<Vec<u32>, StoreError>;

    async fn read_blocks(&self, month: u32, numbers: &[u32]) -> Result<Vec<Option<Block>>, StoreError>;

    /// Writes a block if the stored one has the position `old_through`, which is zero for a missing block. Returns
    /// `false` if it has another, or if the log no longer has the entry at the new block's position.
    async fn swap_block(&self, month: u32, number: u32, old_through: u64, new: Block) -> Result<bool, StoreError>;

    async fn delete_month(&self, month: u32) -> Result<(), StoreError>;

    /// Records that the store which holds the rate limits has lost data. Does nothing if the ledger is kept elsewhere.
    async fn note_loss(&self, _at: Time) -> Result<(), StoreError> {
        Ok(())
    }

    async fn last_loss(&self) -> Result<Option<Time>, StoreError> {
        Ok(None)
    }
}
