//! Checks that running a few conversations at a time makes a server faster, and suspends that order if it does not.

use crate::Time;

/// The order must raise throughput by this factor.
const MIN_SPEEDUP: f64 = 1.2;
/// It may fall behind that pace by this many answers, or by this many for each call that keeps the server busy.
const MIN_TOLERANCE: f64 = 6.0;
const TOLERANCE_PER_CALL: f64 = 1.0;
/// A lead counts up to this multiple of the tolerance, which outlasts a run of conversations that are all new.
const MAX_LEAD: f64 = 10.0;
/// A large call counts as this many answers at most.
const MAX_WORTH: f64 = 3.0;
/// A suspension lasts this many seconds, or for this many times the tolerance in answers, whichever is longer.
const MIN_SUSPENSION_SECS: f64 = 60.0;
const SUSPENSION_TOLERANCES: f64 = 60.0;
/// The number of answers over which the baseline is averaged.
const BASELINE_ANSWERS: f64 = 32.0;

#[derive(Default)]
pub(super) struct OrderingTrial {
    /// Calls per second, in order of arrival.
    pub baseline: f64,
    /// The mean `work` of those calls.
    pub baseline_work: f64,
    /// How often the calls that always run have been halved, and the misses in a row since.
    halvings: u32,
    misses: usize,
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

    /// How many calls run even if the cache seems to have no room for them. `min_busy` misses keep the server busy.
    pub fn min_running(&self, min_busy: usize) -> usize {
        min_busy.div_ceil(1 << self.halvings)
    }

    /// Records a turn that ran beside no more than `min_running` calls. If even those evict each other, fewer are tried:
    /// `min_busy` is only an estimate, and some servers cache one conversation for each slot.
    pub fn record_turn(&mut self, is_hit: bool, min_busy: usize) {
        self.misses = if is_hit { 0 } else { self.misses + 1 };
        if self.min_running(min_busy) > 1 && self.misses >= self.min_running(min_busy) {
            (self.halvings, self.misses) = (self.halvings + 1, 0);
        }
    }

    /// Records that the server has run short of calls, so that its throughput shows nothing.
    pub fn interrupt(&mut self) {
        self.last_answer = None;
    }

    /// `work` is `None` if a larger call would not have taken longer in order of arrival, as far as is known.
    pub fn record_answer(&mut self, was_ordered: bool, work: Option<f64>, min_busy: usize, now: Time) {
        let Some(seconds) = self.last_answer.replace(now).map(|last| now.since(last)) else { return };
        let tolerance = MIN_TOLERANCE.max(TOLERANCE_PER_CALL * min_busy as f64);
        if self.is_suspended(now) {
            let (usual_secs, answers) = (self.baseline.recip(), BASELINE_ANSWERS.max(4.0 * tolerance));
            self.baseline = (usual_secs + (seconds - usual_secs) / answers).recip();
            self.baseline_work += work.map_or(0.0, |work| work - self.baseline_work) / answers;
        } else if was_ordered {
            // Conversations grow, and in order of arrival each turn would be computed from the start.
            let worth = work.map_or(1.0, |work| (work / self.baseline_work).clamp(1.0, MAX_WORTH));
            self.lead = (self.lead + worth - MIN_SPEEDUP * self.baseline * seconds).min(MAX_LEAD * tolerance);
            if self.lead < -tolerance {
                self.suspended_until = now + MIN_SUSPENSION_SECS.max(SUSPENSION_TOLERANCES * tolerance / self.baseline);
                (self.lead, self.halvings, self.misses) = (0.0, 0, 0);
            }
        }
    }
}
