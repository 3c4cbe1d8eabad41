//! A concurrency limit inferred from refusals.

use serde::{Deserialize, Serialize};

/// Calls that must succeed per slot before one more slot is tried.
const PROOF: u32 = 30;
const ENOUGH_EVIDENCE: u32 = 4;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ConcurrencyLimit {
    pub limit: u32,
    successes: u32,
    /// Raises since the last refusal. Each needs less proof and goes further than the one before.
    raises: u32,
}

/// Finds a concurrency limit that no refusal names: a number of running calls at which the next one is refused.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ConcurrencyDetector {
    running: u32,
    evidence: u32,
}

impl ConcurrencyDetector {
    pub fn refused(&mut self, running: u32) {
        if self.evidence == 0 || running == 0 || (running < self.running && self.evidence <= 2) {
            *self = ConcurrencyDetector { running, evidence: (running > 0).into() };
        } else if running == self.running || (running == self.running + 1 && running > 2) {
            self.evidence = (self.evidence + 1).min(2 * ENOUGH_EVIDENCE);
        } else if running < self.running {
            self.evidence -= 2;
        }
    }

    /// One such call disproves nothing, since a call may have ended while its reply was on the way. A limit of one
    /// is easily mistaken for a rate, so it is given up sooner.
    pub fn accepted(&mut self, running: u32) {
        if running >= self.running {
            self.evidence = self.evidence.saturating_sub(if self.running > 1 { 1 } else { 3 });
        }
    }

    pub fn limit(&self) -> Option<u32> {
        (self.evidence >= ENOUGH_EVIDENCE).then_some(self.running)
    }
}

impl ConcurrencyLimit {
    /// The provider refused a call while `others` were running.
    pub fn after_refusal(others: u32) -> ConcurrencyLimit {
        ConcurrencyLimit { limit: others.max(1), successes: 0, raises: 0 }
    }

    pub fn succeeded(&mut self, in_flight: u32) {
        self.successes += u32::from(in_flight >= self.limit);
        if self.successes >= (PROOF.saturating_mul(self.limit).min(200) >> self.raises.min(4)) {
            self.raises += 1;
            (self.limit, self.successes) = (self.limit.saturating_add(self.raises), 0);
        }
    }
}
