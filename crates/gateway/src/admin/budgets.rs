//! `GET /tidegate/v1/budgets`: the spending against each budget.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use tidegate_engine::{BudgetRefusal, BudgetStatus, Refusal, Reply};
use tidegate_policy::Amount;

use super::{json_reply, off_thread};
use crate::state::GatewayState;

pub(super) struct BudgetListing {
    /// Each with whether it is refusing calls. Those that are come first, and then the most used.
    pub budgets: Vec<(BudgetStatus, bool)>,
    /// These count the budgets that are not listed too.
    pub count: usize,
    pub refusing_count: usize,
}

/// Lists the budgets of a team or of the fleet. `refusals` are oldest first. Blocks.
pub(super) fn list(
    state: &GatewayState,
    refusals: &[BudgetRefusal],
    team: &Option<String>,
    limit: usize,
) -> BudgetListing {
    let refusals: HashMap<_, _> = refusals.iter().map(|refusal| (&refusal.spender, refusal)).collect();
    let (keys, now) = (state.security.keys(), state.engine.now());
    let keep_first = |budgets: &mut Vec<(BudgetStatus, bool)>| {
        budgets.sort_by(|a, b| b.1.cmp(&a.1).then(b.0.share().total_cmp(&a.0.share())));
        budgets.truncate(limit);
    };
    let mut listing = BudgetListing { budgets: Vec::new(), count: 0, refusing_count: 0 };
    for status in state.engine.budget_statuses(keys.as_deref()).filter(|status| team.is_none() || status.team == *team)
    {
        let is_refusing = status.is_refusing(refusals.get(&status.budget.spender).copied(), now);
        listing.count += 1;
        listing.refusing_count += usize::from(is_refusing);
        listing.budgets.push((status, is_refusing));
        // Trimming along the way bounds the memory used when there are many budgets.
        if listing.budgets.len() / 2 > limit {
            keep_first(&mut listing.budgets);
        }
    }
    keep_first(&mut listing.budgets);
    listing
}

fn amount_json(amount: Amount) -> Value {
    // An unlimited amount is infinite, which serializes as null.
    json!({"tokens": amount.tokens.round(), "usd": amount.usd})
}

pub(super) async fn handle(state: Arc<GatewayState>, limit: usize, team: Option<String>) -> Result<Reply, Refusal> {
    let refusals = state.monitor.troubles(team.as_deref()).await.budget_refusals;
    let BudgetListing { budgets, count, .. } = off_thread(move || list(&state, &refusals, &team, limit)).await?;
    let view = |(BudgetStatus { budget, spent, set_aside, team, .. }, is_refusing): &(BudgetStatus, bool)| {
        let spender = &budget.spender;
        json!({
            "scope": spender.scope, "name": spender.name, "team": team, "period": spender.period, "resets_at": spender.ends,
            "limit": amount_json(budget.limit), "spent": amount_json(*spent), "set_aside": amount_json(*set_aside),
            "refusing": is_refusing,
        })
    };
    Ok(json_reply(&json!({"count": count, "budgets": budgets.iter().map(view).collect::<Value>()})))
}
