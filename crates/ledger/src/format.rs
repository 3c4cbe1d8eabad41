//! The stored format: one byte for its version, then Postcard.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidegate_store::{Block, LedgerStore, StoreError};

use crate::calendar::{Hour, Month};
use crate::{Names, Totals};

const FORMAT: u8 = 1;

/// The number of the block that lists a month's series. Every other block has the number of its hour.
pub(crate) const SERIES_BLOCK: u32 = u32::MAX;

/// The body of an entry of the log.
pub(crate) type Entry<Text = Names> = Vec<(Hour, Text, Totals)>;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![FORMAT];
    postcard::to_extend(value, &mut bytes).expect("plain data written to memory");
    bytes
}

fn unreadable(why: &str) -> StoreError {
    StoreError { message: format!("a part of the usage ledger {why}"), permanent: true }
}

pub(crate) fn damaged() -> StoreError {
    unreadable("is damaged")
}

fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, StoreError> {
    match bytes.split_first() {
        Some((&FORMAT, rest)) => postcard::from_bytes(rest).map_err(|_| damaged()),
        _ => Err(unreadable("was written by a newer Tidegate")),
    }
}

/// A missing block is empty.
pub(crate) fn decode_block<'a, T: Deserialize<'a> + Default>(block: &'a Option<Block>) -> Result<T, StoreError> {
    block.as_ref().map_or(Ok(T::default()), |block| decode(&block.body))
}

pub(crate) fn position_of(block: &Option<Block>) -> u64 {
    block.as_ref().map_or(0, |block| block.through)
}

pub(crate) async fn read_block(
    store: &dyn LedgerStore,
    month: Month,
    number: u32,
) -> Result<Option<Block>, StoreError> {
    Ok(store.read_blocks(month.0, &[number]).await?.pop().flatten())
}

/// One line of an entry of the log.
pub(crate) struct Logged {
    pub position: u64,
    pub names: Names,
    pub totals: Totals,
}

#[derive(Default)]
pub(crate) struct Log {
    pub months: BTreeMap<Month, BTreeMap<Hour, Vec<Logged>>>,
    /// The position of the last entry.
    pub end: u64,
}

impl Log {
    /// Read the log before the blocks. An entry that is trimmed meanwhile is then already in its block.
    pub async fn read(store: &dyn LedgerStore) -> Result<Log, StoreError> {
        let mut log = Log::default();
        loop {
            let entries = store.read_log(log.end).await?;
            if entries.is_empty() {
                return Ok(log);
            }
            for entry in entries {
                log.end = entry.position;
                for (hour, names, totals) in decode::<Entry>(&entry.body)? {
                    let lines = log.months.entry(hour.month()).or_default().entry(hour).or_default();
                    lines.push(Logged { position: entry.position, names, totals });
                }
            }
        }
    }
}
