//! Errors as providers word them, sorted without knowing who sent them.

use http::{HeaderMap, HeaderName, StatusCode};
use serde_json::{Value, json};
use tidegate_policy::{Class, Class::*, Failure, NamedLimit, Period, Resource, Time};
use tidegate_wire::classify;

/// Fri, 15 Jan 2027 08:00:00 GMT.
const NOW: Time = Time(1_800_000_000.0);

fn sort(status: u16, headers: &[(&'static str, &str)], body: &Value) -> Failure {
    let headers: HeaderMap =
        headers.iter().map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap())).collect();
    let body = body.as_str().map_or_else(|| body.to_string(), str::to_owned);
    classify(StatusCode::from_u16(status).unwrap(), &headers, body.as_bytes(), NOW).failure
}

fn coded(code: &str) -> Value {
    json!({"error": {"code": code, "message": "Something about quota and billing."}})
}

fn typed(kind: &str) -> Value {
    json!({"type": "error", "error": {"type": kind, "message": "No."}})
}

fn worded(message: &str) -> Value {
    json!({"error": {"message": message}})
}

fn google(message: &str, quota_ids: &[&str]) -> Value {
    let violations: Value = quota_ids.iter().map(|id| json!({"quotaId": id, "quotaValue": "15"})).collect();
    let details = json!([{"@type": "x/google.rpc.QuotaFailure", "violations": violations}, {"@type": "x/google.rpc.RetryInfo", "retryDelay": "7s"}]);
    json!({"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": message, "details": details}})
}

#[test]
fn every_rule_sorts_its_own_signals() {
    let detailed = |code| json!({"error": {"type": "rate_limit_error", "details": {"error_code": code}}});
    let cases: Vec<(u16, Value, Class)> = vec![
        (402, json!({"error": {"code": 402, "metadata": {"reason": "in_flight_budget_exhausted"}}}), Throttled),
        (402, json!(""), QuotaExhausted),
        (429, coded("insufficient_quota"), QuotaExhausted),
        (429, coded("api_key_spend_limit_exceeded"), QuotaExhausted),
        (429, detailed("contract_spend_limit_reached"), QuotaExhausted),
        (429, detailed("a_code_from_next_year"), Throttled),
        (403, typed("billing_error"), QuotaExhausted),
        (400, worded("You have Reached Your Specified workspace API usage limits."), QuotaExhausted),
        (400, worded("Sorry, your credit balance is too low."), QuotaExhausted),
        (429, google("This project is past its spending cap.", &["RequestsPerMinute"]), QuotaExhausted),
        (403, json!({"code": "denied", "error": "The team has used all available credits."}), QuotaExhausted),
        (429, worded("Request too large on tokens per min: Limit 900, Requested 1000. Try again in 4s."), TooLarge),
        (413, json!("<html>too big</html>"), TooLarge),
        (429, worded("Over the token rate limit of this tier. Retry after 86400 seconds."), TooLarge),
        (429, google("", &["RequestsPerMinute", "RequestsPerDayPerModel"]), QuotaExhausted),
        (429, google("Quota exceeded, limit: 0, model: pro", &["RequestsPerMinute"]), QuotaExhausted),
        (429, google("You exceeded your current quota; see billing. limit: 0.5", &["RequestsPerMinute"]), Throttled),
        (429, json!([google("Resource has been exhausted.", &["RequestsPerMinute"])]), Throttled),
        (400, coded("context_length_exceeded"), ContextLength),
        (400, json!({"error": {"code": 400, "type": "exceed_context_size_error"}}), ContextLength),
        (400, worded("The input token count (9) exceeds the maximum (8)."), ContextLength),
        (429, json!({"message": "Too many tokens; reduce the length of the messages."}), Throttled),
        (400, coded("content_policy_violation"), ContentFilter),
        (
            403,
            json!({"error": {"code": 403, "metadata": {"flagged_input": "my credit balance is too low"}}}),
            ContentFilter,
        ),
        (529, json!(""), Overloaded),
        (498, json!(""), Overloaded),
        (503, json!({"error": "busy"}), Overloaded),
        (429, coded("flex_unavailable"), Overloaded),
        (429, json!({"message": "Full.", "code": 3505}), Overloaded),
        (429, worded("We are seeing high demand."), Overloaded),
        (429, json!({"error": {"code": 429, "message": "Resource exhausted."}}), Overloaded),
        (429, worded("Limit reached: free-models-per-day"), QuotaExhausted),
        (429, worded("Limit reached on requests per day. Try again in 3.5s."), Throttled),
        (429, worded("Try again in 5m1s."), QuotaExhausted),
        (429, worded("Try again in 5m0s."), Throttled),
        (
            429,
            json!({"message": "Tokens per minute exceeded", "param": "quota", "code": "token_quota_exceeded"}),
            Throttled,
        ),
        (429, json!("<html>slow down</html>"), Throttled),
        (401, typed("invalid_request_error"), Auth),
        (400, json!({"error": {"code": 400, "details": [{"reason": "API_KEY_INVALID"}]}}), Auth),
        (404, json!(""), NotFound),
        (400, json!({"type": "invalid_model", "message": "Unknown."}), NotFound),
        (408, json!(""), ServerError),
        (424, json!(""), ServerError),
        (522, json!("<html>credit balance is too low</html>"), ServerError),
        (422, json!({"message": {"detail": [{"input": "prompt is too long"}]}}), InvalidRequest),
        (200, json!({"error": {"code": 502}}), ServerError),
        (200, json!({"error": {"code": "429"}}), Throttled),
        (200, typed("overloaded_error"), Overloaded),
        (200, typed("rate_limit_error"), Throttled),
        (200, typed("invalid_request_error"), InvalidRequest),
        (200, typed("something_new"), ServerError),
        (200, json!({"type": "error", "code": "context_length_exceeded"}), ContextLength),
        (
            200,
            json!({"type": "response.failed", "response": {"error": {"code": "insufficient_quota"}}}),
            QuotaExhausted,
        ),
    ];
    for (status, body, class) in cases {
        assert_eq!(sort(status, &[], &body).class, class, "{status} {body}");
    }
}

#[test]
fn the_wait_is_read_in_every_spelling_and_in_order() {
    let (plain, date) = (worded("Slow down."), ("date", "Fri, 15 Jan 2027 07:00:00 GMT"));
    let echoed = json!({"error": {"metadata": {"headers": {"X-RateLimit-Reset": "1800000042000"}}}});
    let cases = [
        (vec![("retry-after-ms", "250"), ("retry-after", "1")], worded("Try again in 9s"), Some(0.25)),
        (vec![("retry-after-ms", "soon"), ("retry-after", " 2.5 ")], worded("Try again in 9s"), Some(2.5)),
        (vec![("retry-after", "Fri, 15 Jan 2027 08:00:30 GMT")], plain.clone(), Some(30.0)),
        (vec![("retry-after", "Fri, 15 Jan 2027 07:00:20 GMT"), date], plain.clone(), Some(20.0)),
        (vec![("retry-after", "Fri, 15 Jan 2027 06:00:00 GMT")], plain.clone(), Some(0.0)),
        (vec![], worded("Please try again in 1m42.6s. See the docs."), Some(102.6)),
        (vec![], worded("Retry in 450ms"), Some(0.45)),
        (vec![], worded("Please RETRY AFTER 12 seconds."), Some(12.0)),
        (vec![], json!("try again in 2 minutes"), Some(120.0)),
        (vec![], google("Please retry in 7.8s.", &["RequestsPerMinute"]), Some(7.8)),
        (vec![], google("", &["RequestsPerMinute"]), Some(7.0)),
        (vec![("x-ratelimit-reset", "3")], plain.clone(), Some(3.0)),
        (vec![], echoed, Some(42.0)),
        (vec![("x-ratelimit-reset-tokens", "55s")], plain.clone(), None),
    ];
    for (headers, body, wait) in cases {
        let found = sort(429, &headers, &body).wait;
        assert_eq!(
            found.map(|wait| (wait * 1000.0).round()),
            wait.map(|wait: f64| (wait * 1000.0).round()),
            "{headers:?} {body}"
        );
    }
    for nonsense in ["-5", "NaN", "inf", "1e400", "99999999999999999999", "", "soon"] {
        assert_eq!(sort(429, &[("retry-after", nonsense)], &plain), Throttled.into(), "{nonsense}");
    }
    assert_eq!(sort(429, &[("retry-after", "5")], &coded("insufficient_quota")).wait, None);
}

#[test]
fn a_refusal_can_name_its_limit() {
    let rate = |resource, period, limit| NamedLimit::Rate { resource, period, limit };
    for (body, named) in [
        (
            google("", &["GenerateContentInputTokensPerModelPerMinute"]),
            rate(Resource::InputTokens, Period::Minute, 15.0),
        ),
        (google("", &["GenerateRequestsPerMinutePerProject"]), rate(Resource::Requests, Period::Minute, 15.0)),
        (google("", &["GenerateRequestsPerDayPerProject"]), NamedLimit::PacificDay),
        (
            worded("On tokens per day (TPD): Limit 9000, Used 8990. Try again in 9s."),
            rate(Resource::Tokens, Period::Day, 9000.0),
        ),
        (
            worded("Over the rate limit of 8,000 output tokens per minute."),
            rate(Resource::OutputTokens, Period::Minute, 8000.0),
        ),
        (worded("Too many concurrent requests."), NamedLimit::Concurrency),
    ] {
        assert_eq!(sort(429, &[], &body).named, Some(named), "{body}");
    }
}
