//! Inspects a stream event by event, tracking whether it has produced output, whether it has ended, and its usage.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;
use tidegate_policy::{Usage, UsageReport};

use super::unstreamed::{ABORTED_REASONS, PromptFeedback, is_one_of};
use super::usage::{UsageContext, UsageSeen, count_searches, parse, read_usage};
use super::{Event, WorkState, as_strict_json, is_non_empty};
use crate::apis::StreamFormat;
use crate::{Api, Dialect};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// A comment or a ping.
    Idle,
    /// An event that carries no output. Buffering it, instead of forwarding it, keeps a retry possible.
    Opening,
    Content,
    /// A chunk with usage and no choices, which OpenAI sends last if the request set `include_usage`.
    UsageOnly,
    /// The stream's final event.
    End,
    /// `sdk_raises` means that the caller's SDK raises an exception on this event, so it need not be rewritten.
    Error {
        sdk_raises: bool,
    },
    /// A truncated event, invalid JSON, or a premature end marker.
    Garbled,
}

/// Estimates the bytes of model output in a JSON value. Returns at least 1.
fn output_bytes(piece: &RawValue) -> usize {
    const QUOTE_BYTES: usize = 2;
    const KEYS_AND_BRACKETS_BYTES: usize = 32;
    // A larger piece is an image or audio, whose size says little about its tokens.
    const MAX_TEXT_BYTES: usize = 16 << 10;
    let syntax_bytes = if piece.get().starts_with('"') { QUOTE_BYTES } else { KEYS_AND_BRACKETS_BYTES };
    piece.get().len().saturating_sub(syntax_bytes).clamp(1, MAX_TEXT_BYTES)
}

/// The estimated bytes of output in a chat chunk's `delta`, not counting its `role`.
struct DeltaBytes(usize);

impl<'de> Deserialize<'de> for DeltaBytes {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<DeltaBytes, D::Error> {
        struct DeltaVisitor;
        impl<'de> Visitor<'de> for DeltaVisitor {
            type Value = DeltaBytes;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<DeltaBytes, A::Error> {
                let mut bytes = 0;
                while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
                    if key.get() != "\"role\"" && is_non_empty(value) {
                        bytes += output_bytes(value);
                    }
                }
                Ok(DeltaBytes(bytes))
            }
        }
        deserializer.deserialize_map(DeltaVisitor)
    }
}

#[derive(Deserialize)]
struct Choice<'a> {
    index: Option<u32>,
    delta: Option<DeltaBytes>,
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
    #[serde(alias = "finishReason")]
    finish_reason: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    #[serde(rename = "groundingMetadata")]
    grounding: Option<&'a RawValue>,
}

/// The object in `Chunk::message`, where some APIs put the usage or the error.
#[derive(Default, Deserialize)]
struct Wrapper<'a> {
    #[serde(borrow)]
    usage: Option<&'a RawValue>,
    id: Option<&'a RawValue>,
    model: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
    service_tier: Option<&'a RawValue>,
    tool_usage: Option<&'a RawValue>,
    tools: Option<&'a RawValue>,
    output: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow, default, rename = "type")]
    kind: Cow<'a, str>,
    event_type: Option<&'a RawValue>,
    model: Option<&'a RawValue>,
    object: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    usage: Option<&'a RawValue>,
    #[serde(rename = "usageMetadata")]
    usage_metadata: Option<&'a RawValue>,
    #[serde(alias = "serviceTier")]
    service_tier: Option<&'a RawValue>,
    delta: Option<&'a RawValue>,
    choices: Option<Vec<Choice<'a>>>,
    candidates: Option<Vec<Choice<'a>>>,
    // `message` is an object when Anthropic opens a stream, and a string when the chunk itself is an error.
    #[serde(alias = "response", alias = "interaction", alias = "x_groq")]
    message: Option<&'a RawValue>,
    #[serde(rename = "promptFeedback")]
    feedback: Option<PromptFeedback<'a>>,
}

#[derive(Default)]
pub struct StreamInspector {
    format: StreamFormat,
    stores_answers: bool,
    /// The SDK recognises an error by the event's name, rather than by its `error` field.
    sdk_raises_by_name: bool,
    report: Option<UsageReport>,
    /// The error event also reported usage.
    failed_with_usage: bool,
    id: Option<String>,
    searches: u64,
    /// Bit sets of the choices that have begun, and of those that have finished.
    started_choices: u128,
    finished_choices: u128,
    has_content: bool,
    output_bytes: usize,
    has_end_event: bool,
    /// Set this for a server that never sends a finish reason, so that `[DONE]` alone completes an answer.
    pub ends_without_reason: bool,
    /// The stream sent content and then `[DONE]`, with no finish reason.
    pub lacks_reason: bool,
}

impl StreamInspector {
    pub fn new(api: Api) -> StreamInspector {
        StreamInspector {
            format: api.protocol().stream_format,
            stores_answers: api.stores_answers(),
            sdk_raises_by_name: api.dialect() == Dialect::Anthropic,
            ..StreamInspector::default()
        }
    }

    /// The usage. `None` until the stream is complete, because earlier counts would be too low.
    pub fn usage(&self) -> Option<Usage> {
        self.report.as_ref().filter(|_| self.is_complete()).map(|report| report.usage)
    }

    pub fn seen(&self) -> UsageSeen {
        UsageSeen {
            report: self.report.clone(),
            is_final: self.is_complete() || self.failed_with_usage,
            streamed_output_tokens: self.output_bytes as u64 / 4,
            id: self.id.clone(),
        }
    }

    /// Whether the answer would be complete if the stream ended here.
    pub fn is_complete(&self) -> bool {
        self.has_end_event || (self.started_choices != 0 && self.finished_choices == self.started_choices)
    }

    /// A proxy can append `[DONE]` to a broken stream, so require a finish reason, or content and usage.
    fn can_accept_done(&self) -> bool {
        self.is_complete() || (self.has_content && self.report.is_some())
    }

    pub fn inspect(&mut self, event: &Event) -> Signal {
        let expects_done = matches!(self.format, StreamFormat::ChoicesThenDone);
        let signal = match event.data.trim_ascii() {
            b"[DONE]" if expects_done && self.can_accept_done() => Signal::End,
            b"[DONE]" if expects_done => {
                self.lacks_reason = self.has_content;
                if self.has_content && self.ends_without_reason { Signal::End } else { Signal::Garbled }
            }
            b"" | b"[DONE]" if event.name != b"error" => Signal::Idle,
            _ if matches!(event.name, b"ping" | b"keepalive") => Signal::Idle,
            data => match serde_json::from_slice::<Chunk>(data) {
                Ok(chunk) => self.inspect_chunk(event.name, &chunk),
                Err(_) if let Some(strict) = as_strict_json(data) => {
                    return self.inspect(&Event { name: event.name, data: strict.into() });
                }
                Err(_) if event.name == b"error" => Signal::Error { sdk_raises: false },
                // Pass on valid JSON of an unknown shape, and plain text in a named event, for the caller to handle.
                Err(error) if error.is_data() || !(event.name.is_empty() || error.is_eof()) => Signal::Content,
                Err(_) => Signal::Garbled,
            },
        };
        self.has_content |= signal == Signal::Content;
        self.has_end_event |= signal == Signal::End;
        signal
    }

    fn inspect_chunk(&mut self, name: &[u8], chunk: &Chunk) -> Signal {
        let wrapper =
            chunk.message.and_then(|json| serde_json::from_str::<Wrapper>(json.get()).ok()).unwrap_or_default();
        let choices = if matches!(self.format, StreamFormat::Candidates) { &chunk.candidates } else { &chunk.choices };
        let choices = choices.as_deref().unwrap_or_default();
        let has_usage = self.record_usage(chunk, &wrapper, choices);
        self.output_bytes += chunk.delta.map_or(0, output_bytes);
        let kind = if chunk.kind.is_empty() { name } else { chunk.kind.as_bytes() };
        let kind = parse::<&str>(chunk.event_type).map_or(kind, str::as_bytes);
        let failed_choice = |choice: &Choice| {
            choice.error.is_some_and(is_non_empty) || is_one_of(choice.finish_reason, ABORTED_REASONS)
        };
        let has_error_field = chunk.error.is_some_and(is_non_empty);
        if has_error_field
            || name == b"error"
            || chunk.object.is_some_and(|object| object.get() == "\"error\"")
            || matches!(kind, b"error" | b"response.failed")
            || wrapper.error.is_some_and(is_non_empty)
            || choices.iter().any(failed_choice)
        {
            let sdk_raises = if self.sdk_raises_by_name { name == b"error" } else { has_error_field };
            self.failed_with_usage = has_usage;
            return Signal::Error { sdk_raises };
        }
        match &self.format {
            _ if matches!(kind, b"ping" | b"keepalive") => Signal::Idle,
            StreamFormat::Events(types) if types.end.contains(&kind) => Signal::End,
            StreamFormat::Events(types) if types.is_opening(kind) => Signal::Opening,
            StreamFormat::Events(types) if types.status.contains(&kind) => {
                // Once the work has ended or waits for the caller, the stream may end. Track it as a single choice.
                let state = chunk.status.or(wrapper.status).and_then(WorkState::from_status);
                let has_stopped = state.is_some_and(|state| state != WorkState::Running);
                (self.started_choices, self.finished_choices) = (1, has_stopped.into());
                if has_stopped { Signal::Content } else { Signal::Opening }
            }
            StreamFormat::Events(_) => Signal::Content,
            StreamFormat::StopThenMetadata => match kind {
                b"messageStart" | b"contentBlockStart" => Signal::Opening,
                b"messageStop" => {
                    // The stream may end here. Track it as a single choice.
                    (self.started_choices, self.finished_choices) = (1, 1);
                    Signal::Content
                }
                b"metadata" if self.is_complete() => Signal::End,
                b"metadata" => Signal::Opening,
                _ => Signal::Content,
            },
            _ if chunk.feedback.as_ref().is_some_and(|feedback| feedback.block_reason.is_some()) => Signal::End,
            StreamFormat::ChoicesThenDone if choices.is_empty() && chunk.usage.is_some() => Signal::UsageOnly,
            _ => self.inspect_choices(choices),
        }
    }

    /// Records the chunk's usage, and returns whether it had any.
    fn record_usage(&mut self, chunk: &Chunk, wrapper: &Wrapper, choices: &[Choice]) -> bool {
        if self.id.is_none() && self.stores_answers {
            self.id = parse(wrapper.id);
        }
        self.searches = self.searches.max(choices.iter().map(|choice| count_searches(choice.grounding)).sum());
        let Some(json) = chunk.usage.or(chunk.usage_metadata).or(wrapper.usage) else { return false };
        let context = UsageContext {
            model: chunk.model.or(wrapper.model),
            tier: chunk.service_tier.or(wrapper.service_tier),
            tool_usage: wrapper.tool_usage,
            tools: wrapper.tools,
            output: wrapper.output,
            searches: self.searches,
        };
        self.report = read_usage(json, context, self.report.take());
        true
    }

    fn inspect_choices(&mut self, choices: &[Choice]) -> Signal {
        let mut signal = Signal::Opening;
        for choice in choices {
            let bit = 1 << (choice.index.unwrap_or(0) % 128);
            self.started_choices |= bit;
            if choice.finish_reason.is_some_and(is_non_empty) {
                self.finished_choices |= bit;
            }
            self.output_bytes += choice.delta.as_ref().map_or(0, |delta| delta.0)
                + choice.text.or(choice.content).map_or(0, output_bytes);
            let fields = [choice.text, choice.content, choice.finish_reason];
            if matches!(choice.delta, Some(DeltaBytes(1..))) || fields.into_iter().flatten().any(is_non_empty) {
                signal = Signal::Content;
            }
        }
        signal
    }
}
