//! Reads rate-limit headers.

use http::HeaderMap;
use tidegate_policy::{CounterReading, Period, Range, Resource, Time};

use super::{provider_time, seconds_in};

/// The unparsed headers that describe one rate limit (a counter), such as `requests` or `input-tokens`.
#[derive(Default)]
struct CounterHeaders<'a> {
    name: &'a str,
    is_anthropic: bool,
    limit: Option<&'a str>,
    remaining: Option<&'a str>,
    reset: Option<&'a str>,
}

/// Reads the rate-limit counters in the headers of a reply that took `latency` seconds.
pub fn read_limits(headers: &HeaderMap, latency: f64, now: Time) -> Vec<CounterReading> {
    let mut counters: Vec<CounterHeaders> = Vec::new();
    for (header, value) in headers {
        let openai_style = header.as_str().strip_prefix("x-ratelimit-").and_then(|rest| rest.split_once('-'));
        let anthropic_style = || header.as_str().strip_prefix("anthropic-ratelimit-")?.rsplit_once('-');
        let Some((field, name)) = openai_style.or_else(|| anthropic_style().map(|(name, field)| (field, name))) else {
            continue;
        };
        let is_anthropic = openai_style.is_none();
        let existing = counters.iter().position(|counter| (counter.name, counter.is_anthropic) == (name, is_anthropic));
        let index = existing.unwrap_or_else(|| {
            counters.push(CounterHeaders { name, is_anthropic, ..CounterHeaders::default() });
            counters.len() - 1
        });
        let (counter, value) = (&mut counters[index], value.to_str().ok().map(str::trim));
        match field {
            "limit" => counter.limit = value,
            "remaining" => counter.remaining = value,
            "reset" => counter.reset = value,
            _ => {}
        }
    }
    counters.iter().filter_map(|counter| counter.reading(headers, latency, now)).collect()
}

/// `None` for a negative count, which providers send when the count is unknown.
fn parse_count(text: Option<&str>) -> Option<f64> {
    text?.parse().ok().filter(|count| (0.0..1e15).contains(count))
}

impl CounterHeaders<'_> {
    fn reading(&self, headers: &HeaderMap, latency: f64, now: Time) -> Option<CounterReading> {
        let (name, period) = match self.name.rsplit_once('-') {
            Some((name, "minute")) => (name, Some(Period::Minute)),
            Some((name, "hour")) => (name, Some(Period::Hour)),
            Some((name, "day")) => (name, Some(Period::Day)),
            _ => (self.name, None),
        };
        let resource = match name {
            "requests" | "req" => Resource::Requests,
            "tokens" | "project-tokens" => Resource::Tokens,
            "input-tokens" => Resource::InputTokens,
            "output-tokens" => Resource::OutputTokens,
            _ => return None,
        };
        let (limit, left) = (parse_count(self.limit), parse_count(self.remaining)?);
        if limit.is_some_and(|limit| limit < 1.0) {
            return None;
        }
        // Anthropic rounds token counts to the nearest thousand. Other counts are rounded down to a whole number.
        let remaining = if self.is_anthropic && resource != Resource::Requests && left % 1000.0 == 0.0 {
            Range { low: left - 500.0, high: left + 500.0 }
        } else {
            Range { low: left, high: left + 1.0 }
        };
        // A reset is a Unix time (1e9 or more), a delay or an RFC 3339 time.
        let reset = self.reset.and_then(|text| {
            match text.parse().ok().filter(|epoch| (1e9..1e10).contains(epoch)).or(seconds_in(text)) {
                Some(seconds @ 1e9..) => Some(seconds_until(Time(seconds), headers, latency, now)),
                Some(seconds) => {
                    let rounding = if seconds.fract() == 0.0 && !text.ends_with("ms") { 1.0 } else { 0.001 };
                    Some(Range { low: (seconds - rounding).max(0.0), high: seconds + rounding })
                }
                None => {
                    let reset_at = Time(text.parse::<jiff::Timestamp>().ok()?.as_millisecond() as f64 / 1000.0);
                    Some(seconds_until(reset_at, headers, latency, now))
                }
            }
        });
        Some(CounterReading { resource, period, project: name == "project-tokens", limit, remaining, reset })
    }
}

/// Converts an absolute reset time to a range of seconds from now. The range allows for both timestamps being rounded
/// to the second, and for the counter being read at any point during the call.
fn seconds_until(reset_at: Time, headers: &HeaderMap, latency: f64, now: Time) -> Range {
    let seconds = reset_at - provider_time(headers, now);
    Range { low: (seconds - 2.0).max(0.0), high: (seconds + 1.0 + latency).max(0.0) }
}
