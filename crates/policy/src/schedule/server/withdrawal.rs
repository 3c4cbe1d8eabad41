//! Takes calls back from a server's queue by closing their connections.
//!
//! A flood is sent before anything shows that the server queues. Holding it back from the start would slow every server
//! that has room for it. Some servers run a call even after its caller has gone, so a few calls are withdrawn first, as
//! a test: if the server has dropped them, the calls behind them are answered sooner.

use std::ops::Range;

use super::slot_limit::SlotLimit;
use crate::Time;

/// These are in multiples of the slots. The first calls in flight are left alone, since they may be running.
const KEPT: f64 = 1.2;
/// This and the backlogs are doubled if latency is erratic.
const TESTED: f64 = 3.0;
/// The backlog from which the test is worth its risk: if a call needs the result and latency is steady, and otherwise.
const MIN_BACKLOG: f64 = 9.0;
const SAFE_BACKLOG: f64 = 20.0;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Withdrawal {
    #[default]
    Untested,
    /// After `lead_in` answers, the test passes if `timed` more come within `max_secs`.
    Testing {
        lead_in: usize,
        timed: usize,
        max_secs: f64,
        since: Time,
    },
    Works,
    Fails,
}

impl Withdrawal {
    /// The positions among the calls `in_flight` to withdraw now. The first `overtaken` of them are known to have
    /// started. `is_needed` is whether a call would gain from a withdrawal.
    pub fn positions(
        &self,
        limit: &SlotLimit,
        in_flight: usize,
        overtaken: usize,
        is_needed: bool,
    ) -> Option<Range<usize>> {
        let first = overtaken + (KEPT * limit.slots).ceil() as usize;
        let unit = limit.slots * if limit.is_erratic { 2.0 } else { 1.0 };
        let min_backlog = unit * if is_needed && !limit.is_erratic { MIN_BACKLOG } else { SAFE_BACKLOG };
        match self {
            _ if !limit.is_certain => None,
            Withdrawal::Untested if (in_flight - overtaken) as f64 >= min_backlog => {
                Some(first..first + (TESTED * unit).ceil() as usize)
            }
            Withdrawal::Works if is_needed && in_flight > first => Some(first..in_flight),
            _ => None,
        }
    }

    pub fn record_withdrawn(&mut self, limit: &SlotLimit, positions: &Range<usize>, overtaken: usize) {
        if *self == Withdrawal::Untested {
            // The timed answers are those on either side of the withdrawn calls. Overtaken calls may end at any time.
            let slots = limit.slots.ceil() as usize;
            let (lead_in, timed) = (positions.start - overtaken - slots.div_ceil(2), slots + 1 + overtaken);
            // This is nearer to the time that they take without those calls, because a wrong pass doubles the work.
            let max_secs = (timed as f64 + positions.len() as f64 / 3.0) / limit.throughput;
            *self = Withdrawal::Testing { lead_in, timed, max_secs, since: Time::default() };
        }
    }

    pub fn record_answer(&mut self, now: Time) {
        match self {
            Withdrawal::Testing { lead_in: lead_in @ 1.., since, .. } => (*lead_in, *since) = (*lead_in - 1, now),
            Withdrawal::Testing { max_secs, since, .. } if now - *since > *max_secs => *self = Withdrawal::Fails,
            Withdrawal::Testing { timed: ..=1, .. } => *self = Withdrawal::Works,
            Withdrawal::Testing { timed, .. } => *timed -= 1,
            _ => {}
        }
    }
}
