//! An error from a batch API: about a call to the API, a whole job, or one of a job's requests.

use http::{HeaderMap, StatusCode};
use serde_json::Value;
use tidegate_policy::{Class, Time};

use crate::classify;

/// Signs that the account's queue has no room. OpenAI sends them with a 400, and Gemini words them like a spent quota.
const QUEUE_FULL: [&str; 3] = ["\"token_limit_exceeded\"", "\"request_limit_exceeded\"", "\"RESOURCE_EXHAUSTED\""];

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct BatchError {
    /// `Throttled` if the queue is full.
    pub class: Class,
    pub message: String,
    /// The position in the job of the request at fault, from zero.
    pub position: Option<u64>,
    /// Seconds that the vendor asks us to wait.
    pub wait: Option<f64>,
}

impl BatchError {
    pub fn new(class: Class, message: impl Into<String>) -> BatchError {
        BatchError { class, message: message.into(), position: None, wait: None }
    }

    pub fn from_reply(status: StatusCode, headers: &HeaderMap, body: &[u8], now: Time) -> BatchError {
        let error = classify(status, headers, body, now);
        let is_queue_full = QUEUE_FULL.iter().any(|sign| memchr::memmem::find(body, sign.as_bytes()).is_some());
        // Anthropic starts its message with the path of the field at fault, such as `requests.17.params.max_tokens`.
        let position = || error.message.strip_prefix("requests.")?.split(['.', ':']).next()?.parse().ok();
        BatchError {
            class: if is_queue_full { Class::Throttled } else { error.failure.class },
            position: position(),
            wait: error.failure.wait,
            message: if error.message.is_empty() { format!("the provider replied {status}") } else { error.message },
        }
    }

    /// Reads an error that is part of a job's status or results. `status` is the one that a reply would have had.
    pub(super) fn embedded(status: u16, error: &Value) -> BatchError {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        BatchError::from_reply(status, &HeaderMap::new(), error.to_string().as_bytes(), Time::default())
    }
}
