//! Parses provider replies: errors, rate-limit headers, usage and streams.

mod classify;
mod codes;
mod envelope;
mod limits;
mod named_limit;
mod sse;
mod stream;
mod summary;
mod unstreamed;
mod usage;
mod wait;
mod wording;

pub use classify::{ProviderError, classify};
pub use limits::read_limits;
pub use sse::{Event, Framer, is_event_stream, looks_like_events};
pub use stream::{Signal, StreamInspector};
pub use summary::{ReplySummary, WorkState};
pub use unstreamed::{Outcome, read_reply};
pub(crate) use usage::TOKENS_PER_IMAGE;
pub use usage::UsageSeen;
pub use wait::{seconds_in, wait_in};

use http::HeaderMap;
use serde_json::value::RawValue;
use tidegate_policy::Time;

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}

fn http_date(text: &str) -> Option<Time> {
    Some(Time(httpdate::parse_http_date(text).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs_f64()))
}

/// The provider's clock, from its `Date` header. Its timestamps are compared with this, to avoid clock skew.
fn provider_time(headers: &HeaderMap, now: Time) -> Time {
    header(headers, "date").and_then(http_date).unwrap_or(now)
}

/// Whether a value is anything other than null, false or empty.
fn is_non_empty(value: &RawValue) -> bool {
    match value.get().as_bytes() {
        b"null" | b"false" | b"\"\"" => false,
        [b'[' | b'{', inside @ .., _] => !inside.trim_ascii().is_empty(),
        _ => true,
    }
}

/// Fixes what Python's parser accepts but JSON forbids: a byte order mark, `NaN` and `Infinity`. The result is only
/// inspected, so it does not matter that strings may change too. `None` if there is nothing to fix.
fn as_strict_json(json: &[u8]) -> Option<Vec<u8>> {
    let text = str::from_utf8(json).ok()?;
    let strict = text.trim_start_matches('\u{feff}').replace("Infinity", "0").replace("NaN", "0");
    (strict.len() < text.len()).then(|| strict.into())
}
