//! The table that describes an API to the rest of the crate.

use std::collections::HashMap;

use bytes::{Bytes, BytesMut};
use tidegate_policy::Class;

use super::common::history::{BindingResult, Markers, to_object};
use super::{Api, Dialect, DroppedFields, chat};
use crate::json::{Fields, Json, Node, Result};
use crate::neutral::{Answer, CallerTool, Conversation, Format, StreamEvent};
use crate::rules::TargetRules;

type ReadRequest = fn(Fields, &mut DroppedFields) -> Result<Conversation>;
type WriteRequest = fn(&Conversation, &Translation, &mut DroppedFields) -> Result<Json>;

/// Describes one API. For speed, the fields that `scan` and `StreamInspector` read are plain data, not functions.
pub(crate) struct Protocol {
    pub dialect: Dialect,
    /// The API returns embeddings.
    pub embeds: bool,
    pub stores_answers: bool,

    // Scanning a request.
    /// `prompt` holds the model's input, rather than the id of a stored prompt.
    pub prompt_is_text: bool,
    /// The request selects its tier with `speed`, rather than `service_tier`.
    pub speed_selects_tier: bool,
    /// The request may name an `agent` that the provider runs, and its `environment`.
    pub runs_agents: bool,
    /// The generation config gives the reasoning effort as `thinking_level`.
    pub has_thinking_level: bool,
    /// How deep a message's own keys are nested. Deeper keys belong to tool arguments or results.
    pub message_key_depth: usize,

    // Inspecting a reply.
    pub answer_field: AnswerField,
    pub stream_format: StreamFormat,
    /// Encodes a mid-stream error. `None` if the API uses the same form as the rest of its dialect.
    pub error_event: Option<fn(Class, &str) -> Bytes>,

    // Inspecting and editing a conversation. A binding is whatever ties it to the account or model that began it.
    pub binding_markers: &'static Markers,
    pub find_binding: fn(Fields) -> BindingResult,
    /// Copies the request without the signed reasoning in its first so many messages. `None` if no message is left.
    pub without_reasoning: fn(&Fields, usize) -> Result<Option<Json>>,
    pub last_user_text: fn(Fields) -> Option<Node>,

    // Translating from this API.
    pub read_request: Option<ReadRequest>,
    /// The field that is reported as changed when a translation lowers the output cap.
    pub output_cap_field: &'static str,
    /// Extracts the request's settings that the reply repeats.
    pub echo: fn(&Fields) -> Json,
    /// The second argument is the reply's creation time, in Unix seconds.
    pub reply_writer: fn(&ReplyOptions, u64) -> Box<dyn ReplyWriter>,

    // Translating to this API.
    pub write_request: Option<WriteRequest>,
    pub check_stop_sequences: fn(&[String], &Translation) -> Result<()>,
    /// Fails if the target cannot enforce the format of its answer.
    pub check_format: fn(&Format, &Translation) -> Result<()>,
    /// The characters that a tool's name may have besides letters, digits, `_` and `-`.
    pub tool_name_punctuation: &'static [char],
    /// A tool's name must start with a letter or `_`.
    pub tool_name_starts_with_letter: bool,
    pub reply_reader: fn() -> Box<dyn ReplyReader>,
}

impl Protocol {
    /// An API that keeps no state and cannot be translated. Its reply reader and writer are those of chat.
    pub const fn new(dialect: Dialect, answer_field: AnswerField) -> Protocol {
        static NO_MARKERS: Markers = Markers::new(Vec::new);
        Protocol {
            dialect,
            embeds: false,
            stores_answers: false,
            prompt_is_text: false,
            speed_selects_tier: false,
            runs_agents: false,
            has_thinking_level: false,
            message_key_depth: 3,
            answer_field,
            stream_format: StreamFormat::Choices,
            error_event: None,
            binding_markers: &NO_MARKERS,
            find_binding: |_| Ok(false),
            without_reasoning: |request, _| Ok(Some(to_object(request))),
            last_user_text: |_| None,
            read_request: None,
            output_cap_field: "max_tokens",
            echo: |_| object! {},
            reply_writer: chat::write_reply::writer,
            write_request: None,
            check_stop_sequences: |_, _| Ok(()),
            check_format: |_, _| Ok(()),
            tool_name_punctuation: &[],
            tool_name_starts_with_letter: false,
            reply_reader: || Box::new(chat::read_reply::Reader::default()),
        }
    }
}

/// The field of a non-streamed reply that holds the answer.
#[derive(Clone, Copy)]
pub(crate) enum AnswerField {
    Choices,
    Candidates,
    Content,
    /// `output.message`.
    Message,
    /// `output`, or only a `status`.
    Output,
    Answers,
    /// `data`, `embedding` or `embeddings`.
    Embeddings,
}

#[derive(Clone, Copy, Default)]
pub(crate) enum StreamFormat {
    /// Each chunk lists `choices`. The stream is complete once each choice has a finish reason.
    #[default]
    Choices,
    /// Like `Choices`, but a usage chunk and `[DONE]` may follow.
    ChoicesThenDone,
    /// Like `Choices`, but the list is named `candidates`.
    Candidates,
    Events(EventTypes),
    /// Converse's events. The answer is complete at `messageStop`, and its usage follows in `metadata`.
    StopThenMetadata,
}

/// The types of the events that carry no output.
#[derive(Clone, Copy)]
pub(crate) struct EventTypes {
    /// Events that start the reply or a part of it.
    pub opening: &'static [&'static [u8]],
    /// Any type with this suffix is also an opening event.
    pub opening_suffix: Option<&'static [u8]>,
    /// Events that report whether the work is still running.
    pub status: &'static [&'static [u8]],
    pub end: &'static [&'static [u8]],
}

impl EventTypes {
    pub fn is_opening(&self, kind: &[u8]) -> bool {
        self.opening.contains(&kind) || self.opening_suffix.is_some_and(|suffix| kind.ends_with(suffix))
    }
}

/// The plan for translating a call: the two APIs, and what the target needs.
#[derive(Clone, Copy, Debug)]
pub struct Translation<'a> {
    pub from: Api,
    pub to: Api,
    /// The target's model.
    pub model: &'a str,
    pub streamed: bool,
    /// Refuse a request that has unknown options or provider-run tools, or that the target can only approximate.
    pub strict: bool,
    /// Leave out signed reasoning, instead of refusing to translate a request that has it.
    pub drop_reasoning: bool,
    /// The output cap to use if the request has none and the target is Anthropic, which requires one.
    pub default_max_tokens: u64,
    /// The highest output cap that the target accepts.
    pub max_output: Option<u64>,
    pub rules: TargetRules,
}

/// What the caller's request asks of a translated reply.
#[derive(Clone, Debug)]
pub(crate) struct ReplyOptions {
    pub wants_usage: bool,
    pub is_compaction: bool,
    /// The request's settings that the reply repeats.
    pub echo: Json,
    pub caller_tools: HashMap<String, CallerTool>,
}

pub(crate) trait ReplyReader: Send {
    fn unstreamed(&mut self, reply: Fields, events: &mut Vec<StreamEvent>) -> Result<()>;
    fn chunk(&mut self, chunk: Fields, events: &mut Vec<StreamEvent>) -> Result<()>;
}

/// A step in streaming an answer. Each output, given by its index, is opened, extended and closed before the next.
pub(crate) enum Step<'a> {
    Begin,
    Open(usize),
    Extend(usize, &'a str),
    Close(usize),
    End,
}

pub(crate) trait ReplyWriter: Send {
    fn unstreamed(&self, answer: &Answer) -> Json;
    fn step(&mut self, step: Step, answer: &Answer, out: &mut BytesMut);
}
