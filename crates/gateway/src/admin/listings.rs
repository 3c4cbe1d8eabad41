//! What the gateway is doing: pools, agents, calls, budgets and guards.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tidegate_engine::keys::{Grant, Role};
use tidegate_engine::{BudgetStatus, Engine, Reply};
use tidegate_monitor::{CallFilter, PoolView, Ranking, Totals};
use tidegate_policy::{Amount, Stop, Time};

use super::json_reply;
use crate::server::GatewayState;

/// Each listing heeds the parameters that apply to it.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ListQuery {
    limit: usize,
    history: bool,
    sort: Ranking,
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

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    now: Time,
    pub started_at: Time,
    pub health: Health,
    you: Option<CurrentKey>,
    records_prompts: bool,
    pub waiting: usize,
    pub in_flight: usize,
    pub totals: Totals,
    pub pool_count: usize,
    pub pools: Vec<PoolView>,
}

impl Health {
    pub(crate) fn of(engine: &Engine) -> Health {
        let (health, problems) = (engine.health(), engine.problems());
        let status = match (engine.is_leaving(), health.store_reachable && problems.is_empty()) {
            (true, _) => "draining",
            (false, true) => "ok",
            (false, false) => "degraded",
        };
        Health {
            status: status.into(),
            replicas: health.replicas,
            problems: problems.iter().map(ToString::to_string).collect(),
        }
    }
}

pub(super) fn status(
    GatewayState { engine, monitor, .. }: &GatewayState,
    wish: ListQuery,
    grant: Option<&Grant>,
) -> Reply {
    let (activity, (pools, pool_count)) = (engine.activity(), monitor.pools(wish.limit, wish.history));
    json_reply(&Status {
        version: env!("CARGO_PKG_VERSION").into(),
        now: engine.now(),
        started_at: monitor.started_at,
        health: Health::of(engine),
        you: grant.map(|grant| CurrentKey { name: grant.name.clone(), role: grant.role }),
        records_prompts: monitor.options.record_prompts,
        waiting: activity.waiting,
        in_flight: activity.in_flight,
        totals: monitor.totals(),
        pool_count,
        pools,
    })
}

pub(super) fn agents(site: &GatewayState, wish: ListQuery) -> Reply {
    let (agents, count) = site.monitor.agents(wish.sort, wish.limit);
    json_reply(&json!({"count": count, "agents": agents}))
}

pub(super) fn calls(site: &GatewayState, ListQuery { limit, troubled, agent, .. }: ListQuery) -> Reply {
    json_reply(&json!({"calls": site.monitor.calls(&CallFilter { troubled, agent: agent.as_deref(), limit })}))
}

fn amount(amount: Amount) -> Value {
    // A unit with no limit is infinite, which becomes null.
    json!({"tokens": amount.tokens.round(), "usd": amount.usd})
}

pub(super) fn budgets(site: &GatewayState, wish: ListQuery) -> Reply {
    let (mut standings, mut count, keys) = (Vec::new(), 0, site.security.keys());
    let keep_fullest = |standings: &mut Vec<BudgetStatus>| {
        standings.sort_by(|a, b| b.share().total_cmp(&a.share()));
        standings.truncate(wish.limit);
    };
    for standing in site.engine.standings(keys.as_deref()) {
        count += 1;
        standings.push(standing);
        if standings.len() / 2 > wish.limit {
            keep_fullest(&mut standings);
        }
    }
    keep_fullest(&mut standings);
    let view = |BudgetStatus { budget, spent, set_aside, .. }: &BudgetStatus| {
        let spender = &budget.spender;
        json!({
            "scope": spender.scope, "name": spender.name, "period": spender.period, "resets_at": spender.ends,
            "limit": amount(budget.limit), "spent": amount(*spent), "set_aside": amount(*set_aside),
        })
    };
    json_reply(&json!({"count": count, "budgets": standings.iter().map(view).collect::<Value>()}))
}

pub(super) fn guards(site: &GatewayState, wish: ListQuery) -> Reply {
    let mut stops = site.engine.stops();
    stops.sort_by(|a, b| b.1.total_cmp(&a.1));
    let view = |(stop, seconds): &(Stop, f64)| {
        let ((kind, name), reason) = (stop.subject.name.as_ref()?, stop.reason);
        Some(
            json!({"kind": kind, "name": name, "guard": reason.guard(), "why": reason.to_string(), "seconds_left": seconds}),
        )
    };
    json_reply(
        &json!({"count": stops.len(), "stopped": stops.iter().take(wish.limit).filter_map(view).collect::<Value>()}),
    )
}
