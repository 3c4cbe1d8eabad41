//! Learns from reported usage whether a target has a prompt cache, and whether waiting for it helps.

use crate::Time;

/// No vendor's minimum for a cached prefix is above this, so shorter prefixes are judged separately.
const MAX_MINIMUM_TOKENS: f64 = 4096.0;
/// Evidence against waiting expires after this long, so that waiting is tried again.
const EVIDENCE_SECS: f64 = 600.0;
/// Waiting must raise the chance of a hit by this much.
const MIN_GAIN: f64 = 0.4;
/// A cautious guess at the time to process a prompt: this many seconds, plus its tokens at this rate.
const PREFILL_SECS: f64 = 3.0;
const PREFILL_TOKENS_PER_SEC: f64 = 8000.0;

/// How a call stood to the prefix that it might have read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timing {
    /// The prefix was warm when the call arrived.
    Warm,
    /// The call waited until the prefix was warm.
    Waited,
    /// The call was sent while another was writing the prefix.
    Concurrent,
    /// The call was sent when the writer had had its time, although the writer's reply had not begun.
    AfterTimeout,
}

/// A moving average of hits and misses, with the time of the latest.
#[derive(Clone, Copy, Default)]
struct HitRate(Option<(f64, Time)>);

impl HitRate {
    fn add(&mut self, is_hit: bool, now: Time) {
        let sample = f64::from(is_hit);
        self.0 = Some((self.0.map_or(sample, |(rate, _)| rate + (sample - rate) / 8.0), now));
    }

    fn recent(self, now: Time) -> Option<f64> {
        self.0.filter(|(_, at)| now - *at < EVIDENCE_SECS).map(|(rate, _)| rate)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct CacheBehavior {
    /// For prefixes below and above `MAX_MINIMUM_TOKENS`.
    when_warm: [HitRate; 2],
    after_waiting: HitRate,
    when_concurrent: HitRate,
    /// The binary logarithm of the factor by which the guess at prefill time is corrected.
    prefill_correction: f64,
}

impl CacheBehavior {
    /// The chance that a warm prefix is read. `is_expected` is whether to assume a cache until there is evidence.
    pub fn hit_rate(&self, tokens: f64, is_expected: bool) -> f64 {
        self.when_warm[usize::from(tokens > MAX_MINIMUM_TOKENS)].0.map_or(f64::from(is_expected), |(rate, _)| rate)
    }

    pub fn is_worth_waiting_for(&self, tokens: f64, is_expected: bool, now: Time) -> bool {
        let with_wait = self.hit_rate(tokens, is_expected).min(self.after_waiting.recent(now).unwrap_or(1.0));
        with_wait - self.when_concurrent.recent(now).unwrap_or(0.0) > MIN_GAIN
    }

    /// Seconds after which a prompt has probably been processed.
    pub fn prefill_secs(&self, tokens: f64) -> f64 {
        (PREFILL_SECS + tokens / PREFILL_TOKENS_PER_SEC) * self.prefill_correction.exp2()
    }

    pub fn record(&mut self, timing: Timing, tokens: f64, is_hit: bool, now: Time) {
        if is_hit || timing == Timing::Warm {
            self.when_warm[usize::from(tokens > MAX_MINIMUM_TOKENS)].add(is_hit, now);
        }
        match timing {
            Timing::Warm => {}
            Timing::Waited => self.after_waiting.add(is_hit, now),
            Timing::Concurrent => self.when_concurrent.add(is_hit, now),
            Timing::AfterTimeout => {
                self.prefill_correction = (self.prefill_correction + if is_hit { -0.25 } else { 1.0 }).clamp(-2.0, 1.0)
            }
        }
    }
}
