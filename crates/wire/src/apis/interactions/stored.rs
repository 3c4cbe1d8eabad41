//! Lets a call continue a translated interaction by its `previous_interaction_id`.
//!
//! No provider stores such an interaction. So the gateway keeps its history, and puts that in place of the id.

use std::hash::{BuildHasher, RandomState};

use bytes::Bytes;

use super::{is_content, items};
use crate::apis::common::history::to_object;
use crate::json::{Fields, Json, Node, Result};
use crate::neutral::Carried;
use crate::{Api, Scan, stored_messages};

const ID_PREFIX: &str = "int_tg";

/// The id is the key to the history, so it cannot derive from the target's id, which some servers repeat.
pub(super) fn new_id() -> String {
    let random = RandomState::new();
    format!("{ID_PREFIX}{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}

/// The request's input as a list of steps, in whichever form it was given.
fn input_steps(request: &Fields) -> Result<Vec<Json>> {
    let input = items(request.get("input"))?;
    let is_step = |item: &Node| item.fields().is_ok_and(|item| !is_content(&item));
    let as_json = |item: &Node| match item.is_text() {
        true => object! {"type": "text", "text": item},
        false => Json::of(item),
    };
    let steps = input.chunk_by(|one, next| !is_step(one) && !is_step(next)).map(|group| match group {
        [step] if is_step(step) => Json::of(step),
        content => object! {"type": "user_input", "content": content.iter().map(as_json).collect::<Vec<_>>()},
    });
    Ok(steps.collect())
}

impl Scan {
    /// The id of the translated interaction that this call continues.
    pub fn translated_interaction(&self) -> Option<&str> {
        self.previous_response.as_deref().filter(|id| id.starts_with(ID_PREFIX))
    }
}

impl Api {
    /// Whether a later call may continue a translated reply to `request` by its id.
    pub fn keeps_history(self, request: &[u8]) -> bool {
        self == Api::Interactions && stored_messages::are_stored(request)
    }

    /// The steps of a request and its reply, by the reply's id. `reply` may be the last event of a stream.
    pub fn history_after(request: &[u8], reply: &[u8]) -> Result<Carried> {
        let reply = Node::parse(reply)?.fields()?;
        let mut reply = reply.get("interaction").map_or(Ok(reply), Node::fields)?;
        let mut steps = input_steps(&Node::parse(request)?.fields()?)?;
        steps.extend(reply.take_list("steps")?.into_iter().map(Json::of));
        Ok(Carried::from([(reply.take_required("id")?, Json::of(steps).as_str().to_owned())]))
    }

    /// Copies a request, with a history from `history_after` in place of its `previous_interaction_id`.
    pub fn with_history(request: &[u8], history: &str) -> Result<Bytes> {
        let mut request = Node::parse(request)?.fields()?;
        let earlier = Node::parse(history.as_bytes())?.list()?.into_iter().map(Json::verbatim);
        let steps: Vec<_> = earlier.chain(input_steps(&request)?).collect();
        request.skip(&["previous_interaction_id", "input"]);
        Ok(to_object(&request).with("input", steps).into())
    }
}
