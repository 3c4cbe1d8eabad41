//! Sorts a provider's error into a class. It needs no knowledge of which provider sent it.
//!
//! Neither status nor wording is enough alone: "quota" appears in throttles that clear in seconds, and a spent
//! account can arrive as a 400, 402, 403 or 429. Structured codes come first, and the first matching rule wins.

use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use regex_lite::Regex;
use tidegate_policy::{Class, Failure, LONGEST_THROTTLE, NamedLimit, Period, Resource, Time};

use super::envelope::Envelope;
use super::wait::stated_wait;
use crate::status_of;

/// A provider's error.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub failure: Failure,
    /// The provider's status, or the one that an error hidden inside a 200 stands for.
    pub status: StatusCode,
    /// The provider's own message.
    pub message: String,
    /// The error alone, in a plain envelope, if it came inside a 200.
    pub unwrapped: Option<Bytes>,
}

const NO_MONEY: &[&str] = &[
    "insufficient_quota",
    "credit_balance_exhausted",
    "billing_not_active",
    "billing_hard_limit_reached",
    "organization_usage_limit_exceeded",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "api_key_spend_limit_exceeded",
    "usage_limit_reached",
    "enforced_spend_limit_reached",
    "contract_spend_limit_reached",
    "billing_error",
];
const NO_MONEY_PHRASES: &[&str] =
    &["credit balance is too low", "spending cap", "credits are depleted", "used all available credits"];
const CONTEXT_PHRASES: &[&str] = &[
    "prompt is too long",
    "exceeds the context window",
    "maximum context length",
    "reduce the length of the messages",
];
const FILTERED: &[&str] =
    &["content_filter", "content_policy_violation", "cyber_policy", "bio_policy", "misalignment_policy_violation"];
const BUSY: &[&str] = &["overloaded_error", "server_is_overloaded", "provider_overloaded"];
const BUSY_AS_429: &[&str] = &["flex_unavailable", "no_capacity", "3505", "queue_exceeded", "model_capacity_exhausted"];
const THROTTLES: &[&str] = &["rate_limit_exceeded", "rate_limit_error", "slow_down", "too_many_requests"];
const LONG_WINDOWS: &[&str] = &["per hour", "per-hour", "per day", "per-day", "per month", "per-month"];
const NO_ACCESS: &[&str] = &["api_key_invalid", "organization_on_hold", "authentication_error", "permission_error"];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// Classifies an error reply, or with a status of 200, an error found inside a reply or a stream.
pub fn classify(status: StatusCode, headers: &HeaderMap, body: &[u8], now: Time) -> Fault {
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
    Fault {
        failure: Failure { class, wait: stated.filter(|_| waits || class.is_retryable()), named },
        status: if hidden { status_of(class) } else { status },
        unwrapped: hidden.then(|| error.wrapped().into()),
        message: error.wording,
    }
}

fn is_daily(error: &Envelope) -> bool {
    error.quotas().any(|(id, _)| id.contains("perday") || id.contains("daily"))
}

/// The class, and whether the stated wait holds although the class is not retried.
fn class_of(status: Option<u16>, error: &Envelope, stated: Option<f64>) -> (Class, bool) {
    static ZERO_LIMIT: LazyLock<Regex> = LazyLock::new(|| pattern(r"limit: 0(?:$|[^.\d]|\.(?:$|\D))"));
    let is = |wanted: u16| status == Some(wanted);
    // An error inside a stream has no status, so its name or wording has to stand alone.
    let may_be = |wanted: u16| status.is_none_or(|status| status == wanted);
    let limited = is(429) || (status.is_none() && error.is(THROTTLES));
    let own_cap = error.says(&["reached your specified"]) && error.says(&["usage limits"]);
    let too_many_input_tokens = error.says(&["input token count"]) && error.says(&["exceeds the maximum"]);
    let google_busy = error.says(&["resource exhausted", "resource has been exhausted"]);

    let class = if is(402) {
        if error.is(&["in_flight_budget_exhausted"]) { Class::Throttled } else { Class::QuotaExhausted }
    } else if error.is(NO_MONEY) || ((may_be(400) || is(403) || is(429)) && (own_cap || error.says(NO_MONEY_PHRASES))) {
        Class::QuotaExhausted
    } else if is(413)
        || (error.says(&["request too large"]) && error.says(&["requested"]))
        || (status.is_none() && error.is(&["request_too_large"]))
        || (error.says(&["token rate limit"]) && stated == Some(86_400.0))
    {
        Class::TooLarge
    } else if is(429) && (is_daily(error) || ZERO_LIMIT.is_match(&error.message)) {
        Class::QuotaExhausted
    } else if is(429) && error.has_quota_failure() {
        Class::Throttled
    } else if error.is(&["context_length_exceeded", "exceed_context_size_error"])
        || (may_be(400) && (error.says(CONTEXT_PHRASES) || too_many_input_tokens))
    {
        Class::ContextLength
    } else if error.is(FILTERED) || (is(403) && (error.has_metadata("reasons") || error.has_metadata("flagged_input")))
    {
        Class::ContentFilter
    } else if matches!(status, Some(503 | 529 | 498))
        || error.is(BUSY)
        || (may_be(429) && error.is(BUSY_AS_429))
        || (limited && (google_busy || error.says(&["high demand", "temporarily unable", "capacity exceeded"])))
    {
        Class::Overloaded
    } else if limited {
        if stated.map_or_else(|| error.says(LONG_WINDOWS), |wait| wait > LONGEST_THROTTLE) {
            return (Class::QuotaExhausted, true);
        }
        Class::Throttled
    } else if matches!(status, Some(401 | 403)) || error.is(NO_ACCESS) {
        Class::Auth
    } else if is(404) || error.is(&["model_not_found", "invalid_model", "not_found_error"]) {
        Class::NotFound
    } else if matches!(status, Some(408 | 409 | 424 | 500..))
        || (status.is_none() && !error.is(&["invalid_request_error"]))
    {
        Class::ServerError
    } else {
        Class::InvalidRequest
    };
    (class, false)
}

fn named_limit(error: &Envelope) -> Option<NamedLimit> {
    const WHAT: &str = r"((?:input |output )?tokens|requests) per (min|hour|day)";
    static AFTER: LazyLock<Regex> = LazyLock::new(|| pattern(&format!(r"{WHAT}[^:.]*: limit (\d[\d,]*)")));
    static BEFORE: LazyLock<Regex> = LazyLock::new(|| pattern(&format!(r"limit[^:.]* of (\d[\d,]*) {WHAT}")));
    let rate = |what: &str, period: &str, limit: f64| {
        let resource = match (what.contains("token"), what.contains("input"), what.contains("output")) {
            (false, ..) => what.contains("request").then_some(Resource::Requests)?,
            (true, true, _) => Resource::InputTokens,
            (true, _, true) => Resource::OutputTokens,
            _ => Resource::Tokens,
        };
        let periods = [("min", Period::Minute), ("hour", Period::Hour), ("day", Period::Day)];
        let (_, period) = periods.into_iter().find(|(name, _)| period.contains(name))?;
        (1.0..1e15).contains(&limit).then_some(NamedLimit::Rate { resource, period, limit })
    };
    let in_message = |pattern: &Regex, [what, period, limit]: [usize; 3]| {
        let found = pattern.captures(&error.message)?;
        rate(&found[what], &found[period], found[limit].replace(',', "").parse().ok()?)
    };
    let quota = error.quotas().find_map(|(id, value)| rate(&id, id.contains("perminute").then_some("min")?, value?));
    quota
        .or_else(|| in_message(&AFTER, [1, 2, 3]))
        .or_else(|| in_message(&BEFORE, [2, 3, 1]))
        .or_else(|| error.says(&["concurren"]).then_some(NamedLimit::Concurrency))
}
