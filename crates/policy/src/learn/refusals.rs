//! Distinguishes refusals caused by a rate limit from stray ones that occur at any rate.
//!
//! A provider at its limit refuses every call until it has capacity, so those refusals are consecutive. Stray refusals
//! are scattered among successes. Calls are evaluated in send order, and a call in flight counts as accepted, since
//! refusals return first.

use crate::{Rolling, Time};

/// The share of stray refusals is measured over about this many calls.
const SAMPLE_CALLS: f64 = 200.0;
/// A streak must be so long that stray refusals would produce one less than once in this many seconds.
const FALSE_STREAK_INTERVAL_SECS: f64 = 300.0;
const RATE_WINDOW_SECS: f64 = 5.0;
/// A streak this long, at `STORM_CALLS_PER_SEC` or more, cannot be just the retries of a few requests.
const STORM_REFUSALS: u32 = 20;
const STORM_CALLS_PER_SEC: f64 = 10.0;
/// If one request is refused this often while others succeed, the provider always refuses some requests. Their retries
/// pile up and look like a limit, so for `ALWAYS_REFUSED_SECS` a streak needs this many distinct requests.
const ALWAYS_REFUSED_COUNT: u32 = 5;
const ALWAYS_REFUSED_SECS: f64 = 1800.0;

#[derive(Clone, Debug, Default)]
pub(crate) struct RefusalStats {
    /// The number of the latest call, which is bit zero of the masks.
    latest: u64,
    /// Bit mask of refused calls.
    refused: u128,
    /// Bit mask of refusals that were their request's first. One request's retries do not count as a streak.
    first_time: u128,
    /// Bit mask of refusals attributed to a limit.
    at_limit: u128,
    /// The counts of calls sent and of stray refusals. Both decay with each call.
    sent: f64,
    strays: f64,
    recent_calls: Rolling,
    last_always_refused: Option<Time>,
}

/// A streak of consecutive refusals, in send order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RefusalStreak {
    /// Bit mask of the streak's calls.
    calls: u128,
    /// The streak is too long to be chance.
    pub is_long: bool,
    /// Part of the streak is already attributed to a limit.
    pub is_at_limit: bool,
}

impl RefusalStats {
    pub fn record_sent(&mut self, number: u64, now: Time) {
        self.latest = number;
        for mask in [&mut self.refused, &mut self.first_time, &mut self.at_limit] {
            *mask <<= 1;
        }
        let decay = 1.0 - 1.0 / SAMPLE_CALLS;
        (self.sent, self.strays) = (self.sent * decay + 1.0, self.strays * decay);
        self.recent_calls.add(1.0, RATE_WINDOW_SECS, now);
    }

    /// How many calls after `number` have been sent and not refused.
    pub fn unrefused_since(&self, number: u64) -> u32 {
        let later = self.latest.saturating_sub(number).min(u64::from(u128::BITS - 1)) as u32;
        later - (self.refused & ((1 << later) - 1)).count_ones()
    }

    pub fn is_refused(&self, number: u64) -> bool {
        let bit = u32::try_from(self.latest.saturating_sub(number)).ok();
        bit.and_then(|bit| self.refused.checked_shr(bit)).is_some_and(|refused| refused & 1 == 1)
    }

    /// False if the call just before `number` was refused.
    pub fn follows_no_refusal(&self, number: u64) -> bool {
        !self.is_refused(number.saturating_sub(1))
    }

    /// The share of recent requests that got a stray refusal, not counting the one being judged. Retries are left out,
    /// since a request that is always refused would make the share look high.
    pub fn share_excluding_one(&self) -> f64 {
        let other_refused = (self.refused & self.first_time & !self.at_limit).count_ones().saturating_sub(1);
        let retries = u64::from((self.refused & !self.first_time).count_ones());
        let requests = self.latest.min(u128::BITS.into()).saturating_sub(retries).max(5);
        (f64::from(other_refused) / requests as f64).max(self.stray_share_without(0.0))
    }

    fn stray_share_without(&self, strays: f64) -> f64 {
        ((self.strays - strays).max(0.0) / (self.sent + 5.0)).min(0.7)
    }

    /// Whether stray refusals are rare enough that a single predicted refusal is significant.
    pub fn are_rare(&self) -> bool {
        self.stray_share_without(1.0) < 0.02
    }

    /// Records that call `number` was refused. It counts as a stray until [`Self::attribute_to_limit`] is called.
    pub fn record_refused(&mut self, number: u64, first_time: bool, now: Time) -> RefusalStreak {
        let Some(bit) = u32::try_from(self.latest.saturating_sub(number)).ok().filter(|bit| *bit < u128::BITS) else {
            // The call is too old for the masks, and newer calls are better evidence.
            self.strays += 1.0;
            return RefusalStreak { calls: 0, is_long: false, is_at_limit: false };
        };
        self.refused |= 1 << bit;
        self.first_time |= u128::from(first_time) << bit;
        self.strays += f64::from(first_time);
        let oldest = bit + (self.refused >> bit).trailing_ones();
        let length = (self.refused << (u128::BITS - oldest)).leading_ones();
        let calls = (u128::MAX >> (u128::BITS - length)) << (oldest - length);
        let requests = f64::from((calls & self.first_time).count_ones());
        let calls_a_second = (self.recent_calls.sum(RATE_WINDOW_SECS, now) / RATE_WINDOW_SECS).max(2.0);
        let expected_false_streaks =
            self.stray_share_without(requests).powf(requests) * calls_a_second * FALSE_STREAK_INTERVAL_SECS;
        let is_storm = length >= STORM_REFUSALS && calls_a_second >= STORM_CALLS_PER_SEC;
        let always_refuses_some = self.last_always_refused.is_some_and(|at| now - at < ALWAYS_REFUSED_SECS);
        let min_requests = if always_refuses_some { ALWAYS_REFUSED_COUNT } else { 2 };
        RefusalStreak {
            calls,
            is_long: (requests >= f64::from(min_requests) && expected_false_streaks < 1.0) || is_storm,
            is_at_limit: calls & self.at_limit != 0,
        }
    }

    /// Notes the `count`th refusal of one request, which no limit explains.
    pub fn note_stray(&mut self, count: u32, now: Time) {
        if count >= ALWAYS_REFUSED_COUNT && self.stray_share_without(0.0) < 0.1 {
            self.last_always_refused = Some(now);
        }
    }

    pub fn attribute_to_limit(&mut self, streak: RefusalStreak) {
        let counted = (streak.calls & self.first_time & !self.at_limit).count_ones();
        self.strays = (self.strays - f64::from(counted)).max(0.0);
        self.at_limit |= streak.calls;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends 20 calls a second, and returns the numbers of those whose refusal made a long streak.
    fn long_streaks(calls: u64, mut is_refused: impl FnMut(u64) -> bool) -> Vec<u64> {
        let mut refusals = RefusalStats::default();
        let mut makes_long_streak = |number: &u64| {
            let now = Time(*number as f64 / 20.0);
            refusals.record_sent(*number, now);
            is_refused(*number) && refusals.record_refused(*number, true, now).is_long
        };
        (1..=calls).filter(&mut makes_long_streak).collect()
    }

    #[test]
    fn two_consecutive_refusals_mean_a_limit_if_there_are_no_strays() {
        assert_eq!(long_streaks(101, |number| number >= 100), [101]);
    }

    #[test]
    fn a_limit_is_detected_among_stray_refusals() {
        for percent in [1, 5, 20, 50] {
            let mut state = 1_u64;
            let streaks = long_streaks(6030, |number| {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
                (state >> 33) % 100 < percent || number > 6000
            });
            let by_chance = streaks.iter().filter(|number| (100..=6000).contains(*number)).count();
            assert!(by_chance <= 4 && streaks.last() == Some(&6030), "{percent}%: {streaks:?}");
        }
    }

    #[test]
    fn retries_of_one_request_are_not_a_long_streak() {
        let mut refusals = RefusalStats::default();
        for number in 1..=200 {
            let now = Time(number as f64 / 4.0);
            refusals.record_sent(number, now);
            assert!(!refusals.record_refused(number, number == 1, now).is_long);
        }
    }
}
