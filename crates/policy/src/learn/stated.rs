//! A limit that a refusal named or that a long pause showed, with no header to follow it by.

use serde::{Deserialize, Serialize};

use crate::meter::Meter;
use crate::{Limit, Period, Resource, Source, Time};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StatedLimit {
    pub limit: Limit,
    pub meter: Meter,
    /// Seconds' worth that the provider lets us save up, if it refills continuously.
    burst: f64,
}

impl StatedLimit {
    /// What a refusal of a call costing `charge` shows, given what was believed before.
    pub fn after_refusal(before: Option<&StatedLimit>, limit: Limit, charge: f64, wait: f64, now: Time) -> StatedLimit {
        let period = limit.period.seconds();
        let rate = limit.amount / period;
        let mut burst = before.map_or(period, |before| before.burst);
        // A bucket would have refilled one call's worth sooner than that. Waits are rounded up to the second.
        let meter = if wait > 1.5 * charge / rate + 1.5 {
            // Whether the window is fixed or sliding cannot be told, and a sliding one is safe for both.
            Meter::Sliding { capacity: limit.amount, period, spent: [(now + wait, limit.amount)].into() }
        } else if let Some(window) = before.filter(|before| before.is_window() && before.limit == limit) {
            // A sliding window opens call by call, so a short wait does not make it a bucket.
            window.meter.clone()
        } else {
            let thought_roomy = |before: &StatedLimit| before.meter.level(now) > charge + before.meter.capacity() / 4.0;
            if before.is_some_and(thought_roomy) {
                burst = (burst / 8.0).max(1.0);
            }
            let level = (charge - wait * rate).max(0.0);
            Meter::Bucket { capacity: (rate * burst).max(1.0), rate, level, at: now }
        };
        StatedLimit { limit, meter, burst }
    }

    /// A window of so many `requests` a minute, from when the provider takes calls again.
    pub fn window(requests: f64) -> StatedLimit {
        let period = Period::Minute;
        let limit = Limit { resource: Resource::Requests, period, amount: requests, source: Source::Refusals };
        let meter = Meter::Sliding { capacity: requests, period: period.seconds(), spent: [].into() };
        StatedLimit { limit, meter, burst: period.seconds() }
    }

    pub fn is_window(&self) -> bool {
        matches!(self.meter, Meter::Sliding { .. })
    }
}
