//! The differences between the APIs. Each API has a module that defines its [`Protocol`].
//!
//! To add an API, write its module, add it to [`Api`] and [`Api::protocol`], and list its paths in `endpoint/table.rs`.

pub(crate) mod chat;
pub(crate) mod common;
mod completions;
mod converse;
mod decisions;
mod embeddings;
mod generate;
pub(crate) mod interactions;
mod messages;
mod protocol;
pub(crate) mod responses;

pub(crate) use common::DroppedFields;
pub(crate) use generate::PLACEHOLDER_SIGNATURE;
pub use messages::ANTHROPIC_VERSION;
pub use protocol::Translation;
pub(crate) use protocol::{
    AnswerField, EventTypes, Protocol, ReplyOptions, ReplyReader, ReplyWriter, Step, StreamFormat,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dialect {
    OpenAi,
    Anthropic,
    Gemini,
}

impl Dialect {
    pub fn name(self) -> &'static str {
        match self {
            Dialect::OpenAi => "OpenAI",
            Dialect::Anthropic => "Anthropic",
            Dialect::Gemini => "Gemini",
        }
    }
}

/// An operation that spends a model's quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Api {
    Chat,
    Completions,
    Responses,
    Embeddings,
    Decisions,
    Messages,
    /// Bedrock's own API. Inside Tidegate, its requests have `model` and `stream` fields, and its streams are SSE.
    Converse,
    Generate,
    Interactions,
    GeminiEmbeddings,
    GeminiDecisions,
}

impl Api {
    pub(crate) fn protocol(self) -> &'static Protocol {
        match self {
            Api::Chat => &chat::PROTOCOL,
            Api::Completions => &completions::PROTOCOL,
            Api::Responses => &responses::PROTOCOL,
            Api::Embeddings => &embeddings::OPENAI,
            Api::Decisions => &decisions::OPENAI,
            Api::Messages => &messages::PROTOCOL,
            Api::Converse => &converse::PROTOCOL,
            Api::Generate => &generate::PROTOCOL,
            Api::Interactions => &interactions::PROTOCOL,
            Api::GeminiEmbeddings => &embeddings::GEMINI,
            Api::GeminiDecisions => &decisions::GEMINI,
        }
    }

    pub fn dialect(self) -> Dialect {
        self.protocol().dialect
    }

    pub fn embeds(self) -> bool {
        self.protocol().embeds
    }

    /// Whether the provider stores its answers, so that later calls can refer to them by id.
    pub fn stores_answers(self) -> bool {
        self.protocol().stores_answers
    }

    pub fn can_be_translated(self) -> bool {
        self.protocol().read_request.is_some()
    }

    /// Whether calls can be translated to this API.
    pub fn can_be_target(self) -> bool {
        self.protocol().write_request.is_some()
    }
}
