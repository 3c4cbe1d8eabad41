//! Waking a thread costs about as much as a synced commit. One whose last wait was short stays awake for the next.

use std::time::{Duration, Instant};

const SHORT: Duration = Duration::from_micros(250);

/// The waits of one thread. It costs nothing while they are long.
#[derive(Default)]
pub struct SpinWait {
    since: Option<Instant>,
    was_short: bool,
}

impl SpinWait {
    pub fn begin_wait(&mut self) {
        self.since = Some(Instant::now());
    }

    /// Whether to yield and look again, rather than sleep.
    pub fn stays_awake(&self) -> bool {
        self.was_short && self.since.is_some_and(|since| since.elapsed() < SHORT)
    }

    pub fn end_wait(&mut self) {
        self.was_short = self.since.take().map_or(self.was_short, |since| since.elapsed() < SHORT);
    }
}
