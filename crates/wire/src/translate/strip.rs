//! Removes signed reasoning from a request without changing its dialect.

use bytes::Bytes;

use super::binding::{CHAT_SIGNATURES, is_signed_block};
use super::emit::Json;
use super::generate::read::take_objects;
use super::node::{Fields, Node};
use super::{Result, refuse};
use crate::Api;

pub fn without_reasoning(api: Api, body: &[u8]) -> Result<Bytes> {
    let request = Node::parse(body)?.fields()?;
    let stripped = match api {
        Api::Chat => filter_map_list(&request, "messages", chat_message)?,
        Api::Responses => responses(&request)?,
        Api::Messages => filter_map_list(&request, "messages", |message| {
            filter_map_list(&message, "content", |block| Ok((!is_signed_block(&block)).then(|| rebuild(&block))))
        })?,
        Api::Generate => generate(&request)?,
        _ => Some(rebuild(&request)),
    };
    stripped.map_or_else(|| refuse("nothing is left without the reasoning"), |json| Ok(json.into()))
}

fn rebuild(fields: &Fields) -> Json {
    fields.0.iter().fold(object! {}, |object, (key, value)| object.with(key, value))
}

/// Copies `parent`, with `edit` replacing or removing each object in its list `name`. `None` if that empties the list.
fn filter_map_list(
    parent: &Fields,
    name: &str,
    mut edit: impl FnMut(Fields) -> Result<Option<Json>>,
) -> Result<Option<Json>> {
    let mut object = object! {};
    for (key, value) in &parent.0 {
        if key != name || !value.is_list() || value.is_blank() {
            object = object.with(key, value);
            continue;
        }
        let mut kept = Vec::new();
        for item in value.list()? {
            kept.extend(edit(item.fields()?)?);
        }
        if kept.is_empty() {
            return Ok(None);
        }
        object = object.with(key, kept);
    }
    Ok(Some(object))
}

fn chat_message(mut message: Fields) -> Result<Option<Json>> {
    message.skip(&CHAT_SIGNATURES);
    filter_map_list(&message, "tool_calls", |mut call| {
        call.skip(&CHAT_SIGNATURES);
        Ok(Some(rebuild(&call)))
    })
}

fn responses(request: &Fields) -> Result<Option<Json>> {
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
        Ok(Some(rebuild(&item)))
    })
}

fn generate(request: &Fields) -> Result<Option<Json>> {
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
            let old_len = part.0.len();
            part.skip(&["thoughtSignature", "thought_signature"]);
            let only_reasoning = part.has("thought") || part.0.iter().all(|(_, value)| value.is_blank());
            Ok((part.0.len() == old_len || !only_reasoning).then(|| rebuild(&part)))
        })
    })
}
