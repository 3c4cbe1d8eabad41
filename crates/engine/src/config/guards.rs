//! Validates the `[breaker]` and `[guards]` sections.

use tidegate_policy::{BreakerRules, GuardRules};
use toml::Spanned;

use super::file::{Breaker, Guard, Guards};
use super::text::{SpanError, error_at};
use super::units::{Seconds, above_zero, fraction, saturating_u32};

fn seconds(raw: &Option<Spanned<Seconds>>, default: f64) -> Result<f64, SpanError> {
    Ok(above_zero(raw)?.map_or(default, |duration| duration.as_secs_f64()))
}

pub(super) fn breaker_rules(raw: &Breaker) -> Result<BreakerRules, SpanError> {
    let default = BreakerRules::default();
    Ok(BreakerRules {
        enabled: raw.enabled.unwrap_or(true),
        failures: saturating_u32(raw.failures).unwrap_or(default.failures),
        failure_rate: fraction(&raw.failure_rate)?.unwrap_or(default.failure_rate),
        min_calls: saturating_u32(raw.min_calls).unwrap_or(default.min_calls),
        window: seconds(&raw.window, default.window)?,
        cooldown: seconds(&raw.cooldown, default.cooldown)?,
    })
}

pub(super) fn guard_rules(raw: &Guards) -> Result<GuardRules, SpanError> {
    let default = GuardRules::default();
    if let Some(factor) = raw.cost_factor.as_ref().filter(|factor| !(1.5..1e6).contains(factor.get_ref())) {
        return Err(error_at(factor, "`cost_factor` must be at least 1.5"));
    }
    let cost_factor = raw.cost_factor.as_ref().map(|factor| *factor.get_ref());
    let is_on = |guard| !raw.off.contains(&guard);
    Ok(GuardRules {
        cooldown: seconds(&raw.cooldown, default.cooldown)?,
        window: seconds(&raw.window, default.window)?,
        loop_calls: saturating_u32(raw.loop_calls).or(default.loop_calls).filter(|_| is_on(Guard::Loop)),
        polling_gap: seconds(&raw.polling_gap, default.polling_gap)?,
        error_rate: fraction(&raw.error_rate)?.or(default.error_rate).filter(|_| is_on(Guard::ErrorRate)),
        min_calls: saturating_u32(raw.min_calls).unwrap_or(default.min_calls),
        velocity: cost_factor.or(default.velocity).filter(|_| is_on(Guard::CostVelocity)),
        warm_up: seconds(&raw.warm_up, default.warm_up)?,
        min_usd: raw.min_usd.map_or(default.min_usd, |usd| usd.0),
        waste_usd: raw.waste_usd.map_or(default.waste_usd, |usd| usd.0),
    })
}
