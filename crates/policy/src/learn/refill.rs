//! Tells from headers how an allowance comes back. No provider says so outright.
//!
//! A bucket that refills at `limit` a period is full after `reset` seconds, so it holds `remaining + reset × rate`.
//! If that comes to the limit, it is such a bucket. If it comes to less, the limit is enforced in slices. If it comes
//! to more, the allowance does not trickle back at all: it is a fixed window that ends at `reset`.

use serde::{Deserialize, Serialize};

use super::{CounterReading, Range};
use crate::meter::{Meter, TRANSIT_JITTER};
use crate::{Period, Resource, Time};

/// A reset this many seconds away can still belong to a minute limit.
const MINUTE_AND_ROUNDING: f64 = 62.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RefillModel {
    pub limit: f64,
    pub declared: bool,
    pub period: Period,
    /// The most that has been seen available.
    peak: f64,
    /// While the allowance looks like a fixed window: when the current one ends.
    window_ends: Option<Time>,
}

impl RefillModel {
    pub fn new() -> RefillModel {
        RefillModel { limit: 0.0, declared: false, period: Period::Minute, peak: 0.0, window_ends: None }
    }

    /// After a refusal, what was once available is no guide to what can be.
    pub fn doubt(&mut self) {
        self.peak = 0.0;
    }

    /// Takes in a reading as of `at`, and returns a meter of the shape seen so far that stands at `level`.
    pub fn meter(&mut self, reading: &CounterReading, level: f64, at: Time) -> Meter {
        if reading.limit.is_some_and(|limit| limit != self.limit) {
            self.peak = 0.0;
        }
        // The call that brought the reading was itself available.
        let own = if reading.resource == Resource::Requests { 1.0 } else { 0.0 };
        self.peak = self.peak.max(reading.remaining.low + own).max(1.0);
        self.limit = reading.limit.unwrap_or(self.limit.max(self.peak));
        self.declared = reading.limit.is_some();
        self.period = reading.period.unwrap_or(Period::Minute);
        let (Some(reset), Some(_)) = (reading.reset, reading.limit) else {
            // Without a reset, only what has been seen is safe to spend at once.
            let capacity = if self.peak < self.limit / 2.0 { self.peak } else { self.limit };
            return Meter::Bucket { capacity, rate: self.limit / self.period.seconds(), level, at };
        };
        if reading.period.is_none() && reset.low > MINUTE_AND_ROUNDING {
            let hourly = self.refills_to_limit(reading, reset, Period::Hour);
            let daily = self.refills_to_limit(reading, reset, Period::Day);
            self.period = if hourly && !daily { Period::Hour } else { Period::Day };
            if hourly || daily {
                self.window_ends = None;
            }
        }
        let holds = self.holds(reading, reset, self.period);
        self.follow_window(holds.low > self.limit * 1.02 + 1.0, reset, at);
        if let Some(ends) = self.window_ends {
            return Meter::window(self.limit, self.period.seconds(), level, at, ends + 2.0 * TRANSIT_JITTER);
        }
        let mut rate = self.limit / self.period.seconds();
        let sliced = holds.high < self.limit * 0.9;
        let capacity = if sliced { self.peak.max(holds.low).min(self.limit) } else { self.limit };
        if sliced && capacity >= self.limit * 0.9 {
            // It holds the whole limit, yet fills sooner than a minute limit would: its period is shorter.
            rate = rate.max((capacity - reading.remaining.high) / reset.high.max(0.01));
        }
        Meter::Bucket { capacity, rate, level, at }
    }

    fn holds(&self, reading: &CounterReading, reset: Range, period: Period) -> Range {
        let rate = self.limit / period.seconds();
        Range { low: reading.remaining.low + reset.low * rate, high: reading.remaining.high + reset.high * rate }
    }

    fn refills_to_limit(&self, reading: &CounterReading, reset: Range, period: Period) -> bool {
        let holds = self.holds(reading, reset, period);
        let tolerance = (self.limit - reading.remaining.low) * 0.02;
        holds.low - tolerance <= self.limit && self.limit <= holds.high + tolerance
    }

    /// Late in a window the sums can look like a bucket's. What gives a bucket away is that its end keeps moving.
    fn follow_window(&mut self, surely_window: bool, reset: Range, at: Time) {
        let ends = at + (reset.low + reset.high) / 2.0;
        self.window_ends = match self.window_ends {
            // A reading is from some time after its call was sent, so the latest end seen is the truest.
            Some(known) if (ends - known).abs() <= 1.0 + (reset.high - reset.low) => Some(known.max(ends)),
            Some(known) if at < known && ends > known && !surely_window => None,
            Some(_) => Some(ends),
            None => surely_window.then_some(ends),
        };
    }
}
