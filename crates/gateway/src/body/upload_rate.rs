//! Detects slow uploads. The required rate is higher while other requests wait for memory.

use std::time::Duration;

use tokio::time::Instant;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The longest allowed pause in the middle of a body.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The minimum average upload rate, after a grace period of `STALL_TIMEOUT`.
const MIN_BYTES_PER_SEC: f64 = 1000.0;
/// While other requests wait for memory, a body keeps its unused reservation only if, at its current rate, it would
/// fill the reservation within this many checks.
const CHECKS_TO_FILL: usize = 64;
/// While other requests wait for memory, a body must grow by 5% in each window of this length.
const GROWTH_WINDOW: Duration = Duration::from_secs(10);
/// A body smaller than this is never refused for blocking other requests.
const MIN_BLOCKING_BYTES: usize = 64 << 10;

pub(super) enum RateVerdict {
    Acceptable,
    /// Release the reserved memory that the body has not filled yet.
    ReleaseUnfilled,
    /// Refuse the request: its body grows too slowly while other requests wait for memory.
    BlocksOthers,
    /// Refuse the request: its body has stalled, or is below the minimum rate.
    TooSlow,
}

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    bytes: usize,
}

pub(super) struct UploadRate {
    started: Instant,
    last_growth: Instant,
    last_check: Sample,
    window_start: Sample,
}

impl UploadRate {
    pub fn new(now: Instant) -> UploadRate {
        let start = Sample { at: now, bytes: 0 };
        UploadRate { started: now, last_growth: now, last_check: start, window_start: start }
    }

    pub fn next_check(&self) -> Instant {
        self.last_check.at + CHECK_INTERVAL
    }

    /// Excludes time spent waiting for memory, during which the gateway was not reading the body.
    pub fn exclude_wait(&mut self, waited: Duration) {
        for time in [&mut self.started, &mut self.last_growth, &mut self.last_check.at, &mut self.window_start.at] {
            *time += waited;
        }
    }

    pub fn check(&mut self, now: Instant, received: usize, reserved: usize, has_waiters: bool) -> RateVerdict {
        if now < self.next_check() {
            return RateVerdict::Acceptable;
        }
        let sample = Sample { at: now, bytes: received };
        let new_bytes = received - std::mem::replace(&mut self.last_check, sample).bytes;
        if new_bytes > 0 {
            self.last_growth = now;
        }
        let mut is_lagging = false;
        if now >= self.window_start.at + GROWTH_WINDOW {
            is_lagging = received - std::mem::replace(&mut self.window_start, sample).bytes < received / 20;
        }
        let due_at_min_rate = self.started + Duration::from_secs_f64(received as f64 / MIN_BYTES_PER_SEC);
        if now >= self.last_growth.min(due_at_min_rate) + STALL_TIMEOUT {
            RateVerdict::TooSlow
        } else if has_waiters && is_lagging && received >= MIN_BLOCKING_BYTES {
            RateVerdict::BlocksOthers
        } else if has_waiters && new_bytes * CHECKS_TO_FILL < reserved - received {
            RateVerdict::ReleaseUnfilled
        } else {
            RateVerdict::Acceptable
        }
    }
}
