//! Classifies a provider's error, without needing to know which provider sent it.
//!
//! Neither the status nor the message is enough alone: "quota" appears in throttles that clear in seconds, and an
//! exhausted account can arrive as a 400, 402, 403 or 429. The first matching rule wins. The message counts only when
//! the status has several meanings, since wrongly ruling out a retry loses an answer that the retry would get.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tidegate_policy::{Class, Failure, MAX_THROTTLE_SECS, NamedLimit, Time};

use super::codes;
use super::envelope::Envelope;
use super::named_limit::named_limit;
use super::wait::stated_wait;
use super::wording::Wording;
use crate::status_of;

#[derive(Clone, Debug, PartialEq)]
pub struct ProviderError {
    pub failure: Failure,
    /// The provider's status. For an error inside a 200 reply, the usual status for the error's class.
    pub status: StatusCode,
    /// The provider's own message.
    pub message: String,
    /// If the error came inside a 200, the error alone as `{"error": ...}`.
    pub unwrapped: Option<Bytes>,
}

/// Classifies an error reply. If `status` is 200, classifies an error found inside a reply or a stream.
pub fn classify(status: StatusCode, headers: &HeaderMap, body: &[u8], now: Time) -> ProviderError {
    let mut error = Envelope::parse(body);
    // AWS gives the error's name in a header, followed by a colon and a URL.
    if let Some(name) = headers.get("x-amzn-errortype").and_then(|value| value.to_str().ok()?.split(':').next()) {
        error.add_code(name);
    }
    let inside_200 = status.is_success();
    let stated_status = if inside_200 { error.status() } else { Some(status.as_u16()) };
    let wait_secs = stated_wait(headers, &error, now);
    let (class, keep_wait) = class_of(stated_status, &error, wait_secs);
    let named = match class {
        Class::Throttled => named_limit(&error),
        Class::QuotaExhausted if is_daily_quota(&error) => Some(NamedLimit::PacificDay),
        _ => None,
    };
    ProviderError {
        failure: Failure { class, wait: wait_secs.filter(|_| keep_wait || class.is_retryable()), named },
        status: if inside_200 { status_of(class) } else { status },
        unwrapped: inside_200.then(|| error.to_json().into()),
        message: error.raw_message,
    }
}

fn is_daily_quota(error: &Envelope) -> bool {
    error.quotas().any(|(id, _)| id.contains("perday") || id.contains("daily"))
}

/// Returns the class, and whether to report the provider's retry delay even if the class is not retryable.
fn class_of(status: Option<u16>, error: &Envelope, wait_secs: Option<f64>) -> (Class, bool) {
    let status_is = |code: u16| status == Some(code);
    // `None` is an error inside a 200 reply. Providers use the other statuses here for errors of every kind.
    let ambiguous = matches!(status, None | Some(400 | 412 | 422 | 500));
    let denied = matches!(status, Some(401 | 403));
    let wording = Wording::new(&error.message, ambiguous);
    let about_input = error.param_is_prompt();
    let rate_limited = status_is(429)
        || (matches!(status, None | Some(400 | 403)) && error.has_code(codes::THROTTLED))
        || (status.is_none() && !error.has_code(codes::INVALID_REQUEST) && wording.throttled());
    // Alibaba also sends `insufficient_quota` for a per-minute limit.
    let no_credit = (error.has_code(codes::NO_CREDIT)
        && !(error.has_code(&["insufficient_quota"]) && wording.short_period()))
        || ((ambiguous || denied || rate_limited) && !about_input && wording.no_credit());
    // When concurrent calls fill its KV cache, llama.cpp fails them all with this 500, though each prompt fits.
    let kv_cache_full = !status_is(400) && error.message.starts_with("context size has been exceeded");
    let too_long = error.has_code(codes::CONTEXT_LENGTH)
        || (ambiguous && !rate_limited && !kv_cache_full && wording.context_length());

    let class = if status_is(402) {
        if error.has_code(&["in_flight_budget_exhausted"]) { Class::Throttled } else { Class::QuotaExhausted }
    } else if no_credit {
        Class::QuotaExhausted
    } else if status_is(413)
        || (ambiguous && error.has_code(codes::TOO_LARGE))
        || ((rate_limited || (ambiguous && !too_long)) && wording.request_exceeds_limit())
        || (error.message.contains("token rate limit") && wait_secs == Some(86_400.0))
    {
        Class::TooLarge
    } else if status_is(429) && (is_daily_quota(error) || wording.zero_limit()) {
        Class::QuotaExhausted
    } else if status_is(429) && error.has_quota_failure() {
        Class::Throttled
    } else if too_long {
        Class::ContextLength
    } else if error.has_code(codes::FILTERED)
        || (status_is(403) && (error.has_metadata("reasons") || error.has_metadata("flagged_input")))
        || (ambiguous && wording.filtered())
    {
        Class::ContentFilter
    } else if matches!(status, Some(503 | 529 | 498))
        || error.has_code(codes::OVERLOADED)
        || ((rate_limited || status.is_none()) && (error.has_code(codes::NO_CAPACITY) || wording.overloaded()))
    {
        Class::Overloaded
    } else if rate_limited {
        if wait_secs.map_or_else(|| wording.long_period(), |wait| wait > MAX_THROTTLE_SECS) {
            return (Class::QuotaExhausted, true);
        }
        Class::Throttled
    } else if (ambiguous || status_is(403)) && error.has_code(codes::INVALID_INPUT) {
        Class::InvalidRequest
    } else if denied || error.has_code(codes::AUTH) || (ambiguous && !about_input && wording.bad_key()) {
        Class::Auth
    } else if status_is(404)
        || error.has_code(codes::NOT_FOUND)
        || (ambiguous && !about_input && wording.unknown_model())
    {
        Class::NotFound
    } else if (ambiguous && wording.unsupported_input())
        || (status.is_none() && error.has_code(codes::INVALID_REQUEST) && !error.has_code(codes::SERVER_ERROR))
    {
        Class::InvalidRequest
    } else if matches!(status, None | Some(408 | 409 | 424 | 500..)) {
        Class::ServerError
    } else {
        Class::InvalidRequest
    };
    (class, false)
}
