//! Detects callers whose requests the provider keeps rejecting as invalid.

use serde::{Deserialize, Serialize};

use super::{CallEnd, CallStart, Culprit, GuardAction, GuardRules, Reason};
use crate::Time;
use crate::rolling::Rolling;

/// A stop takes `STOP_FACTOR * min_calls` rejections in a row. The bar is high because rejected calls cost nothing.
const STOP_FACTOR: u32 = 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ErrorStats {
    calls: Rolling,
    #[serde(rename = "mistakes")]
    rejections: Rolling,
    #[serde(rename = "in_a_row")]
    rejections_in_a_row: u32,
}

impl ErrorStats {
    pub fn add(&mut self, call_end: &CallEnd, rules: &GuardRules, now: Time) {
        let continues_streak = call_end.is_caller_error && self.rejections.sum(rules.window, now) > 0.0;
        // A rejected API key must not cause a stop, so its streak is capped below the threshold.
        let max_streak = if call_end.unauthorized { rules.min_calls.saturating_mul(STOP_FACTOR - 1) } else { u32::MAX };
        let longer_streak = self.rejections_in_a_row.saturating_add(1).min(max_streak);
        self.rejections_in_a_row = if continues_streak { longer_streak } else { call_end.is_caller_error.into() };
        self.calls.add(1.0, rules.window, now);
        self.rejections.add(f64::from(call_end.is_caller_error), rules.window, now);
    }

    /// `running` calls count as not rejected, since errors return sooner than answers. One success ends the delays.
    pub fn advise(&self, culprit: Culprit, running: f64, rules: &GuardRules, now: Time) -> Option<GuardAction> {
        let max_rate = rules.error_rate.filter(|_| self.rejections_in_a_row > 0)?;
        let (rejections, calls) = (self.rejections.sum(rules.window, now), self.calls.sum(rules.window, now) + running);
        let reason = Reason::Errors { mistakes: rejections, calls };
        (calls >= f64::from(rules.min_calls) && rejections >= max_rate * calls).then(|| {
            if self.rejections_in_a_row >= rules.min_calls.saturating_mul(STOP_FACTOR) {
                GuardAction::Stop(reason, culprit)
            } else {
                GuardAction::Pace(reason, rules.delay(self.rejections_in_a_row, 0.0, 0.0))
            }
        })
    }
}

/// Tracks a conversation that exceeds the context length and is resent without being shortened.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Overflows {
    conversation: Option<u64>,
    bytes: u64,
    calls: u32,
    last_end: Time,
}

impl Overflows {
    pub fn is_recent(&self, rules: &GuardRules, now: Time) -> bool {
        self.calls > 0 && now - self.last_end <= rules.polling_gap
    }

    fn is_continued_by(&self, conversation: Option<u64>, length: u64, rules: &GuardRules, now: Time) -> bool {
        let is_same_conversation = conversation.is_some() && conversation == self.conversation;
        is_same_conversation && length >= self.bytes && self.is_recent(rules, now)
    }

    pub fn add(&mut self, call_end: &CallEnd, rules: &GuardRules, now: Time) {
        let Some((length, _)) = call_end.loop_fingerprint else { return };
        if !call_end.overflowed {
            if call_end.conversation.is_some() && call_end.conversation == self.conversation {
                *self = Overflows::default();
            }
        } else if !self.is_continued_by(call_end.conversation, length, rules, call_end.arrived) {
            *self = Overflows { conversation: call_end.conversation, bytes: length, calls: 1, last_end: now };
        } else if call_end.follows(self.last_end) {
            (self.calls, self.last_end) = (self.calls + 1, now);
        }
    }

    pub fn advise(&self, call: &CallStart, rules: &GuardRules, now: Time) -> Option<GuardAction> {
        let id = call.conversation.filter(|_| self.is_continued_by(call.conversation, call.length, rules, now))?;
        let paced = rules.paced_repeats(self.calls)?;
        let reason = Reason::Overflow { calls: self.calls, bytes: self.bytes };
        Some(if self.calls >= rules.loop_calls? {
            GuardAction::Stop(reason, Culprit::Conversation(id))
        } else {
            GuardAction::Pace(reason, rules.delay(paced, 0.0, now.since(self.last_end)))
        })
    }
}
