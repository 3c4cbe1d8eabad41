//! Sums the ledger into rows. Only one period's rows are in memory at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;

use tidegate_store::{LedgerStore, StoreError};

use crate::calendar::{Hour, Month};
use crate::format::{Log, Logged, SERIES_BLOCK, decode_block, position_of, read_block};
use crate::groups::Groups;
use crate::hour_block::HourBlock;
use crate::{Column, Names, OTHER, Query, Totals};

const HOURS_PER_READ: usize = 24;

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error("cannot read the usage ledger: {0}")]
    Store(#[from] StoreError),
    #[error(transparent)]
    Output(#[from] io::Error),
}

pub struct Row<'a> {
    /// One for each of the query's `by` columns. A missing name is empty.
    pub cells: &'a [&'a str],
    pub totals: Totals,
}

/// The sums of the current period, by group.
struct Sums<'q, Sink> {
    query: &'q Query,
    on_row: Sink,
    groups: Groups,
    sums: Vec<Totals>,
    /// The groups whose sums are not zero.
    used: Vec<u32>,
    /// An hour of the current period.
    hour: Hour,
    total: Totals,
}

impl<Sink: FnMut(Row) -> io::Result<()>> Sums<'_, Sink> {
    fn group_of(&mut self, names: &Names<impl AsRef<str>>) -> Option<u32> {
        let number = self.groups.number_of(self.query.group_of(names)?);
        self.sums.resize(self.groups.len(), Totals::default());
        Some(number)
    }

    #[inline]
    fn add(&mut self, group: u32, totals: &Totals) {
        let sum = &mut self.sums[group as usize];
        if sum.calls == 0 && *sum == Totals::default() && *totals != Totals::default() {
            self.used.push(group);
        }
        sum.add(totals);
    }

    fn move_to(&mut self, hour: Hour) -> io::Result<()> {
        if self.query.period_of(hour) != self.query.period_of(self.hour) {
            self.finish_period()?;
        }
        self.hour = hour;
        Ok(())
    }

    /// Passes on the period's rows, dearest first.
    fn finish_period(&mut self) -> io::Result<()> {
        let Sums { query, on_row, groups, sums, used, hour, total, .. } = self;
        let mut ranked: Vec<_> = used.drain(..).map(|group| (Reverse(sums[group as usize].nano_usd), group)).collect();
        let order =
            |a: &(_, u32), b: &(_, u32)| Ord::cmp(&a.0, &b.0).then_with(|| groups.names(a.1).cmp(&groups.names(b.1)));
        let shown = ranked.len().min(query.limit);
        if shown < ranked.len() {
            ranked.select_nth_unstable_by(shown, order);
        }
        ranked[..shown].sort_unstable_by(order);
        let start = hour.start();
        let times = ["%Y-%m-%dT%H:00Z", "%Y-%m-%d", "%Y-%m"].map(|format| start.strftime(format).to_string());
        let (mut cells, mut rest) = (Vec::new(), None::<Totals>);
        for (_, group) in &ranked[shown..] {
            rest.get_or_insert_default().add(&std::mem::take(&mut sums[*group as usize]));
        }
        let rows =
            ranked[..shown].iter().map(|(_, group)| (groups.names(*group), std::mem::take(&mut sums[*group as usize])));
        for ([team, key, agent, model], totals) in rows.chain(rest.map(|rest| ([OTHER; 4], rest))) {
            cells.clear();
            cells.extend(query.by.iter().map(|column| match column {
                Column::Hour | Column::Day | Column::Month => &*times[*column as usize],
                Column::Team => team,
                Column::Key => key,
                Column::Agent => agent,
                Column::Model => model,
            }));
            total.add(&totals);
            on_row(Row { cells: &cells, totals })?;
        }
        Ok(())
    }

    /// The group of each of the month's series.
    async fn read_groups(&mut self, store: &dyn LedgerStore, month: Month) -> Result<Vec<Option<u32>>, StoreError> {
        let block = read_block(store, month, SERIES_BLOCK).await?;
        Ok(decode_block::<Vec<Names<&str>>>(&block)?.iter().map(|names| self.group_of(names)).collect())
    }

    async fn add_month(
        &mut self,
        store: &dyn LedgerStore,
        month: Month,
        mut logged: BTreeMap<Hour, Vec<Logged>>,
    ) -> Result<(), ReportError> {
        let (whole, wanted) = (month.hours(), &self.query.hours);
        let hours: Vec<u32> = (whole.start.max(wanted.start).0..whole.end.min(wanted.end).0).collect();
        let mut groups = Vec::new();
        for hours in hours.chunks(HOURS_PER_READ) {
            for (hour, block) in hours.iter().copied().map(Hour).zip(store.read_blocks(month.0, hours).await?) {
                let rows = HourBlock::decode(&block)?;
                // The list of series only grows, and is written before the blocks that use it.
                if rows.len().checked_sub(1).is_some_and(|last| rows.series(last) as usize >= groups.len()) {
                    groups = self.read_groups(store, month).await?;
                }
                self.move_to(hour)?;
                for row in 0..rows.len() {
                    if let Some(Some(group)) = groups.get(rows.series(row) as usize) {
                        self.add(*group, &rows.totals(row));
                    }
                }
                for line in logged.remove(&hour).into_iter().flatten() {
                    if let Some(group) = self.group_of(&line.names).filter(|_| line.position > position_of(&block)) {
                        self.add(group, &line.totals);
                    }
                }
            }
        }
        Ok(())
    }
}

/// A warning for the reader, if the store has lost data that the report would have covered.
pub async fn incompleteness(store: &dyn LedgerStore, query: &Query) -> Result<Option<String>, StoreError> {
    let loss = store.last_loss().await?.filter(|at| query.hours.start <= Hour::of(*at));
    let time = loss.and_then(|at| jiff::Timestamp::from_second(at.0 as i64).ok());
    Ok(time.map(|time| format!("The store lost data at {time}, so usage before then may be missing.")))
}

/// Calls `on_row` for each row, oldest period first, and returns the sum of the rows.
pub async fn report(
    store: &dyn LedgerStore,
    query: &Query,
    on_row: impl FnMut(Row) -> io::Result<()>,
) -> Result<Totals, ReportError> {
    let mut log = Log::read(store).await?;
    let months: BTreeSet<_> = store.months().await?.into_iter().map(Month).chain(log.months.keys().copied()).collect();
    let (groups, sums, used, total) = Default::default();
    let mut sums = Sums { query, on_row, groups, sums, used, hour: Hour(0), total };
    for month in months {
        sums.add_month(store, month, log.months.remove(&month).unwrap_or_default()).await?;
    }
    sums.finish_period()?;
    Ok(sums.total)
}
