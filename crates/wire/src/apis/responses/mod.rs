//! OpenAI's Responses API.

mod read_reply;
mod read_request;
mod write_reply;
mod write_request;

use super::common::history::*;
use super::{AnswerField, Dialect, EventTypes, Protocol, StreamFormat, chat};
use crate::json::{Fields, Json, Node, Result, refuse};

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
    write_request: Some(write_request::write),
    check_stop_sequences: |sequences, _| {
        if sequences.is_empty() { Ok(()) } else { refuse("the target has no stop sequences") }
    },
    check_format: chat::write_request::check_format,
    reply_reader: || Box::new(read_reply::Reader::default()),
    reply_writer: write_reply::writer,
    ..Protocol::new(Dialect::OpenAi, AnswerField::Output)
};

/// How the id of a translated message starts. No provider stores such a message.
pub(crate) const OWN_MESSAGE_PREFIX: &str = "msg_tg";
/// How the content of a compaction item starts, if a translated target wrote it. The summary follows, as plain text.
pub(crate) const OWN_SUMMARY_PREFIX: &str = "tidegate-summary:";
const STATE_FIELDS: &[&str] = &["previous_response_id", "conversation", "prompt", "background"];
const HOSTED_TOOLS: &[&str] = &["web_search", "file_search", "code_interpreter", "image_generation", "mcp"];
static BINDING_MARKERS: Markers = Markers::new(|| {
    finders(&[STATE_FIELDS, &["id", "file_id", "file_ids", "encrypted_content", "environment"]], HOSTED_TOOLS)
});

/// `Err` names what binds the request to one account. `Ok(true)` means that it holds signed reasoning.
fn find_binding(request: Fields) -> BindingResult {
    bound_if_any_field(&request, STATE_FIELDS)?;
    for tool in request.objects("tools") {
        let in_container = tool.at(&["environment", "type"]).is_some_and(|kind| kind.raw().contains("container"));
        bound_if(in_container, HOSTED_TOOL)?;
        bound_if(tool.at(&["container", "file_ids"]).is_some_and(|ids| !ids.is_blank()), FILE)?;
    }
    let mut signed = false;
    for item in request.objects("input") {
        match item.str_or_empty("type").as_str() {
            "reasoning" => signed |= item.has("encrypted_content") || item.has("id"),
            _ if let Some(id) = referenced_id(&item) => {
                bound_if(!id.starts_with("rs_") && !id.starts_with("msg_"), "a stored item")?;
                signed = true;
            }
            // With `store: false`, the provider has not kept the search's results either.
            "web_search_call" if request.get("store").is_some_and(|store| !store.is_true()) => {}
            "compaction" if own_summary(&item).is_some() => {}
            "compaction" => return Err(COMPACTION),
            _ => bound_if(has_type_prefix(&item, HOSTED_TOOLS), HOSTED_TOOL)?,
        }
        let mut parts = item.objects("content").into_iter().chain(item.objects("output"));
        bound_if(parts.any(|part| part.has("file_id")) || item.at(&["output", "file_id"]).is_some(), FILE)?;
    }
    Ok(signed)
}

pub(crate) fn own_summary(item: &Fields) -> Option<String> {
    item.str_or_empty("encrypted_content").strip_prefix(OWN_SUMMARY_PREFIX).map(str::to_owned)
}

/// The id of the stored item that `item` stands for, if it is a reference.
pub(crate) fn referenced_id(item: &Fields) -> Option<String> {
    let is_reference = matches!(item.str_or_empty("type").as_str(), "item_reference" | "") && !item.has("role");
    item.get("id").filter(|_| is_reference)?.text().ok()
}

fn without_reasoning(request: &Fields, strip_before: usize) -> Result<Option<Json>> {
    let mut follows_reasoning = false;
    filter_map_list(request, "input", |index, mut item| {
        let (kind, role) = (item.str_or_empty("type"), item.str_or_empty("role"));
        if index < strip_before && (kind == "reasoning" || referenced_id(&item).is_some_and(|id| id.starts_with("rs_")))
        {
            follows_reasoning = true;
            return Ok(None);
        }
        follows_reasoning &= role == "assistant" || kind.ends_with("_call");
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
