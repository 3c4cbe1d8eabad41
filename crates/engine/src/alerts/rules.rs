//! Which events raise an alert, and how often each may repeat.

use std::time::Duration;

use tidegate_policy::{Budget, BudgetPeriod, Class};

use crate::budget_text::{amount_text, budget_text};
use crate::guards::subject_text;
use crate::{AuthFailure, Event};

const MINUTE: Duration = Duration::from_secs(60);
const TEN_MINUTES: Duration = Duration::from_secs(600);
const HOUR: Duration = Duration::from_secs(3600);
const YEAR: Duration = Duration::from_secs(365 * 86_400);
const HALF_DAY: Duration = Duration::from_secs(12 * 3600);

pub(crate) struct Alert {
    pub kind: &'static str,
    /// Used to deduplicate alerts. It is the same on every replica.
    pub key: String,
    /// The minimum time before the alert repeats.
    pub cooldown: Duration,
    pub text: String,
}

fn provider(target: &str) -> &str {
    target.split('/').next().unwrap_or(target)
}

fn budget_alert_cooldown(budget: &Budget) -> Duration {
    Duration::from_secs(86_400 * if budget.spender.period == BudgetPeriod::Month { 31 } else { 1 })
}

impl Alert {
    pub fn from_event(event: &Event, saturated_after: f64) -> Option<Alert> {
        let (kind, subject, cooldown, text) = match *event {
            Event::QuotaLow { target, limit, left } => {
                // A configured limit can span models, so alert once per provider.
                let owner = if limit.is_configured() { provider(target) } else { target };
                let text = format!("{target} has {left:.0} left of its {limit}.");
                ("quota_low", format!("{owner} {limit}"), HALF_DAY, text)
            }
            Event::BudgetLow { budget, spent } => {
                let text =
                    format!("Under 10% is left of {}: {} is spent.", budget_text(budget), amount_text(spent, budget));
                ("budget_low", format!("{budget:?}"), budget_alert_cooldown(budget), text)
            }
            Event::BudgetSpent { budget } => {
                let text = format!("Calls are being refused by {}.", budget_text(budget));
                ("budget_spent", format!("{budget:?}"), budget_alert_cooldown(budget), text)
            }
            Event::PriceUnknown { target, input, output } => {
                let text = format!(
                    "{target} has no known price, so budgets count it at ${input} for a million tokens of input and \
                     ${output} for output. Give its price under [prices]."
                );
                ("price_unknown", target.into(), YEAR, text)
            }
            Event::Saturated { target, seconds } if seconds >= saturated_after => {
                let text = format!("Calls to {target} have been queueing at its minute limit for {seconds:.0} s.");
                ("saturated", target.into(), HOUR, text)
            }
            Event::AttemptFailed { target, class: Class::QuotaExhausted, .. } => {
                let text = format!("The credit or quota for {target} is used up.");
                ("quota_exhausted", provider(target).into(), HOUR, text)
            }
            Event::AuthFailed { target, kind } => {
                let text = match kind {
                    AuthFailure::ConfiguredKey => format!("The provider rejected the configured key for {target}."),
                    AuthFailure::Forbidden => format!("The provider denied the configured key a request to {target}."),
                    AuthFailure::CallersKey => format!("The provider rejected a key that a caller sent for {target}."),
                    AuthFailure::SignIn => format!("The sign-in for {target} was refused."),
                };
                // Each kind has its own cooldown, so that a lesser failure cannot hide one that stops every call.
                ("key_rejected", format!("{} {kind:?}", provider(target)), HOUR, text)
            }
            // Only a tool fails in this way with no status.
            Event::AttemptFailed { target, class: Class::Auth, status: None, .. } => {
                ("key_rejected", target.into(), HOUR, format!("The service {target} rejected a tool's key."))
            }
            Event::CircuitOpened { target } => {
                let text = format!("{target} keeps failing, so it gets only probes until it recovers.");
                ("circuit_open", target.into(), TEN_MINUTES, text)
            }
            Event::Stalled { target } => {
                let text =
                    format!("{target} takes calls and does not answer them. Routes try their other targets first.");
                ("stalled", target.into(), TEN_MINUTES, text)
            }
            Event::ChainExhausted { route, summary } => {
                let text = format!("No target of route {route} could answer. {summary}");
                ("chain_exhausted", route.into(), TEN_MINUTES, text)
            }
            Event::GuardTripped { stop } => {
                let (outcome, cooldown) = match stop.subject.name {
                    Some(_) => ("was stopped", MINUTE),
                    None => ("would have been stopped", HOUR),
                };
                let text = format!("Guard: {} {outcome} for {}.", subject_text(&stop.subject), stop.reason);
                ("guard", format!("{} {}", stop.subject.id, stop.reason.guard()), cooldown, text)
            }
            Event::StoreDown { cause } => {
                let text =
                    format!("The store is out of reach, so this replica keeps to its share of each limit. {cause}");
                ("store_down", String::new(), TEN_MINUTES, text)
            }
            Event::StoreEmptied { epoch } => {
                let text = "The store has lost data. Counters and spend records are restored as far as the running \
                            replicas knew them; the usage ledger and idempotency records may be lost.";
                ("records_lost", epoch.to_string(), HOUR, text.into())
            }
            Event::StoreDegraded { problem, cause } => (
                "store_degraded",
                format!("{problem:?}"),
                TEN_MINUTES,
                format!("Redis needs attention: {problem} ({cause})."),
            ),
            Event::EntriesMissed => {
                let text =
                    "Some spend records of an earlier release are damaged, so budgets and day counters may be low."
                        .into();
                ("records_lost", String::new(), TEN_MINUTES, text)
            }
            _ => return None,
        };
        Some(Alert { kind, key: format!("{kind} {subject}"), cooldown, text })
    }
}
