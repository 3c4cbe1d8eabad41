//! Gemini's `generateContent`.

mod read_reply;
mod read_request;
mod write_reply;
mod write_request;

use super::common::history::*;
use super::{AnswerField, Dialect, Protocol, StreamFormat};
use crate::json::{Fields, Json, Node, Result, refuse};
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
    output_cap_field: "maxOutputTokens",
    tool_name_punctuation: &['.', ':'],
    tool_name_starts_with_letter: true,
    reply_reader: || Box::new(read_reply::Reader),
    reply_writer: |_, _| Box::new(write_reply::Writer),
    ..Protocol::new(Dialect::Gemini, AnswerField::Candidates)
};

const HOSTED_TOOLS: &[&str] = &[
    "googleSearch",
    "googleSearchRetrieval",
    "googleMaps",
    "codeExecution",
    "urlContext",
    "fileSearch",
    "retrieval",
    "mcpServers",
];
static BINDING_MARKERS: Markers = Markers::new(|| {
    finders(
        &[&["retrieval", "codeExecution", "code_execution"]],
        &["cached", "file", "google", "url", "mcp", "thought"],
    )
});

fn find_binding(request: Fields) -> BindingResult {
    let mut request = request.camel_cased();
    bound_if_any_field(&request, &["cachedContent"])?;
    for tool in take_objects(&mut request, "tools").unwrap_or_default() {
        bound_if(HOSTED_TOOLS.iter().any(|name| tool.has(name)), HOSTED_TOOL)?;
    }
    let is_upload = |part: &Fields| {
        let uri = part.clone().take_object("fileData").unwrap_or_default().camel_cased().str_or_empty("fileUri");
        !uri.is_empty() && (!uri.starts_with("http") || uri.contains("generativelanguage.googleapis.com"))
    };
    let mut signed = false;
    for name in ["systemInstruction", "contents"] {
        for mut content in take_objects(&mut request, name).unwrap_or_default() {
            for part in take_objects(&mut content, "parts").unwrap_or_default() {
                bound_if(is_upload(&part), FILE)?;
                signed |= part.has("thoughtSignature");
            }
        }
    }
    Ok(signed)
}

fn without_reasoning(request: &Fields) -> Result<Option<Json>> {
    for mut content in take_objects(&mut request.clone(), "contents")?.into_iter().rev() {
        let parts = take_objects(&mut content, "parts")?;
        if content.str_or_empty("role") != "model" && !parts.iter().any(|part| part.has("functionResponse")) {
            break;
        } else if parts.iter().any(|part| part.has("functionCall") && part.has("thoughtSignature")) {
            return refuse("Gemini needs the signatures on the tool calls of the current turn");
        }
    }
    filter_map_list(request, "contents", |content| {
        filter_map_list(&content, "parts", |mut part| {
            let field_count = part.0.len();
            part.skip(&["thoughtSignature", "thought_signature"]);
            let only_reasoning = part.has("thought") || part.0.iter().all(|(_, value)| value.is_blank());
            let was_signed = part.0.len() < field_count;
            Ok((!was_signed || !only_reasoning).then(|| to_object(&part)))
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
