//! Checks that running a few conversations at a time makes a server faster, and suspends that order if it does not.

use crate::Time;

/// The order must raise throughput by this factor.
const MIN_SPEEDUP: f64 = 1.2;
/// It may fall behind that pace by this many answers, or by this many for each call that keeps the server busy.
const MIN_TOLERANCE: f64 = 6.0;
const TOLERANCE_PER_CALL: f64 = 1.0;
/// A lead counts up to this multiple of the tolerance, which outlasts a run of conversations that are all new.
const MAX_LEAD: f64 = 10.0;
/// A suspension lasts this many seconds, or for this many times the tolerance in answers, whichever is longer.
const MIN_SUSPENSION_SECS: f64 = 60.0;
const SUSPENSION_TOLERANCES: f64 = 60.0;
/// The number of answers over which the baseline is averaged.
const BASELINE_ANSWERS: f64 = 32.0;

#[derive(Default)]
pub(super) struct OrderingTrial {
    /// Calls per second, in order of arrival.
    pub baseline: f64,
    suspended_until: Time,
    /// By how many answers the order is ahead of the pace that it must keep.
    lead: f64,
    /// `None` if the server has since run short of calls.
    last_answer: Option<Time>,
}

impl OrderingTrial {
    pub fn is_suspended(&self, now: Time) -> bool {
        now < self.suspended_until
    }

    /// Records that the server has run short of calls, so that its throughput shows nothing.
    pub fn interrupt(&mut self) {
        self.last_answer = None;
    }

    pub fn record_answer(&mut self, was_ordered: bool, min_busy: usize, now: Time) {
        let Some(seconds) = self.last_answer.replace(now).map(|last| now.since(last)) else { return };
        let tolerance = MIN_TOLERANCE.max(TOLERANCE_PER_CALL * min_busy as f64);
        if self.is_suspended(now) {
            let usual_secs = self.baseline.recip();
            self.baseline = (usual_secs + (seconds - usual_secs) / BASELINE_ANSWERS.max(4.0 * tolerance)).recip();
        } else if was_ordered {
            self.lead = (self.lead + 1.0 - MIN_SPEEDUP * self.baseline * seconds).min(MAX_LEAD * tolerance);
            if self.lead < -tolerance {
                self.suspended_until = now + MIN_SUSPENSION_SECS.max(SUSPENSION_TOLERANCES * tolerance / self.baseline);
                self.lead = 0.0;
            }
        }
    }
}
