//! Translates a request to another dialect, and its reply back, through a neutral representation.

mod cacheable;
mod carried;
pub mod direct;
mod names;
mod prepare;
mod reasoning;
mod reply;

use std::collections::HashMap;

use bytes::Bytes;

pub use cacheable::{LastText, is_plain_answer, last_user_text};
pub use carried::carried_ids;
pub use reply::{ResponseTranslator, StreamTranslator};

use crate::adapt::{Binding, binding_of};
use crate::apis::{DroppedFields, ReplyOptions, Translation};
use crate::json::{Fields, Json, Node, Result, refuse};
use crate::neutral::{Carried, Conversation};

#[derive(Debug)]
pub struct Translated {
    pub body: Bytes,
    /// The fields that were left out or changed.
    pub dropped: Vec<String>,
    pub translator: ResponseTranslator,
    /// The call only fills a prompt cache. It should not be sent, and its reply is `ResponseTranslator::empty_reply`.
    pub is_prewarm: bool,
    /// The call offered only tools that its own provider runs, so it has none at the target.
    pub lost_all_tools: bool,
}

/// `carried` holds the target's reasoning for the request's `carried_ids`. `random` makes such ids for the reply.
pub fn translate(plan: &Translation, body: &[u8], carried: &Carried, random: u128) -> Result<Translated> {
    let source = plan.from.protocol();
    if let Binding::Account(resource) = binding_of(plan.from, body) {
        return refuse(format!("only the original provider can serve {resource}"));
    }
    let dropped =
        &mut DroppedFields { strict: plan.strict, may_drop_reasoning: plan.drop_reasoning, ..DroppedFields::default() };
    let request = Fields::parse(body)?;
    let wants_usage = request.at(&["stream_options", "include_usage"]).is_some_and(Node::is_true);
    let echo = (source.echo)(&request);
    let Some(read_request) = source.read_request else { return refuse("only conversations can be translated") };
    let mut conversation = read_request(request, dropped)?;
    carried::restore(&mut conversation, carried);
    let edits = prepare::prepare(&mut conversation, plan, dropped)?;
    if plan.max_output.is_some_and(|limit| conversation.max_output.is_some_and(|cap| cap > limit)) {
        conversation.max_output = plan.max_output;
        dropped.add(source.output_cap_field);
    }
    let options = ReplyOptions {
        wants_usage,
        is_compaction: conversation.is_compaction,
        echo,
        caller_tools: std::mem::take(&mut conversation.caller_tools),
    };
    let is_prewarm = conversation.is_prewarm;
    let lost_all_tools = dropped.has_provider_tool && conversation.tools.is_empty();
    let (body, names) = write(conversation, plan, dropped)?;
    let (caller, model) = (plan.from, plan.model.to_owned());
    let translator = ResponseTranslator { caller, target: plan.to, model, names, options, edits, random: Some(random) };
    Ok(Translated {
        body: body.into(),
        dropped: std::mem::take(&mut dropped.fields),
        translator,
        is_prewarm,
        lost_all_tools,
    })
}

/// Returns the target's request body, and a map from the target's tool names to the caller's.
fn write(
    mut conversation: Conversation,
    plan: &Translation,
    dropped: &mut DroppedFields,
) -> Result<(Json, HashMap<String, String>)> {
    names::pair_calls(&mut conversation, plan.rules)?;
    let target = plan.to.protocol();
    (target.check_stop_sequences)(&conversation.stop_sequences, plan)?;
    (target.check_format)(&conversation.format, plan)?;
    let names = names::sanitize_names(&mut conversation, target)?;
    let Some(write_request) = target.write_request else { return refuse("the target's API cannot be translated into") };
    Ok((write_request(&conversation, plan, dropped)?, names))
}
