//! Translates a request to another dialect, and its reply back, through a neutral representation.

mod cacheable;
pub mod direct;
mod history;
mod names;
mod reply;

use std::collections::HashMap;

use bytes::Bytes;

pub use cacheable::{LastText, is_plain_answer, last_user_text};
pub use history::{Binding, binding_of, without_reasoning};
pub use reply::{ResponseTranslator, StreamTranslator};

use crate::apis::{DroppedFields, ReplyOptions, Translation};
use crate::json::{Json, Node, Result, refuse};
use crate::neutral::{Conversation, Role};

#[derive(Debug)]
pub struct Translated {
    pub body: Bytes,
    /// The fields that were left out or changed.
    pub dropped: Vec<String>,
    pub translator: ResponseTranslator,
}

pub fn translate(plan: &Translation, body: &[u8]) -> Result<Translated> {
    if let Binding::Account(resource) = binding_of(plan.from, body) {
        return refuse(format!("only the original provider can serve {resource}"));
    }
    let dropped = &mut DroppedFields { may_drop_reasoning: plan.drop_reasoning, native_api: None, fields: Vec::new() };
    let request = Node::parse(body)?.fields()?;
    let wants_usage = request.at(&["stream_options", "include_usage"]).is_some_and(Node::is_true);
    let source = plan.from.protocol();
    let options = ReplyOptions { wants_usage, echo: (source.echo)(&request) };
    let Some(read_request) = source.read_request else { return refuse("only conversations can be translated") };
    let mut conversation = read_request(request, dropped)?;
    match conversation.turns.iter().rfind(|turn| turn.role != Role::System) {
        None => return refuse("the conversation is empty"),
        Some(turn) if turn.role == Role::Assistant => return refuse("the target cannot continue a prefilled answer"),
        Some(_) => {}
    }
    if plan.max_output.is_some_and(|limit| conversation.max_output.is_some_and(|cap| cap > limit)) {
        conversation.max_output = plan.max_output;
        dropped.add(source.output_cap_field);
    }
    let (body, names) = write(conversation, plan, dropped)?;
    let translator =
        ResponseTranslator { caller: plan.from, target: plan.to, model: plan.model.to_owned(), names, options };
    Ok(Translated { body: body.into(), dropped: std::mem::take(&mut dropped.fields), translator })
}

/// Returns the target's request body, and a map from the target's tool names to the caller's.
fn write(
    mut conversation: Conversation,
    plan: &Translation,
    dropped: &mut DroppedFields,
) -> Result<(Json, HashMap<String, String>)> {
    names::pair_calls(&mut conversation)?;
    let target = plan.to.protocol();
    let names = names::sanitize_names(&mut conversation, target)?;
    let Some(write_request) = target.write_request else { return refuse("the target's API cannot be translated into") };
    Ok((write_request(&conversation, plan, dropped)?, names))
}
