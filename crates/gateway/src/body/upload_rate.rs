//! Judges how fast a body arrives. More is asked of it while others wait for the memory that it holds.

use std::time::Duration;

use tokio::time::Instant;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a sender may go quiet in the middle of a body.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// What a sender has to keep up, once it has had that long.
const MIN_BYTES_A_SECOND: f64 = 1000.0;
/// While others wait, a body keeps room ahead of itself only if it would fill it within this many checks.
const CHECKS_TO_FILL: usize = 64;
/// While others wait, a body has to grow by a twentieth in this time.
const GROWTH_WINDOW: Duration = Duration::from_secs(10);
/// One that holds less is in nobody's way.
const MIN_BYTES_IN_THE_WAY: usize = 64 << 10;

pub(super) enum RateVerdict {
    Fine,
    GiveBackUnfilled,
    InTheWay,
    TooSlow,
}

/// How many bytes had arrived by when.
#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    bytes: usize,
}

pub(super) struct UploadRate {
    began: Instant,
    last_growth: Instant,
    last_check: Sample,
    window: Sample,
}

impl UploadRate {
    pub fn new(now: Instant) -> UploadRate {
        let start = Sample { at: now, bytes: 0 };
        UploadRate { began: now, last_growth: now, last_check: start, window: start }
    }

    pub fn next_check(&self) -> Instant {
        self.last_check.at + CHECK_INTERVAL
    }

    /// The sender is not to blame for time in which it was not read.
    pub fn excuse(&mut self, waited: Duration) {
        for time in [&mut self.began, &mut self.last_growth, &mut self.last_check.at, &mut self.window.at] {
            *time += waited;
        }
    }

    pub fn check(&mut self, now: Instant, arrived: usize, reserved: usize, others_wait: bool) -> RateVerdict {
        if now < self.next_check() {
            return RateVerdict::Fine;
        }
        let mark = Sample { at: now, bytes: arrived };
        let grown = arrived - std::mem::replace(&mut self.last_check, mark).bytes;
        if grown > 0 {
            self.last_growth = now;
        }
        let mut lags = false;
        if now >= self.window.at + GROWTH_WINDOW {
            lags = arrived - std::mem::replace(&mut self.window, mark).bytes < arrived / 20;
        }
        let earned = self.began + Duration::from_secs_f64(arrived as f64 / MIN_BYTES_A_SECOND);
        if now >= self.last_growth.min(earned) + STALL_TIMEOUT {
            RateVerdict::TooSlow
        } else if others_wait && lags && arrived >= MIN_BYTES_IN_THE_WAY {
            RateVerdict::InTheWay
        } else if others_wait && grown * CHECKS_TO_FILL < reserved - arrived {
            RateVerdict::GiveBackUnfilled
        } else {
            RateVerdict::Fine
        }
    }
}
