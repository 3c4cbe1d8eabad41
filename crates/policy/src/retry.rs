//! Retry policy: exponential backoff with jitter.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RetryPolicy {
    pub max_retries: u32,
    pub backoff: Duration,
    pub factor: f64,
    pub max_backoff: Duration,
    pub jitter: Duration,
    pub respect_retry_after: bool,
}

impl Default for RetryPolicy {
    fn default() -> RetryPolicy {
        RetryPolicy {
            max_retries: 2,
            backoff: Duration::from_millis(500),
            factor: 2.0,
            max_backoff: Duration::from_secs(30),
            jitter: Duration::from_millis(250),
            respect_retry_after: true,
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{field}` must be {must_be}")]
pub struct InvalidSetting {
    pub field: &'static str,
    pub must_be: &'static str,
}

impl RetryPolicy {
    pub fn validate(&self) -> Result<(), InvalidSetting> {
        if self.factor.is_finite() && self.factor >= 1.0 {
            Ok(())
        } else {
            Err(InvalidSetting { field: "factor", must_be: "a number of at least 1" })
        }
    }

    /// The provider's stated wait, if it is valid and this policy respects it.
    pub fn usable(&self, stated: Option<f64>) -> Option<f64> {
        stated.filter(|wait| self.respect_retry_after && wait.is_finite() && *wait >= 0.0)
    }

    /// Seconds to wait before retry number `retry`, counted from 1. `stated` is the wait that the provider asked for,
    /// and `random` is in `0..1`.
    pub fn delay(&self, retry: u32, stated: Option<f64>, random: f64) -> f64 {
        self.usable(stated).unwrap_or_else(|| {
            let growth = self.factor.powf(f64::from(retry.saturating_sub(1))).min(f64::MAX);
            let backoff = (self.backoff.as_secs_f64() * growth).min(self.max_backoff.as_secs_f64());
            backoff + self.jitter.as_secs_f64() * random
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap_and_jitter_only_adds() {
        let policy = RetryPolicy::default();
        let delays: Vec<f64> = (1..=8).map(|retry| policy.delay(retry, None, 0.0)).collect();
        assert_eq!(delays, [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0, 30.0]);
        assert_eq!(policy.delay(1, None, 0.5), 0.625);
        assert_eq!(policy.delay(u32::MAX, None, 0.0), 30.0);
        assert_eq!(RetryPolicy { backoff: Duration::ZERO, ..policy }.delay(u32::MAX, None, 0.0), 0.0);
    }

    #[test]
    fn a_valid_retry_after_replaces_the_backoff_and_is_not_capped() {
        let policy = RetryPolicy::default();
        assert_eq!(policy.delay(1, Some(200.0), 0.9), 200.0);
        for unusable in [-1.0, f64::NAN, f64::INFINITY] {
            assert_eq!(policy.delay(1, Some(unusable), 0.0), 0.5);
        }
        assert_eq!(RetryPolicy { respect_retry_after: false, ..policy }.delay(1, Some(200.0), 0.0), 0.5);
    }

    #[test]
    fn a_factor_below_one_or_not_finite_is_invalid() {
        for factor in [0.5, f64::NAN, f64::INFINITY] {
            assert_eq!(RetryPolicy { factor, ..RetryPolicy::default() }.validate().unwrap_err().field, "factor");
        }
    }
}
