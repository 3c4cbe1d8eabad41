//! Gemini's `generateContent`.

mod read_reply;
mod read_request;
mod write_reply;
mod write_request;

use super::common::gemini::is_upload;
use super::common::history::*;
use super::{AnswerField, Dialect, Protocol, StreamFormat};
use crate::json::{Fields, Json, Node, Result};
use crate::neutral::ToolCall;

pub(super) static PROTOCOL: Protocol = Protocol {
    message_key_depth: 4,
    stream_format: StreamFormat::Candidates,
    binding_markers: &BINDING_MARKERS,
    find_binding,
    without_reasoning,
    last_user_text,
    read_request: Some(read_request::read),
    write_request: Some(write_request::write),
    check_stop_sequences: write_request::check_stop_sequences,
    output_cap_field: "maxOutputTokens",
    tool_name_punctuation: &['.', ':'],
    tool_name_starts_with_letter: true,
    reply_reader: || Box::new(read_reply::Reader),
    reply_writer: |_, _| Box::new(write_reply::Writer),
    ..Protocol::new(Dialect::Gemini, AnswerField::Candidates)
};

/// Google publishes this for tool calls that Gemini did not make, and so did not sign.
pub(crate) const PLACEHOLDER_SIGNATURE: &str = "skip_thought_signature_validator";
/// The placeholders that clients send, as they are and in base64.
const PLACEHOLDERS: [&str; 4] = [
    PLACEHOLDER_SIGNATURE,
    "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I=",
    "context_engineering_is_the_way_to_go",
    "Y29udGV4dF9lbmdpbmVlcmluZ19pc190aGVfd2F5X3RvX2dv",
];
const HOSTED_TOOL_PARTS: [&str; 4] = ["executableCode", "codeExecutionResult", "toolCall", "toolResponse"];
static BINDING_MARKERS: Markers =
    Markers::new(|| finders(&[&["toolCall", "tool_call"]], &["cached", "file", "executable", "thought"]));

fn is_signed(part: &Fields) -> bool {
    part.has("thoughtSignature") && !PLACEHOLDERS.contains(&part.str_or_empty("thoughtSignature").as_str())
}

/// `Err` names what binds the request to one account. `Ok(true)` means that it holds signed reasoning.
fn find_binding(request: Fields) -> BindingResult {
    let mut request = request.camel_cased();
    bound_if_any_field(&request, &["cachedContent"])?;
    let file_uri =
        |part: &Fields| part.clone().take_object("fileData").unwrap_or_default().camel_cased().str_or_empty("fileUri");
    let mut signed = false;
    for name in ["systemInstruction", "contents"] {
        for mut content in take_objects(&mut request, name).unwrap_or_default() {
            for part in take_objects(&mut content, "parts").unwrap_or_default() {
                bound_if(is_upload(&file_uri(&part)), FILE)?;
                bound_if(HOSTED_TOOL_PARTS.iter().any(|name| part.has(name)), HOSTED_TOOL)?;
                signed |= is_signed(&part);
            }
        }
    }
    Ok(signed)
}

fn without_reasoning(request: &Fields, strip_before: usize) -> Result<Option<Json>> {
    filter_map_list(request, "contents", |index, content| {
        filter_map_list(&content, "parts", |_, mut part| {
            let canonical = part.clone().camel_cased();
            if index >= strip_before || !is_signed(&canonical) {
                return Ok(Some(to_object(&part)));
            }
            part.skip(&["thoughtSignature", "thought_signature"]);
            let only_reasoning = part.has("thought") || part.0.iter().all(|(_, value)| value.is_blank());
            let placeholder = canonical.has("functionCall").then_some(PLACEHOLDER_SIGNATURE);
            Ok((!only_reasoning).then(|| to_object(&part).with("thoughtSignature", placeholder)))
        })
    })
}

fn last_user_text(mut request: Fields) -> Option<Node> {
    let mut content = take_objects(&mut request, "contents").ok()?.pop()?;
    let parts = take_objects(&mut content, "parts").ok()?;
    last_text(&parts).filter(|_| matches!(content.str_or_empty("role").as_str(), "" | "user"))
}

/// Consumes a list of objects. Gemini also accepts a single object in place of the list.
fn take_objects<'a>(parent: &mut Fields<'a>, name: &str) -> Result<Vec<Fields<'a>>> {
    let nodes = match parent.take(name) {
        None => Vec::new(),
        Some(one) if one.is_object() => vec![one],
        Some(many) => many.list()?,
    };
    nodes.into_iter().map(|node| node.fields().map(Fields::camel_cased)).collect()
}

fn function_call(call: &ToolCall, args: Json) -> Json {
    object! {"functionCall": object! {"id": call.id, "name": call.name, "args": args}}
}
