//! Parses and writes the OpenAI, Anthropic and Gemini wire formats, called dialects. This crate does no I/O.
//!
//! Unless a call is translated, its body is inspected and never rebuilt, so unknown fields, unknown events and key
//! order survive.
//!
//! Start with [`Endpoint`], which identifies the API that a request is for, and [`scan`], which reads its body.
//! [`read_reply`] and [`StreamInspector`] read the provider's reply, [`classify`] classifies its errors, and
//! [`translate()`] converts a call to another dialect. [`adapt()`] fits a call to another target in its own dialect.
//! The code specific to each API is in `apis/`.

#[macro_use]
mod json;

mod adapt;
mod apis;
pub mod batch_api;
pub mod cloud;
mod endpoint;
mod error;
pub mod neutral;
mod reply;
mod request;
pub mod responses_socket;
mod rules;
mod tier;
mod translate;

pub use adapt::{
    BETA_HEADER, Binding, Rejection, Repairs, adapt, adapt_betas, betas, binding_of, needs_translation,
    signature_digests, stored_messages, translated_answers, without_reasoning,
};
pub use apis::{ANTHROPIC_VERSION, Api, Dialect, Translation};
pub use endpoint::{Endpoint, Operation, Product};
pub use error::{error_body, error_event, keep_alive, status_of};
pub use json::TranslateError;
pub use neutral::Carried;
pub use reply::{
    Event, Framer, Outcome, ProviderError, ReplySummary, Signal, StreamInspector, UsageSeen, WorkState, classify,
    is_event_stream, looks_like_events, read_limits, read_reply, seconds_in, wait_in,
};
pub use request::{
    BatchInput, Edits, ExactCounter, FlexField, History, PassThroughEstimate, Scan, ScanCache, ScanError,
    answer_digest, canonical_request, prompt_digest, prompt_outline, reference_hash, scan, scan_batch_call,
    scan_with_cache,
};
pub use rules::{Rule, TargetRules};
pub use translate::{
    LastText, ResponseTranslator, StreamTranslator, Translated, carried_ids, direct, is_plain_answer, last_user_text,
    translate,
};
