//! `GET /tidegate/v1/attention`: whatever is failing calls, or is about to. The dashboard and `tidegate status` list it
//! under "Needs a person", beside the inbox.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tidegate_engine::keys::Keyring;
use tidegate_engine::{Engine, Refusal, Reply, wall_time};
use tidegate_monitor::{FailureGroup, FailureKind, PoolView, StatusQuery};
use tidegate_policy::{BreakerState, Scope, Spender, Stop, Subject, Time};

use super::budgets::{self, BudgetListing};
use super::listings::visible_stops;
use super::{json_reply, off_thread};
use crate::state::GatewayState;

/// How many names an item gives, and how many kinds of failure are listed.
const MAX_NAMES: usize = 3;
const MAX_FAILURE_ITEMS: usize = 10;
const LOSS_WARNING_SECS: f64 = 86_400.0;
const EXPIRY_WARNING_SECS: f64 = 7.0 * 86_400.0;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Budgets,
    Guards,
    Pools,
    /// Calls that failed or were abandoned, which the list of calls has.
    Calls,
    /// Requests that were refused before they became calls.
    Requests,
    Keys,
    Gateway,
}

#[derive(Serialize, Deserialize)]
pub struct AttentionItem {
    kind: Kind,
    pub title: String,
    pub detail: String,
    /// The class of the failed calls' error, or `abandoned`.
    outcome: Option<String>,
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn item(kind: Kind, title: impl Into<String>, detail: impl Into<String>) -> AttentionItem {
    AttentionItem { kind, title: title.into(), detail: detail.into(), outcome: None }
}

/// An item such as "2 spent budgets", with the first few names. `None` if `count` is zero.
fn list_item(kind: Kind, count: usize, noun: &str, names: impl Iterator<Item = String>) -> Option<AttentionItem> {
    let names: Vec<_> = names.take(MAX_NAMES).chain((count > MAX_NAMES).then(|| "…".into())).collect();
    (count > 0).then(|| item(kind, counted(count as u64, noun), names.join(", ")))
}

fn budgets_item(BudgetListing { budgets, refusing_count, .. }: BudgetListing) -> Option<AttentionItem> {
    let name = |Spender { scope, name, .. }: Spender| match scope {
        Scope::Fleet => "the fleet".into(),
        _ => format!("{} {name}", scope.name()),
    };
    let names =
        budgets.into_iter().filter(|(_, is_refusing)| *is_refusing).map(|(status, _)| name(status.budget.spender));
    list_item(Kind::Budgets, refusing_count, "spent budget", names)
}

fn guards_item(stops: &[(Stop, f64)]) -> Option<AttentionItem> {
    let name = |Subject { name, under, key, .. }: &Subject| {
        let (kind, name) = name.as_ref()?;
        // A prompt's or a conversation's name is only a hash.
        let own = if matches!(&**kind, "prompt" | "conversation") { format!("a {kind}") } else { name.clone() };
        Some(under.as_ref().or(key.as_ref()).map_or(own.clone(), |owner| format!("{own} of {owner}")))
    };
    let names = stops.iter().filter_map(|(stop, _)| name(&stop.subject));
    list_item(Kind::Guards, stops.len(), "tripped guard", names)
}

/// Why a pool is serving no calls.
fn pool_fault(pool: &PoolView) -> Option<&'static str> {
    let has_used_its_day =
        pool.limits.iter().any(|limit| limit.period.as_deref() == Some("day") && limit.used >= limit.amount);
    let faults = [
        (pool.key_rejected, "API key rejected"),
        (pool.exhausted, "quota or credit used up"),
        (has_used_its_day, "daily limit used up"),
        (pool.breaker != BreakerState::Closed, "breaker open"),
        (pool.stalled, "stalled"),
    ];
    faults.into_iter().find(|(applies, _)| *applies).map(|(_, fault)| fault)
}

fn pools_item(pools: &[PoolView]) -> Option<AttentionItem> {
    let faults: Vec<_> =
        pools.iter().filter_map(|pool| Some(format!("{} ({})", pool.name, pool_fault(pool)?))).collect();
    list_item(Kind::Pools, faults.len(), "unavailable pool", faults.into_iter())
}

fn failure_item(FailureGroup { kind, calls, reason, .. }: FailureGroup) -> AttentionItem {
    let FailureKind { outcome, target, is_unlisted, .. } = kind;
    let what = if outcome == "abandoned" { outcome.clone() } else { format!("failed as {outcome}") };
    let title = format!("{} {what}", counted(calls, "call"));
    let detail = match target.filter(|target| !reason.contains(&**target) && !is_unlisted) {
        Some(target) => format!("{target}: {reason}"),
        None => reason,
    };
    AttentionItem {
        outcome: Some(outcome),
        ..item(if is_unlisted { Kind::Requests } else { Kind::Calls }, title, detail)
    }
}

/// Keeps the largest groups, in an order that does not depend on their sizes, so that the list holds still.
fn failure_items(mut groups: Vec<FailureGroup>) -> impl Iterator<Item = AttentionItem> {
    groups.sort_by_key(|group| Reverse(group.calls));
    groups.truncate(MAX_FAILURE_ITEMS);
    groups.sort_by(|a, b| a.kind.cmp(&b.kind));
    groups.into_iter().map(failure_item)
}

async fn last_loss(engine: &Engine) -> Option<Time> {
    engine.ledger().filter(|_| engine.health().store_reachable)?.store().last_loss().await.ok()?
}

fn gateway_items(engine: &Engine, missing: usize, problems: Vec<String>, lost_at: Option<Time>) -> Vec<AttentionItem> {
    let mut items = Vec::new();
    let mut add = |title: &str, detail: &str| items.push(item(Kind::Gateway, title, detail));
    if !engine.health().store_reachable {
        add("The store is out of reach", "these figures cover only this replica");
    } else if missing > 0 {
        let title = format!("{} did not answer", counted(missing as u64, "replica"));
        add(&title, "these figures leave out the calls there");
    }
    if let Some(seconds) = lost_at.map(|at| engine.now().since(at)).filter(|seconds| *seconds < LOSS_WARNING_SECS) {
        let age = counted((seconds / 60.0) as u64, "minute");
        add("The store lost data", &format!("{age} ago, so the usage ledger may lack what came before"));
    }
    problems.iter().for_each(|problem| add("A replica is degraded", problem));
    items
}

fn keys_item(keys: &Keyring, team: &Option<String>) -> Option<AttentionItem> {
    let visible = keys.grants().filter(|grant| team.is_none() || grant.team == *team);
    let mut expiring: Vec<_> = visible.filter_map(|grant| Some((grant.expires?, &grant.name))).collect();
    expiring.retain(|(expiry, _)| (0.0..EXPIRY_WARNING_SECS).contains(&(expiry.time() - wall_time())));
    expiring.sort_unstable();
    let names = expiring.iter().map(|(expiry, name)| format!("{name} ({expiry})"));
    list_item(Kind::Keys, expiring.len(), "expiring key", names)
}

pub(super) async fn handle(state: Arc<GatewayState>, team: Option<String>) -> Result<Reply, Refusal> {
    let pools_query = StatusQuery { team: team.clone(), max_pools: usize::MAX, with_history: false };
    let (monitor, engine) = (&state.monitor, &state.engine);
    let (status, troubles, lost_at) =
        tokio::join!(monitor.status(pools_query), monitor.troubles(team.as_deref()), last_loss(engine));
    off_thread(move || {
        let mut items = Vec::new();
        items.extend(budgets_item(budgets::list(&state, &troubles.budget_refusals, &team, MAX_NAMES)));
        items.extend(guards_item(&visible_stops(&state.engine, &team)));
        items.extend(pools_item(&status.pools));
        items.extend(failure_items(troubles.failures));
        items.extend(gateway_items(&state.engine, status.missing_gateways, troubles.problems, lost_at));
        items.extend(state.security.keys().and_then(|keys| keys_item(&keys, &team)));
        json_reply(&json!({"items": items}))
    })
    .await
}
