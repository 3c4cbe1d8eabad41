//! Gemini's Interactions API.

mod read_reply;
mod read_request;
mod write_reply;

use bytes::Bytes;
use serde_json::json;
use tidegate_policy::Class;

use super::common::gemini::is_upload;
use super::common::history::*;
use super::{AnswerField, Dialect, EventTypes, PLACEHOLDER_SIGNATURE, Protocol, StreamFormat};
use crate::json::{Fields, Json, Node, Result};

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
    find_binding,
    without_reasoning,
    last_user_text,
    read_request: Some(read_request::read),
    output_cap_field: "max_output_tokens",
    reply_reader: || Box::new(read_reply::Reader),
    reply_writer: write_reply::writer,
    ..Protocol::new(Dialect::Gemini, AnswerField::Output)
};

const STATE_FIELDS: &[&str] =
    &["previous_interaction_id", "continuation_token", "cached_content", "agent", "environment", "background"];
/// How the types of provider-run tools' steps start.
const HOSTED_TOOLS: &[&str] = &[
    "code_execution",
    "file_search",
    "google_",
    "mcp_server",
    "processing",
    "retrieval",
    "tool_search",
    "url_context",
];
static BINDING_MARKERS: Markers = Markers::new(|| finders(&[STATE_FIELDS, &["uri", "signature"]], HOSTED_TOOLS));

/// Whether an item of `input` is a piece of the user's content, rather than a step.
fn is_content(item: &Fields) -> bool {
    matches!(item.str_or_empty("type").as_str(), "text" | "image" | "document" | "audio" | "video")
}

/// The items of a field that holds a list, or one item in place of the list.
fn items(field: Option<Node>) -> Result<Vec<Node>> {
    match field {
        Some(list) if list.is_list() => list.list(),
        one => Ok(one.into_iter().collect()),
    }
}

/// The objects among the `items` of a field.
fn objects<'a>(parent: &Fields<'a>, name: &str) -> Vec<Fields<'a>> {
    items(parent.get(name)).into_iter().flatten().flat_map(Node::fields).collect()
}

fn is_signed(step: &Fields) -> bool {
    step.has("signature") && step.str_or_empty("signature") != PLACEHOLDER_SIGNATURE
}

/// Gemini rejects a tool call that does not follow a signed thought.
fn placeholder_thought() -> Json {
    object! {"type": "thought", "signature": PLACEHOLDER_SIGNATURE}
}

fn find_binding(request: Fields) -> BindingResult {
    bound_if_any_field(&request, STATE_FIELDS)?;
    let mut signed = false;
    for item in objects(&request, "input") {
        bound_if(has_type_prefix(&item, HOSTED_TOOLS), HOSTED_TOOL)?;
        signed |= is_signed(&item);
        let contents = objects(&item, "content").into_iter().chain(item.objects("result")).chain([item]);
        bound_if(contents.filter(is_content).any(|content| is_upload(&content.str_or_empty("uri"))), FILE)?;
    }
    Ok(signed)
}

fn without_reasoning(request: &Fields, strip_before: usize) -> Result<Option<Json>> {
    filter_map_list(request, "input", |index, mut step| {
        if index >= strip_before || !is_signed(&step) {
            return Ok(Some(to_object(&step)));
        }
        step.skip(&["signature", "summary"]);
        Ok(Some(to_object(&step).with("signature", PLACEHOLDER_SIGNATURE)))
    })
}

fn last_user_text(request: Fields) -> Option<Node> {
    let input = objects(&request, "input");
    match input.last() {
        None => request.get("input").filter(|input| input.is_text()),
        Some(step) if step.str_or_empty("type") == "user_input" => last_text(&step.objects("content")),
        Some(_) => last_text(&input),
    }
}

fn error_event(class: Class, message: &str) -> Bytes {
    let event = json!({"event_type": "error", "error": {"code": class.name(), "message": message}});
    format!("event: error\ndata: {event}\n\n").into()
}

/// The request's input as a list of steps, in whichever form it was given.
pub(crate) fn input_steps(request: &Fields) -> Result<Vec<Json>> {
    let input = items(request.get("input"))?;
    let is_step = |item: &Node| item.fields().is_ok_and(|item| !is_content(&item));
    let as_json = |item: &Node| match item.is_text() {
        true => object! {"type": "text", "text": item},
        false => Json::of(item),
    };
    let steps = input.chunk_by(|one, next| !is_step(one) && !is_step(next)).map(|group| match group {
        [step] if is_step(step) => Json::of(step),
        content => object! {"type": "user_input", "content": content.iter().map(as_json).collect::<Vec<_>>()},
    });
    Ok(steps.collect())
}
