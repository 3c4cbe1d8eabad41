//! The local clock, which timeouts use.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tidegate_policy::Time;
use tokio::time::Instant;

pub fn wall_time() -> Time {
    Time(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64())
}

/// Wall time at the start, advanced by the runtime's monotonic clock. It never jumps, and tests can pause it.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    start: Time,
    started: Instant,
}

impl Clock {
    pub fn starting_at(start: Time) -> Clock {
        Clock { start, started: Instant::now() }
    }

    pub fn now(&self) -> Time {
        self.start + self.started.elapsed().as_secs_f64()
    }

    pub(crate) fn instant(&self, time: Time) -> Instant {
        const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
        // Round up, so that a timer never fires before `now` reaches `time`.
        self.started + Duration::from_secs_f64(time.since(self.start).min(CENTURY)) + Duration::from_micros(2)
    }
}
