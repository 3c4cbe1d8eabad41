//! Adaptive spinning. Waking a thread costs about as much as a synced commit, so a thread whose last wait was short
//! spins briefly before it sleeps.

use std::time::{Duration, Instant};

const MAX_SPIN: Duration = Duration::from_micros(250);

/// Tracks how long one thread waits. The thread spins only if its last wait was short.
#[derive(Default)]
pub struct SpinWait {
    since: Option<Instant>,
    was_short: bool,
}

impl SpinWait {
    pub fn begin_wait(&mut self) {
        self.since = Some(Instant::now());
    }

    /// Whether to yield and check again instead of sleeping.
    pub fn should_spin(&self) -> bool {
        self.was_short && self.since.is_some_and(|since| since.elapsed() < MAX_SPIN)
    }

    pub fn end_wait(&mut self) {
        self.was_short = self.since.take().map_or(self.was_short, |since| since.elapsed() < MAX_SPIN);
    }
}
