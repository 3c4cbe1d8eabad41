//! Anthropic's messages.

mod read_reply;
mod read_request;
mod write_reply;
mod write_request;

pub(super) use read_request::read_effort;
pub(super) use write_request::{check_format, check_stop_sequences, sampling, thinks, to_strict_schema};

use super::common::history::*;
use super::{AnswerField, Dialect, EventTypes, Protocol, StreamFormat};
use crate::json::{Fields, Json, Result};
use crate::neutral::ToolCall;

/// The Anthropic API version that translated requests target.
pub const ANTHROPIC_VERSION: &str = "2023-06-01";

pub(super) static PROTOCOL: Protocol = Protocol {
    speed_selects_tier: true,
    stream_format: StreamFormat::Events(EventTypes {
        opening: &[b"message_start", b"content_block_start"],
        opening_suffix: None,
        status: &[],
        end: &[b"message_stop"],
    }),
    binding_markers: &BINDING_MARKERS,
    find_binding,
    without_reasoning,
    last_user_text: |request| last_message_text(request.get("messages")?),
    read_request: Some(read_request::read),
    write_request: Some(write_request::write),
    check_stop_sequences,
    check_format,
    reply_reader: || Box::new(read_reply::Reader::default()),
    reply_writer: |_, _| Box::new(write_reply::Writer),
    ..Protocol::new(Dialect::Anthropic, AnswerField::Content)
};

const STATE_FIELDS: &[&str] = &["container", "thread", "resumption", "fallback_credit_token", "mcp_servers"];
static BINDING_MARKERS: Markers = Markers::new(|| {
    let blocks = ["file_id", "signature", "redacted_thinking", "compaction", "server_tool_use", "mcp_tool_use"];
    finders(&[STATE_FIELDS, &blocks], &[])
});

fn is_signed_block(block: &Fields) -> bool {
    let kind = block.str_or_empty("type");
    kind == "redacted_thinking" || (kind == "thinking" && block.has("signature"))
}

/// `Err` names what binds the request to one account. `Ok(true)` means that it holds signed reasoning.
fn find_binding(request: Fields) -> BindingResult {
    bound_if_any_field(&request, STATE_FIELDS)?;
    let is_file = |block: &Fields| block.has("file_id") || block.at(&["source", "file_id"]).is_some();
    let mut signed = false;
    for block in request.objects("messages").iter().flat_map(|message| message.objects("content")) {
        bound_if(is_file(&block) || block.objects("content").iter().any(is_file), FILE)?;
        bound_if(has_type_prefix(&block, &["server_tool_use", "mcp_tool_use"]), HOSTED_TOOL)?;
        bound_if(has_type_prefix(&block, &["compaction"]), COMPACTION)?;
        signed |= is_signed_block(&block);
    }
    Ok(signed)
}

fn without_reasoning(request: &Fields, strip_before: usize) -> Result<Option<Json>> {
    without_blocks(request, strip_before, is_signed_block)
}

fn tool_use(call: &ToolCall, input: Json) -> Json {
    object! {"type": "tool_use", "id": call.id, "name": call.name, "input": input}
}
