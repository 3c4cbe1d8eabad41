//! Limits set in the configuration.

use serde::{Deserialize, Serialize};

use crate::meter::Meter;
use crate::metering::Charges;
use crate::{Limit, Refill, Time};

/// Configured limits. They apply in addition to learned ones, across all API keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfiguredLimits {
    pub rates: Vec<(Limit, Refill)>,
    pub concurrency: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ConfiguredMeters {
    rates: Vec<(Limit, Refill, Meter)>,
}

impl ConfiguredMeters {
    /// Meters for `limits` that carry over what `previous` had spent.
    pub fn new(limits: &ConfiguredLimits, previous: &ConfiguredMeters, now: Time) -> ConfiguredMeters {
        let carry_over = |&(limit, refill): &(Limit, Refill)| {
            let mut meter = Meter::full(&limit, refill, now);
            match previous.rates.iter().find(|(old, ..)| old.is_same_kind(&limit)) {
                Some((old_limit, old_refill, old)) if (limit, refill) == (*old_limit, *old_refill) => {
                    meter = old.clone()
                }
                Some((.., old)) => meter.take(old.capacity() - old.level(now), now),
                None => {}
            }
            (limit, refill, meter)
        };
        ConfiguredMeters { rates: limits.rates.iter().map(carry_over).collect() }
    }

    pub fn meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        self.rates.iter().map(|(limit, _, meter)| (*limit, meter))
    }

    pub fn meters_mut(&mut self) -> impl Iterator<Item = (Limit, &mut Meter)> {
        self.rates.iter_mut().map(|(limit, _, meter)| (*limit, meter))
    }

    /// Takes the usage of each limit that `other` has too.
    pub fn adopt(&mut self, mut other: ConfiguredMeters, now: Time) {
        let rates = self.rates.iter().map(|(limit, refill, _)| (*limit, *refill)).collect();
        other.rates.append(&mut self.rates);
        *self = ConfiguredMeters::new(&ConfiguredLimits { rates, concurrency: None }, &other, now);
    }

    pub fn keep_higher_usage(&mut self, other: &ConfiguredMeters, now: Time) {
        for (limit, _, meter) in &mut self.rates {
            if let Some((_, theirs)) = other.meters().find(|(same, _)| same == limit) {
                meter.take((meter.level(now) - theirs.level(now)).max(0.0), now);
            }
        }
    }

    pub fn take(&mut self, charges: &Charges, now: Time) {
        for (limit, _, meter) in &mut self.rates {
            meter.take(charges[limit.resource], now);
        }
    }

    pub fn correct(&mut self, extra: &Charges, charged_at: Time, now: Time) {
        for (limit, _, meter) in &mut self.rates {
            meter.correct(extra[limit.resource], charged_at, now);
        }
    }
}
