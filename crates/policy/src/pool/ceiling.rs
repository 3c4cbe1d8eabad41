//! The limits that a user has written down.

use serde::{Deserialize, Serialize};

use super::Blocker;
use crate::meter::Meter;
use crate::metering::Charges;
use crate::{Limit, Refill, Source, Time};

/// Configured limits. They hold on top of whatever is learned, across all credentials.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ceiling {
    pub rates: Vec<(Limit, Refill)>,
    pub concurrency: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct CeilingMeters {
    rates: Vec<(Limit, Refill, Meter)>,
    concurrency: Option<u32>,
}

impl CeilingMeters {
    /// Meters for `ceiling` that carry over what `before` had spent.
    pub fn new(ceiling: &Ceiling, before: &CeilingMeters, now: Time) -> CeilingMeters {
        let carry_over = |&(limit, refill): &(Limit, Refill)| {
            let mut meter = Meter::full(&limit, refill, now);
            match before.rates.iter().find(|(old, ..)| (old.resource, old.period) == (limit.resource, limit.period)) {
                Some((old_limit, old_refill, old)) if (limit, refill) == (*old_limit, *old_refill) => {
                    meter = old.clone();
                }
                Some((.., old)) => meter.take(old.capacity() - old.level(now), now),
                None => {}
            }
            (limit, refill, meter)
        };
        CeilingMeters { rates: ceiling.rates.iter().map(carry_over).collect(), concurrency: ceiling.concurrency }
    }

    pub fn meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        self.rates.iter().map(|(limit, _, meter)| (*limit, meter))
    }

    pub fn too_small(&self, least: &Charges) -> Option<Limit> {
        self.meters().map(|(limit, _)| limit).find(|limit| least[limit.resource] > limit.amount)
    }

    /// Seconds until `charges` fit, and what they wait for. Infinite while they need a running call to end.
    pub fn wait(&self, charges: &Charges, in_flight: usize, now: Time) -> Option<(f64, Blocker)> {
        let waits = self.meters().map(|(limit, meter)| (meter.wait(charges[limit.resource], now), limit));
        let longest = waits.filter(|(wait, _)| *wait > 0.0).max_by(|a, b| a.0.total_cmp(&b.0));
        longest.map(|(wait, limit)| (wait, Blocker::Limit(limit))).or_else(|| {
            let limit = self.concurrency.filter(|limit| in_flight >= *limit as usize)?;
            Some((f64::INFINITY, Blocker::Concurrency { limit, source: Source::Configuration }))
        })
    }

    pub fn take(&mut self, charges: &Charges, now: Time) {
        for (limit, _, meter) in &mut self.rates {
            meter.take(charges[limit.resource], now);
        }
    }

    pub fn correct(&mut self, extra: &Charges, taken: Time, now: Time) {
        for (limit, _, meter) in &mut self.rates {
            meter.correct(extra[limit.resource], taken, now);
        }
    }
}
