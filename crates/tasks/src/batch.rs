//! Batch support: a stable run id for each item, and a progress bar.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{FormattedDuration, ProgressBar, ProgressStyle};
use rusqlite::Connection;

use crate::{Error, Json, Name, checked_name, checked_run_id};

/// How often progress is written where there is no terminal.
const LINE_INTERVAL: Duration = Duration::from_secs(15);
/// The time constant of the moving average that estimates the time left. Rate limits allow a burst of a minute's worth
/// of calls at the start, so an overall average would be too optimistic.
const RATE_WINDOW_SECS: f64 = 30.0;

/// Counts the occurrences of each key, in a temporary file so that memory stays bounded.
pub struct KeyCounter(Connection);

impl KeyCounter {
    pub fn new() -> Result<KeyCounter, Error> {
        let connection = Connection::open("")?;
        connection.execute_batch(
            "PRAGMA journal_mode = OFF; CREATE TABLE seen (key TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID; BEGIN",
        )?;
        Ok(KeyCounter(connection))
    }

    /// Counts one occurrence of `key` and returns its total.
    pub fn add(&self, key: &str) -> Result<u32, Error> {
        let add = "INSERT INTO seen VALUES (?1, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count";
        Ok(self.0.prepare_cached(add)?.query_row([key], |row| row.get(0))?)
    }

    pub fn contains(&self, key: &str) -> Result<bool, Error> {
        Ok(self.0.prepare_cached("SELECT 1 FROM seen WHERE key = ?1")?.exists([key])?)
    }
}

/// Derives a run id from the item's content, not its position, so that adding or removing other items reruns nothing.
pub fn batch_run_id(batch: &str, item: &Json, repeats: &KeyCounter) -> Result<Name, Error> {
    let (batch, digest) = (checked_name("id", batch)?, item.digest());
    match repeats.add(&digest)? {
        1 => checked_run_id(&format!("{batch}/{digest}")),
        count => checked_run_id(&format!("{batch}/{digest}-{count}")),
    }
}

/// Shows on standard error how far a batch has got.
pub struct BatchProgress {
    bar: ProgressBar,
    total: Option<u64>,
    done: u64,
    failed: u64,
    started: Instant,
    /// An exponentially decayed count of the items that this process has run.
    recent_items: f64,
    last_item: Instant,
    /// When the last progress line was written. `None` on a terminal.
    last_line: Option<Instant>,
}

impl BatchProgress {
    pub fn new(total: Option<u64>) -> BatchProgress {
        let template = if total.is_some() { "{wide_bar} {msg}" } else { "{spinner} {msg}" };
        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
        bar.set_style(ProgressStyle::with_template(template).expect("the templates are valid"));
        let now = Instant::now();
        let last_line = (!std::io::stderr().is_terminal()).then_some(now);
        BatchProgress { bar, total, done: 0, failed: 0, started: now, recent_items: 0.0, last_item: now, last_line }
    }

    /// Counts one finished item. One that an earlier batch finished does not affect the estimate of the time left.
    pub fn advance(&mut self, failed: bool, was_already_done: bool) {
        let now = Instant::now();
        self.recent_items = self.recent_items * (-(now - self.last_item).as_secs_f64() / RATE_WINDOW_SECS).exp()
            + f64::from(!was_already_done);
        (self.done, self.failed, self.last_item) = (self.done + 1, self.failed + u64::from(failed), now);
        if self.last_line.is_none() {
            self.bar.set_message(self.describe());
            self.bar.set_position(self.done);
        } else if self.last_line.is_some_and(|last| now - last >= LINE_INTERVAL) {
            self.last_line = Some(now);
            let _ = writeln!(std::io::stderr(), "tidegate: {}", self.describe());
        }
    }

    fn describe(&self) -> String {
        let window_secs = RATE_WINDOW_SECS * (1.0 - (-self.started.elapsed().as_secs_f64() / RATE_WINDOW_SECS).exp());
        let time_left = self.total.and_then(|total| {
            Duration::try_from_secs_f64(total.saturating_sub(self.done) as f64 * window_secs / self.recent_items).ok()
        });
        let total = self.total.map_or(String::new(), |total| format!(" of {total}"));
        let time_left = time_left.map_or(String::new(), |time_left| format!(", {} left", FormattedDuration(time_left)));
        format!("{}{total} done, {} failed{time_left}", self.done, self.failed)
    }
}

impl Drop for BatchProgress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
