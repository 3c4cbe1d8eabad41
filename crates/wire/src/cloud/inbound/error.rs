//! Puts an error in Bedrock's form. AWS's SDKs choose the exception by its name, and ignore `x-should-retry`.

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use http::{HeaderName, HeaderValue, StatusCode};
use tidegate_policy::{Class, Time};

use crate::classify;
use crate::cloud::body::parse;

const ERROR_TYPE: HeaderName = HeaderName::from_static("x-amzn-errortype");
/// Agent frameworks shorten the conversation when they see Bedrock's words for an overflow.
const OVERFLOW: &str = "Input is too long for requested model";

/// AWS's SDKs retry the first three of these exceptions, and no other.
fn exception(class: Class, status: StatusCode, is_final: bool) -> (&'static str, StatusCode) {
    match class {
        Class::Throttled | Class::Deadline => ("ThrottlingException", StatusCode::TOO_MANY_REQUESTS),
        Class::Overloaded | Class::CircuitOpen => ("ServiceUnavailableException", StatusCode::SERVICE_UNAVAILABLE),
        Class::ServerError if !is_final => ("InternalServerException", StatusCode::INTERNAL_SERVER_ERROR),
        Class::ServerError => ("ModelErrorException", StatusCode::FAILED_DEPENDENCY),
        Class::QuotaExhausted | Class::Budget | Class::Guard => {
            ("ServiceQuotaExceededException", StatusCode::BAD_REQUEST)
        }
        Class::Auth => ("AccessDeniedException", StatusCode::FORBIDDEN),
        Class::NotFound => ("ResourceNotFoundException", StatusCode::NOT_FOUND),
        Class::TooLarge if status == StatusCode::PAYLOAD_TOO_LARGE => ("ValidationException", status),
        Class::TooLarge | Class::ContextLength | Class::InvalidRequest | Class::ContentFilter => {
            ("ValidationException", StatusCode::BAD_REQUEST)
        }
    }
}

/// Edits an error's `head`, and returns its new body. `None` if it is Bedrock's own error. `class` is Tidegate's.
pub fn bedrock_error(head: &mut Parts, body: &[u8], class: Option<Class>) -> Option<Bytes> {
    let has_own_message = parse(body).is_ok_and(|error| error.has("message") || error.has("Message"));
    if has_own_message && head.headers.contains_key(ERROR_TYPE) {
        return None;
    }
    let error = classify(head.status, &head.headers, body, Time::default());
    let class = class.unwrap_or(error.failure.class);
    let is_final = head.headers.get("x-should-retry").is_some_and(|advice| advice == "false");
    let name;
    (name, head.status) = exception(class, head.status, is_final);
    head.headers.insert(ERROR_TYPE, HeaderValue::from_static(name));
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    head.headers.remove(CONTENT_LENGTH);
    head.headers.remove(CONTENT_ENCODING);
    let mut message = error.message;
    if class == Class::ContextLength && !message.contains(OVERFLOW) {
        message = format!("{message} ({OVERFLOW}.)");
    }
    Some(object! {"message": message}.into())
}

/// The exception in a stream for an error of Anthropic's or Bedrock's `kind`. botocore drops the message of one that
/// the operation does not list, so only those that both kinds of stream have are used.
pub(super) fn stream_exception(kind: &str) -> &'static str {
    match kind {
        "throttlingException" | "rate_limit_error" => "throttlingException",
        "serviceUnavailableException" | "overloaded_error" => "serviceUnavailableException",
        "validationException" | "invalid_request_error" | "request_too_large" => "validationException",
        "internalServerException" | "api_error" => "internalServerException",
        _ => "modelStreamErrorException",
    }
}
