//! A concurrency limit inferred from refusals.

use serde::{Deserialize, Serialize};

/// Calls that must succeed per slot before one more slot is tried.
const PROOF: u32 = 30;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Slots {
    pub limit: u32,
    successes: u32,
    /// Raises since the last refusal. Each needs less proof and goes further than the one before.
    raises: u32,
}

impl Slots {
    /// The provider refused a call while `others` were running.
    pub fn after_refusal(others: u32) -> Slots {
        Slots { limit: others.max(1), successes: 0, raises: 0 }
    }

    pub fn succeeded(&mut self, in_flight: u32) {
        self.successes += u32::from(in_flight >= self.limit);
        if self.successes >= (PROOF.saturating_mul(self.limit).min(200) >> self.raises.min(4)) {
            self.raises += 1;
            (self.limit, self.successes) = (self.limit.saturating_add(self.raises), 0);
        }
    }
}
