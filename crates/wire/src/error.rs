//! Tidegate's own errors, in the shape that the caller's SDK expects.

use std::collections::BTreeSet;

use bytes::Bytes;
use http::StatusCode;
use serde_json::{Value, json};
use tidegate_policy::Class;

use crate::{Api, Dialect};

pub fn status_of(class: Class) -> StatusCode {
    match class {
        Class::Throttled | Class::QuotaExhausted | Class::Deadline | Class::Budget | Class::Guard => {
            StatusCode::TOO_MANY_REQUESTS
        }
        Class::Overloaded | Class::CircuitOpen => StatusCode::SERVICE_UNAVAILABLE,
        Class::ServerError => StatusCode::BAD_GATEWAY,
        Class::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Class::Auth => StatusCode::UNAUTHORIZED,
        Class::NotFound => StatusCode::NOT_FOUND,
        Class::ContextLength | Class::InvalidRequest | Class::ContentFilter => StatusCode::BAD_REQUEST,
    }
}

/// The prompt's size and the context window, if these are the only two large numbers in an overflow's message.
fn overflow_sizes(message: &str) -> Option<(u64, u64)> {
    let numbers = message.split_whitespace().filter_map(|word| {
        word.trim_matches(['(', ')', '.', ',', ';', ':']).replace(',', "").parse().ok().filter(|number| *number >= 1000)
    });
    let distinct = Vec::from_iter(numbers.collect::<BTreeSet<u64>>());
    let [window, prompt] = distinct[..] else { return None };
    Some((prompt, window))
}

/// Starts an overflow's message with the words that the dialect's own vendor uses, since clients match on them.
fn overflow_message(dialect: Dialect, message: &str) -> String {
    const ANTHROPIC: &str = "prompt is too long";
    const GEMINI: &str = "exceeds the maximum number of tokens allowed";
    match (dialect, overflow_sizes(message)) {
        (Dialect::OpenAi, _) => message.into(),
        (Dialect::Anthropic, _) if message.starts_with(ANTHROPIC) => message.into(),
        // Claude Code reads the two sizes to decide how much to drop.
        (Dialect::Anthropic, Some((prompt, window))) => {
            format!("{ANTHROPIC}: {prompt} tokens > {window} maximum. {message}")
        }
        (Dialect::Anthropic, None) => format!("{ANTHROPIC}. {message}"),
        (Dialect::Gemini, _) if message.contains(GEMINI) => message.into(),
        (Dialect::Gemini, _) => format!("The input token count {GEMINI}. {message}"),
    }
}

pub fn error_body(dialect: Dialect, status: StatusCode, class: Class, message: &str) -> Bytes {
    error_json(dialect, status, class, message).to_string().into()
}

fn error_json(dialect: Dialect, status: StatusCode, class: Class, message: &str) -> Value {
    let (code, message) = match class {
        Class::ContextLength => ("context_length_exceeded", overflow_message(dialect, message)),
        _ => (class.name(), message.to_owned()),
    };
    let (openai, anthropic, gemini) = match status.as_u16() {
        401 => ("authentication_error", "authentication_error", "UNAUTHENTICATED"),
        402 => ("insufficient_quota", "billing_error", "RESOURCE_EXHAUSTED"),
        403 => ("permission_error", "permission_error", "PERMISSION_DENIED"),
        404 => ("invalid_request_error", "not_found_error", "NOT_FOUND"),
        413 => ("invalid_request_error", "request_too_large", "INVALID_ARGUMENT"),
        429 => ("rate_limit_error", "rate_limit_error", "RESOURCE_EXHAUSTED"),
        503 => ("server_error", "overloaded_error", "UNAVAILABLE"),
        504 => ("server_error", "timeout_error", "DEADLINE_EXCEEDED"),
        500.. => ("server_error", "api_error", "INTERNAL"),
        _ => ("invalid_request_error", "invalid_request_error", "INVALID_ARGUMENT"),
    };
    match dialect {
        Dialect::OpenAi => json!({"error": {"message": message, "type": openai, "param": null, "code": code}}),
        Dialect::Anthropic => json!({"type": "error", "error": {"type": anthropic, "message": message}}),
        Dialect::Gemini => json!({"error": {"code": status.as_u16(), "message": message, "status": gemini}}),
    }
}

/// Encodes a mid-stream error in the form that all of the API's SDKs recognise as an error.
pub fn error_event(api: Api, class: Class, message: &str) -> Bytes {
    if let Some(encode) = api.protocol().error_event {
        return encode(class, message);
    }
    let dialect = api.dialect();
    let mut error = error_json(dialect, status_of(class), class, message);
    if api == Api::Responses {
        // Codex reads an event's type from its data, and skips an event that has none.
        error["type"] = "error".into();
    }
    let body = error.to_string().into_bytes();
    let parts: &[&[u8]] = match dialect {
        Dialect::OpenAi | Dialect::Anthropic => &[b"event: error\ndata: ", &body, b"\n\n"],
        // Gemini's clients ignore event names, and some see an error only in bare JSON. So send it in both forms.
        Dialect::Gemini => &[b"data: ", &body, b"\n\n", &body, b"\n"],
    };
    parts.concat().into()
}

/// Keep-alive bytes that a streaming client ignores.
pub fn keep_alive(dialect: Dialect) -> Bytes {
    // Gemini's Python SDK would try to parse an SSE comment as JSON.
    Bytes::from_static(if dialect == Dialect::Gemini { b"\n" } else { b": keep-alive\n\n" })
}
