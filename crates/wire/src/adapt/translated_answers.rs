//! Lets a call continue a translated answer by its `previous_response_id` or `previous_interaction_id`.
//!
//! No provider stores such an answer. So the gateway keeps its history, and puts that in place of the id.

use bytes::Bytes;

use crate::apis::common::history::to_object;
use crate::apis::common::ids::is_translated_answer;
use crate::apis::interactions::input_steps;
use crate::json::{Fields, Json, Node, Result};
use crate::neutral::Carried;
use crate::{Api, Scan};

/// The id of the translated answer that a call continues.
pub fn continued_by(scan: &Scan) -> Option<&str> {
    scan.previous_response.as_deref().filter(|id| is_translated_answer(id))
}

fn input_items(api: Api, request: &Fields) -> Result<Vec<Json>> {
    match request.get("input") {
        _ if api == Api::Interactions => input_steps(request),
        Some(text) if text.is_text() => Ok(vec![object! {"role": "user", "content": text}]),
        items => Ok(items.map_or(Ok(Vec::new()), Node::list)?.into_iter().map(Json::verbatim).collect()),
    }
}

/// The items of a request and its reply, by the reply's id. `reply` may be the last event of a stream.
pub fn history_after(api: Api, request: &[u8], reply: &[u8]) -> Result<Carried> {
    let (in_event, output) = if api == Api::Interactions { ("interaction", "steps") } else { ("response", "output") };
    let reply = Fields::parse(reply)?;
    let mut reply = reply.get(in_event).map_or(Ok(reply), Node::fields)?;
    let mut items = input_items(api, &Fields::parse(request)?)?;
    items.extend(reply.take_list(output)?.into_iter().map(Json::of));
    Ok(Carried::from([(reply.take_required("id")?, Json::of(items).as_str().to_owned())]))
}

/// Copies a request, with a history from `history_after` in place of the id that it continues.
pub fn with_history(api: Api, request: &[u8], history: &str) -> Result<Bytes> {
    let mut request = Fields::parse(request)?;
    let earlier = Node::parse(history.as_bytes())?.list()?.into_iter().map(Json::verbatim);
    let items: Vec<_> = earlier.chain(input_items(api, &request)?).collect();
    request.skip(&["previous_interaction_id", "previous_response_id", "input"]);
    Ok(to_object(&request).with("input", items).into())
}
