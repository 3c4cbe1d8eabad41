//! Anthropic's messages.

pub(super) mod answer;
pub(super) mod read;
pub(super) mod reply;
pub(super) mod write;
