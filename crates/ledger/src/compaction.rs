//! Merges the log into the hours' blocks, and deletes old months.

use std::collections::BTreeMap;

use tidegate_store::{Block, LedgerStore, StoreError};
use tokio::task::spawn_blocking;

use crate::Totals;
use crate::calendar::{Hour, Month};
use crate::format::{Log, Logged, SERIES_BLOCK, decode_block, encode, position_of, read_block};
use crate::hour_block::HourBlock;
use crate::names::Series;

/// The current month, and the 13 before it.
const KEPT_MONTHS: usize = 14;

/// A line of the log: its position, the number of its series, and its totals.
type NumberedLine = (u64, u32, Totals);
type NumberedHours = BTreeMap<Hour, Vec<NumberedLine>>;

/// Returns the lines with their series' numbers, and the new list of series if it has grown.
fn number_lines(
    list: &Option<Block>,
    hours: BTreeMap<Hour, Vec<Logged>>,
) -> Result<(NumberedHours, Option<Vec<u8>>), StoreError> {
    let mut series = Series::from_list(decode_block(list)?);
    let count = series.len();
    let mut number = |line: Logged| (line.position, series.number_of(line.names), line.totals);
    let hours = hours.into_iter().map(|(hour, lines)| (hour, lines.into_iter().map(&mut number).collect())).collect();
    Ok((hours, (series.len() > count).then(|| encode(&series.to_list()))))
}

fn merge(block: &Option<Block>, lines: &[NumberedLine]) -> Result<Vec<u8>, StoreError> {
    let old = HourBlock::decode(block)?;
    let mut sums: BTreeMap<_, _> = (0..old.len()).map(|row| (old.series(row), old.totals(row))).collect();
    for (_, series, totals) in lines.iter().filter(|(position, ..)| *position > position_of(block)) {
        sums.entry(*series).or_default().add(totals);
    }
    Ok(HourBlock::encode(&sums))
}

/// Returns `false` if another process has changed one of the month's blocks meanwhile.
async fn compact_month(
    store: &dyn LedgerStore,
    month: Month,
    hours: BTreeMap<Hour, Vec<Logged>>,
    through: u64,
) -> Result<bool, StoreError> {
    let list = read_block(store, month, SERIES_BLOCK).await?;
    let old_through = position_of(&list);
    // Work on a large block must not delay the calls that share this thread.
    let (hours, grown_list) = spawn_blocking(move || number_lines(&list, hours)).await??;
    if let Some(body) = grown_list
        && !(old_through < through
            && store.swap_block(month.0, SERIES_BLOCK, old_through, Block { through, body }).await?)
    {
        return Ok(false);
    }
    for (hour, lines) in hours {
        let block = read_block(store, month, hour.0).await?;
        let old_through = position_of(&block);
        if old_through < through {
            let body = spawn_blocking(move || merge(&block, &lines)).await??;
            if !store.swap_block(month.0, hour.0, old_through, Block { through, body }).await? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Gives way if another process is compacting. Whatever is left in the log waits for the next compaction.
pub async fn compact(store: &dyn LedgerStore, now: Hour) -> Result<(), StoreError> {
    let Log { months, end } = Log::read(store).await?;
    for (month, hours) in months {
        if !compact_month(store, month, hours, end).await? {
            return Ok(());
        }
    }
    store.trim_log(end).await?;
    // A month must be old by count as well as by the clock, so that a clock that is years ahead cannot empty the
    // ledger.
    for month in store.months().await?.into_iter().rev().skip(KEPT_MONTHS) {
        if month + KEPT_MONTHS as u32 <= now.month().0 {
            store.delete_month(month).await?;
        }
    }
    Ok(())
}
