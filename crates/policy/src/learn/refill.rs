//! Infers from headers how a limit refills, since no provider states it.
//!
//! A bucket that refills at `limit` per period is full after `reset` seconds, so its capacity is `remaining + reset ×
//! rate`. If this sum equals the limit, the limit is such a bucket. If the sum is less, the limit is enforced over
//! shorter intervals. If it is more, the limit is a fixed window that ends at `reset`.

use serde::{Deserialize, Serialize};

use super::{CounterReading, Range};
use crate::meter::{Meter, TRANSIT_JITTER_SECS};
use crate::{Period, Resource, Time};

/// A reset this many seconds away can still belong to a per-minute limit, since headers are rounded.
const MAX_MINUTE_RESET_SECS: f64 = 62.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct RefillModel {
    pub limit: f64,
    /// A header gives `limit`. Otherwise `limit` is the highest remaining quota seen.
    #[serde(rename = "declared")]
    pub is_limit_stated: bool,
    pub period: Period,
    /// The highest remaining quota seen in any reading.
    peak: f64,
    /// While the limit looks like a fixed window: when the current one ends.
    window_ends: Option<Time>,
}

impl RefillModel {
    /// Clears the observed peak, which a refusal has shown to be unreliable.
    pub fn forget_peak(&mut self) {
        self.peak = 0.0;
    }

    /// Updates the model from a reading as of `at`, and returns a meter of the inferred type, set to `level`.
    pub fn update_from_reading(&mut self, reading: &CounterReading, level: f64, at: Time) -> Meter {
        if reading.limit.is_some_and(|limit| limit != self.limit) {
            self.peak = 0.0;
        }
        // Add back the request that produced this reading.
        let this_request = if reading.resource == Resource::Requests { 1.0 } else { 0.0 };
        self.peak = self.peak.max(reading.remaining.low + this_request).max(1.0);
        self.limit = reading.limit.unwrap_or(self.limit.max(self.peak));
        self.is_limit_stated = reading.limit.is_some();
        self.period = reading.period.unwrap_or(Period::Minute);
        let (Some(reset), Some(_)) = (reading.reset, reading.limit) else {
            // Without a reset time, the safe burst size is the highest remaining quota seen.
            let capacity = if self.peak < self.limit / 2.0 { self.peak } else { self.limit };
            return Meter::Bucket { capacity, rate: self.limit / self.period.seconds(), level, at };
        };
        if reading.period.is_none() && reset.low > MAX_MINUTE_RESET_SECS {
            let hourly = self.refills_to_limit(reading, reset, Period::Hour);
            let daily = self.refills_to_limit(reading, reset, Period::Day);
            self.period = if hourly && !daily { Period::Hour } else { Period::Day };
            if hourly || daily {
                self.window_ends = None;
            }
        }
        let implied_capacity = self.implied_capacity(reading, reset, self.period);
        self.track_window_end(implied_capacity.low > self.limit * 1.02 + 1.0, reset, at);
        if let Some(ends) = self.window_ends {
            let (period, ends) = (self.period.seconds(), ends + 2.0 * TRANSIT_JITTER_SECS);
            return Meter::Window { capacity: self.limit, period, level, opened: at, ends, midnight: None };
        }
        let mut rate = self.limit / self.period.seconds();
        let has_shorter_period = implied_capacity.high < self.limit * 0.9;
        let capacity =
            if has_shorter_period { self.peak.max(implied_capacity.low).min(self.limit) } else { self.limit };
        if has_shorter_period && capacity >= self.limit * 0.9 {
            // The bucket holds the whole limit but fills sooner than a per-minute one would, so its period is shorter.
            rate = rate.max((capacity - reading.remaining.high) / reset.high.max(0.01));
        }
        Meter::Bucket { capacity, rate, level, at }
    }

    fn implied_capacity(&self, reading: &CounterReading, reset: Range, period: Period) -> Range {
        let rate = self.limit / period.seconds();
        Range { low: reading.remaining.low + reset.low * rate, high: reading.remaining.high + reset.high * rate }
    }

    fn refills_to_limit(&self, reading: &CounterReading, reset: Range, period: Period) -> bool {
        let implied_capacity = self.implied_capacity(reading, reset, period);
        let tolerance = (self.limit - reading.remaining.low) * 0.02;
        implied_capacity.low - tolerance <= self.limit && self.limit <= implied_capacity.high + tolerance
    }

    /// Tracks a fixed window's end. Late in a window the readings can resemble a bucket's, but a bucket's end keeps
    /// moving.
    fn track_window_end(&mut self, is_surely_window: bool, reset: Range, at: Time) {
        let ends = at + (reset.low + reset.high) / 2.0;
        self.window_ends = match self.window_ends {
            // A reading is taken some time after its call was sent, so the latest end seen is the most accurate.
            Some(known) if (ends - known).abs() <= 1.0 + (reset.high - reset.low) => Some(known.max(ends)),
            Some(known) if at < known && ends > known && !is_surely_window => None,
            Some(_) => Some(ends),
            None => is_surely_window.then_some(ends),
        };
    }
}
