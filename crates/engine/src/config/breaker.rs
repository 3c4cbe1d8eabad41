//! Validates the `[breaker]` section.

use tidegate_policy::BreakerRules;
use toml::Spanned;

use super::file;
use super::resolve::above_zero;
use super::routes::fraction;
use super::text::SpanError;
use super::units::{Count, Seconds};

pub(super) fn seconds(raw: &Option<Spanned<Seconds>>, default: f64) -> Result<f64, SpanError> {
    Ok(above_zero(raw)?.map_or(default, |duration| duration.as_secs_f64()))
}

pub(super) fn count(raw: Option<Count>) -> Option<u32> {
    raw.map(|count| u32::try_from(count.0).unwrap_or(u32::MAX))
}

pub(super) fn breaker(raw: &file::Breaker) -> Result<BreakerRules, SpanError> {
    let default = BreakerRules::default();
    Ok(BreakerRules {
        enabled: raw.enabled.unwrap_or(true),
        failures: count(raw.failures).unwrap_or(default.failures),
        failure_rate: fraction(&raw.failure_rate)?.unwrap_or(default.failure_rate),
        min_calls: count(raw.min_calls).unwrap_or(default.min_calls),
        window: seconds(&raw.window, default.window)?,
        cooldown: seconds(&raw.cooldown, default.cooldown)?,
    })
}
