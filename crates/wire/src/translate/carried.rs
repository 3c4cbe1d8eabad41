//! Carries a target's reasoning from one turn to the next, past a caller that has no place for it.
//!
//! Every client sends back a tool call's id. So a tool call that follows reasoning gets an id of our own, and the
//! gateway stores the reasoning under that id. The caller's history never holds another vendor's signatures.

use std::collections::BTreeSet;

use crate::json::{Fields, Json};
use crate::neutral::{Carried, Conversation, Part, ToolCall};

const ID_PREFIX: &str = "call_tg";
const ID_BYTES: usize = ID_PREFIX.len() + 24;

/// The ids in `text` under which reasoning may be stored.
pub fn carried_ids(text: &[u8]) -> BTreeSet<String> {
    let candidates = memchr::memmem::find_iter(text, ID_PREFIX).filter_map(|at| text.get(at..at + ID_BYTES));
    let ids = candidates.filter(|id| id[ID_PREFIX.len()..].iter().all(u8::is_ascii_hexdigit));
    ids.map(|id| String::from_utf8_lossy(id).into_owned()).collect()
}

/// Gives `call` a new id made from `random`. Returns that id and the value to store under it.
pub(super) fn take_from(call: &mut ToolCall, reasoning: &Json, random: u128) -> (String, String) {
    let value = object! {"id": call.id, "signature": call.signature.take(), "reasoning": reasoning};
    call.id = format!("{ID_PREFIX}{:024x}", random & (u128::MAX >> 32));
    (call.id.clone(), value.as_str().to_owned())
}

/// Gives each tool call in `carried` its reasoning and its original id.
pub(super) fn restore(conversation: &mut Conversation, carried: &Carried) {
    if carried.is_empty() {
        return;
    }
    // Some clients add a prefix to an id.
    let find = |id: &str| {
        let value = carried_ids(id.as_bytes()).first().and_then(|id| carried.get(id))?;
        Fields::parse(value.as_bytes()).ok()
    };
    for turn in &mut conversation.turns {
        // Reasoning goes before any text that introduces its tool call.
        let mut after_last_call = 0;
        for mut part in std::mem::take(&mut turn.parts) {
            let id = match &mut part {
                Part::Call(call) => Some(&mut call.id),
                Part::Result(result) => Some(&mut result.call_id),
                _ => None,
            };
            let stored = id.and_then(|id| {
                let stored = find(id)?;
                if stored.has("id") {
                    *id = stored.str_or_empty("id");
                }
                Some(stored)
            });
            if let Part::Call(call) = &mut part {
                if let Some(mut stored) = stored {
                    call.signature = stored.take_string("signature").unwrap_or_default();
                    let reasoning = stored.get("reasoning").map(|node| Part::Reasoning(Json::verbatim(node)));
                    turn.parts.splice(after_last_call..after_last_call, reasoning);
                }
                after_last_call = turn.parts.len() + 1;
            }
            turn.parts.push(part);
        }
    }
}
