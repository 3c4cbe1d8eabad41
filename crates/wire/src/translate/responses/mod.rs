//! OpenAI's Responses API. Calls are translated from it, but not to it.

pub(super) mod answer;
pub(super) mod read;
pub(super) mod reply;
