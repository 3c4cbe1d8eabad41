//! OpenAI's chat completions.

pub(crate) mod read_reply;
pub(crate) mod read_request;
pub(super) mod tools;
pub(super) mod write_reply;
pub(super) mod write_request;

use super::common::history::*;
use super::{AnswerField, Dialect, PLACEHOLDER_SIGNATURE, Protocol, StreamFormat};
use crate::json::{Fields, Json, Result};
use crate::neutral::ToolCall;

pub(super) static PROTOCOL: Protocol = Protocol {
    stream_format: StreamFormat::ChoicesThenDone,
    binding_markers: &BINDING_MARKERS,
    find_binding,
    without_reasoning,
    last_user_text: |request| last_message_text(request.get("messages")?),
    read_request: Some(read_request::read),
    write_request: Some(write_request::write),
    check_stop_sequences: write_request::check_stop_sequences,
    check_format: write_request::check_format,
    ..Protocol::new(Dialect::OpenAi, AnswerField::Choices)
};

/// Where compatible servers keep signed reasoning in a chat message or tool call.
const SIGNATURE_FIELDS: [&str; 3] = ["extra_content", "reasoning_details", "thinking_blocks"];
static BINDING_MARKERS: Markers =
    Markers::new(|| finders(&[&SIGNATURE_FIELDS, &["file_id", "audio", "web_search_options"]], &[]));

/// `Err` names what binds the request to one account. `Ok(true)` means that it holds signed reasoning.
fn find_binding(request: Fields) -> BindingResult {
    bound_if(request.has("web_search_options"), HOSTED_TOOL)?;
    let is_signed = |fields: &Fields| SIGNATURE_FIELDS.iter().any(|name| fields.has(name));
    let mut signed = false;
    for message in request.objects("messages") {
        bound_if(message.has("audio"), "stored audio")?;
        bound_if(message.objects("content").iter().any(|part| part.at(&["file", "file_id"]).is_some()), FILE)?;
        signed |= is_signed(&message) || message.objects("tool_calls").iter().any(is_signed);
    }
    Ok(signed)
}

fn without_reasoning(request: &Fields, strip_before: usize) -> Result<Option<Json>> {
    filter_map_list(request, "messages", |index, mut message| {
        if index >= strip_before {
            return Ok(Some(to_object(&message)));
        }
        message.skip(&SIGNATURE_FIELDS);
        filter_map_list(&message, "tool_calls", |_, mut call| {
            let placeholder = signature_in(&call).map(|_| signature_field(PLACEHOLDER_SIGNATURE));
            call.skip(&SIGNATURE_FIELDS);
            Ok(Some(to_object(&call).with("extra_content", placeholder)))
        })
    })
}

/// Reads a tool call's signature from where Google's OpenAI-compatible API puts it.
fn signature_in(call: &Fields) -> Option<String> {
    call.at(&["extra_content", "google", "thought_signature"])?.text().ok()
}

fn signature_field(signature: &str) -> Json {
    object! {"google": object! {"thought_signature": signature}}
}

pub(crate) fn signed_tool_call(call: &ToolCall) -> Json {
    tool_call(call, &call.arguments).with("extra_content", call.signature.as_deref().map(signature_field))
}

fn tool_call(call: &ToolCall, arguments: &str) -> Json {
    object! {"id": call.id, "type": "function", "function": object! {"name": call.name, "arguments": arguments}}
}
