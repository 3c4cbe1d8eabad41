//! Replaces references to stored Responses messages with their text.
//!
//! Unless a request has `store: false`, its client may send only the ids of the model's earlier messages. Just the
//! account that wrote a message can look it up, so the gateway keeps the text for other targets.

use bytes::Bytes;

use crate::apis::common::history::{filter_map_list, to_object};
use crate::apis::responses::{OWN_MESSAGE_PREFIX, OWN_SUMMARY_PREFIX, own_summary, referenced_id};
use crate::json::{Fields, Result};
use crate::neutral::Carried;

/// The text of each message in a reply, or in the last event of a stream.
pub fn in_reply(json: &[u8]) -> Carried {
    let reply = Fields::parse(json).unwrap_or_default();
    let reply = reply.get("response").and_then(|inner| inner.fields().ok()).unwrap_or(reply);
    let messages = reply.objects("output").into_iter().filter(|item| item.str_or_empty("type") == "message");
    let text_of = |parts: Vec<Fields>| {
        parts.iter().map(|part| part.str_or_empty("text") + &part.str_or_empty("refusal")).collect()
    };
    messages.map(|message| (message.str_or_empty("id"), text_of(message.objects("content")))).collect()
}

/// The referenced messages that the target lacks: those among the first `foreign` items, and all translated ones.
pub fn missing_ids(request: &[u8], foreign: usize) -> Vec<String> {
    if foreign == 0 && memchr::memmem::find(request, OWN_MESSAGE_PREFIX.as_bytes()).is_none() {
        return Vec::new();
    }
    let items = Fields::parse(request).unwrap_or_default().objects("input");
    let ids = items.iter().enumerate().filter_map(|(index, item)| Some((index, referenced_id(item)?)));
    let is_missing = |(index, id): &(usize, String)| {
        id.starts_with(OWN_MESSAGE_PREFIX) || (*index < foreign && id.starts_with("msg_"))
    };
    ids.filter(is_missing).map(|(_, id)| id).collect()
}

/// Whether the request may have a compaction item that a translated target wrote, and that no provider can read.
pub fn has_own_summary(request: &[u8]) -> bool {
    memchr::memmem::find(request, format!("\"{OWN_SUMMARY_PREFIX}").as_bytes()).is_some()
}

/// Replaces each reference in `texts`, and each compaction item that a translated target wrote, with a message.
pub fn inline(request: &[u8], texts: &Carried) -> Result<Bytes> {
    let inlined = filter_map_list(&Fields::parse(request)?, "input", |_, item| {
        if let Some(summary) = own_summary(&item) {
            return Ok(Some(object! {"role": "user", "content": format!("A summary of the work so far:\n{summary}")}));
        }
        let text = referenced_id(&item).and_then(|id| texts.get(&id));
        Ok(Some(text.map_or_else(|| to_object(&item), |text| object! {"role": "assistant", "content": text})))
    })?;
    Ok(inlined.map_or_else(|| Bytes::copy_from_slice(request), Bytes::from))
}
