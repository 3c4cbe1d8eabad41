//! This process's clock, used for timeouts.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tidegate_policy::Time;
use tokio::time::Instant;

pub fn wall_time() -> Time {
    Time(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64())
}

/// Wall time at the start, advanced by the runtime's monotonic clock. It never jumps, and tests can pause it.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    start_time: Time,
    start_instant: Instant,
}

impl Clock {
    pub fn starting_at(start_time: Time) -> Clock {
        Clock { start_time, start_instant: Instant::now() }
    }

    pub fn now(&self) -> Time {
        self.start_time + self.start_instant.elapsed().as_secs_f64()
    }

    pub(crate) fn instant(&self, time: Time) -> Instant {
        const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
        let since_start = Duration::from_secs_f64(time.since(self.start_time).min(CENTURY));
        // Round up, so that a timer never fires before `now` reaches `time`.
        self.start_instant + since_start + Duration::from_micros(2)
    }
}

/// The date in UTC.
pub fn today() -> jiff::civil::Date {
    jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC).date()
}
