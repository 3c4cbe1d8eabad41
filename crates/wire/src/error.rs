//! Tidegate's own errors, in the shape that the caller's SDK expects.

use bytes::Bytes;
use http::StatusCode;
use serde_json::json;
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

pub fn error_body(dialect: Dialect, status: StatusCode, class: Class, message: &str) -> Bytes {
    let (openai, anthropic, gemini) = match status.as_u16() {
        401 => ("authentication_error", "authentication_error", "UNAUTHENTICATED"),
        403 => ("permission_error", "permission_error", "PERMISSION_DENIED"),
        404 => ("invalid_request_error", "not_found_error", "NOT_FOUND"),
        413 => ("invalid_request_error", "request_too_large", "INVALID_ARGUMENT"),
        429 => ("rate_limit_error", "rate_limit_error", "RESOURCE_EXHAUSTED"),
        503 => ("server_error", "overloaded_error", "UNAVAILABLE"),
        504 => ("server_error", "timeout_error", "DEADLINE_EXCEEDED"),
        500.. => ("server_error", "api_error", "INTERNAL"),
        _ => ("invalid_request_error", "invalid_request_error", "INVALID_ARGUMENT"),
    };
    let body = match dialect {
        Dialect::OpenAi => json!({"error": {"message": message, "type": openai, "param": null, "code": class.name()}}),
        Dialect::Anthropic => json!({"type": "error", "error": {"type": anthropic, "message": message}}),
        Dialect::Gemini => json!({"error": {"code": status.as_u16(), "message": message, "status": gemini}}),
    };
    body.to_string().into()
}

/// Encodes a mid-stream error in the form that all of the API's SDKs recognise as an error.
pub fn error_event(api: Api, class: Class, message: &str) -> Bytes {
    if let Some(encode) = api.protocol().error_event {
        return encode(class, message);
    }
    let dialect = api.dialect();
    let body = error_body(dialect, status_of(class), class, message);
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
