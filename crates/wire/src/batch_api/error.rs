//! An error from a batch API: about a call to the API, a whole job, or one of a job's requests.

use http::{HeaderMap, StatusCode};
use tidegate_policy::{Class, Time};

use crate::classify;

/// Signs that the account's queue has no room. OpenAI sends them with a 400, and Gemini words them like a spent quota.
const QUEUE_FULL: [&str; 3] = ["\"token_limit_exceeded\"", "\"request_limit_exceeded\"", "\"RESOURCE_EXHAUSTED\""];

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct BatchError {
    pub class: Class,
    /// There is no room for a job of this size now. A plain rate limit says nothing about the size.
    pub lacks_room: bool,
    pub message: String,
    /// The position in the job of the request at fault, from zero.
    pub position: Option<u64>,
    /// Seconds that the vendor asks us to wait.
    pub wait: Option<f64>,
    /// `None` if the vendor sent no reply, or only a note in a job's status.
    pub reply: Option<Box<ErrorReply>>,
}

#[derive(Clone, Debug)]
pub struct ErrorReply {
    pub status: u16,
    pub request_id: Option<String>,
    pub body: String,
}

/// Anthropic starts its message with the path of the field at fault, such as `requests.17.params.max_tokens`. Returns
/// the position in it, and the part of the path that leads to the request's body.
fn position_in(message: &str) -> Option<(u64, &str)> {
    let (position, rest) = message.strip_prefix("requests.")?.split_once(['.', ':'])?;
    let rest = rest.strip_prefix("params").unwrap_or(rest).trim_start_matches(['.', ':', ' ']);
    Some((position.parse().ok()?, message.strip_suffix(rest)?))
}

impl BatchError {
    pub fn new(class: Class, message: impl Into<String>) -> BatchError {
        BatchError { class, message: message.into(), lacks_room: false, position: None, wait: None, reply: None }
    }

    pub fn from_reply(status: StatusCode, headers: &HeaderMap, body: &[u8], now: Time) -> BatchError {
        let error = classify(status, headers, body, now);
        let text = String::from_utf8_lossy(body);
        // Anthropic has no code for a full queue.
        let names_queue = error.failure.class == Class::Throttled && error.message.to_lowercase().contains("queue");
        let lacks_room = names_queue || QUEUE_FULL.iter().any(|sign| text.contains(sign));
        // A position in a job would be taken for a line of the user's file, so it is removed from the text.
        let (position, path) = position_in(&error.message).unzip();
        let without_path = |text: &str| text.replacen(path.unwrap_or_default(), "", 1);
        let message = without_path(&error.message);
        BatchError {
            class: if lacks_room { Class::Throttled } else { error.failure.class },
            lacks_room,
            position,
            wait: error.failure.wait,
            message: if message.is_empty() { format!("the provider replied {status}") } else { message },
            reply: Some(Box::new(ErrorReply { status: status.as_u16(), request_id: None, body: without_path(&text) })),
        }
    }

    /// Reads an error that is part of a job's status or results. `status` is the one that a reply would have had.
    pub(super) fn embedded(status: u16, json: &str) -> BatchError {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        BatchError::from_reply(status, &HeaderMap::new(), json.as_bytes(), Time::default())
    }
}
