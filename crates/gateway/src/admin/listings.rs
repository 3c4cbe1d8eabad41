//! The admin API's read-only listings: status, pools, agents, calls, budgets and guards.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tidegate_engine::keys::{Grant, Role};
use tidegate_engine::{BudgetStatus, Engine, Reply};
use tidegate_monitor::{CallFilter, PoolView, Ranking, Totals};
use tidegate_policy::{Amount, Stop, Time};

use super::json_reply;
use crate::state::GatewayState;

/// The query parameters of all listings. Each listing ignores those that do not apply to it.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ListQuery {
    limit: usize,
    history: bool,
    sort: Ranking,
    /// Only calls that did not succeed promptly on the first attempt.
    troubled: bool,
    agent: Option<String>,
}

impl Default for ListQuery {
    fn default() -> ListQuery {
        ListQuery { limit: 100, history: false, sort: Ranking::Tokens, troubled: false, agent: None }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Health {
    pub status: String,
    pub replicas: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct CurrentKey {
    name: String,
    role: Role,
}

/// The body of `GET /tidegate/v1/status`.
#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    now: Time,
    pub started_at: Time,
    pub health: Health,
    /// The Tidegate key that made this request.
    you: Option<CurrentKey>,
    records_prompts: bool,
    pub waiting: usize,
    pub in_flight: usize,
    pub totals: Totals,
    pub pool_count: usize,
    pub pools: Vec<PoolView>,
}

impl Health {
    pub(crate) fn from_engine(engine: &Engine) -> Health {
        let health = engine.health();
        let problems: Vec<_> = engine.problems().iter().map(ToString::to_string).collect();
        let status = match (engine.is_shutting_down(), health.store_reachable && problems.is_empty()) {
            (true, _) => "draining",
            _ if health.is_catching_up => "catching_up",
            (false, true) => "ok",
            (false, false) => "degraded",
        };
        Health { status: status.into(), replicas: health.replicas, problems }
    }
}

pub(super) fn status(state: &GatewayState, query: ListQuery, grant: Option<&Grant>) -> Reply {
    let GatewayState { engine, monitor, .. } = state;
    let activity = engine.activity();
    let (pools, pool_count) = monitor.pools(query.limit, query.history);
    json_reply(&Status {
        version: env!("CARGO_PKG_VERSION").into(),
        now: engine.now(),
        started_at: monitor.started_at,
        health: Health::from_engine(engine),
        you: grant.map(|grant| CurrentKey { name: grant.name.clone(), role: grant.role }),
        records_prompts: monitor.options.record_prompts,
        waiting: activity.waiting,
        in_flight: activity.in_flight,
        totals: monitor.totals(),
        pool_count,
        pools,
    })
}

pub(super) fn agents(state: &GatewayState, query: ListQuery) -> Reply {
    let (agents, count) = state.monitor.agents(query.sort, query.limit);
    json_reply(&json!({"count": count, "agents": agents}))
}

pub(super) fn calls(state: &GatewayState, ListQuery { limit, troubled, agent, .. }: ListQuery) -> Reply {
    json_reply(&json!({"calls": state.monitor.calls(&CallFilter { troubled, agent: agent.as_deref(), limit })}))
}

fn amount_json(amount: Amount) -> Value {
    // An unlimited amount is infinite, which serializes as null.
    json!({"tokens": amount.tokens.round(), "usd": amount.usd})
}

pub(super) fn budgets(state: &GatewayState, query: ListQuery) -> Reply {
    let (mut statuses, mut count, keys) = (Vec::new(), 0, state.security.keys());
    let keep_most_used = |statuses: &mut Vec<BudgetStatus>| {
        statuses.sort_by(|a, b| b.share().total_cmp(&a.share()));
        statuses.truncate(query.limit);
    };
    for status in state.engine.budget_statuses(keys.as_deref()) {
        count += 1;
        statuses.push(status);
        // Trimming along the way bounds the memory used when there are many budgets.
        if statuses.len() / 2 > query.limit {
            keep_most_used(&mut statuses);
        }
    }
    keep_most_used(&mut statuses);
    let view = |BudgetStatus { budget, spent, set_aside, .. }: &BudgetStatus| {
        let spender = &budget.spender;
        json!({
            "scope": spender.scope, "name": spender.name, "period": spender.period, "resets_at": spender.ends,
            "limit": amount_json(budget.limit), "spent": amount_json(*spent), "set_aside": amount_json(*set_aside),
        })
    };
    json_reply(&json!({"count": count, "budgets": statuses.iter().map(view).collect::<Value>()}))
}

pub(super) fn guards(state: &GatewayState, query: ListQuery) -> Reply {
    let mut stops = state.engine.stops();
    stops.sort_by(|(_, a_seconds_left), (_, b_seconds_left)| b_seconds_left.total_cmp(a_seconds_left));
    let view = |(stop, seconds): &(Stop, f64)| {
        let (kind, name) = stop.subject.name.as_ref()?;
        let why = stop.reason.to_string();
        Some(json!({"kind": kind, "name": name, "guard": stop.reason.guard(), "why": why, "seconds_left": seconds}))
    };
    let stopped: Value = stops.iter().take(query.limit).filter_map(view).collect();
    json_reply(&json!({"count": stops.len(), "stopped": stopped}))
}
