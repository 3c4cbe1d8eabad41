//! OpenAI's Responses, which calls move from but not to.

pub(super) mod answer;
pub(super) mod read;
pub(super) mod reply;
