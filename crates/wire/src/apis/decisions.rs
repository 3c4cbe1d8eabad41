//! OpenAI's and Gemini's `decisions` APIs, whose requests hold `questions` and whose replies hold `answers`.

use super::{AnswerField, Dialect, Protocol};

pub(super) static OPENAI: Protocol = Protocol::new(Dialect::OpenAi, AnswerField::Answers);
pub(super) static GEMINI: Protocol = Protocol::new(Dialect::Gemini, AnswerField::Answers);
