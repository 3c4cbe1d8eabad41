//! Writes an HTTP error as an `error` event.

use http::header::{CONTENT_LENGTH, CONTENT_TYPE, DATE, SET_COOKIE};
use http::{HeaderMap, StatusCode};
use tidegate_policy::{Class, Time};

use super::{on_lane, to_object};
use crate::json::{Fields, Json};
use crate::{Dialect, classify, error_body, status_of};

/// How much of a body is quoted if it is not an error object, such as a proxy's page.
const MAX_QUOTED_CHARS: usize = 500;

/// An error that ends a request. Its event always has a `status`, without which Codex would go on waiting.
pub struct SocketError {
    status: StatusCode,
    error: Json,
    headers: Option<Json>,
}

/// A reply's headers as an object, without those that describe only the HTTP message.
pub(super) fn headers_object(headers: &HeaderMap) -> Json {
    let names = headers.keys().filter(|name| ![CONTENT_LENGTH, CONTENT_TYPE, DATE, SET_COOKIE].contains(name));
    names.fold(Json::empty_object(), |object, name| object.with(name.as_str(), headers[name].to_str().ok()))
}

impl SocketError {
    /// One of Tidegate's own errors.
    pub fn new(class: Class, message: &str) -> SocketError {
        let (status, message) = (status_of(class), format!("Tidegate: {message}"));
        SocketError::of_body(status, &error_body(Dialect::OpenAi, status, class, &message))
    }

    pub fn invalid(message: &str) -> SocketError {
        SocketError::new(Class::InvalidRequest, message)
    }

    pub(super) fn previous_response_not_found() -> SocketError {
        let error = object! {
            "type": "invalid_request_error",
            "code": "previous_response_not_found",
            "param": "previous_response_id",
            "message": "Tidegate: this connection does not hold the previous response; send the whole input instead",
        };
        SocketError { status: StatusCode::BAD_REQUEST, error, headers: None }
    }

    pub fn of_reply(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> SocketError {
        SocketError { headers: Some(headers_object(headers)), ..SocketError::of_body(status, body) }
    }

    /// Reads an `error` event of an HTTP stream, and gives it the status that its kind of error usually has.
    pub(super) fn of_stream_event(event: &Fields, data: &[u8]) -> SocketError {
        let code = event.at(&["error", "code"]).and_then(|code| code.text().ok());
        let own_status = code.and_then(|code| Class::named(&code)).map(status_of);
        let status =
            own_status.unwrap_or_else(|| classify(StatusCode::OK, &HeaderMap::new(), data, Time::default()).status);
        SocketError::of_body(status, data)
    }

    fn of_body(status: StatusCode, body: &[u8]) -> SocketError {
        let outer = Fields::parse(body).unwrap_or_default();
        // Some servers, and one form of the stream's `error` event, have the error's fields at the top level.
        let mut error = outer.get("error").and_then(|inner| inner.fields().ok()).unwrap_or(outer);
        error.skip(&["headers", "sequence_number"]);
        let message = error.take_string("message").ok().flatten().unwrap_or_else(|| {
            format!("the provider replied {status}: {:.MAX_QUOTED_CHARS$}", String::from_utf8_lossy(body))
        });
        let kind = error.take_string("type").ok().flatten().unwrap_or_else(|| "error".into());
        // Codex ignores an event whose `code` is not a string.
        let code = error.take("code").map(|code| code.text().unwrap_or_else(|_| code.raw().into()));
        let error = object! {"type": kind, "code": code, "message": message}.and(&to_object(&error));
        SocketError { status, error, headers: None }
    }

    pub fn to_event(&self, lane: Option<&str>) -> String {
        // OpenAI's SDKs read the headers inside `error`, and Codex reads those beside it.
        let (status, error) = (u64::from(self.status.as_u16()), self.error.clone().with("headers", &self.headers));
        on_lane(object! {"type": "error", "status": status, "error": error, "headers": self.headers}, lane)
    }
}
