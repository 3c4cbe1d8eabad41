//! Reads and writes the OpenAI, Anthropic and Gemini dialects. Nothing here does I/O.
//!
//! Bodies are inspected and never rebuilt, so fields, key order and events that this crate does not know survive.

mod endpoint;
mod error;
mod reply;
mod request;
mod tier;
mod translate;

pub use endpoint::{Api, Dialect, Endpoint, Operation};
pub use error::{error_body, error_event, keep_alive, status_of};
pub use reply::{
    Event, Fault, Framer, Outcome, Signal, StreamWatch, classify, is_event_stream, read_limits, read_reply,
    response_id, seconds_in, wait_in,
};
pub use request::{Edits, ExactCounter, History, Scan, ScanError, answer_digest, prompt_digest, scan};
pub use translate::{ANTHROPIC_VERSION, Back, LastText, Move, Restream, Tie, Translated, Unmovable, direct, neutral};
pub use translate::{is_plain_answer, last_user_text, tie_of, translate, without_reasoning};
