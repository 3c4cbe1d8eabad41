//! Works out from a target's error how to change a request so that the target accepts it.

use std::collections::HashSet;

use bytes::Bytes;
use http::HeaderMap;

use super::betas::rejected_betas;
use super::nested_fields::{rejected_path, without_path};
use super::{Binding, binding_of, needs_translation};
use crate::Api;
use crate::apis::common::CHANGES_MEANING;
use crate::json::{Fields, Json, Node, Result, is_identifier};
use crate::rules::{Rule, TargetRules};

/// An error may go on to quote the whole request, and so name every field in it.
const MAX_ERROR_BYTES: usize = 2000;
/// How vendors say that a history's reasoning, or an item that it refers to, is not theirs.
const REASONING_PHRASES: &[&str] =
    &["signature", "encrypted", "thinking` block", "thinking block", "redacted_thinking", "'rs_", "'msg_"];
/// Fields that hold further options.
const OPTION_GROUPS: [&str; 4] = ["generationConfig", "generation_config", "output_config", "text"];
/// Fields that are never left out, besides those in `CHANGES_MEANING`. Names are compared without case or `_`.
const ESSENTIAL: &[&str] = &[
    "agent",
    "background",
    "cachedContent",
    "candidateCount",
    "container",
    "contents",
    "continuation_token",
    "conversation",
    "environment",
    "format",
    "inference_geo",
    "input",
    "instructions",
    "logit_bias",
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "mcp_servers",
    "messages",
    "modalities",
    "model",
    "n",
    "output_format",
    "parallel_tool_calls",
    "previous_interaction_id",
    "previous_response_id",
    "prompt",
    "prompt_cache_options",
    "response_format",
    "responseJsonSchema",
    "responseMimeType",
    "responseModalities",
    "responseSchema",
    "stop",
    "stop_sequences",
    "stream",
    "system",
    "systemInstruction",
    "thread",
    "tool_choice",
    "toolConfig",
    "tools",
    "top_logprobs",
    "web_search_options",
];

/// A request that a target rejected with a 400, 404 or 422.
pub struct Rejection<'a> {
    pub api: Api,
    pub request: &'a [u8],
    pub headers: &'a HeaderMap,
    /// The body of the error.
    pub error: &'a [u8],
    pub is_not_found: bool,
    pub rules: TargetRules,
    pub was_translated: bool,
    /// The caller wrote the request for this target, so an error about its options is the caller's to see.
    pub is_as_intended: bool,
}

/// Changes that a target has shown that it needs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Repairs {
    /// Send none of the history's reasoning.
    pub drops_reasoning: bool,
    /// Options to leave out.
    pub omitted: Vec<String>,
    /// Fields to leave out further down, by their paths.
    pub omitted_paths: Vec<Vec<String>>,
    /// Anthropic's beta flags to leave out.
    pub omitted_betas: Vec<String>,
    /// Call the model by the cloud's full id for it.
    pub uses_full_id: bool,
    pub rules: Vec<Rule>,
    /// Translate the request to this API, which may be its own. That leaves out all unknown fields.
    pub translates_to: Option<Api>,
}

fn normalized(name: &str) -> String {
    name.replace('_', "").to_ascii_lowercase()
}

/// The names of the request's options, including those inside `OPTION_GROUPS`.
fn option_names(request: &Fields) -> Vec<String> {
    let names = request.0.iter().flat_map(|(name, value)| match value.fields() {
        Ok(group) if OPTION_GROUPS.contains(&&**name) => group.0.into_iter().map(|(name, _)| name).collect(),
        _ => vec![name.clone()],
    });
    let essential: HashSet<_> = ESSENTIAL.iter().chain(CHANGES_MEANING).map(|name| normalized(name)).collect();
    names.filter(|name| is_identifier(name) && !essential.contains(&normalized(name))).map(String::from).collect()
}

/// A provider's error body, in lower case.
struct ErrorText {
    text: String,
    /// In the form that `normalized` gives.
    words: HashSet<String>,
}

impl ErrorText {
    fn new(body: &[u8]) -> ErrorText {
        let text = String::from_utf8_lossy(&body[..body.len().min(MAX_ERROR_BYTES)]).to_ascii_lowercase();
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').map(normalized).collect();
        ErrorText { text, words }
    }

    fn has_any(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.text.contains(phrase))
    }

    fn names(&self, field: &str) -> bool {
        // Gemini's errors call `thinkingConfig` a thinking level or a thinking budget.
        self.words.contains(&normalized(field)) || (field.starts_with("thinking") && self.has_any(&["thinking"]))
    }

    /// The rule that the error shows the target to have, if only a translation can follow that rule.
    fn rule(&self, request: &Fields) -> Option<Rule> {
        let is_missing = |field| self.names(field) && self.has_any(&["missing", "passed back", "required"]);
        let is_rejected = |field| self.names(field) && request.has(field);
        let rules = [
            (is_missing("reasoning_content"), Rule::NeedsReasoningContent),
            (is_missing("thought_signature"), Rule::NeedsThoughtSignatures),
            (is_rejected("tool_choice"), Rule::RejectsForcedToolChoice),
            (is_rejected("stop"), Rule::RejectsStopSequences),
            (is_rejected("response_format"), Rule::RejectsJsonSchema),
        ];
        rules.into_iter().find(|(is_shown, _)| *is_shown).map(|(_, rule)| rule)
    }
}

impl Repairs {
    /// These repairs and one more, or `None` if the error suggests no other.
    pub fn after(&self, rejection: &Rejection) -> Option<Repairs> {
        let Rejection { api, request: body, rules, is_not_found, was_translated, is_as_intended, .. } = *rejection;
        let (error, request) = (ErrorText::new(rejection.error), Fields::parse(body).ok()?);
        let is_compatible_responses = api == Api::Responses && !rules.has(Rule::IsOpenAi);
        let blames_reasoning = error.has_any(REASONING_PHRASES);
        let named_options: Vec<_> = option_names(&request).into_iter().filter(|name| error.names(name)).collect();

        let mut next = self.clone();
        let may_edit = !is_as_intended && !was_translated;
        let is_optional = |path: &Vec<String>| path.last().is_some_and(|name| !ESSENTIAL.contains(&&**name));
        let path = rejected_path(&error.text).filter(|path| is_optional(path) && !self.omitted_paths.contains(path));
        let betas = if error.has_any(&["beta"]) { rejected_betas(rejection.headers, &error.text) } else { Vec::new() };
        if may_edit && let Some(path) = path {
            next.omitted_paths.push(path);
        } else if may_edit && !betas.is_empty() {
            next.omitted_betas.extend(betas);
        } else if blames_reasoning && !self.drops_reasoning && binding_of(api, body) == Binding::Reasoning {
            next.drops_reasoning = true;
        } else if blames_reasoning && request.has("thinking") {
            // Claude can refuse to go on thinking in a turn that another model began.
            next.omitted.push("thinking".into());
        } else if is_as_intended || is_not_found {
            // The only thing left to try is chat, at a server that has no Responses API or only a part of it.
            let may_lack_responses = is_compatible_responses || (api == Api::Responses && was_translated);
            if may_lack_responses && (is_not_found || needs_translation(api, body, rules).is_some()) {
                next.translates_to = Some(Api::Chat);
            }
        } else if api == Api::Chat && error.has_any(&["/responses"]) && self.translates_to != Some(Api::Chat) {
            next.translates_to = Some(Api::Responses);
        } else if request.has("max_tokens") && error.names("max_completion_tokens") {
            next.rules.push(Rule::RejectsMaxTokens);
        } else if let Some(rule) = error.rule(&request).filter(|rule| !rules.has(*rule)) {
            next.rules.push(rule);
            next.translates_to = Some(api);
        } else if !named_options.is_empty() {
            next.omitted.extend(named_options);
        } else if was_translated {
            // Some servers send `reasoning_content`, and reject it when it comes back.
            next.drops_reasoning |= error.names("reasoning_content");
        } else if api.can_be_target() {
            next.translates_to = Some(if is_compatible_responses { Api::Chat } else { api });
        }
        (next != *self).then_some(next)
    }

    /// Removes the omitted options from a request, and adds the names of those that it had to `dropped`.
    pub fn omit_options(&self, body: &[u8], dropped: &mut Vec<String>) -> Result<Bytes> {
        fn copy(fields: Fields, omitted: &HashSet<&str>, is_request: bool, dropped: &mut Vec<String>) -> Result<Json> {
            let mut object = object! {};
            for (name, value) in fields.0 {
                if omitted.contains(&*name) {
                    dropped.push(name.into());
                } else if is_request && value.is_object() && OPTION_GROUPS.contains(&&*name) {
                    object = object.with(&name, copy(value.fields()?, omitted, false, dropped)?);
                } else {
                    object = object.with(&name, Json::verbatim(value));
                }
            }
            Ok(object)
        }
        let mut request =
            copy(Fields::parse(body)?, &self.omitted.iter().map(String::as_str).collect(), true, dropped)?;
        for path in &self.omitted_paths {
            let before = Node::parse(request.as_str().as_bytes())?;
            let edited = without_path(before, path)?;
            // Both sides are written again, so that white space makes no difference.
            if Json::of(Node::parse(edited.as_str().as_bytes())?) != Json::of(before) {
                dropped.extend(path.last().cloned());
            }
            request = edited;
        }
        Ok(request.into())
    }
}
