//! Which events raise an alert, and how often each may repeat.

use std::time::Duration;

use tidegate_policy::{Budget, BudgetPeriod, Class};

use crate::Event;
use crate::budget_text::{amount_text, budget_text};
use crate::guards::subject_text;

const MINUTES_10: Duration = Duration::from_secs(600);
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

fn period_length(budget: &Budget) -> Duration {
    Duration::from_secs(86_400 * if budget.spender.period == BudgetPeriod::Month { 31 } else { 1 })
}

impl Alert {
    pub fn from_event(event: &Event, saturated_after: f64) -> Option<Alert> {
        let (kind, subject, cooldown, text) = match *event {
            Event::QuotaLow { target, limit, left } => {
                // A configured limit can span models, so alert once per provider.
                let owner = if limit.is_configured() { provider(target) } else { target };
                (
                    "quota_low",
                    format!("{owner} {limit}"),
                    HALF_DAY,
                    format!("{target} has {left:.0} left of its {limit}."),
                )
            }
            Event::BudgetLow { budget, spent } => {
                let text =
                    format!("Under 10% is left of {}: {} is spent.", budget_text(budget), amount_text(spent, budget));
                ("budget_low", format!("{budget:?}"), period_length(budget), text)
            }
            Event::BudgetSpent { budget } => (
                "budget_spent",
                format!("{budget:?}"),
                period_length(budget),
                format!("Calls are being refused by {}.", budget_text(budget)),
            ),
            Event::PriceUnknown { target, input, output } => (
                "price_unknown",
                target.into(),
                YEAR,
                format!(
                    "{target} has no known price, so budgets count it at ${input} for a million tokens of input and \
                     ${output} for output. Give its price under [prices]."
                ),
            ),
            Event::Saturated { target, seconds } if seconds >= saturated_after => (
                "saturated",
                target.into(),
                HOUR,
                format!("Calls to {target} have been queueing at its minute limit for {seconds:.0} s."),
            ),
            Event::AttemptFailed { target, class: Class::QuotaExhausted, .. } => (
                "quota_exhausted",
                provider(target).into(),
                HOUR,
                format!("The credit or quota for {target} is used up."),
            ),
            Event::AttemptFailed { target, class: Class::Auth, .. } => {
                ("key_rejected", provider(target).into(), HOUR, format!("The provider rejected a key for {target}."))
            }
            Event::CircuitOpened { target } => (
                "circuit_open",
                target.into(),
                MINUTES_10,
                format!("{target} keeps failing, so it gets only probes until it recovers."),
            ),
            Event::Stalled { target } => (
                "stalled",
                target.into(),
                MINUTES_10,
                format!("{target} takes calls and does not answer them. Routes try their other targets first."),
            ),
            Event::ChainExhausted { route, account } => (
                "chain_exhausted",
                route.into(),
                MINUTES_10,
                format!("No target of route {route} could answer. {account}"),
            ),
            Event::GuardTripped { stop } => {
                let (caller, outcome) = (
                    subject_text(&stop.subject),
                    if stop.subject.name.is_some() { "was stopped" } else { "would have been stopped" },
                );
                let key = format!("{} {}", stop.subject.id, stop.reason.guard());
                (
                    "guard",
                    key,
                    Duration::from_secs(if stop.subject.name.is_some() { 60 } else { 3600 }),
                    format!("Guard: {caller} {outcome} for {}.", stop.reason),
                )
            }
            Event::StoreDown { cause } => (
                "store_down",
                String::new(),
                MINUTES_10,
                format!("The store is out of reach, so this replica keeps to its share of each limit. {cause}"),
            ),
            Event::StoreEmptied { epoch } => {
                let text = "The store came back empty. Counters and spend records are restored as far as the running replicas \
                            knew them; idempotency records are lost.";
                ("records_lost", epoch.to_string(), HOUR, text.into())
            }
            Event::EntriesMissed => (
                "records_lost",
                String::new(),
                MINUTES_10,
                "Spend records of another replica were lost, so budgets and day counters may be low.".into(),
            ),
            _ => return None,
        };
        Some(Alert { kind, key: format!("{kind} {subject}"), cooldown, text })
    }
}
