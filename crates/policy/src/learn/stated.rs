//! A limit that a refusal named, with no header to follow it by.

use serde::{Deserialize, Serialize};

use crate::meter::Meter;
use crate::{Limit, Time};

/// Periods' worth of allowance spent at the stated limit before testing whether it has been raised.
const TRUSTED_PERIODS: f64 = 4.0;
/// Once this many times the limit goes through unrefused, there is no such limit any more.
const OUTGROWN: f64 = 8.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stated {
    pub limit: Limit,
    pub meter: Meter,
    /// Seconds' worth that the provider lets us save up, if it refills continuously.
    burst: f64,
    /// Periods spent up against the limit since the provider last confirmed it.
    strain: f64,
    last_strained: Time,
}

impl Stated {
    /// What a refusal of a call costing `charge` shows, given what was believed before.
    pub fn after_refusal(before: Option<&Stated>, limit: Limit, charge: f64, wait: f64, now: Time) -> Stated {
        let period = limit.period.seconds();
        let rate = limit.amount / period;
        let mut burst = before.map_or(period, |before| before.burst);
        // A bucket would have refilled one call's worth sooner than that. Waits are rounded up to the second.
        let meter = if wait > 1.5 * charge / rate + 1.5 {
            // Whether the window is fixed or sliding cannot be told, and a sliding one is safe for both.
            Meter::Sliding { capacity: limit.amount, period, spent: [(now + wait, limit.amount)].into() }
        } else {
            let thought_roomy = |before: &Stated| before.meter.level(now) > charge + before.meter.capacity() / 4.0;
            if before.is_some_and(thought_roomy) {
                burst = (burst / 8.0).max(1.0);
            }
            let level = (charge - wait * rate).max(0.0);
            Meter::Bucket { capacity: (rate * burst).max(1.0), rate, level, at: now }
        };
        Stated { limit, meter, burst, strain: 0.0, last_strained: now }
    }

    fn growth(&self) -> f64 {
        1.0 + 0.05 * (self.strain - TRUSTED_PERIODS).max(0.0).powi(3)
    }

    /// The most that one call may need.
    pub fn amount(&self) -> f64 {
        self.limit.amount * self.growth()
    }

    pub fn is_outgrown(&self) -> bool {
        self.growth() > OUTGROWN
    }

    pub fn take(&mut self, charge: f64, now: Time) {
        self.meter.take(charge, now);
        if self.meter.level(now) >= charge {
            return;
        }
        let period = self.limit.period.seconds();
        self.strain += (now.since(self.last_strained) / period).min(1.0);
        self.last_strained = now;
        let amount = self.amount();
        match &mut self.meter {
            Meter::Bucket { rate, .. } => *rate = amount / period,
            Meter::Window { capacity, .. } | Meter::Sliding { capacity, .. } => *capacity = amount,
        }
    }
}
