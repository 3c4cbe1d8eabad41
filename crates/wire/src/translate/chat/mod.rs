//! OpenAI's chat completions.

pub(super) mod answer;
pub(super) mod read;
pub(super) mod reply;
pub(super) mod write;

use super::emit::Json;
use super::neutral::ToolCall;
use super::node::Fields;

/// Reads a tool call's signature from where Google's OpenAI-compatible API puts it.
fn signature_in(call: &Fields) -> Option<String> {
    call.at(&["extra_content", "google", "thought_signature"])?.text().ok()
}

pub(super) fn signed_tool_call(call: &ToolCall) -> Json {
    let extra = call.signature.as_ref().map(|signature| object! {"google": object! {"thought_signature": signature}});
    tool_call(call, &call.arguments).with("extra_content", extra)
}

fn tool_call(call: &ToolCall, arguments: &str) -> Json {
    object! {"id": call.id, "type": "function", "function": object! {"name": call.name, "arguments": arguments}}
}
