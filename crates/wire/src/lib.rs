//! Reads and writes the OpenAI, Anthropic and Gemini dialects. Nothing here does I/O.
//!
//! Bodies are inspected and never rebuilt, so fields, key order and events that this crate does not know survive.

mod endpoint;
mod error;
mod reply;
mod request;
mod tier;
mod translate;

pub use endpoint::{Api, Dialect, Endpoint, Operation, Product};
pub use error::{error_body, error_event, keep_alive, status_of};
pub use reply::{
    Event, Framer, Outcome, ProviderError, ReplySummary, Signal, StreamInspector, UsageSeen, WorkState, classify,
    is_event_stream, looks_like_events, read_limits, read_reply, seconds_in, wait_in,
};
pub use request::{
    BatchInput, Edits, ExactCounter, History, PassThroughEstimate, Scan, ScanError, answer_digest, prompt_digest,
    reference_hash, scan, scan_batch_call,
};
pub use translate::{
    ANTHROPIC_VERSION, Binding, LastText, ResponseTranslator, StreamTranslator, TranslateError, Translated,
    Translation, direct, neutral,
};
pub use translate::{is_plain_answer, last_user_text, tie_of, translate, without_reasoning};
