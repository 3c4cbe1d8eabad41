//! The admin API's read-only listings: status, pools, agents, calls and guards.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tidegate_engine::keys::{Grant, Role};
use tidegate_engine::{Engine, Refusal, Reply};
use tidegate_monitor::{CallFilter, FleetStatus, Ranking, StatusQuery};
use tidegate_policy::{Class, Stop, Time};

use super::json_reply;
use crate::state::GatewayState;

/// The query parameters of all listings. Each listing ignores those that do not apply to it.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ListQuery {
    pub limit: usize,
    history: bool,
    sort: Ranking,
    /// Only calls that did not succeed promptly on the first attempt.
    troubled: bool,
    agent: Option<String>,
    key: Option<String>,
    task: Option<String>,
    outcome: Option<String>,
    /// The ids of calls, separated by commas.
    id: Option<String>,
}

impl Default for ListQuery {
    fn default() -> ListQuery {
        let (agent, key, task, outcome, id) = Default::default();
        ListQuery { limit: 100, history: false, sort: Ranking::Tokens, troubled: false, agent, key, task, outcome, id }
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
    team: Option<String>,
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
    #[serde(flatten)]
    pub fleet: FleetStatus,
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

pub(super) async fn status(state: &GatewayState, query: ListQuery, grant: Option<&Grant>) -> Reply {
    let (GatewayState { engine, monitor, .. }, team) = (state, grant.and_then(|grant| grant.team.clone()));
    let fleet =
        monitor.status(StatusQuery { team: team.clone(), max_pools: query.limit, with_history: query.history }).await;
    json_reply(&Status {
        version: env!("CARGO_PKG_VERSION").into(),
        now: engine.now(),
        started_at: monitor.started_at,
        health: Health::from_engine(engine),
        you: grant.map(|grant| CurrentKey { name: grant.name.clone(), role: grant.role, team }),
        records_prompts: monitor.options.record_prompts,
        fleet,
    })
}

pub(super) async fn agents(state: &GatewayState, query: ListQuery, team: Option<String>) -> Reply {
    let (agents, count) = state.monitor.agents(team, query.sort, query.limit).await;
    json_reply(&json!({"count": count, "agents": agents}))
}

pub(super) async fn calls(state: &GatewayState, query: ListQuery, team: Option<String>) -> Result<Reply, Refusal> {
    let ListQuery { limit, troubled, agent, key, task, outcome, id, .. } = query;
    // Text that is not a number matches no call.
    let ids = id.iter().flat_map(|ids| ids.split(',')).map(|id| id.trim().parse().unwrap_or(0)).collect();
    if let Some(name) =
        outcome.as_deref().filter(|name| !CallFilter::STATES.contains(name) && Class::named(name).is_none())
    {
        let message =
            format!("query: `outcome` is an error class or one of {}, not {name:?}", CallFilter::STATES.join(", "));
        return Err(Refusal::new(Class::InvalidRequest, message));
    }
    let calls = state.monitor.calls(CallFilter { troubled, agent, key, team, task, outcome, ids, limit }).await;
    Ok(json_reply(&json!({"calls": calls})))
}

/// The stops of a team or of the fleet, each with the seconds until it ends, newest first.
pub(super) fn visible_stops(engine: &Engine, team: &Option<String>) -> Vec<(Stop, f64)> {
    let mut stops = engine.stops();
    stops.retain(|(stop, _)| team.is_none() || stop.subject.team == *team);
    stops.sort_by(|(_, a_seconds_left), (_, b_seconds_left)| b_seconds_left.total_cmp(a_seconds_left));
    stops
}

pub(super) fn guards(state: &GatewayState, query: ListQuery, team: Option<String>) -> Reply {
    let stops = visible_stops(&state.engine, &team);
    let view = |(Stop { subject, reason, .. }, seconds): &(Stop, f64)| {
        let (kind, name) = subject.name.as_ref()?;
        Some(json!({
            "id": format!("{:016x}", subject.id), "kind": kind, "name": name, "under": subject.under, "key": subject.key,
            "guard": reason.guard(), "why": reason.to_string(), "seconds_left": seconds,
        }))
    };
    let stopped: Value = stops.iter().take(query.limit).filter_map(view).collect();
    json_reply(&json!({"count": stops.len(), "stopped": stopped}))
}
