//! OpenAI's and Gemini's decisions.

use super::{AnswerField, Dialect, Protocol};

pub(super) static OPENAI: Protocol = Protocol::new(Dialect::OpenAi, AnswerField::Answers);
pub(super) static GEMINI: Protocol = Protocol::new(Dialect::Gemini, AnswerField::Answers);
