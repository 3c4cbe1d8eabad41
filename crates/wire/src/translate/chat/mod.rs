//! OpenAI's chat completions.

pub(super) mod answer;
pub(super) mod read;
pub(super) mod reply;
pub(super) mod write;

use super::emit::Json;
use super::neutral::ToolCall;

fn tool_call(call: &ToolCall, arguments: &str) -> Json {
    object! {"id": call.id, "type": "function", "function": object! {"name": call.name, "arguments": arguments}}
}
