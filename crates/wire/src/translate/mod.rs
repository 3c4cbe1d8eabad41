//! Translates a request to another dialect, and its reply back, through a neutral representation.

#[macro_use]
mod emit;

mod binding;
mod cacheable;
mod chat;
pub mod direct;
mod generate;
mod messages;
mod names;
pub mod neutral;
mod node;
mod response;
mod responses;
mod schema;
mod strip;
mod target;

use std::collections::HashMap;

use bytes::Bytes;

pub use binding::{Binding, binding_of};
pub use cacheable::{LastText, is_plain_answer, last_user_text};
pub use response::{ResponseTranslator, StreamTranslator};
pub use strip::without_reasoning;

use crate::Api;
use neutral::{Conversation, Json, Role};
use node::Node;

/// The Anthropic API version that translated requests target.
pub const ANTHROPIC_VERSION: &str = "2023-06-01";

#[derive(Clone, Copy, Debug)]
pub struct Translation<'a> {
    pub from: Api,
    pub to: Api,
    /// The target's model.
    pub model: &'a str,
    pub streamed: bool,
    pub drop_reasoning: bool,
    /// The output cap to use if the request has none and the target is Anthropic, which requires one.
    pub default_max_tokens: u64,
    /// The highest output cap that the target accepts.
    pub max_output: Option<u64>,
    /// Write `max_completion_tokens` rather than `max_tokens`.
    pub official_openai: bool,
}

/// Why a request or a reply cannot be translated. It never quotes prompt text.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TranslateError(pub String);

type Result<T> = std::result::Result<T, TranslateError>;

fn refuse<T>(reason: impl Into<String>) -> Result<T> {
    Err(TranslateError(reason.into()))
}

/// Rejects an unsupported feature. `name` is untrusted, so the error quotes it only if it is an identifier.
fn unsupported<T>(what: &str, name: &str) -> Result<T> {
    let is_identifier = (1..=48).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
    refuse(if is_identifier { format!("{what} `{name}` has no equivalent") } else { format!("unknown {what}") })
}

#[derive(Debug)]
pub struct Translated {
    pub body: Bytes,
    /// The fields that were left out or changed.
    pub dropped: Vec<String>,
    pub translator: ResponseTranslator,
}

/// Records the fields that a translation drops, and whether it may drop signed reasoning.
struct DroppedFields {
    may_drop_reasoning: bool,
    /// The API that a library request was written for. Its native fields are kept, for the provider to validate.
    native_api: Option<Api>,
    fields: Vec<String>,
}

impl DroppedFields {
    fn add(&mut self, field: &str) {
        if !self.fields.iter().any(|known| known == field) {
            self.fields.push(field.to_owned());
        }
    }

    fn drop_signed_reasoning(&mut self, field: &str) -> Result<()> {
        if !self.may_drop_reasoning {
            return refuse("the history holds signed reasoning");
        }
        self.add(field);
        Ok(())
    }
}

pub fn translate(plan: &Translation, body: &[u8]) -> Result<Translated> {
    if let Binding::Account(what) = binding_of(plan.from, body) {
        return refuse(format!("only the original provider can serve {what}"));
    }
    let dropped = &mut DroppedFields { may_drop_reasoning: plan.drop_reasoning, native_api: None, fields: Vec::new() };
    let request = Node::parse(body)?.fields()?;
    let wants_usage = request.at(&["stream_options", "include_usage"]).is_some_and(Node::is_true);
    let echo = if plan.from == Api::Responses {
        responses::reply::echo(&request)
    } else {
        object! {}
    };
    let mut conversation = match plan.from {
        Api::Chat => chat::read::request(request, dropped)?,
        Api::Responses => responses::read::request(request, dropped)?,
        Api::Messages => messages::read::request(request, dropped)?,
        Api::Generate => generate::read::request(request, dropped)?,
        _ => return refuse("only conversations can be translated"),
    };
    match conversation.turns.iter().rfind(|turn| turn.role != Role::System) {
        None => return refuse("the conversation is empty"),
        Some(turn) if turn.role == Role::Assistant => return refuse("the target cannot continue a prefilled answer"),
        Some(_) => {}
    }
    if plan.max_output.is_some_and(|limit| conversation.max_output.is_some_and(|cap| cap > limit)) {
        conversation.max_output = plan.max_output;
        dropped.add(match plan.from {
            Api::Responses => "max_output_tokens",
            Api::Generate => "maxOutputTokens",
            _ => "max_tokens",
        });
    }
    let (body, names) = write(conversation, plan, dropped)?;
    let translator = ResponseTranslator {
        caller: plan.from,
        target: plan.to,
        model: plan.model.to_owned(),
        names,
        wants_usage,
        echo,
    };
    Ok(Translated { body: body.into(), dropped: std::mem::take(&mut dropped.fields), translator })
}

/// Returns the target's request body, and a map from the target's tool names to the caller's.
fn write(
    mut conversation: Conversation,
    plan: &Translation,
    dropped: &mut DroppedFields,
) -> Result<(Json, HashMap<String, String>)> {
    names::pair_calls(&mut conversation)?;
    let names = names::sanitize_names(&mut conversation, plan.to)?;
    let body = match plan.to {
        Api::Chat => chat::write::request(&conversation, plan, dropped)?,
        Api::Messages => messages::write::request(&conversation, plan, dropped)?,
        Api::Generate => generate::write::request(&conversation, dropped)?,
        _ => return refuse("the target's API cannot be translated into"),
    };
    Ok((body, names))
}
