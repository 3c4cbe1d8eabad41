//! Edits a request for another target without changing its API.

mod betas;
mod history;
mod nested_fields;
mod repairs;
pub mod stored_messages;
pub mod translated_answers;

use std::collections::HashSet;

pub use betas::{BETA_HEADER, adapt_betas, betas};
use bytes::Bytes;

pub use history::{Binding, binding_of, signature_digests, without_reasoning};
pub use repairs::{Rejection, Repairs};

use crate::Api;
use crate::apis::common::history::filter_map_list;
use crate::apis::common::ids::sanitize_id;
use crate::json::{Fields, Json, Node, Result};
use crate::rules::{Rule, TargetRules};

const OUTPUT_CAPS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];

/// The API to translate a request to, if its target would reject it however it was edited. It may be `api` itself.
pub fn needs_translation(api: Api, body: &[u8], rules: TargetRules) -> Option<Api> {
    let request = Fields::parse(body).ok()?;
    let type_at = |field| request.at(&[field, "type"]).map_or("", Node::raw).trim_matches('"');
    let is_rejected = match api {
        Api::Chat if request.has("tools") && rules.has(Rule::ToolsNeedResponses) => return Some(Api::Responses),
        Api::Chat => {
            (request.has("tools") && rules.has(Rule::NeedsReasoningContent))
                || (type_at("response_format") == "json_schema" && rules.has(Rule::RejectsJsonSchema))
        }
        Api::Messages => matches!(type_at("tool_choice"), "any" | "tool") && rules.has(Rule::RejectsForcedToolChoice),
        // Other vendors know only function tools, and some ignore the rest without an error.
        Api::Responses if !rules.has(Rule::IsOpenAi) => {
            let has_other_tools = request.objects("tools").iter().any(|tool| tool.str_or_empty("type") != "function")
                || request.objects("input").iter().any(|item| item.str_or_empty("type") == "additional_tools");
            return has_other_tools.then_some(Api::Chat);
        }
        _ => false,
    };
    is_rejected.then_some(api)
}

/// Removes, renames and changes what the target would reject, and adds the names of what it removed or changed to
/// `dropped`. Returns `None` if the target takes the request as it is.
pub fn adapt(
    api: Api,
    body: &[u8],
    rules: TargetRules,
    max_output: Option<u64>,
    dropped: &mut Vec<String>,
) -> Result<Option<Bytes>> {
    let request = Fields::parse(body)?;
    let present: HashSet<_> =
        request.0.iter().filter(|(_, value)| !value.is_blank()).map(|(name, _)| &**name).collect();
    let (mut adapted, mut is_changed) = (object! {}, false);
    let mut report = |field: &str| {
        if !dropped.iter().any(|known| known == field) {
            dropped.push(field.to_owned());
        }
    };
    for (field, value) in &request.0 {
        let name = if api == Api::Chat { rules.name_of(field) } else { field };
        let exceeds = |limit: &u64| value.raw().parse::<u64>().is_ok_and(|cap| cap > *limit);
        let lowered_cap = max_output.filter(|limit| OUTPUT_CAPS.contains(&&**field) && exceeds(limit));
        let new_value = if rules.rejects(field) || (name != field && present.contains(name)) {
            report(field);
            None
        } else if let Some(cap) = lowered_cap {
            report(field);
            Some(Json::of(cap))
        } else if api == Api::Chat && field == "messages" && value.is_list() {
            Some(adapt_messages(*value, rules, &mut report)?)
        } else {
            Some(Json::verbatim(*value))
        };
        is_changed |= name != field || new_value.as_ref().is_none_or(|new| new.as_str() != value.raw());
        adapted = adapted.with(name, new_value);
    }
    Ok(is_changed.then(|| adapted.into()))
}

/// Copies an object, with its tool call id in `field` made valid for the target.
fn with_valid_id(fields: &Fields, field: &str, rules: TargetRules) -> Json {
    fields.0.iter().fold(object! {}, |object, (key, value)| match (key == field).then(|| value.text()) {
        Some(Ok(id)) if value.is_text() => object.with(key, sanitize_id(&id, 0, rules)),
        _ => object.with(key, Json::verbatim(*value)),
    })
}

fn adapt_messages(messages: Node, rules: TargetRules, report: &mut impl FnMut(&str)) -> Result<Json> {
    let mut adapted = Vec::new();
    for message in messages.list()? {
        let mut message = message.fields()?;
        if rules.rejects("reasoning_content") && message.take("reasoning_content").is_some() {
            report("reasoning_content");
        }
        let has_unknown_role = message.str_or_empty("role") == "developer" && !rules.has(Rule::IsOpenAi);
        adapted.extend(if has_unknown_role {
            message.skip(&["role"]);
            Some(object! {"role": "system"}.and(&with_valid_id(&message, "", rules)))
        } else if message.has("tool_calls") {
            filter_map_list(&message, "tool_calls", |_, call| Ok(Some(with_valid_id(&call, "id", rules))))?
        } else {
            Some(with_valid_id(&message, "tool_call_id", rules))
        });
    }
    Ok(Json::of(adapted))
}
