//! Routes requests for the admin API and `/metrics`, and defines the permission that each path requires.

mod fit;
mod listings;
mod tasks;

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request};
pub use listings::{Health, Status};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tidegate_engine::keys::Grant;
use tidegate_engine::{Refusal, Reply};
use tidegate_policy::Class;

use crate::access::Permission;
use crate::pages::local_reply;
use crate::state::GatewayState;

pub const MAX_BODY_BYTES: usize = 64 << 10;

pub enum Route {
    Metrics,
    Status,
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

pub fn json_reply(value: &impl Serialize) -> Reply {
    local_reply("application/json", serde_json::to_vec(value).expect("every key is text"))
}

/// Runs the route's handler. Blocks the thread.
fn dispatch(state: &GatewayState, route: Route, request: Request<Bytes>) -> Result<Reply, Refusal> {
    let (engine, monitor) = (&state.engine, &state.monitor);
    Ok(match route {
        Route::Metrics => local_reply(
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
            monitor.metrics(engine.budget_statuses(state.security.keys().as_deref())),
        ),
        Route::Status => listings::status(state, parse_query(&request)?, request_grant(&request)),
        Route::Agents => listings::agents(state, parse_query(&request)?),
        Route::Calls => listings::calls(state, parse_query(&request)?),
        Route::Call(id) => match monitor.call(id) {
            Some(call) => json_reply(&call),
            None => return Err(Refusal::new(Class::NotFound, "this call is not among the recent ones")),
        },
        Route::Budgets => listings::budgets(state, parse_query(&request)?),
        Route::Guards => listings::guards(state, parse_query(&request)?),
        Route::ResetGuards(name) => {
            let reset = engine.reset_guards(&name);
            if reset {
                tracing::info!(name, by = request_grant(&request).map(|grant| &*grant.name), "guards reset");
            }
            json_reply(&json!({"reset": reset}))
        }
        Route::ResetPools => {
            let ResetRequest { pool } = parse_body(&request)?;
            let pools = engine.reset_pools(pool.as_deref());
            if let Some(name) = pool.filter(|_| pools.is_empty()) {
                return Err(Refusal::new(Class::NotFound, format!("no pool or provider is called `{name}`")));
            }
            tracing::info!(pools = pools.len(), by = request_grant(&request).map(|grant| &*grant.name), "pools reset");
            json_reply(&json!({"pools": pools}))
        }
        Route::Fit => fit::handle(engine, request)?,
        Route::ReleaseReservation(task) => {
            json_reply(&json!({"released": engine.release(&request.into_parts().0, &task)?}))
        }
        Route::Tasks(route) => tokio::runtime::Handle::current().block_on(tasks::handle(state, route, &request))?,
    })
}

/// Handles an admin request on a blocking thread, so that long listings and task store queries do not delay calls.
pub async fn handle(state: Arc<GatewayState>, route: Route, request: Request<Bytes>) -> Result<Reply, Refusal> {
    match route {
        Route::Metrics | Route::Budgets | Route::Fit => state.engine.refresh_all().await,
        Route::Status | Route::Guards | Route::ResetGuards(_) | Route::ResetPools | Route::ReleaseReservation(_) => {
            state.engine.refresh().await
        }
        Route::Agents | Route::Calls | Route::Call(_) | Route::Tasks(_) => {}
    }
    let result = tokio::task::spawn_blocking(move || dispatch(&state, route, request)).await;
    result.map_err(|error| Refusal::new(Class::ServerError, error.to_string()))?
}
