//! Validates the `[breaker]` section.

use tidegate_policy::BreakerRules;
use toml::Spanned;

use super::file;
use super::resolve::above_zero;
use super::routes::fraction;
use super::text::SpanError;
use super::units::{Count, Seconds};

pub(super) fn seconds(given: &Option<Spanned<Seconds>>, default: f64) -> Result<f64, SpanError> {
    Ok(above_zero(given)?.map_or(default, |duration| duration.as_secs_f64()))
}

pub(super) fn count(given: Option<Count>) -> Option<u32> {
    given.map(|count| u32::try_from(count.0).unwrap_or(u32::MAX))
}

pub(super) fn breaker(given: &file::Breaker) -> Result<BreakerRules, SpanError> {
    let default = BreakerRules::default();
    Ok(BreakerRules {
        enabled: given.enabled.unwrap_or(true),
        failures: count(given.failures).unwrap_or(default.failures),
        failure_rate: fraction(&given.failure_rate)?.unwrap_or(default.failure_rate),
        min_calls: count(given.min_calls).unwrap_or(default.min_calls),
        window: seconds(&given.window, default.window)?,
        cooldown: seconds(&given.cooldown, default.cooldown)?,
    })
}
