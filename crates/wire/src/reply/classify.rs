//! Classifies a provider's error, without needing to know which provider sent it.
//!
//! Neither the status nor the message is enough alone: "quota" appears in throttles that clear in seconds, and an
//! exhausted account can arrive as a 400, 402, 403 or 429. The first matching rule wins. The message counts only when
//! the status is ambiguous, since wrongly marking an error as final loses an answer that a retry would get.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tidegate_policy::{Class, Failure, MAX_THROTTLE_SECS, NamedLimit, Time};

use super::codes;
use super::envelope::Envelope;
use super::named_limit::named_limit;
use super::wait::stated_wait;
use super::wording::Wording;
use crate::status_of;

/// A provider's error.
#[derive(Clone, Debug, PartialEq)]
pub struct ProviderError {
    pub failure: Failure,
    /// The provider's status. For an error inside a 200, the status of its class.
    pub status: StatusCode,
    /// The provider's own message.
    pub message: String,
    /// The error alone, in a plain envelope, if it came inside a 200.
    pub unwrapped: Option<Bytes>,
}

/// Classifies an error reply, or with a status of 200, an error found inside a reply or a stream.
pub fn classify(status: StatusCode, headers: &HeaderMap, body: &[u8], now: Time) -> ProviderError {
    let error = Envelope::of(body);
    let hidden = status.is_success();
    let code = if hidden { error.status() } else { Some(status.as_u16()) };
    let stated = stated_wait(headers, &error, now);
    let (class, waits) = class_of(code, &error, stated);
    let named = match class {
        Class::Throttled => named_limit(&error),
        Class::QuotaExhausted if is_daily(&error) => Some(NamedLimit::PacificDay),
        _ => None,
    };
    ProviderError {
        failure: Failure { class, wait: stated.filter(|_| waits || class.is_retryable()), named },
        status: if hidden { status_of(class) } else { status },
        unwrapped: hidden.then(|| error.wrapped().into()),
        message: error.wording,
    }
}

fn is_daily(error: &Envelope) -> bool {
    error.quotas().any(|(id, _)| id.contains("perday") || id.contains("daily"))
}

/// Returns the class, and whether to keep the stated wait even though the class is not retryable.
fn class_of(status: Option<u16>, error: &Envelope, stated: Option<f64>) -> (Class, bool) {
    let is = |wanted: u16| status == Some(wanted);
    // An error inside a stream has no status, and providers use these statuses for errors of every kind.
    let vague = matches!(status, None | Some(400 | 412 | 422 | 500));
    let denied = matches!(status, Some(401 | 403));
    let says = Wording::new(&error.message, vague);
    let about_input = error.is_about_input();
    let limited = is(429)
        || (matches!(status, None | Some(400 | 403)) && error.is(codes::THROTTLED))
        || (status.is_none() && !error.is(codes::INVALID_REQUEST) && says.throttled());
    let no_credit = (error.is(codes::NO_CREDIT) && !(error.is(&["insufficient_quota"]) && says.short_period()))
        || ((vague || denied || limited) && !about_input && says.no_credit());
    // llama.cpp sends this as a 500 to every call in flight when together they fill its cache.
    let cache_full = !is(400) && error.message.starts_with("context size has been exceeded");
    let too_long = error.is(codes::CONTEXT_LENGTH) || (vague && !limited && !cache_full && says.context_length());

    let class = if is(402) {
        if error.is(&["in_flight_budget_exhausted"]) { Class::Throttled } else { Class::QuotaExhausted }
    } else if no_credit {
        Class::QuotaExhausted
    } else if is(413)
        || (vague && error.is(codes::TOO_LARGE))
        || ((limited || (vague && !too_long)) && says.above_whole_limit())
        || (error.message.contains("token rate limit") && stated == Some(86_400.0))
    {
        Class::TooLarge
    } else if is(429) && (is_daily(error) || says.zero_limit()) {
        Class::QuotaExhausted
    } else if is(429) && error.has_quota_failure() {
        Class::Throttled
    } else if too_long {
        Class::ContextLength
    } else if error.is(codes::FILTERED)
        || (is(403) && (error.has_metadata("reasons") || error.has_metadata("flagged_input")))
        || (vague && says.filtered())
    {
        Class::ContentFilter
    } else if matches!(status, Some(503 | 529 | 498))
        || error.is(codes::OVERLOADED)
        || ((limited || status.is_none()) && (error.is(codes::NO_CAPACITY) || says.overloaded()))
    {
        Class::Overloaded
    } else if limited {
        if stated.map_or_else(|| says.long_period(), |wait| wait > MAX_THROTTLE_SECS) {
            return (Class::QuotaExhausted, true);
        }
        Class::Throttled
    } else if (vague || is(403)) && error.is(codes::INVALID_INPUT) {
        Class::InvalidRequest
    } else if denied || error.is(codes::AUTH) || (vague && !about_input && says.bad_key()) {
        Class::Auth
    } else if is(404) || error.is(codes::NOT_FOUND) || (vague && !about_input && says.unknown_model()) {
        Class::NotFound
    } else if (vague && says.unusable_input())
        || (status.is_none() && error.is(codes::INVALID_REQUEST) && !error.is(codes::SERVER_ERROR))
    {
        Class::InvalidRequest
    } else if matches!(status, None | Some(408 | 409 | 424 | 500..)) {
        Class::ServerError
    } else {
        Class::InvalidRequest
    };
    (class, false)
}
