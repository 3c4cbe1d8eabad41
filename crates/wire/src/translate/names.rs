//! Pairs tool calls with their results, and gives them ids and names that the target accepts.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::apis::Protocol;
use crate::apis::common::ids::{hashed_name, is_safe, sanitize_id};
use crate::json::{Result, refuse};
use crate::neutral::{Conversation, Part, Role, ToolChoice};
use crate::rules::TargetRules;

const MAX_NAME_BYTES: usize = 64;
/// Pairing takes quadratic time if the results are out of order.
const MAX_PARALLEL_CALLS: usize = 1000;

struct PendingCall {
    id: String,
    sanitized: String,
    name: String,
}

/// Reorders each user turn to start with one result for each preceding tool call, in call order.
pub(super) fn pair_calls(conversation: &mut Conversation, rules: TargetRules) -> Result<()> {
    let (mut uses, mut used_ids) = (HashMap::<String, usize>::new(), HashSet::new());
    let mut pending = Vec::<PendingCall>::new();
    for turn in &mut conversation.turns {
        if pending.len() > MAX_PARALLEL_CALLS {
            return refuse(format!("a turn has over {MAX_PARALLEL_CALLS} tool calls"));
        }
        let mut remaining = VecDeque::from(std::mem::take(&mut turn.parts));
        for call in pending.drain(..) {
            let is_its_result = |part: &Part| match part {
                Part::Result(result) if result.call_id.is_empty() || call.id.is_empty() => result.name == call.name,
                Part::Result(result) => result.call_id == call.id,
                _ => false,
            };
            let found = remaining.iter().position(is_its_result).filter(|_| turn.role == Role::User);
            let Some(Part::Result(mut result)) = found.and_then(|index| remaining.remove(index)) else {
                return refuse("a tool call is not followed by its result");
            };
            (result.call_id, result.name) = (call.sanitized, call.name);
            turn.parts.push(Part::Result(result));
        }
        for mut part in remaining {
            match (&mut part, turn.role) {
                (Part::Text(_) | Part::Native(_) | Part::Reasoning(_), _) | (Part::Media(_), Role::User) => {}
                (Part::Call(call), Role::Assistant) => {
                    let earlier_uses = uses.entry(call.id.clone()).or_default();
                    let mut sanitized = sanitize_id(&call.id, *earlier_uses, rules);
                    *earlier_uses += 1;
                    while !used_ids.insert(sanitized.clone()) {
                        sanitized = sanitize_id(&sanitized, 1, rules);
                    }
                    let id = std::mem::replace(&mut call.id, sanitized.clone());
                    pending.push(PendingCall { id, sanitized, name: call.name.clone() });
                }
                (Part::Result(_), _) => return refuse("a tool result has no call"),
                _ => return refuse("media or a tool call is in a role that cannot hold it"),
            }
            turn.parts.push(part);
        }
    }
    Ok(())
}

fn sanitize_name(name: &str, target: &Protocol) -> String {
    let has_valid_start =
        !target.tool_name_starts_with_letter || name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    let allowed = |c| is_safe(c) || target.tool_name_punctuation.contains(&c);
    if !has_valid_start {
        hashed_name(&format!("_{name}"), name, MAX_NAME_BYTES)
    } else if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(allowed) {
        name.to_owned()
    } else {
        hashed_name(name, name, MAX_NAME_BYTES)
    }
}

/// Rewrites tool names so that the target accepts them. Returns a map from each new name to the original.
pub(super) fn sanitize_names(conversation: &mut Conversation, target: &Protocol) -> Result<HashMap<String, String>> {
    let used = conversation.turns.iter_mut().flat_map(|turn| &mut turn.parts).filter_map(|part| match part {
        Part::Call(call) => Some(&mut call.name),
        Part::Result(result) => Some(&mut result.name),
        _ => None,
    });
    let chosen = if let ToolChoice::Named(name) = &mut conversation.tool_choice { Some(name) } else { None };
    let mut originals = HashMap::new();
    for name in conversation.tools.iter_mut().map(|tool| &mut tool.name).chain(used).chain(chosen) {
        let sanitized = sanitize_name(name, target);
        if originals.entry(sanitized.clone()).or_insert_with(|| name.clone()) != name {
            return refuse("two tools would have the same name");
        }
        *name = sanitized;
    }
    Ok(originals)
}
