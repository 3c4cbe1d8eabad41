//! A concurrency limit inferred from refusals.

use serde::{Deserialize, Serialize};

/// The limit is raised after this many successes per slot (a slot is one of the concurrent calls that it allows).
const SUCCESSES_PER_SLOT: u32 = 30;
const MIN_EVIDENCE: u32 = 4;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ConcurrencyLimit {
    pub limit: u32,
    successes: u32,
    /// How often the limit was raised since the last refusal. Each raise is larger and sooner than the last.
    raises: u32,
}

/// Detects an unstated concurrency limit: a number of running calls at which the next is consistently refused.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ConcurrencyDetector {
    suspected_limit: u32,
    /// Rises with each refusal that fits the suspected limit, and falls with each outcome that contradicts it.
    evidence: u32,
}

impl ConcurrencyDetector {
    pub fn record_refused(&mut self, running: u32) {
        if self.evidence == 0 || running == 0 || (running < self.suspected_limit && self.evidence <= 2) {
            *self = ConcurrencyDetector { suspected_limit: running, evidence: (running > 0).into() };
        } else if running == self.suspected_limit || (running == self.suspected_limit + 1 && running > 2) {
            self.evidence = (self.evidence + 1).min(2 * MIN_EVIDENCE);
        } else if running < self.suspected_limit {
            self.evidence -= 2;
        }
    }

    /// Records a call accepted while `running` others were in flight. One acceptance does not disprove the limit, since
    /// another call may have just ended. A limit of one is easily confused with a rate limit, so it is dropped sooner.
    pub fn record_accepted(&mut self, running: u32) {
        if running >= self.suspected_limit {
            self.evidence = self.evidence.saturating_sub(if self.suspected_limit > 1 { 1 } else { 3 });
        }
    }

    pub fn limit(&self) -> Option<u32> {
        (self.evidence >= MIN_EVIDENCE).then_some(self.suspected_limit)
    }
}

impl ConcurrencyLimit {
    pub fn new(limit: u32) -> ConcurrencyLimit {
        ConcurrencyLimit { limit, successes: 0, raises: 0 }
    }

    pub fn record_success(&mut self, in_flight: u32) {
        self.successes += u32::from(in_flight >= self.limit);
        if self.successes >= (SUCCESSES_PER_SLOT.saturating_mul(self.limit).min(200) >> self.raises.min(4)) {
            self.raises += 1;
            (self.limit, self.successes) = (self.limit.saturating_add(self.raises), 0);
        }
    }
}
