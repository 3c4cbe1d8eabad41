//! The guards' thresholds and pacing delays.

use super::GuardAction;

/// A loop is *tight* if the caller pauses for less than this after each answer. A slower loop may be polling.
const TIGHT_GAP_SECS: f64 = 3.0;
/// Seconds of delay added per repeat or rejection, up to `MAX_COUNT_DELAY`.
const DELAY_STEP: f64 = 0.02;
const MAX_COUNT_DELAY: f64 = 1.0;

/// Guard thresholds. A guard whose threshold is `None` is disabled. Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GuardRules {
    pub cooldown: f64,
    pub window: f64,
    /// A tight loop is stopped after this many calls without progress. Any loop is paced after half as many.
    pub loop_calls: Option<u32>,
    /// Calls further apart than this do not count as a loop.
    pub polling_gap: f64,
    pub error_rate: Option<f64>,
    pub min_calls: u32,
    /// Spending above this multiple of an agent's usual spending is a burst, provided that it exceeds `min_usd` in one
    /// `window` and the agent has been spending for `warm_up` seconds.
    pub velocity: Option<f64>,
    pub warm_up: f64,
    pub min_usd: f64,
    /// The US dollars that a paced caller may waste before it is stopped.
    pub waste_usd: f64,
}

impl Default for GuardRules {
    fn default() -> GuardRules {
        GuardRules {
            cooldown: 300.0,
            window: 60.0,
            loop_calls: Some(20),
            polling_gap: 20.0,
            error_rate: Some(0.2),
            min_calls: 20,
            velocity: Some(10.0),
            warm_up: 600.0,
            min_usd: 0.5,
            waste_usd: 4.0,
        }
    }
}

impl GuardRules {
    pub(super) fn is_tight(&self, gap: f64) -> bool {
        gap < TIGHT_GAP_SECS.min(self.polling_gap)
    }

    /// How many of `repeats` have been paced (delayed), which starts at half of `loop_calls`. `None` before that.
    pub(super) fn paced_repeats(&self, repeats: u32) -> Option<u32> {
        Some(repeats.checked_sub(self.loop_calls?.div_ceil(2))? + 1)
    }

    /// Seconds to delay a call after `count` suspect calls and `waste` dollars, less the time that the caller `paused`.
    pub(super) fn delay(&self, count: u32, waste: f64, paused: f64) -> f64 {
        let for_waste = if waste > 0.0 { GuardAction::MAX_DELAY * (waste / self.waste_usd).min(1.0) } else { 0.0 };
        ((DELAY_STEP * f64::from(count)).min(MAX_COUNT_DELAY).max(for_waste) - paused).max(0.0)
    }
}
