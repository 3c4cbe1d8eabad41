//! A limit named in a refusal or inferred from a long pause, with no header to track it.

use serde::{Deserialize, Serialize};

use crate::meter::Meter;
use crate::{Limit, Period, Resource, Source, Time};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HeaderlessLimit {
    pub limit: Limit,
    pub meter: Meter,
    /// The bucket's capacity in seconds of refill, if the limit refills continuously.
    burst: f64,
}

impl HeaderlessLimit {
    /// The estimate after a refusal of a call that costs `charge`, in which the provider asked for `wait` seconds.
    pub fn after_refusal(
        previous: Option<&HeaderlessLimit>,
        limit: Limit,
        charge: f64,
        wait: f64,
        now: Time,
    ) -> HeaderlessLimit {
        let period = limit.period.seconds();
        let rate = limit.amount / period;
        let mut burst = previous.map_or(period, |previous| previous.burst);
        // If `wait` is much longer than a token bucket would need to make room for this call, the limit is a window.
        // The `+ 1.5` seconds allow for providers rounding waits up.
        let meter = if wait > 1.5 * charge / rate + 1.5 {
            // Fixed and sliding windows look alike here, and a sliding one is safe for both.
            Meter::Sliding { capacity: limit.amount, period, spent: [(now + wait, limit.amount)].into() }
        } else if let Some(window) = previous.filter(|previous| previous.is_window() && previous.limit == limit) {
            // A sliding window frees capacity call by call, so a short wait does not imply a bucket.
            window.meter.clone()
        } else {
            let predicted_spare_capacity =
                |previous: &HeaderlessLimit| previous.meter.level(now) > charge + previous.meter.capacity() / 4.0;
            if previous.is_some_and(predicted_spare_capacity) {
                burst = (burst / 8.0).max(1.0);
            }
            let level = (charge - wait * rate).max(0.0);
            Meter::Bucket { capacity: (rate * burst).max(1.0), rate, level, at: now }
        };
        HeaderlessLimit { limit, meter, burst }
    }

    /// An unused sliding window of `requests` per minute.
    pub fn unused_window(requests: f64) -> HeaderlessLimit {
        let period = Period::Minute;
        let limit = Limit { resource: Resource::Requests, period, amount: requests, source: Source::Refusals };
        let meter = Meter::Sliding { capacity: requests, period: period.seconds(), spent: [].into() };
        HeaderlessLimit { limit, meter, burst: period.seconds() }
    }

    pub fn is_window(&self) -> bool {
        matches!(self.meter, Meter::Sliding { .. })
    }
}
