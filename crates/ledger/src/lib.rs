//! The usage ledger: what was used and spent in each hour, by team, Tidegate key, agent and model.
//!
//! A [`Recorder`] sums charges in memory and appends them to a log in the store. From time to time, `compact` merges
//! the log into one block for each hour. [`report`] reads both.
//!
//! A block records how much of the log it has, so every entry counts once. That holds without a lock, even if several
//! processes compact at once, or one dies part of the way.

mod calendar;
mod compaction;
mod export;
mod format;
mod groups;
mod hour_block;
mod names;
mod query;
mod recorder;
mod report;
mod totals;

pub use calendar::Hour;
pub use compaction::compact;
pub use export::export;
pub use names::{Names, OTHER};
pub use query::{Column, Format, Query, QueryText};
pub use recorder::Recorder;
pub use report::{ReportError, Row, incompleteness, report};
pub use tidegate_store::LedgerStore;
pub use totals::Totals;
