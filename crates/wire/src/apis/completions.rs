//! OpenAI's legacy text completions.

use super::{AnswerField, Dialect, Protocol, StreamFormat};

pub(super) static PROTOCOL: Protocol = Protocol {
    prompt_is_text: true,
    stream_format: StreamFormat::ChoicesThenDone,
    ..Protocol::new(Dialect::OpenAi, AnswerField::Choices)
};
