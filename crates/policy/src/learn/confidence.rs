//! How long learned limits hold calls back before they are tested.
//!
//! Once trust has run out, calls that a limit would hold go anyway, at a doubling rate. A refusal confirms the limit
//! and ends the test. Without one the limit never holds again, so a wrong lesson cannot outlast its trust.

use serde::{Deserialize, Serialize};

use crate::Time;

/// Nothing that is learned or paused holds for more seconds than this without a test.
pub(crate) const MAX_UNTESTED: f64 = 60.0;
/// Seconds of trust after each confirmation in a row.
const TERMS: [f64; 3] = [5.0, 15.0, MAX_UNTESTED];
/// Confirmations further apart than this many seconds are not in a row.
const RELATED: f64 = 300.0;
/// Seconds for which a provider that has enforced its headers is taken at their word.
const ENFORCED_FOR: f64 = 1800.0;
const DOUBLING: f64 = 0.2;
const MAX_DOUBLINGS: f64 = 8.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct LimitProbe {
    began: Time,
    latest: Time,
    /// Calls that have gone beyond the limits.
    excess: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Confidence {
    until: Time,
    confirmations: usize,
    confirmed: Time,
    enforced_until: Time,
    test: Option<LimitProbe>,
}

impl Confidence {
    /// When the next test is due, unless it is now.
    pub fn ends(&self, now: Time) -> Option<Time> {
        (now < self.until).then_some(self.until)
    }

    /// Whether inferred limits are sure enough to turn a call away by.
    pub fn is_firm(&self) -> bool {
        self.confirmations == TERMS.len() && self.test.is_none()
    }

    pub fn was_confirmed_lately(&self, now: Time) -> bool {
        now - self.confirmed < MAX_UNTESTED
    }

    fn test(&self, now: Time) -> Option<LimitProbe> {
        self.test.filter(|test| now - test.latest < MAX_UNTESTED)
    }

    /// Seconds until one more call may go beyond the limits.
    pub fn test_wait(&self, now: Time) -> f64 {
        self.test(now).map_or(0.0, |test| {
            let doublings = f64::from(test.excess + 1).log2().min(MAX_DOUBLINGS);
            (test.began + doublings * DOUBLING).since(now)
        })
    }

    /// Notes a call that goes beyond the limits, and returns how many have.
    pub fn exceed(&mut self, now: Time) -> u32 {
        let test = self.test(now).unwrap_or(LimitProbe { began: now, latest: now, excess: 0 });
        self.test.insert(LimitProbe { latest: now, excess: test.excess.saturating_add(1), ..test }).excess
    }

    /// Whether a refusal now comes just where a confirmed limit said that it would.
    pub fn predicts_refusal(&self, now: Time) -> bool {
        self.confirmations > 0 && self.test(now).is_some_and(|test| test.excess <= 2)
    }

    /// A refusal has shown a limit. One that is `proven` agrees with a count of our own.
    pub fn confirm(&mut self, proven: bool, now: Time) {
        let before = if now - self.confirmed < RELATED { self.confirmations } else { 0 };
        self.confirmations = if proven { TERMS.len() } else { TERMS.len().min(before + 1) };
        (self.until, self.confirmed, self.test) = (now + TERMS[self.confirmations - 1], now, None);
    }

    pub fn note_headers_enforced(&mut self, now: Time) {
        self.enforced_until = now + ENFORCED_FOR;
    }

    pub fn are_headers_enforced(&self, now: Time) -> bool {
        now < self.enforced_until
    }

    /// Puts off the next test, unless one is going on.
    pub fn renew(&mut self, now: Time) {
        if self.test(now).is_none() {
            (self.until, self.test) = (now + MAX_UNTESTED, None);
        }
    }

    /// Has the limits tested as soon as they hold a call.
    pub fn end(&mut self, now: Time) {
        self.until = self.until.min(now);
    }

    /// The limits that were confirmed have proved too low.
    pub fn forget(&mut self) {
        self.confirmations = 0;
    }
}
