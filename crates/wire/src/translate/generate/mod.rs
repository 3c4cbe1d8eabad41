//! Gemini's `generateContent`.

pub(super) mod answer;
pub(super) mod read;
pub(super) mod reply;
pub(super) mod write;

use super::emit::Json;
use super::neutral::ToolCall;

fn function_call(call: &ToolCall, args: Json) -> Json {
    object! {"functionCall": object! {"id": call.id, "name": call.name, "args": args}}
}
