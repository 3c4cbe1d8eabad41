//! Makes ids for translated answers, and tool call ids and tool names that a target accepts in every turn.

use std::hash::{BuildHasher, RandomState};

use super::stable_hash;
use crate::rules::{Rule, TargetRules};

/// OpenAI's limit. It applies to every target, in case a later turn goes to OpenAI.
const MAX_ID_BYTES: usize = 40;
const SHORT_ID_BYTES: usize = 9;

/// Follows the API's own prefix in the id of a translated answer.
const TRANSLATED_MARK: &str = "tg";

/// The id is the key to the answer's history, so it cannot derive from the target's id, which some servers repeat.
pub(crate) fn new_answer_id(prefix: &str) -> String {
    let random = RandomState::new();
    format!("{prefix}_{TRANSLATED_MARK}{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}

pub(crate) fn is_translated_answer(id: &str) -> bool {
    id.split_once('_').is_some_and(|(_, rest)| rest.starts_with(TRANSLATED_MARK))
}

pub(crate) fn is_safe(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

pub(crate) fn hashed_name(readable: &str, unique: &str, max_bytes: usize) -> String {
    let suffix = stable_hash(unique);
    let safe = readable.chars().map(|c| if is_safe(c) { c } else { '_' });
    format!("{}_{suffix}", safe.take(max_bytes - suffix.len() - 1).collect::<String>())
}

/// Makes a tool call id valid. `earlier_uses` is how many earlier tool calls had this id. It keeps ids distinct,
/// because some servers give every tool call the same id and Gemini may give none.
pub(crate) fn sanitize_id(id: &str, earlier_uses: usize, rules: TargetRules) -> String {
    let is_short = rules.has(Rule::NeedsNineCharacterIds);
    let is_valid = match is_short {
        true => id.len() == SHORT_ID_BYTES && id.chars().all(|c| c.is_ascii_alphanumeric()),
        false => (1..=MAX_ID_BYTES).contains(&id.len()) && id.chars().all(is_safe),
    };
    let unique = format!("{earlier_uses}:{id}");
    match is_short {
        _ if is_valid && earlier_uses == 0 => id.to_owned(),
        // The last digits of the hash depend most on the end of the id, which is where ids differ.
        true => stable_hash(&unique).split_off(16 - SHORT_ID_BYTES),
        false => hashed_name(if id.is_empty() { "call" } else { id }, &unique, MAX_ID_BYTES),
    }
}
