//! Bedrock's Converse.

use super::{AnswerField, Dialect, Protocol};

pub(super) static PROTOCOL: Protocol = Protocol::new(Dialect::Anthropic, AnswerField::Content);
