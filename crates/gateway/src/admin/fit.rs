//! `POST /tidegate/v1/fit`: forecasts whether a task's calls fit the limits and budgets, and how long they would wait.

use bytes::Bytes;
use http::Request;
use serde::Deserialize;
use serde_json::json;
use tidegate_engine::{Engine, ForecastRequest, Refusal, Reply};
use tidegate_wire::Dialect;

use super::{json_reply, parse_body};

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

pub(super) fn handle(engine: &Engine, request: Request<Bytes>) -> Result<Reply, Refusal> {
    let Fit { model, calls, tokens, dialect } = parse_body(&request)?;
    let dialect = dialect.map(|name| match name {
        DialectName::Openai => Dialect::OpenAi,
        DialectName::Anthropic => Dialect::Anthropic,
        DialectName::Gemini => Dialect::Gemini,
    });
    let task = ForecastRequest { dialect, model: &model, calls, tokens };
    let forecast = engine.forecast(request.into_parts().0, &task)?;
    let fits = forecast.refusal.is_none();
    Ok(json_reply(&json!({"fits": fits, "wait_seconds": forecast.wait, "reason": forecast.reason})))
}
