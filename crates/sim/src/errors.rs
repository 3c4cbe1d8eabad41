//! The simulated provider's error bodies, in each vendor's format.

use serde_json::{Value, json};

use crate::{Api, Fault};

pub(crate) fn error(api: Api, status: u16, code: &str, message: &str) -> Value {
    let (anthropic, google) = match status {
        400 => ("invalid_request_error", "INVALID_ARGUMENT"),
        401 => ("authentication_error", "UNAUTHENTICATED"),
        402 => ("billing_error", "RESOURCE_EXHAUSTED"),
        404 => ("not_found_error", "NOT_FOUND"),
        429 => ("rate_limit_error", "RESOURCE_EXHAUSTED"),
        503 | 529 => ("overloaded_error", "UNAVAILABLE"),
        _ => ("api_error", "INTERNAL"),
    };
    match api {
        Api::Messages => json!({"type": "error", "error": {"type": anthropic, "message": message}}),
        Api::Gemini => json!({"error": {"code": status, "message": message, "status": google}}),
        _ => json!({"error": {"message": message, "type": code, "param": null, "code": code}}),
    }
}

/// The status and body for a fault, or `None` if the fault only cuts or stalls the reply.
pub(crate) fn for_fault(api: Api, fault: Fault) -> Option<(u16, Value)> {
    let (status, code, message) = match fault {
        Fault::Error => (500, "server_error", "The simulated provider failed."),
        Fault::Overloaded | Fault::StreamError => {
            let status = if api == Api::Messages { 529 } else { 503 };
            (status, "server_is_overloaded", "The simulated provider is overloaded.")
        }
        Fault::Throttle => (429, "rate_limit_exceeded", "Too many requests. Please try again in 1s."),
        Fault::NoCredit => {
            let status = if matches!(api, Api::Messages | Api::Gemini) { 402 } else { 429 };
            (status, "insufficient_quota", "The simulated account has no credit left.")
        }
        Fault::BadKey => (401, "invalid_api_key", "The simulated provider rejects this key."),
        Fault::Context => (400, "context_length_exceeded", "The prompt is too long for the simulated model."),
        Fault::Cut | Fault::Stall => return None,
    };
    Some((status, error(api, status, code, message)))
}

pub(crate) fn rate_limited(api: Api, message: &str) -> Value {
    error(api, 429, "rate_limit_exceeded", message)
}

/// A 429 body that names the exceeded limit and the wait.
pub(crate) fn over_limit(api: Api, name: &str, limit: u64, wait: f64) -> Value {
    let resource = name.replace('-', " ");
    let message = format!("Rate limit reached on {resource} per min: Limit {limit}. Please try again in {wait:.3}s.");
    let mut body = rate_limited(api, &message);
    if api == Api::Gemini {
        let violation = json!({"quotaId": format!("Generate-{name}-PerMinute"), "quotaValue": limit.to_string()});
        body["error"]["details"] = json!([
            {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [violation]},
            {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": format!("{}s", wait.floor())},
        ]);
    }
    body
}
