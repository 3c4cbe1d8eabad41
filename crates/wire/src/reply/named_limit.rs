//! Extracts the exceeded limit from a rate-limit error.

use std::sync::LazyLock;

use regex_lite::Regex;
use tidegate_policy::{NamedLimit, Period, Resource};

use super::envelope::Envelope;

fn regex(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

pub(super) fn named_limit(error: &Envelope) -> Option<NamedLimit> {
    const RATE_UNIT: &str = r"((?:input |output )?tokens|requests) per (min|hour|day)";
    static LIMIT_AFTER_UNIT: LazyLock<Regex> =
        LazyLock::new(|| regex(&format!(r"{RATE_UNIT}[^:.]*: limit (\d[\d,]*)")));
    static LIMIT_BEFORE_UNIT: LazyLock<Regex> =
        LazyLock::new(|| regex(&format!(r"limit[^:.]* of (\d[\d,]*) {RATE_UNIT}")));
    let rate_limit = |unit: &str, period: &str, limit: f64| {
        let resource = match (unit.contains("token"), unit.contains("input"), unit.contains("output")) {
            (false, ..) => unit.contains("request").then_some(Resource::Requests)?,
            (true, true, _) => Resource::InputTokens,
            (true, _, true) => Resource::OutputTokens,
            _ => Resource::Tokens,
        };
        let periods = [("min", Period::Minute), ("hour", Period::Hour), ("day", Period::Day)];
        let (_, period) = periods.into_iter().find(|(name, _)| period.contains(name))?;
        (1.0..1e15).contains(&limit).then_some(NamedLimit::Rate { resource, period, limit })
    };
    let in_message = |regex: &Regex, [unit_group, period_group, limit_group]: [usize; 3]| {
        let found = regex.captures(&error.message)?;
        rate_limit(&found[unit_group], &found[period_group], found[limit_group].replace(',', "").parse().ok()?)
    };
    let is_bedrock_token_quota =
        || error.has_code(&["throttling_exception"]) && error.message.contains("too many tokens");
    error
        .quotas()
        .find_map(|(id, value)| rate_limit(&id, id.contains("perminute").then_some("min")?, value?))
        .or_else(|| in_message(&LIMIT_AFTER_UNIT, [1, 2, 3]))
        .or_else(|| in_message(&LIMIT_BEFORE_UNIT, [2, 3, 1]))
        .or_else(|| error.message.contains("concurren").then_some(NamedLimit::Concurrency))
        .or_else(|| is_bedrock_token_quota().then_some(NamedLimit::ReservedTokens))
}
