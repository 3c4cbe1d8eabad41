//! Gemini's Interactions API.

use bytes::Bytes;
use serde_json::json;
use tidegate_policy::Class;

use super::common::history::{Markers, finders};
use super::{AnswerField, Dialect, EventTypes, Protocol, StreamFormat};

pub(super) static PROTOCOL: Protocol = Protocol {
    stores_answers: true,
    runs_agents: true,
    has_thinking_level: true,
    stream_format: StreamFormat::Events(EventTypes {
        opening: &[b"step.start"],
        opening_suffix: None,
        status: &[b"interaction.created", b"interaction.status_update"],
        end: &[b"interaction.completed"],
    }),
    error_event: Some(error_event),
    binding_markers: &BINDING_MARKERS,
    find_binding: |_| Err("an earlier interaction or an uploaded file"),
    ..Protocol::new(Dialect::Gemini, AnswerField::Output)
};

static BINDING_MARKERS: Markers =
    Markers::new(|| finders(&[&["previous_interaction_id", "continuation_token", "cached_content", "uri"]], &[]));

fn error_event(class: Class, message: &str) -> Bytes {
    let event = json!({"event_type": "error", "error": {"code": class.name(), "message": message}});
    format!("event: error\ndata: {event}\n\n").into()
}
