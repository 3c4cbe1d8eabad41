//! Classifies a non-streamed reply as an answer, an error or empty.

use std::collections::BTreeMap;

use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tidegate_policy::Time;

use super::envelope::Envelope;
use super::usage::{UsageContext, UsageSeen, count_searches, parse, read_usage, value};
use super::{ProviderError, WorkState, as_strict_json, classify, is_non_empty};
use crate::Api;
use crate::apis::AnswerField;

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// `blocked` means that Gemini's content filter blocked the prompt. Its reply is passed on as the answer.
    Answer {
        seen: UsageSeen,
        blocked: bool,
    },
    Error(ProviderError),
    /// A 200 with neither an answer nor an error, or one whose finish reason says that the model failed.
    Empty,
}

#[derive(Deserialize)]
pub(super) struct PromptFeedback<'a> {
    #[serde(borrow, rename = "blockReason", alias = "block_reason")]
    pub block_reason: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    error: Option<&'a RawValue>,
    finish_reason: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Candidate<'a> {
    #[serde(borrow, rename = "finishReason")]
    finish_reason: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
    #[serde(rename = "groundingMetadata")]
    grounding: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    model: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    usage: Option<&'a RawValue>,
    #[serde(rename = "usageMetadata")]
    usage_metadata: Option<&'a RawValue>,
    #[serde(alias = "serviceTier")]
    service_tier: Option<&'a RawValue>,
    tool_usage: Option<&'a RawValue>,
    tools: Option<&'a RawValue>,
    answers: Option<&'a RawValue>,
    choices: Option<Vec<Choice<'a>>>,
    candidates: Option<Vec<Candidate<'a>>>,
    #[serde(alias = "stopReason")]
    stop_reason: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
    output: Option<&'a RawValue>,
    data: Option<&'a RawValue>,
    embedding: Option<&'a RawValue>,
    embeddings: Option<&'a RawValue>,
    #[serde(rename = "promptFeedback", alias = "prompt_feedback")]
    feedback: Option<PromptFeedback<'a>>,
}

/// Finish reasons that mean the server aborted, so any output is incomplete.
pub(super) const ABORTED_REASONS: &[&str] =
    &["error", "network_error", "insufficient_system_resource", "abort", "aborted"];
/// Gemini's finish reasons for failures that a retry may fix. Its content filters use other reasons.
const GEMINI_FAILURE_REASONS: &[&str] = &["malformed_function_call", "malformed_response", "other"];
/// Converse's stop reasons for an answer that was withheld. A retry would be withheld too.
const CONVERSE_FILTER_REASONS: &[&str] = &["guardrail_intervened", "content_filtered"];
/// Metadata fields of a reply or an error, which never count as output.
const METADATA: &[&str] = &[
    "id",
    "object",
    "type",
    "role",
    "model",
    "provider",
    "status",
    "code",
    "usage",
    "service_tier",
    "system_fingerprint",
    "prompt_filter_results",
    "stop_reason",
    "stopReason",
    "metrics",
    "request_id",
    "error",
    "base_resp",
    "detail",
    "usageMetadata",
    "promptFeedback",
    "modelVersion",
    "modelStatus",
    "responseId",
    "createTime",
];

pub(super) fn is_one_of(reason: Option<&RawValue>, reasons: &[&str]) -> bool {
    reason.is_some_and(|reason| reasons.iter().any(|known| reason.get().trim_matches('"').eq_ignore_ascii_case(known)))
}

fn is_error(error: &RawValue) -> bool {
    is_non_empty(error) && !Envelope::parse(error.get().as_bytes()).reports_success()
}

impl Candidate<'_> {
    fn failed_without_output(&self) -> bool {
        let has_output = |content: &RawValue| {
            let content = serde_json::from_str::<Value>(content.get()).unwrap_or_default();
            content["parts"].as_array().into_iter().flatten().any(|part| part["thought"] != true && part["text"] != "")
        };
        is_one_of(self.finish_reason, GEMINI_FAILURE_REASONS) && !self.content.is_some_and(has_output)
    }
}

impl Reply<'_> {
    fn has_error(&self) -> bool {
        let choices = self.choices.iter().flatten().map(|choice| choice.error);
        choices.chain([self.error]).flatten().any(is_error) || is_one_of(self.status, &["failed"])
    }

    fn usage_context(&self) -> UsageContext<'_> {
        let searches = self.candidates.iter().flatten().map(|candidate| count_searches(candidate.grounding)).sum();
        UsageContext {
            model: self.model,
            tier: self.service_tier,
            tool_usage: self.tool_usage,
            tools: self.tools,
            output: self.output,
            searches,
        }
    }

    fn is_blocked(&self) -> bool {
        self.feedback.as_ref().is_some_and(|feedback| feedback.block_reason.is_some())
    }

    /// Whether the reply holds an answer. `None` if it lacks the API's answer field.
    fn has_answer(&self, api: Api) -> Option<bool> {
        match api.protocol().answer_field {
            AnswerField::Candidates => {
                Some(self.candidates.as_ref()?.iter().any(|candidate| !candidate.failed_without_output()))
            }
            AnswerField::Choices => {
                Some(self.choices.as_ref()?.iter().any(|choice| !is_one_of(choice.finish_reason, ABORTED_REASONS)))
            }
            AnswerField::Answers => self.answers.map(is_non_empty),
            AnswerField::Output => self.output.or(self.status).map(|_| !is_one_of(self.status, ABORTED_REASONS)),
            AnswerField::Content if is_one_of(self.stop_reason, &["refusal"]) => Some(true),
            AnswerField::Content => self.content.map(|_| !is_one_of(self.stop_reason, ABORTED_REASONS)),
            AnswerField::Message if is_one_of(self.stop_reason, CONVERSE_FILTER_REASONS) => Some(true),
            AnswerField::Message => self.output.map(|output| {
                let is_malformed = is_one_of(self.stop_reason, &["malformed_model_output", "malformed_tool_use"]);
                is_non_empty(output) && !(is_malformed && value(Some(output))["message"]["content"][0].is_null())
            }),
            AnswerField::Embeddings => self.data.or(self.embedding).or(self.embeddings).map(is_non_empty),
        }
    }
}

/// Parses one reply, or the array of replies that Gemini streams without `alt=sse`. Empty if parsing fails.
fn parse_all<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Vec<T> {
    if body.trim_ascii_start().starts_with(b"[") {
        serde_json::from_slice(body).unwrap_or_default()
    } else {
        serde_json::from_slice(body).into_iter().collect()
    }
}

pub fn read_reply(api: Api, status: StatusCode, headers: &HeaderMap, body: &[u8], now: Time) -> Outcome {
    let provider_error = || Outcome::Error(classify(status, headers, body, now));
    if !status.is_success() {
        return provider_error();
    }
    let replies = parse_all::<Reply>(body);
    if let Some(strict) = replies.is_empty().then(|| as_strict_json(body)).flatten() {
        return read_reply(api, status, headers, &strict, now);
    }
    if replies.iter().any(Reply::has_error) {
        return provider_error();
    }
    let blocked = replies.iter().any(Reply::is_blocked);
    let has_answer = replies.iter().filter_map(|reply| reply.has_answer(api)).max();
    let final_usage =
        |report| UsageSeen { report, is_final: true, streamed_output_tokens: body.len() as u64 / 4, id: None };
    if blocked || has_answer == Some(true) {
        let mut report = None;
        for reply in &replies {
            if let Some(json) = reply.usage.or(reply.usage_metadata) {
                report = read_usage(json, reply.usage_context(), report);
            }
        }
        let mut seen = final_usage(report);
        if let Some(reply) = replies.first().filter(|_| api.stores_answers()) {
            seen.id = parse(reply.id);
            seen.is_final = reply.status.and_then(WorkState::from_status) != Some(WorkState::Running);
        }
        return Outcome::Answer { seen, blocked };
    }

    // Not the API's usual answer: an error in a vendor's own format, or an answer of a shape that we do not know.
    let objects = parse_all::<BTreeMap<String, &RawValue>>(body);
    let field = |name: &str| objects.iter().rev().find_map(|object| object.get(name).copied());
    let error = Envelope::parse(body);
    let has_message = !error.raw_message.is_empty() && !error.reports_success();
    // A string next to an error message is a trace id or similar, not output.
    let is_output = |value: &RawValue| {
        is_non_empty(value) && (value.get().starts_with(['{', '[']) || (!has_message && value.get().starts_with('"')))
    };
    let has_output =
        objects.iter().flatten().any(|(name, value)| !METADATA.contains(&name.as_str()) && is_output(value));
    if field("error").is_some_and(is_error) {
        provider_error()
    } else if has_answer.is_none() && has_output && error.status().is_none() {
        let usage = field("usage").or(field("usageMetadata"));
        let context = UsageContext { tier: field("service_tier"), ..UsageContext::default() };
        let report = usage.and_then(|json| read_usage(json, context, None));
        Outcome::Answer { seen: final_usage(report), blocked: false }
    } else if has_message && !objects.is_empty() {
        provider_error()
    } else {
        Outcome::Empty
    }
}
