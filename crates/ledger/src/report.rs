//! Sums the ledger into rows. Only one period's rows are in memory at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;

use tidegate_policy::FastHashMap;
use tidegate_store::{LedgerStore, StoreError};

use crate::calendar::{Hour, Month};
use crate::format::{HourTotals, Log, Logged, SERIES_BLOCK, decode_block, position_of, read_block};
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

/// The sums of the current period, by *group*: the series that have the same names in the query's columns.
struct Sums<'q, Sink> {
    query: &'q Query,
    on_row: Sink,
    group_numbers: FastHashMap<Names, u32>,
    groups: Vec<Names>,
    sums: Vec<Totals>,
    /// The groups whose sums are not zero.
    used: Vec<u32>,
    /// An hour of the current period.
    hour: Hour,
    total: Totals,
}

impl<Sink: FnMut(Row) -> io::Result<()>> Sums<'_, Sink> {
    fn group_of(&mut self, names: &Names<impl AsRef<str>>) -> Option<u32> {
        let number = self.group_numbers.entry(self.query.group_of(names)?).or_insert_with_key(|group| {
            self.groups.push(group.clone());
            self.sums.push(Totals::default());
            self.groups.len() as u32 - 1
        });
        Some(*number)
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
        ranked.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| groups[a.1 as usize].cmp(&groups[b.1 as usize])));
        let start = hour.start();
        let times = ["%Y-%m-%dT%H:00Z", "%Y-%m-%d", "%Y-%m"].map(|format| start.strftime(format).to_string());
        let others = Names { team: OTHER.into(), key: OTHER.into(), agent: OTHER.into(), model: OTHER.into() };
        let (mut cells, mut rest) = (Vec::new(), None::<Totals>);
        let shown = ranked.len().min(query.limit);
        for (_, group) in &ranked[shown..] {
            rest.get_or_insert_default().add(&std::mem::take(&mut sums[*group as usize]));
        }
        let rows = ranked[..shown]
            .iter()
            .map(|(_, group)| (&groups[*group as usize], std::mem::take(&mut sums[*group as usize])));
        for (names, totals) in rows.chain(rest.map(|rest| (&others, rest))) {
            cells.clear();
            cells.extend(query.by.iter().map(|column| match column {
                Column::Hour | Column::Day | Column::Month => &*times[*column as usize],
                Column::Team => &names.team,
                Column::Key => &names.key,
                Column::Agent => &names.agent,
                Column::Model => &names.model,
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
                let series: HourTotals = decode_block(&block)?;
                // The list of series only grows, and is written before the blocks that use it.
                if series.last().is_some_and(|(number, _)| *number as usize >= groups.len()) {
                    groups = self.read_groups(store, month).await?;
                }
                self.move_to(hour)?;
                for (number, totals) in &series {
                    if let Some(Some(group)) = groups.get(*number as usize) {
                        self.add(*group, totals);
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

/// Calls `on_row` for each row, oldest period first, and returns the sum of the rows.
pub async fn report(
    store: &dyn LedgerStore,
    query: &Query,
    on_row: impl FnMut(Row) -> io::Result<()>,
) -> Result<Totals, ReportError> {
    let mut log = Log::read(store).await?;
    let months: BTreeSet<_> = store.months().await?.into_iter().map(Month).chain(log.months.keys().copied()).collect();
    let (group_numbers, groups, sums, used, total) = Default::default();
    let mut sums = Sums { query, on_row, group_numbers, groups, sums, used, hour: Hour(0), total };
    for month in months {
        sums.add_month(store, month, log.months.remove(&month).unwrap_or_default()).await?;
    }
    sums.finish_period()?;
    Ok(sums.total)
}
