//! OpenAI's Responses API. Calls are translated from it, but not to it.

mod read_reply;
mod read_request;
mod write_reply;

use super::common::history::*;
use super::{AnswerField, Dialect, EventTypes, Protocol, StreamFormat};
use crate::json::{Fields, Json, Node, Result};

pub(super) static PROTOCOL: Protocol = Protocol {
    stores_answers: true,
    stream_format: StreamFormat::Events(EventTypes {
        opening: &[b"response.created", b"response.queued", b"response.in_progress"],
        opening_suffix: Some(b".added"),
        status: &[],
        end: &[b"response.completed", b"response.incomplete"],
    }),
    binding_markers: &BINDING_MARKERS,
    find_binding,
    without_reasoning,
    last_user_text,
    read_request: Some(read_request::read),
    output_cap_field: "max_output_tokens",
    echo: write_reply::echo,
    reply_reader: || Box::new(read_reply::Reader),
    reply_writer: write_reply::writer,
    ..Protocol::new(Dialect::OpenAi, AnswerField::Output)
};

const STATE_FIELDS: &[&str] = &["previous_response_id", "conversation", "prompt", "background"];
const HOSTED_TOOLS: &[&str] = &["web_search", "file_search", "code_interpreter", "image_generation", "mcp"];
static BINDING_MARKERS: Markers =
    Markers::new(|| finders(&[STATE_FIELDS, &["id", "file_id", "encrypted_content", "environment"]], HOSTED_TOOLS));

fn find_binding(request: Fields) -> BindingResult {
    bound_if_any_field(&request, STATE_FIELDS)?;
    for tool in request.objects("tools") {
        let in_container = tool.at(&["environment", "type"]).is_some_and(|kind| kind.raw().contains("container"));
        bound_if(in_container || has_type_prefix(&tool, HOSTED_TOOLS), HOSTED_TOOL)?;
    }
    let mut signed = false;
    for item in request.objects("input") {
        match item.str_or_empty("type").as_str() {
            "reasoning" if item.has("encrypted_content") => signed = true,
            "reasoning" | "item_reference" | "" => bound_if(item.has("id") && !item.has("role"), "a stored item")?,
            "compaction" => return Err(COMPACTION),
            _ => bound_if(has_type_prefix(&item, HOSTED_TOOLS), HOSTED_TOOL)?,
        }
        let mut parts = item.objects("content").into_iter().chain(item.objects("output"));
        bound_if(parts.any(|part| part.has("file_id")) || item.at(&["output", "file_id"]).is_some(), FILE)?;
    }
    Ok(signed)
}

fn without_reasoning(request: &Fields) -> Result<Option<Json>> {
    let mut follows_reasoning = false;
    filter_map_list(request, "input", |mut item| {
        let (kind, role) = (item.str_or_empty("type"), item.str_or_empty("role"));
        if kind == "reasoning" {
            follows_reasoning = true;
            return Ok(None);
        }
        follows_reasoning &= role == "assistant" || matches!(kind.as_str(), "function_call" | "custom_tool_call");
        // OpenAI rejects an item's id without the reasoning that led to it.
        if follows_reasoning {
            item.skip(&["id"]);
        }
        Ok(Some(to_object(&item)))
    })
}

fn last_user_text(request: Fields) -> Option<Node> {
    let input = request.get("input")?;
    if input.is_text() { Some(input) } else { last_message_text(input) }
}
