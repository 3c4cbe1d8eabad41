//! Dialect-neutral types for a conversation, an answer and stream events.

use std::collections::HashMap;

pub use crate::json::{Json, Text};
use crate::json::{Node, Result, unsupported};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    pub turns: Vec<Turn>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub forbids_parallel_calls: bool,
    pub format: Format,
    pub stop_sequences: Vec<String>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    /// The output cap, in tokens.
    pub max_output: Option<u64>,
    pub effort: Option<Effort>,
    /// The prompt should be cached, because later calls will start with it.
    pub wants_cache: bool,
    /// The call only fills the prompt cache, and asks for no answer.
    pub is_prewarm: bool,
    /// The call asks for a summary that will take the place of the history.
    pub is_compaction: bool,
    /// The deferred tools that the model has loaded.
    pub loaded_tools: Vec<String>,
    /// How the caller declared each tool that was not a plain function, by its name in `tools`.
    pub caller_tools: HashMap<String, CallerTool>,
}

impl Conversation {
    /// Appends parts to the last turn if it has the same role, or else as a new turn. Empty text is left out.
    pub fn push(&mut self, role: Role, mut parts: Vec<Part>) {
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        match self.turns.last_mut() {
            _ if parts.is_empty() => {}
            Some(last) if last.role == role => last.parts.append(&mut parts),
            _ => self.turns.push(Turn { role, parts }),
        }
    }

    pub fn parts(&self) -> impl DoubleEndedIterator<Item = &Part> {
        self.turns.iter().flat_map(|turn| &turn.parts)
    }
}

/// How much the model should reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    Off,
    Minimal,
    Low,
    Medium,
    High,
    ExtraHigh,
    Max,
}

impl Effort {
    /// The name that all dialects use, though Gemini writes it in capitals.
    pub fn name(self) -> &'static str {
        ["none", "minimal", "low", "medium", "high", "xhigh", "max"][self as usize]
    }

    pub fn named(name: &str) -> Option<Effort> {
        use Effort::*;
        [Off, Minimal, Low, Medium, High, ExtraHigh, Max]
            .into_iter()
            .find(|effort| name.eq_ignore_ascii_case(effort.name()))
    }

    /// The nearest effort to a budget of reasoning tokens. A negative budget lets the model decide.
    pub fn of_budget(tokens: i64) -> Option<Effort> {
        Some(match tokens {
            ..0 => return None,
            0 => Effort::Off,
            1..4096 => Effort::Low,
            4096..16_384 => Effort::Medium,
            _ => Effort::High,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
}

impl Role {
    pub(crate) fn named(name: &str) -> Result<Role> {
        match name {
            "system" => Ok(Role::System),
            "user" => Ok(Role::User),
            "assistant" => Ok(Role::Assistant),
            other => unsupported("role", other),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Turn {
    pub role: Role,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(Text),
    Media(Media),
    Call(ToolCall),
    Result(ToolResult),
    /// The target's own reasoning from an earlier turn, as the fields that `ReasoningBuffer` writes.
    Reasoning(Json),
    /// Content that is already in the target API's format.
    Native(Json),
}

impl Part {
    pub fn is_blank(&self) -> bool {
        self.text().is_some_and(Text::is_blank)
    }

    pub fn text(&self) -> Option<&Text> {
        if let Part::Text(text) = self { Some(text) } else { None }
    }

    pub fn call(&self) -> Option<&ToolCall> {
        if let Part::Call(call) = self { Some(call) } else { None }
    }
}

/// An image or a PDF.
#[derive(Clone, Debug, PartialEq)]
pub enum Media {
    Inline { media_type: String, base64: String },
    Url { url: String, media_type: Option<String> },
}

pub const PDF: &str = "application/pdf";

impl Media {
    pub fn is_pdf(&self) -> bool {
        matches!(self, Media::Inline { media_type, .. } | Media::Url { media_type: Some(media_type), .. } if media_type == PDF)
    }

    /// The address, which is a `data:` URL for inline media.
    pub fn url(&self) -> String {
        match self {
            Media::Inline { media_type, base64 } => format!("data:{media_type};base64,{base64}"),
            Media::Url { url, .. } => url.clone(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text as the model wrote it, which may be truncated or invalid.
    pub arguments: String,
    /// Gemini's signature of the reasoning behind the call, which the next request must include.
    pub signature: Option<String>,
}

impl ToolCall {
    /// The arguments, if they are a JSON object. Blank arguments count as an empty object.
    pub(crate) fn input_node(&self) -> Option<Node<'_>> {
        let json = if self.arguments.trim().is_empty() { "{}" } else { &self.arguments };
        Node::parse(json.as_bytes()).ok().filter(|node| node.is_object())
    }

    pub fn input(&self) -> Option<Json> {
        self.input_node().map(Json::of)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolResult {
    pub call_id: String,
    pub name: String,
    /// Text and media.
    pub content: Vec<Part>,
    pub is_error: bool,
}

impl ToolResult {
    pub fn text(&self) -> Text {
        Text::join(self.content.iter().filter_map(Part::text), "\n")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: Option<Text>,
    /// A JSON Schema.
    pub parameters: Option<Json>,
    pub strict: bool,
    /// The caller asked that the model see the tool only once it has been loaded.
    pub is_deferred: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CallerTool {
    pub name: String,
    pub namespace: Option<String>,
    pub kind: ToolKind,
    /// Its schema asks OpenAI to encrypt an argument.
    pub asks_for_encryption: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolKind {
    Function,
    /// A tool whose input is free text.
    Custom,
    /// A search for deferred tools, which the client runs.
    Search,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Format {
    #[default]
    Text,
    AnyJson,
    Schema {
        schema: Json,
        strict: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub id: String,
    pub model: String,
    pub outputs: Vec<Output>,
    pub stop: Stop,
    pub tokens: Tokens,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Text(String),
    Call(ToolCall),
}

impl Output {
    /// The part that a stream delivers incrementally: the text, or a tool call's arguments.
    pub fn streamed(&self) -> &str {
        match self {
            Output::Text(text) => text,
            Output::Call(call) => &call.arguments,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// The model finished its answer, or reached a stop sequence.
    Natural,
    ToolCalls,
    Length,
    Refused,
    #[default]
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Tokens {
    /// All input, cached or not.
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    /// All output, reasoning included.
    pub output: u64,
    pub reasoning: u64,
}

impl Tokens {
    /// The input that was neither read from the prompt cache nor written to it.
    pub(crate) fn uncached_input(self) -> u64 {
        self.input.saturating_sub(self.cache_read).saturating_sub(self.cache_write)
    }

    pub fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum StreamEvent {
    /// The reply's id and model. Each is empty if the provider has not given it.
    Identity {
        id: String,
        model: String,
    },
    Text(String),
    Call(ToolCall),
    /// More argument text for a tool call. Tool calls are numbered from zero as they begin.
    Arguments {
        call: usize,
        text: String,
    },
    Stop(Stop),
    /// Counts so far, which replace earlier ones.
    Tokens(Tokens),
}

impl Answer {
    pub(crate) fn text(&self) -> String {
        self.outputs.iter().filter(|output| matches!(output, Output::Text(_))).map(Output::streamed).collect()
    }

    pub fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.outputs.iter().filter_map(|output| if let Output::Call(call) = output { Some(call) } else { None })
    }

    pub fn apply(&mut self, event: StreamEvent) {
        match event {
            StreamEvent::Identity { id, model } => {
                for (field, value) in [(&mut self.id, id), (&mut self.model, model)] {
                    if field.is_empty() {
                        *field = value;
                    }
                }
            }
            StreamEvent::Text(text) => match self.outputs.last_mut() {
                _ if text.is_empty() => {}
                Some(Output::Text(last)) => last.push_str(&text),
                _ => self.outputs.push(Output::Text(text)),
            },
            StreamEvent::Call(call) => self.outputs.push(Output::Call(call)),
            StreamEvent::Arguments { call, text } => {
                let mut calls = self.outputs.iter_mut().filter(|output| matches!(output, Output::Call(_)));
                if let Some(Output::Call(call)) = calls.nth(call) {
                    call.arguments.push_str(&text);
                }
            }
            // Keep `Refused`: OpenAI sends an ordinary finish reason after a refusal.
            StreamEvent::Stop(_) if self.stop == Stop::Refused => {}
            StreamEvent::Stop(stop) => self.stop = stop,
            StreamEvent::Tokens(tokens) => self.tokens = tokens,
        }
    }
}

/// Values that are stored between a conversation's turns, by the id under which a later request refers to each.
pub type Carried = HashMap<String, String>;
