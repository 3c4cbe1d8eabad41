//! OpenAI's and Gemini's embeddings.

use super::{AnswerField, Dialect, Protocol};

pub(super) static OPENAI: Protocol =
    Protocol { embeds: true, ..Protocol::new(Dialect::OpenAi, AnswerField::Embeddings) };
pub(super) static GEMINI: Protocol =
    Protocol { embeds: true, ..Protocol::new(Dialect::Gemini, AnswerField::Embeddings) };
