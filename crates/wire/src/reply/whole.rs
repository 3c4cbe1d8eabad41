//! Judges a reply that was not streamed.

use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::value::RawValue;
use tidegate_policy::{Time, Usage};

use super::usage::read_usage;
use super::{Fault, classify, is_filled};
use crate::Api;

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// `blocked` says that the provider would not read the prompt. That is its answer, and is passed on.
    Answer {
        usage: Option<Usage>,
        blocked: bool,
    },
    Fault(Fault),
    /// A 200 with neither an answer nor an error.
    Empty,
}

#[derive(Deserialize)]
pub(super) struct PromptFeedback<'a> {
    #[serde(borrow, rename = "blockReason")]
    pub block_reason: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    error: Option<&'a RawValue>,
    usage: Option<&'a RawValue>,
    #[serde(rename = "usageMetadata")]
    usage_metadata: Option<&'a RawValue>,
    service_tier: Option<&'a RawValue>,
    choices: Option<Vec<Choice<'a>>>,
    candidates: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
    output: Option<&'a RawValue>,
    data: Option<&'a RawValue>,
    embedding: Option<&'a RawValue>,
    embeddings: Option<&'a RawValue>,
    #[serde(rename = "promptFeedback")]
    feedback: Option<PromptFeedback<'a>>,
}

impl Reply<'_> {
    fn failed(&self) -> bool {
        let choices = self.choices.iter().flatten().map(|choice| choice.error);
        choices.chain([self.error]).flatten().any(is_filled) || self.status.is_some_and(|s| s.get() == "\"failed\"")
    }

    fn blocked(&self) -> bool {
        self.feedback.as_ref().is_some_and(|feedback| feedback.block_reason.is_some())
    }

    fn answers(&self, api: Api) -> bool {
        match api {
            Api::Generate => self.candidates.is_some_and(is_filled),
            Api::Chat | Api::Completions => self.choices.as_ref().is_some_and(|all| !all.is_empty()),
            Api::Responses => self.output.or(self.status).is_some(),
            Api::Messages => self.content.is_some(),
            Api::Embeddings | Api::GeminiEmbeddings => {
                self.data.or(self.embedding).or(self.embeddings).is_some_and(is_filled)
            }
        }
    }
}

pub fn read_reply(api: Api, status: StatusCode, headers: &HeaderMap, body: &[u8], now: Time) -> Outcome {
    let fault = || Outcome::Fault(classify(status, headers, body, now));
    if !status.is_success() {
        return fault();
    }
    // Without `alt=sse`, Gemini streams an array of replies.
    let (one, many);
    let replies: &[Reply] = if body.trim_ascii_start().starts_with(b"[") {
        many = serde_json::from_slice::<Vec<Reply>>(body);
        many.as_deref().unwrap_or_default()
    } else {
        one = serde_json::from_slice::<Reply>(body).ok();
        one.as_slice()
    };
    let blocked = replies.iter().any(Reply::blocked);
    if replies.iter().any(Reply::failed) {
        fault()
    } else if blocked || replies.iter().any(|reply| reply.answers(api)) {
        let usage = replies
            .iter()
            .filter_map(|reply| Some((reply.usage.or(reply.usage_metadata)?, reply.service_tier)))
            .fold(None, |before, (json, tier)| read_usage(json, tier, before));
        Outcome::Answer { usage, blocked }
    } else {
        Outcome::Empty
    }
}

/// The id under which the Responses API has stored a reply, given the reply or the start of its stream.
pub fn response_id(bytes: &[u8]) -> Option<&[u8]> {
    let id = &bytes[memchr::memmem::find(bytes, b"\"resp_")? + 1..];
    Some(&id[..memchr::memchr(b'"', id)?])
}
