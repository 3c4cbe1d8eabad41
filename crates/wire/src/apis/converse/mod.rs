//! Bedrock's Converse.

mod read_reply;
mod read_request;
mod write_messages;
mod write_reply;
mod write_request;

use super::common::history::*;
use super::{AnswerField, Dialect, Protocol, StreamFormat};
use crate::json::{Fields, Json, Result};
use crate::neutral::ToolCall;

pub(super) static PROTOCOL: Protocol = Protocol {
    stream_format: StreamFormat::StopThenMetadata,
    binding_markers: &BINDING_MARKERS,
    find_binding,
    without_reasoning,
    last_user_text: |request| last_message_text(request.get("messages")?),
    read_request: Some(read_request::read),
    output_cap_field: "maxTokens",
    write_request: Some(write_request::write),
    check_stop_sequences: write_request::check_stop_sequences,
    check_format: write_request::check_format,
    reply_reader: || Box::new(read_reply::Reader::default()),
    reply_writer: |_, _| Box::new(write_reply::Writer),
    ..Protocol::new(Dialect::Anthropic, AnswerField::Message)
};

/// A guardrail and a stored prompt exist only in the caller's account, and no other target would apply them.
const STATE_FIELDS: &[&str] = &["guardrailConfig", "promptVariables"];
static BINDING_MARKERS: Markers =
    Markers::new(|| finders(&[STATE_FIELDS, &["s3Location", "signature", "redactedContent", "server_tool_use"]], &[]));

fn is_signed_block(block: &Fields) -> bool {
    block.at(&["reasoningContent", "redactedContent"]).is_some()
        || block.at(&["reasoningContent", "reasoningText", "signature"]).is_some_and(|node| !node.is_blank())
}

fn find_binding(request: Fields) -> BindingResult {
    bound_if_any_field(&request, STATE_FIELDS)?;
    let is_file = |block: &Fields| {
        ["image", "document", "video", "audio"].iter().any(|kind| block.at(&[kind, "source", "s3Location"]).is_some())
    };
    let mut signed = false;
    for mut block in request.objects("messages").iter().flat_map(|message| message.objects("content")) {
        let result = block.take_object("toolResult").unwrap_or_default();
        bound_if(is_file(&block) || result.objects("content").iter().any(is_file), FILE)?;
        bound_if(block.at(&["toolUse", "type"]).is_some_and(|kind| kind.raw() == "\"server_tool_use\""), HOSTED_TOOL)?;
        signed |= is_signed_block(&block);
    }
    Ok(signed)
}

fn without_reasoning(request: &Fields, strip_before: usize) -> Result<Option<Json>> {
    without_blocks(request, strip_before, is_signed_block)
}

fn tool_use(call: &ToolCall, input: Option<Json>) -> Json {
    object! {"toolUse": object! {"toolUseId": call.id, "name": call.name, "input": input}}
}
