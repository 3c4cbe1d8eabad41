//! The counter behind one rate limit: how much is left, and when there will be enough.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::{Limit, Refill, ResetTimeZone, Time};

/// Seconds by which network delay can bunch calls together. Buckets keep this much refill as a margin.
pub(crate) const TRANSIT_JITTER_SECS: f64 = 0.05;
/// Seconds added to a window, since the provider starts it on receiving the first call, not when we send it.
const WINDOW_LAG_SECS: f64 = 0.25;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Meter {
    /// A token bucket that refills at `rate` per second. `level` is as of `at`, and is negative after an overdraft.
    Bucket { capacity: f64, rate: f64, level: f64, at: Time },
    /// A fixed window that resets at `ends`. The next window starts with its first call.
    Window { capacity: f64, period: f64, level: f64, opened: Time, ends: Time, midnight: Option<ResetTimeZone> },
    /// A sliding window: each charge expires after one period. Entries are `(expiry, amount)`.
    Sliding { capacity: f64, period: f64, spent: VecDeque<(Time, f64)> },
}

impl Meter {
    pub fn full(limit: &Limit, refill: Refill, now: Time) -> Meter {
        let (capacity, period) = (limit.amount, limit.period.seconds());
        match refill {
            Refill::Continuous { burst } => {
                let capacity = (capacity * burst / period).clamp(1.0, capacity.max(1.0));
                Meter::Bucket { capacity, rate: limit.amount / period, level: capacity, at: now }
            }
            Refill::Window => Meter::Sliding { capacity, period, spent: VecDeque::new() },
            Refill::AtMidnight(midnight) => {
                Meter::Window { capacity, period, level: capacity, opened: now, ends: now, midnight: Some(midnight) }
            }
        }
    }

    /// One of `replicas` equal shares of this meter.
    pub fn share(&self, replicas: f64, now: Time) -> Meter {
        let mut share = self.clone();
        match &mut share {
            Meter::Bucket { capacity, rate, .. } => {
                let level = self.level(now) / replicas;
                share = Meter::Bucket { capacity: *capacity / replicas, rate: *rate / replicas, level, at: now };
            }
            Meter::Window { capacity, level, .. } => (*capacity, *level) = (*capacity / replicas, *level / replicas),
            Meter::Sliding { capacity, spent, .. } => {
                *capacity /= replicas;
                spent.iter_mut().for_each(|(_, amount)| *amount /= replicas);
            }
        }
        share
    }

    pub fn capacity(&self) -> f64 {
        let (Meter::Bucket { capacity, .. } | Meter::Window { capacity, .. } | Meter::Sliding { capacity, .. }) = self;
        *capacity
    }

    pub fn level(&self, now: Time) -> f64 {
        match self {
            Meter::Bucket { capacity, rate, level, at } => (level + rate * now.since(*at)).min(*capacity),
            Meter::Window { level, ends, .. } if now < *ends => *level,
            Meter::Window { capacity, .. } => *capacity,
            Meter::Sliding { capacity, spent, .. } => {
                capacity - spent.iter().filter(|(expiry, _)| now < *expiry).map(|(_, amount)| amount).sum::<f64>()
            }
        }
    }

    /// Seconds until a call costing `amount` fits. A call larger than the capacity waits for a full meter.
    pub fn wait(&self, amount: f64, now: Time) -> f64 {
        let amount = amount.min(self.capacity());
        match self {
            // `self.level` is not used: it stops at the capacity, so a full bucket would skip the jitter margin.
            Meter::Bucket { rate, level, at, .. } => {
                ((amount - level) / rate + TRANSIT_JITTER_SECS - (now - *at)).max(0.0)
            }
            _ => self.wait_for_total(amount, now),
        }
    }

    /// Seconds until a call costing `amount` fits after others that cost `ahead`. If they cannot all fit at once, the
    /// wait is for a full meter.
    pub fn wait_behind(&self, ahead: f64, amount: f64, now: Time) -> f64 {
        let margin = if let Meter::Bucket { rate, .. } = self { rate * TRANSIT_JITTER_SECS } else { 0.0 };
        self.wait_for_total((ahead + amount + margin).min(self.capacity()), now)
    }

    /// Seconds until calls costing `total` altogether can all have been sent.
    pub fn wait_for_total(&self, total: f64, now: Time) -> f64 {
        let mut shortfall = total - self.level(now);
        // Allow for floating-point error.
        if shortfall <= 1e-6 {
            return 0.0;
        }
        match self {
            Meter::Bucket { rate, .. } => shortfall / rate,
            Meter::Window { capacity, period, ends, .. } => {
                let until_reset = if now < *ends { *ends - now } else { *period };
                let overdraft = (-self.level(now)).max(0.0);
                until_reset + (((shortfall - overdraft) / capacity).ceil() - 1.0).max(0.0) * period
            }
            Meter::Sliding { capacity, period, spent } => {
                let later_periods = ((total / capacity).ceil() - 1.0).max(0.0);
                shortfall -= later_periods * capacity;
                let mut unexpired = spent.iter().filter(|(expiry, _)| now < *expiry);
                let enough = unexpired.find(|(_, amount)| {
                    shortfall -= amount;
                    shortfall <= 1e-6
                });
                enough.map_or(0.0, |(expiry, _)| *expiry - now) + later_periods * period
            }
        }
    }

    pub fn take(&mut self, amount: f64, now: Time) {
        let left = self.level(now) - amount;
        match self {
            Meter::Bucket { level, at, .. } => (*level, *at) = (left, now.max(*at)),
            Meter::Window { period, level, opened, ends, midnight, .. } => {
                if now >= *ends {
                    let next = midnight.map_or(now + *period + WINDOW_LAG_SECS, |midnight| midnight.next_midnight(now));
                    // A day began at midnight, which matters for other replicas' calls from just before this one.
                    (*opened, *ends) = (now.min(next + -*period), next);
                }
                *level = left;
            }
            Meter::Sliding { period, spent, .. } => {
                while spent.pop_front_if(|(expiry, _)| *expiry <= now).is_some() {}
                // Charges close in time share an entry, which bounds the list's length at any request rate.
                let expiry = now + *period + WINDOW_LAG_SECS;
                match spent.back_mut() {
                    Some((last, sum)) if *last >= expiry => *sum += amount,
                    _ => spent.push_back((expiry + *period / 240.0, amount)),
                }
            }
        }
    }

    /// Charges `amount`. If it is negative, refunds the latest charges.
    pub fn adjust(&mut self, amount: f64, now: Time) {
        match self {
            _ if amount > 0.0 => self.take(amount, now),
            Meter::Sliding { spent, .. } => {
                let mut refund = -amount;
                for (_, sum) in spent.iter_mut().rev() {
                    let part = refund.min(*sum);
                    (*sum, refund) = (*sum - part, refund - part);
                }
            }
            _ => self.correct(amount, now, now),
        }
    }

    /// Charges what was used at an unknown earlier time. A bucket is not taken below zero: had it been charged on time,
    /// it might have refilled since.
    pub fn take_late(&mut self, amount: f64, now: Time) {
        let max_charge = if matches!(self, Meter::Bucket { .. }) { self.level(now).max(0.0) } else { f64::MAX };
        self.adjust(amount.min(max_charge), now);
    }

    /// Adjusts a charge made at `charged_at` by `extra`, which is negative for a refund.
    pub fn correct(&mut self, extra: f64, charged_at: Time, now: Time) {
        match self {
            _ if extra == 0.0 => {}
            Meter::Bucket { capacity, rate, level, at } => {
                let before = (*level + *rate * now.since(*at)).min(*capacity);
                // Cap the correction at two full refills, so that one call's usage cannot block the bucket for long.
                *level = (before - extra.min(2.0 * capacity.max(60.0 * *rate))).min(*capacity);
                *at = now.max(*at);
            }
            Meter::Window { capacity, level, opened, .. } if charged_at >= *opened => {
                *level = (*level - extra).min(*capacity);
            }
            Meter::Window { .. } => {}
            Meter::Sliding { period, spent, .. } => {
                let expiry = charged_at + *period + WINDOW_LAG_SECS;
                let index = spent.partition_point(|(entry, _)| *entry < expiry);
                if let Some((_, sum)) = spent.get_mut(index).filter(|_| now < expiry) {
                    *sum = (*sum + extra).max(0.0);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{Period, Resource, Source};

    const START: Time = Time(1_800_000_000.0);

    fn meter(period: Period, refill: Refill) -> Meter {
        let limit = Limit { resource: Resource::Tokens, period, amount: 600.0, source: Source::Configuration };
        Meter::full(&limit, refill, START)
    }

    /// Sends each `(seconds after the previous call, amount)` as soon as the meter allows. Returns `(time, amount)`s.
    fn send_all(mut meter: Meter, calls: &[(f64, f64)]) -> Vec<(Time, f64)> {
        let mut now = START;
        let send = |&(gap, amount): &(f64, f64)| {
            now = now + gap;
            now = now + meter.wait(amount, now) + 0.001;
            assert_eq!(meter.wait(amount, now), 0.0, "the stated wait was not enough");
            meter.take(amount, now);
            (now, amount)
        };
        calls.iter().map(send).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_sliding_window_never_exceeds_its_limit_in_any_minute(
            calls in prop::collection::vec((0.0..9.0, 1.0..600.0), 1..80),
        ) {
            let sent = send_all(meter(Period::Minute, Refill::Window), &calls);
            for (first, (from, _)) in sent.iter().enumerate() {
                let total: f64 = sent[first..].iter().filter(|(at, _)| *at - *from < 60.0).map(|call| call.1).sum();
                prop_assert!(total <= 600.001);
            }
        }

        #[test]
        fn a_bucket_never_exceeds_its_burst_plus_its_refill(
            calls in prop::collection::vec((0.0..2.0, 1.0..100.0), 1..80),
        ) {
            let sent = send_all(meter(Period::Minute, Refill::Continuous { burst: 10.0 }), &calls);
            for (first, (from, _)) in sent.iter().enumerate() {
                let mut total = 0.0;
                for (at, amount) in &sent[first..] {
                    total += amount;
                    prop_assert!(total <= 100.001 + 10.0 * (*at - *from));
                }
            }
        }
    }

    #[test]
    fn a_daily_limit_resets_at_midnight_and_ignores_yesterdays_refund() {
        let mut day = meter(Period::Day, Refill::AtMidnight(ResetTimeZone::Utc));
        let midnight = ResetTimeZone::Utc.next_midnight(START);
        day.take(600.0, START);
        assert_eq!(day.wait(1.0, START), midnight - START);
        day.take(500.0, midnight);
        day.correct(-400.0, START, midnight + 1.0);
        assert_eq!(day.level(midnight + 1.0), 100.0);
    }

    #[test]
    fn a_refund_raises_the_level_but_not_above_the_capacity() {
        for refill in [Refill::Window, Refill::Continuous { burst: 60.0 }] {
            let mut minute = meter(Period::Minute, refill);
            minute.take(500.0, START);
            minute.correct(-450.0, START, START);
            assert_eq!(minute.level(START), 550.0);
            minute.correct(-450.0, START, START + 30.0);
            assert_eq!(minute.level(START + 30.0), 600.0);
        }
    }
}
