//! Routes requests for the admin API and `/metrics`, and defines the permission that each path requires.

mod attention;
mod budgets;
mod fit;
mod listings;
mod tasks;
mod usage;

use std::sync::Arc;

pub use attention::AttentionItem;
use bytes::Bytes;
use http::{Method, Request};
use hyper::body::Incoming;
pub use listings::{Health, Status};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tidegate_engine::keys::Grant;
use tidegate_engine::{Engine, Refusal, Reply};
use tidegate_policy::Class;

use crate::access::Permission;
use crate::body;
use crate::pages::local_reply;
use crate::state::GatewayState;

const MAX_BODY_BYTES: usize = 64 << 10;

pub enum Route {
    Metrics,
    Status,
    Attention,
    Usage,
    Agents,
    Calls,
    Call(u64),
    Budgets,
    Guards,
    ResetGuards(String),
    ResetPools,
    Fit,
    ReleaseReservation(String),
    Tasks(tasks::Route),
}

impl Route {
    pub fn parse(method: &Method, path: &str) -> Option<(Route, Permission)> {
        if (method, path) == (&Method::GET, "/metrics") {
            return Some((Route::Metrics, Permission::Read));
        }
        let rest = path.strip_prefix("/tidegate/v1/")?;
        let route = match (method, rest.split_once('/').unwrap_or((rest, ""))) {
            (&Method::GET, ("status", "")) => Route::Status,
            (&Method::GET, ("attention", "")) => Route::Attention,
            (&Method::GET, ("usage", "")) => Route::Usage,
            (&Method::GET, ("agents", "")) => Route::Agents,
            (&Method::GET, ("calls", "")) => Route::Calls,
            (&Method::GET, ("calls", id)) => Route::Call(id.parse().ok()?),
            (&Method::GET, ("budgets", "")) => Route::Budgets,
            (&Method::GET, ("guards", "")) => Route::Guards,
            (&Method::DELETE, ("guards", name)) => Route::ResetGuards(percent_decode(name)),
            (&Method::POST, ("reset", "")) => Route::ResetPools,
            (&Method::POST, ("fit", "")) => Route::Fit,
            (&Method::DELETE, ("reservations", task)) => Route::ReleaseReservation(percent_decode(task)),
            _ => Route::Tasks(tasks::Route::parse(method, rest)?),
        };
        let permission = match route {
            Route::Fit | Route::ReleaseReservation(_) => Permission::Call,
            // Each of these narrows its reply by `confined_team`. Any other route is closed to a confined viewer.
            Route::Status
            | Route::Attention
            | Route::Usage
            | Route::Agents
            | Route::Calls
            | Route::Call(_)
            | Route::Budgets
            | Route::Guards => Permission::ReadTeam,
            _ if method == Method::GET => Permission::Read,
            _ => Permission::Change,
        };
        Some((route, permission))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ResetRequest {
    pool: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ResetGuardsQuery {
    /// The id of one stop, as the listing gives it.
    id: Option<String>,
}

/// A run's input or an event may be as large as a model call. Other bodies are small.
pub async fn read_body(engine: &Engine, route: &Route, request: Request<Incoming>) -> Result<Request<Bytes>, Refusal> {
    if let Route::Tasks(tasks::Route::Start | tasks::Route::Send(_)) = route {
        return body::read(engine, request, engine.settings().max_body_bytes).await;
    }
    body::read(engine, request, MAX_BODY_BYTES).await.map_err(|refusal| match refusal.class {
        Class::TooLarge => {
            Refusal::new(Class::TooLarge, format!("the request body is over {} KB", MAX_BODY_BYTES >> 10))
        }
        _ => refusal,
    })
}

fn percent_decode(segment: &str) -> String {
    percent_decode_str(segment).decode_utf8_lossy().into()
}

fn parse_query<T: DeserializeOwned>(request: &Request<Bytes>) -> Result<T, Refusal> {
    serde_urlencoded::from_str(request.uri().query().unwrap_or_default())
        .map_err(|error| Refusal::new(Class::InvalidRequest, format!("query: {error}")))
}

fn parse_body<T: DeserializeOwned>(request: &Request<Bytes>) -> Result<T, Refusal> {
    serde_json::from_slice(if request.body().is_empty() { b"{}" } else { request.body() })
        .map_err(|error| Refusal::new(Class::InvalidRequest, format!("body: {error}")))
}

fn request_grant(request: &Request<Bytes>) -> Option<&Grant> {
    request.extensions().get::<Arc<Grant>>().map(|grant| &**grant)
}

/// The team whose figures are all that the request may see.
fn confined_team(request: &Request<Bytes>) -> Option<String> {
    request_grant(request)?.team.clone()
}

pub fn json_reply(value: &impl Serialize) -> Reply {
    local_reply("application/json", serde_json::to_vec(value).expect("every key is text"))
}

/// Runs `work` on a blocking thread, so that long listings, reports and task store queries do not delay calls.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Refusal> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Refusal::new(Class::ServerError, error.to_string()))
}

fn reset_guards(state: &GatewayState, name: &str, request: &Request<Bytes>) -> Result<Reply, Refusal> {
    let id = parse_query::<ResetGuardsQuery>(request)?.id.map(|id| u64::from_str_radix(&id, 16)).transpose();
    let id = id.map_err(|_| Refusal::new(Class::InvalidRequest, "query: `id` must be the id of a stop"))?;
    let reset = state.engine.reset_guards(name, id);
    if reset {
        tracing::info!(name, by = request_grant(request).map(|grant| &*grant.name), "guards reset");
    }
    Ok(json_reply(&json!({"reset": reset})))
}

fn reset_pools(state: &GatewayState, request: &Request<Bytes>) -> Result<Reply, Refusal> {
    let ResetRequest { pool } = parse_body(request)?;
    let pools = state.engine.reset_pools(pool.as_deref());
    if let Some(name) = pool.filter(|_| pools.is_empty()) {
        return Err(Refusal::new(Class::NotFound, format!("no pool or provider is called `{name}`")));
    }
    tracing::info!(pools = pools.len(), by = request_grant(request).map(|grant| &*grant.name), "pools reset");
    Ok(json_reply(&json!({"pools": pools})))
}

fn metrics(GatewayState { engine, monitor, security, .. }: &GatewayState) -> Reply {
    let text = monitor.metrics(engine.budget_statuses(security.keys().as_deref()));
    local_reply("application/openmetrics-text; version=1.0.0; charset=utf-8", text)
}

pub async fn handle(state: Arc<GatewayState>, route: Route, request: Request<Bytes>) -> Result<Reply, Refusal> {
    match route {
        Route::Metrics | Route::Attention | Route::Budgets | Route::Fit => state.engine.refresh_all().await,
        Route::Status | Route::Guards | Route::ResetGuards(_) | Route::ResetPools | Route::ReleaseReservation(_) => {
            state.engine.refresh().await
        }
        Route::Usage | Route::Agents | Route::Calls | Route::Call(_) | Route::Tasks(_) => {}
    }
    let (team, runtime) = (confined_team(&request), tokio::runtime::Handle::current());
    match route {
        Route::Metrics => off_thread(move || metrics(&state)).await,
        Route::Status => Ok(listings::status(&state, parse_query(&request)?, request_grant(&request)).await),
        Route::Attention => attention::handle(state, team).await,
        Route::Usage => off_thread(move || runtime.block_on(usage::handle(&state.engine, &request))).await?,
        Route::Agents => Ok(listings::agents(&state, parse_query(&request)?, team).await),
        Route::Calls => listings::calls(&state, parse_query(&request)?, team).await,
        Route::Call(id) => {
            let call = state.monitor.call(id, team).await.map(|call| json_reply(&call));
            call.ok_or_else(|| Refusal::new(Class::NotFound, "this call is not among the recent ones"))
        }
        Route::Budgets => budgets::handle(state, parse_query::<listings::ListQuery>(&request)?.limit, team).await,
        Route::Guards => off_thread(move || Ok(listings::guards(&state, parse_query(&request)?, team))).await?,
        Route::ResetGuards(name) => reset_guards(&state, &name, &request),
        Route::ResetPools => off_thread(move || reset_pools(&state, &request)).await?,
        Route::Fit => fit::handle(&state.engine, request),
        Route::ReleaseReservation(task) => {
            Ok(json_reply(&json!({"released": state.engine.release(&request.into_parts().0, &task)?})))
        }
        Route::Tasks(route) => off_thread(move || runtime.block_on(tasks::handle(&state, route, &request))).await?,
    }
}
