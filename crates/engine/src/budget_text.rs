//! Describes budgets in messages.

use tidegate_policy::{Amount, Budget, BudgetPeriod, Scope, Spender};

pub(crate) fn tenant_name(tenant: u64) -> String {
    format!("{tenant:016x}")
}

/// Formats `amount` in the units that `budget` limits.
pub(crate) fn amount_text(amount: Amount, budget: &Budget) -> String {
    let decimals = if (amount.usd * 100.0).fract() == 0.0 || amount.usd >= 1.0 { 2 } else { 6 };
    let usd = budget.limit.usd.is_finite().then(|| format!("${:.*}", decimals, amount.usd));
    let tokens = budget.limit.tokens.is_finite().then(|| format!("{:.0} tokens", amount.tokens));
    usd.into_iter().chain(tokens).collect::<Vec<_>>().join(" and ")
}

pub(crate) fn spender_text(Spender { scope, name, .. }: &Spender) -> String {
    match scope {
        Scope::Fleet => "the fleet".into(),
        Scope::Team => format!("team {name}"),
        Scope::Key => format!("key {name}"),
        Scope::Agent => format!("agent {name:?}"),
        Scope::Task => format!("task {name:?}"),
    }
}

pub(crate) fn budget_text(budget: &Budget) -> String {
    let period = match budget.spender.period {
        BudgetPeriod::Hour => "an hour",
        BudgetPeriod::Day => "a day",
        BudgetPeriod::Month => "a month",
    };
    format!("the budget of {} {period} for {}", amount_text(budget.limit, budget), spender_text(&budget.spender))
}
