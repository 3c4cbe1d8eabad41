//! Parses a provider's retry delay from headers or from an error body.

use std::sync::LazyLock;

use http::HeaderMap;
use regex_lite::Regex;
use tidegate_policy::Time;

use super::envelope::Envelope;
use super::{header, http_date, provider_time};

/// A wait beyond ten years is an overflow or a mistake.
const MAX_WAIT_SECS: f64 = 10.0 * 365.0 * 86_400.0;

fn valid_wait(seconds: f64) -> Option<f64> {
    (0.0..=MAX_WAIT_SECS).contains(&seconds).then_some(seconds)
}

/// The seconds in a bare number, or in a duration such as `450ms`, `1m26.4s` or `2 minutes`.
pub fn seconds_in(text: &str) -> Option<f64> {
    let mut rest = text.trim();
    if let Ok(seconds) = rest.parse() {
        return valid_wait(seconds);
    }
    let mut total = None;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let after = after.trim_start();
        let (unit, after) = after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
        let scale = match unit {
            "ns" => 1e-9,
            "us" | "µs" => 1e-6,
            "ms" | "millisecond" | "milliseconds" => 1e-3,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86_400.0,
            _ => return None,
        };
        total = Some(total.unwrap_or(0.0) + number.parse::<f64>().ok()? * scale);
        rest = after.trim_start();
    }
    valid_wait(total?)
}

fn wait_in_message(message: &str) -> Option<f64> {
    static RETRY_PHRASE: LazyLock<Regex> = LazyLock::new(|| {
        let unit = r"(?:milliseconds?|seconds?|secs?|minutes?|mins?|hours?|hrs?|days?|ms|us|µs|[smhd])";
        Regex::new(&format!(
            r"(?:(?:try again|retry) (?:in|after)|please wait(?: for)?) ~?((?:\d+(?:\.\d+)? ?{unit} ?)+)\b"
        ))
        .expect("a valid pattern")
    });
    seconds_in(&RETRY_PHRASE.captures(message)?[1])
}

/// Seconds until a reset, which is given as a delay in seconds or as a Unix time in seconds or milliseconds.
fn until_reset(text: &str, now: Time) -> Option<f64> {
    match text.parse::<f64>().ok()? {
        milliseconds @ 1e12.. => valid_wait(Time(milliseconds / 1000.0).since(now)),
        seconds @ 1e9.. => valid_wait(Time(seconds).since(now)),
        seconds => valid_wait(seconds),
    }
}

/// The retry delay in a reply's headers, in seconds, whatever its status.
pub fn wait_in(headers: &HeaderMap, now: Time) -> Option<f64> {
    stated_wait(headers, &Envelope::default(), now)
}

pub(super) fn stated_wait(headers: &HeaderMap, error: &Envelope, now: Time) -> Option<f64> {
    let now = provider_time(headers, now);
    let milliseconds = |name| valid_wait(header(headers, name)?.parse::<f64>().ok()? / 1000.0);
    let retry_after = || {
        let text = header(headers, "retry-after")?;
        seconds_in(text).or_else(|| valid_wait(http_date(text)?.since(now)))
    };
    // Google rounds its `retryDelay` down, so take the longer of that and the delay in the message.
    let in_body =
        || error.retry_delay().and_then(seconds_in).into_iter().chain(wait_in_message(&error.message)).reduce(f64::max);
    let reset = || {
        let from_header = header(headers, "x-ratelimit-reset").map(str::to_owned);
        until_reset(&from_header.or_else(|| error.echoed_header("x-ratelimit-reset"))?, now)
    };
    milliseconds("retry-after-ms")
        .or_else(|| milliseconds("x-ms-retry-after-ms"))
        .or_else(retry_after)
        .or_else(in_body)
        .or_else(reset)
}
