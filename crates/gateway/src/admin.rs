//! The gateway's own paths.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use tidegate_engine::{Engine, Payload, Question, Refusal, Reply, Standing};
use tidegate_policy::{Amount, Class, Stop};
use tidegate_wire::Dialect;

use crate::tasks;

/// No request here needs a larger body.
pub(crate) const LARGEST_BODY: usize = 64 << 10;

pub(crate) enum Route {
    Health,
    Fit,
    Budgets,
    Release(String),
    Guards,
    ResetGuards(String),
    Tasks(tasks::Route),
}

impl Route {
    pub fn of(method: &Method, path: &str) -> Option<Route> {
        if matches!(path, "/healthz" | "/readyz") {
            return Some(Route::Health);
        }
        match (method, path.strip_prefix("/tidegate/v1/")?) {
            (&Method::POST, "fit") => Some(Route::Fit),
            (&Method::GET, "budgets") => Some(Route::Budgets),
            (&Method::GET, "guards") => Some(Route::Guards),
            (&Method::DELETE, rest) => {
                let (list, name) = rest.split_once('/')?;
                let name = percent_decode_str(name).decode_utf8_lossy().into();
                match list {
                    "reservations" => Some(Route::Release(name)),
                    "guards" => Some(Route::ResetGuards(name)),
                    _ => None,
                }
            }
            (_, rest) => tasks::Route::of(method, rest).map(Route::Tasks),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum DialectName {
    Openai,
    Anthropic,
    Gemini,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fit {
    model: String,
    calls: Option<u64>,
    tokens: Option<u64>,
    dialect: Option<DialectName>,
}

fn amount(amount: Amount) -> Value {
    // A unit with no limit is infinite, which becomes null.
    json!({"tokens": amount.tokens.round(), "usd": amount.usd})
}

fn standing(Standing { budget, spent, set_aside }: Standing) -> Value {
    let spender = budget.spender;
    json!({
        "scope": spender.scope, "name": spender.name, "period": spender.period, "resets_at": spender.ends,
        "limit": amount(budget.limit), "spent": amount(spent), "set_aside": amount(set_aside),
    })
}

fn stopped((stop, seconds): (Stop, f64)) -> Option<Value> {
    let (kind, name) = stop.subject.name?;
    Some(
        json!({"kind": kind, "name": name, "guard": stop.reason.guard(), "why": stop.reason.to_string(), "seconds_left": seconds}),
    )
}

fn json_reply(json: String) -> Reply {
    let mut reply = Response::new(Payload::Whole(json.into()));
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

pub(crate) async fn handle(engine: &Engine, route: Route, request: Request<Bytes>) -> Result<Reply, Refusal> {
    let (head, body) = request.into_parts();
    let answer = match route {
        Route::Tasks(route) => {
            let data_dir = engine.settings().data_dir.clone();
            return tasks::handle(data_dir, route, Request::from_parts(head, body)).await.map(json_reply);
        }
        // A replica that has lost the store still serves its share, so it stays ready.
        Route::Health => {
            let health = engine.health();
            json!({"status": if health.store_reachable { "ok" } else { "degraded" }, "replicas": health.replicas})
        }
        Route::Budgets => json!({"budgets": engine.standings().into_iter().map(standing).collect::<Value>()}),
        Route::Release(task) => json!({"released": engine.release(&head, &task)?}),
        Route::Guards => json!({"stopped": engine.stops().into_iter().filter_map(stopped).collect::<Value>()}),
        Route::ResetGuards(name) => json!({"reset": engine.reset_guards(&name)}),
        Route::Fit => {
            let fit: Fit = serde_json::from_slice(&body)
                .map_err(|error| Refusal::new(Class::InvalidRequest, error.to_string()))?;
            let dialect = fit.dialect.map(|name| match name {
                DialectName::Openai => Dialect::OpenAi,
                DialectName::Anthropic => Dialect::Anthropic,
                DialectName::Gemini => Dialect::Gemini,
            });
            let forecast = engine
                .forecast(head, &Question { dialect, model: &fit.model, calls: fit.calls, tokens: fit.tokens })?;
            json!({"fits": forecast.refusal.is_none(), "wait_seconds": forecast.wait, "reason": forecast.reason})
        }
    };
    Ok(json_reply(answer.to_string()))
}
