//! Encodes requests from the Rust and Python libraries, which use the chat format and target one known provider.
//!
//! Unlike a call translated for a fallback, such a request may hold the provider's native fields, blocks and
//! signatures. They are passed on unchanged, for the provider to validate.

mod check;
mod parse;

use std::borrow::Cow;
use std::collections::HashMap;

pub use check::ValidationError;
pub use parse::{ParseResult, Reply, ReplyParser};

pub use super::Translated as EncodedRequest;
use super::prepare::ReplyEdits;
use super::{ResponseTranslator, write};
use crate::Api;
use crate::apis::{DroppedFields, ReplyOptions, Translation, chat};
use crate::json::{Fields, Json, Node, TranslateError};
use crate::rules::Rule;

/// The options that mean the same to every provider.
const PORTABLE_OPTIONS: [&str; 9] = [
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_p",
    "stop",
];

/// Writes the request for `plan.to`. `messages` is a JSON list, and each option is a name and its JSON value.
pub fn request(
    plan: &Translation,
    messages: &str,
    options: &[(String, String)],
) -> Result<EncodedRequest, ValidationError> {
    fn parse<'a>(name: &'a str, json: &'a str) -> Result<(Cow<'a, str>, Node<'a>), ValidationError> {
        Ok((name.into(), Node::parse(json.as_bytes()).map_err(|_| ValidationError::new(name, "must be JSON"))?))
    }
    let mut options = Fields(options.iter().map(|(name, json)| parse(name, json)).collect::<Result<_, _>>()?);
    options.0.retain(|(_, value)| value.raw() != "null");
    let (name, messages) = parse("messages", messages)?;
    check::messages(messages, plan.to)?;
    check::options(&options)?;
    let dropped = &mut DroppedFields {
        strict: true,
        may_drop_reasoning: true,
        native_api: Some(plan.to),
        ..DroppedFields::default()
    };
    let (body, names) = match plan.to {
        Api::Chat => (native_chat_body(plan, messages, options), HashMap::new()),
        _ => {
            let (mut portable, native): (Vec<_>, _) =
                options.0.into_iter().partition(|(name, _)| PORTABLE_OPTIONS.contains(&&**name));
            portable.push((name, messages));
            let written = chat::read_request::read(Fields(portable), dropped)
                .and_then(|conversation| write(conversation, plan, dropped));
            let (body, names) = written.map_err(|TranslateError(reason)| ValidationError::new("request", reason))?;
            (merged(body, native), names)
        }
    };
    let options =
        ReplyOptions { wants_usage: true, is_compaction: false, echo: object! {}, caller_tools: HashMap::new() };
    let (model, edits) = (plan.model.to_owned(), ReplyEdits::default());
    let translator =
        ResponseTranslator { caller: Api::Chat, target: plan.to, model, names, options, edits, random: None };
    Ok(EncodedRequest {
        body: body.into(),
        dropped: std::mem::take(&mut dropped.fields),
        translator,
        is_prewarm: false,
        lost_all_tools: false,
    })
}

fn native_chat_body(plan: &Translation, messages: Node, options: Fields) -> Json {
    let body =
        object! {"model": plan.model, "messages": Json::verbatim(messages), "stream": plan.streamed.then_some(true)};
    options.0.iter().fold(body, |body, (name, value)| {
        // OpenAI's reasoning models reject `max_tokens`.
        let must_rename =
            plan.rules.has(Rule::RejectsMaxTokens) && name == "max_tokens" && !options.has("max_completion_tokens");
        body.with(if must_rename { "max_completion_tokens" } else { name }, Json::verbatim(*value))
    })
}

/// Merges `extra` over `object`. Nested objects in both, such as `generationConfig`, are merged recursively.
fn merged(object: Json, extra: Vec<(Cow<str>, Node)>) -> Json {
    if extra.is_empty() {
        return object;
    }
    let mut base = object.node().fields().unwrap_or_default();
    let mut added = object! {};
    for (name, value) in extra {
        let value = match (base.take(&name).filter(|base| base.is_object()), value.fields()) {
            (Some(base), Ok(fields)) => merged(Json::verbatim(base), fields.0),
            _ => Json::verbatim(value),
        };
        added = added.with(&name, value);
    }
    base.0.iter().fold(object! {}, |object, (name, value)| object.with(name, Json::verbatim(*value))).and(&added)
}
