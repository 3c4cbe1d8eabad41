//! Parses, validates and describes the `[guards]` section.

use std::fmt::{self, Formatter};

use serde::Deserialize;
use tidegate_policy::GuardRules;
use toml::Spanned;

use super::breaker::{count, seconds};
use super::routes::fraction;
use super::text::{SpanError, error_at};
use super::units::{Count, Dollars, Seconds};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Guard {
    Loop,
    ErrorRate,
    CostVelocity,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Guards {
    #[serde(default)]
    pub off: Vec<Guard>,
    pub cooldown: Option<Spanned<Seconds>>,
    pub window: Option<Spanned<Seconds>>,
    pub loop_calls: Option<Count>,
    pub polling_gap: Option<Spanned<Seconds>>,
    pub error_rate: Option<Spanned<f64>>,
    pub min_calls: Option<Count>,
    pub cost_factor: Option<Spanned<f64>>,
    pub warm_up: Option<Spanned<Seconds>>,
    pub min_usd: Option<Dollars>,
    pub waste_usd: Option<Dollars>,
}

pub(super) fn rules(raw: &Guards) -> Result<GuardRules, SpanError> {
    let default = GuardRules::default();
    if let Some(factor) = raw.cost_factor.as_ref().filter(|factor| !(1.5..1e6).contains(factor.get_ref())) {
        return Err(error_at(factor, "`cost_factor` must be at least 1.5"));
    }
    let is_on = |guard| !raw.off.contains(&guard);
    Ok(GuardRules {
        cooldown: seconds(&raw.cooldown, default.cooldown)?,
        window: seconds(&raw.window, default.window)?,
        loop_calls: count(raw.loop_calls).or(default.loop_calls).filter(|_| is_on(Guard::Loop)),
        polling_gap: seconds(&raw.polling_gap, default.polling_gap)?,
        error_rate: fraction(&raw.error_rate)?.or(default.error_rate).filter(|_| is_on(Guard::ErrorRate)),
        min_calls: count(raw.min_calls).unwrap_or(default.min_calls),
        velocity: raw
            .cost_factor
            .as_ref()
            .map(|factor| *factor.get_ref())
            .or(default.velocity)
            .filter(|_| is_on(Guard::CostVelocity)),
        warm_up: seconds(&raw.warm_up, default.warm_up)?,
        min_usd: raw.min_usd.map_or(default.min_usd, |usd| usd.0),
        waste_usd: raw.waste_usd.map_or(default.waste_usd, |usd| usd.0),
    })
}

pub(super) fn describe(rules: &GuardRules, f: &mut Formatter) -> fmt::Result {
    let GuardRules { cooldown, window, polling_gap, min_calls, warm_up, min_usd, waste_usd, .. } = *rules;
    writeln!(f, "guards\n  cooldown       {cooldown}s\n  waste          ${waste_usd}")?;
    let guards = [
        ("loop", rules.loop_calls.map(|calls| format!("{calls} calls without progress, under {polling_gap}s apart"))),
        ("error_rate", rules.error_rate.map(|rate| format!("{rate} of {min_calls} or more calls in {window}s"))),
        (
            "cost_velocity",
            rules
                .velocity
                .map(|factor| format!("{factor} times the usual and over ${min_usd} in {window}s, after {warm_up}s")),
        ),
    ];
    guards.iter().try_for_each(|(name, rule)| writeln!(f, "  {name:<15}{}", rule.as_deref().unwrap_or("off")))
}
