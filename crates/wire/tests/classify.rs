//! Classification of provider errors, without knowing which provider sent them.

use http::{HeaderMap, HeaderName, StatusCode};
use serde_json::{Value, json};
use tidegate_policy::{Class, Class::*, Failure, NamedLimit, Period, Resource, Time};
use tidegate_wire::classify;

/// Fri, 15 Jan 2027 08:00:00 GMT.
const NOW: Time = Time(1_800_000_000.0);

fn failure_of(status: u16, headers: &[(&'static str, &str)], body: &Value) -> Failure {
    let headers: HeaderMap =
        headers.iter().map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap())).collect();
    let body = body.as_str().map_or_else(|| body.to_string(), str::to_owned);
    classify(StatusCode::from_u16(status).unwrap(), &headers, body.as_bytes(), NOW).failure
}

fn with_code(code: &str) -> Value {
    json!({"error": {"code": code, "message": "Something about quota and billing."}})
}

fn with_type(kind: &str) -> Value {
    json!({"type": "error", "error": {"type": kind, "message": "No."}})
}

fn with_message(message: &str) -> Value {
    json!({"error": {"message": message}})
}

fn google(message: &str, quota_ids: &[&str]) -> Value {
    let violations: Value = quota_ids.iter().map(|id| json!({"quotaId": id, "quotaValue": "15"})).collect();
    let details = json!([{"@type": "x/google.rpc.QuotaFailure", "violations": violations}, {"@type": "x/google.rpc.RetryInfo", "retryDelay": "7s"}]);
    json!({"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": message, "details": details}})
}

#[test]
fn every_rule_classifies_its_own_signals() {
    let detailed = |code| json!({"error": {"type": "rate_limit_error", "details": {"error_code": code}}});
    let cases: Vec<(u16, Value, Class)> = vec![
        (402, json!({"error": {"code": 402, "metadata": {"reason": "in_flight_budget_exhausted"}}}), Throttled),
        (402, json!(""), QuotaExhausted),
        (429, with_code("insufficient_quota"), QuotaExhausted),
        (429, with_code("api_key_spend_limit_exceeded"), QuotaExhausted),
        (429, detailed("contract_spend_limit_reached"), QuotaExhausted),
        (429, detailed("a_code_from_next_year"), Throttled),
        (403, with_type("billing_error"), QuotaExhausted),
        (400, with_message("You have Reached Your Specified workspace API usage limits."), QuotaExhausted),
        (400, with_message("Sorry, your credit balance is too low."), QuotaExhausted),
        (429, google("This project is past its spending cap.", &["RequestsPerMinute"]), QuotaExhausted),
        (403, json!({"code": "denied", "error": "The team has used all available credits."}), QuotaExhausted),
        (
            429,
            with_message("Request too large on tokens per min: Limit 900, Requested 1000. Try again in 4s."),
            TooLarge,
        ),
        (413, json!("<html>too big</html>"), TooLarge),
        (429, with_message("Over the token rate limit of this tier. Retry after 86400 seconds."), TooLarge),
        (429, google("", &["RequestsPerMinute", "RequestsPerDayPerModel"]), QuotaExhausted),
        (429, google("Quota exceeded, limit: 0, model: pro", &["RequestsPerMinute"]), QuotaExhausted),
        (429, google("You exceeded your current quota; see billing. limit: 0.5", &["RequestsPerMinute"]), Throttled),
        (429, json!([google("Resource has been exhausted.", &["RequestsPerMinute"])]), Throttled),
        (400, with_code("context_length_exceeded"), ContextLength),
        (400, json!({"error": {"code": 400, "type": "exceed_context_size_error"}}), ContextLength),
        (400, with_message("The input token count (9) exceeds the maximum (8)."), ContextLength),
        (429, json!({"message": "Too many tokens; reduce the length of the messages."}), Throttled),
        (400, with_code("content_policy_violation"), ContentFilter),
        (
            403,
            json!({"error": {"code": 403, "metadata": {"flagged_input": "my credit balance is too low"}}}),
            ContentFilter,
        ),
        (529, json!(""), Overloaded),
        (498, json!(""), Overloaded),
        (503, json!({"error": "busy"}), Overloaded),
        (429, with_code("flex_unavailable"), Overloaded),
        (429, json!({"message": "Full.", "code": 3505}), Overloaded),
        (429, with_message("We are seeing high demand."), Overloaded),
        (429, json!({"error": {"code": 429, "message": "Resource exhausted."}}), Overloaded),
        (429, with_message("Limit reached: free-models-per-day"), QuotaExhausted),
        (429, with_message("Limit reached on requests per day. Try again in 3.5s."), Throttled),
        (429, with_message("Try again in 5m1s."), QuotaExhausted),
        (429, with_message("Try again in 5m0s."), Throttled),
        (
            429,
            json!({"message": "Tokens per minute exceeded", "param": "quota", "code": "token_quota_exceeded"}),
            Throttled,
        ),
        (429, json!("<html>slow down</html>"), Throttled),
        (401, with_type("invalid_request_error"), Auth),
        (400, json!({"error": {"code": 400, "details": [{"reason": "API_KEY_INVALID"}]}}), Auth),
        (404, json!(""), NotFound),
        (400, json!({"type": "invalid_model", "message": "Unknown."}), NotFound),
        (408, json!(""), ServerError),
        (424, json!(""), ServerError),
        (522, json!("<html>credit balance is too low</html>"), ServerError),
        (422, json!({"message": {"detail": [{"input": "prompt is too long"}]}}), InvalidRequest),
        (200, json!({"error": {"code": 502}}), ServerError),
        (200, json!({"error": {"code": "429"}}), Throttled),
        (200, with_type("overloaded_error"), Overloaded),
        (200, with_type("rate_limit_error"), Throttled),
        (200, with_type("invalid_request_error"), InvalidRequest),
        (200, with_type("something_new"), ServerError),
        (200, json!({"type": "error", "code": "context_length_exceeded"}), ContextLength),
        (
            200,
            json!({"type": "response.failed", "response": {"error": {"code": "insufficient_quota"}}}),
            QuotaExhausted,
        ),
    ];
    for (status, body, class) in cases {
        assert_eq!(failure_of(status, &[], &body).class, class, "{status} {body}");
    }
}

fn assert_messages(class: Class, cases: &[(u16, &str)]) {
    let wrong =
        cases.iter().map(|(status, message)| (failure_of(*status, &[], &with_message(message)).class, status, message));
    let wrong: Vec<_> = wrong.filter(|(found, ..)| *found != class).collect();
    assert!(wrong.is_empty(), "not {class:?}: {wrong:#?}");
}

#[test]
fn a_failed_response_is_classified_by_its_code() {
    let callers = "invalid_prompt data_residency_mismatch invalid_image invalid_image_format invalid_base64_image \
        invalid_image_url image_too_large image_too_small image_parse_error invalid_image_mode image_file_too_large \
        unsupported_image_media_type empty_image_file failed_to_download_image image_file_not_found invalid_request";
    for (codes, class) in [
        (callers, InvalidRequest),
        ("bio_policy misalignment_policy_violation image_content_policy_violation", ContentFilter),
        ("server_error vector_store_timeout request_timeout a_code_from_next_year", ServerError),
        ("server_overloaded flex_unavailable UNAVAILABLE", Overloaded),
        ("rate_limit_exceeded ThrottlingException Throttling.RateQuota", Throttled),
        ("usage_limit_exceeded Arrearage", QuotaExhausted),
        ("invalid_api_key InvalidApiKey UNAUTHENTICATED", Auth),
        ("resource_not_found DeploymentNotFound", NotFound),
    ] {
        for code in codes.split(' ') {
            let response = json!({"status": "failed", "error": {"code": code, "message": "It failed."}});
            let event = json!({"type": "response.failed", "response": response});
            assert_eq!(
                [failure_of(200, &[], &response).class, failure_of(200, &[], &event).class],
                [class; 2],
                "{code}"
            );
        }
    }
}

#[test]
fn an_error_code_can_override_the_status() {
    let detailed = |kind, code| json!({"error": {"type": kind, "details": {"error_code": code}}});
    let both = json!({"error": {"type": "internal_error", "code": "invalid_request_error"}});
    let relayed = |raw: Value| json!({"error": {"code": 400, "message": "Provider returned error", "metadata": {"raw": raw.to_string()}}});
    for (status, body, class) in [
        (403, detailed("permission_error", "organization_media_urls_disabled"), InvalidRequest),
        (400, detailed("invalid_request_error", "claude_code_key_creator_not_member"), Auth),
        (429, with_type("exceeded_current_quota_error"), QuotaExhausted),
        (429, with_type("engine_overloaded_error"), Overloaded),
        (403, with_code("rateLimitExceeded"), Throttled),
        (400, with_code("data_inspection_failed"), ContentFilter),
        (500, with_code("invalid_image"), InvalidRequest),
        (502, with_code("invalid_image"), ServerError),
        (500, both.clone(), ServerError),
        (200, both, ServerError),
        (200, json!({"error": "`top_p` must be below 1", "error_type": "validation"}), InvalidRequest),
        (500, json!({"detail": {"message": "Insufficient balance"}}), QuotaExhausted),
        (400, relayed(with_message("prompt is too long: 9 tokens > 8 maximum")), ContextLength),
        (400, relayed(with_message("Your credit balance is too low.")), InvalidRequest),
    ] {
        assert_eq!(failure_of(status, &[], &body).class, class, "{status} {body}");
    }
}

#[test]
fn an_empty_balance_is_detected_from_the_message() {
    assert_messages(
        QuotaExhausted,
        &[
            (429, "Your account org-1 <ak-2> is suspended due to insufficient balance, please recharge your account"),
            (429, "余额不足或无可用资源包,请充值。"),
            (412, "Account acme is suspended, possibly due to reaching the monthly spending limit."),
            (403, "Sorry, your account balance is insufficient"),
            (401, "Insufficient credits. Top up to go on."),
            (400, "You have run out of credits."),
            (400, "You do not have enough credits for this call."),
            (500, "insufficient balance (1008)"),
            (200, "Your wallet has no credit left."),
            (400, "Error code: 400 - {'error': {'message': 'Your credit balance is too low.'}}"),
            (
                429,
                "You are using a Trial key, which is limited to 1000 API calls / month. Upgrade for higher rate limits.",
            ),
            (429, "Your request reached organization TPD rate limit, current: 1500246, limit: 1500000"),
        ],
    );
}

#[test]
fn a_throttle_that_mentions_money_or_size_is_a_throttle() {
    assert_messages(
        Throttled,
        &[
            (429, "You exceeded your current quota. Check your plan and billing details."),
            (429, "Rate limit reached. Accounts with insufficient credits have lower limits."),
            (429, "With no credit, you may make 6 calls a minute: 6 RPM."),
            (429, "You may make 20 requests per minute and 1000 per day."),
            (429, "You are using a Trial key, which is limited to 40 API calls / minute."),
            (429, "Slow down, or move to a monthly plan."),
            (429, "Input tokens exceed what is left of this minute."),
            (429, "On tokens per min: Limit 7000, Used 6000, Requested ~1895."),
            (429, "On tokens per min: Limit 7,000, Used 1, Requested 7,000."),
            (429, "Over the limit of 60 requests per minute. Requested 500 tokens."),
            (429, "Over the limit of 30k tokens per minute. Requested 500."),
            (200, "Too many requests, and too many input tokens."),
        ],
    );
    let message = "You exceeded your current quota. See https://vendor.test/model-studio/error-code#token-limit";
    assert_eq!(
        failure_of(429, &[], &json!({"error": {"code": "insufficient_quota", "message": message}})).class,
        Throttled
    );
}

#[test]
fn a_request_above_the_whole_limit_is_too_large() {
    assert_messages(
        TooLarge,
        &[
            (429, "Limit 7000, Used 0, Requested ~7895"),
            (
                429,
                "Rate limit reached on tokens per minute (TPM): Limit 7000, Used 310, Requested 7895. Try again in 9s.",
            ),
            (429, "You requested 12,500 tokens, and your limit is 10,000 per minute."),
            (200, "Rate limit reached on tokens per day: Limit 100000, Used 0, Requested 100001."),
        ],
    );
}

#[test]
fn an_overlong_prompt_is_detected_from_the_message() {
    assert_messages(
        ContextLength,
        &[
            (400, "Invalid request: Your request exceeded model token limit: 262144 (requested: 291351)"),
            (400, "<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 98304]"),
            (400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens."),
            (400, "The input (9000 tokens) is longer than the model's context length (8192 tokens)."),
            (400, "The decoder prompt (length 9000) is longer than the maximum model length of 8192."),
            (400, "The number of tokens to keep from the initial prompt is greater than the context length"),
            (400, "too many tokens: total number of tokens in the prompt cannot exceed 4081"),
            (400, "prompt token count of 9000 exceeds the limit of 8192"),
            (400, "invalid params, context window exceeds limit"),
            (400, "Input is too long for requested model."),
            (400, "Prompt exceeds max length"),
            (400, "Prompt 超长"),
            (400, "Context size has been exceeded."),
            (400, r#"Upstream said {"error": {"message": "This model's maximum context length is 8192 tokens."}}"#),
            (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 6100"),
            (500, "input is too large to process. increase the physical batch size"),
            (500, "the request exceeds the available context size, try increasing it"),
            (200, "prompt too long; exceeded max context length by 12 tokens"),
        ],
    );
}

#[test]
fn bad_keys_unknown_models_and_filters_are_detected_from_the_message() {
    assert_messages(
        Auth,
        &[(400, "Incorrect API key provided: xa***12."), (400, "API key expired."), (200, "invalid api key")],
    );
    assert_messages(
        NotFound,
        &[
            (400, "Model Not Exist"),
            (400, "The model `llama-9` does not exist."),
            (400, "Invalid model name passed in model=llama-9."),
            (400, "vendor/llama-9 is not a valid model ID"),
            (400, "模型不存在，请检查模型代码。"),
            (500, "model 'llama-9' not found"),
        ],
    );
    assert_messages(
        ContentFilter,
        &[(400, "Content Exists Risk"), (400, "Input data may contain inappropriate content.")],
    );
}

#[test]
fn a_500_is_the_callers_fault_only_if_it_says_so() {
    assert_messages(
        InvalidRequest,
        &[
            (
                500,
                "While executing CallExpression:\n{{- raise_exception('After the sys...\nError: Jinja Exception: No.",
            ),
            (500, "Conversation roles must alternate user/assistant/user/assistant/..."),
            (500, "image input is not supported - hint: you may need to provide the mmproj"),
            (500, "tools param requires --jinja flag"),
        ],
    );
    assert_messages(
        ServerError,
        &[
            (500, "context deadline exceeded"),
            (500, "Context size has been exceeded."),
            (500, "Failed to parse tool call arguments as JSON"),
            (500, "Invalid model output."),
            (500, "Insufficient memory on the load balancer."),
            (502, "The upstream has an invalid API key, or an insufficient balance."),
        ],
    );
}

#[test]
fn a_quoted_prompt_does_not_affect_the_class() {
    let prompts = [
        "my credit balance is too low",
        "I'm told: \"insufficient funds\"",
        "余额不足",
        "why is this an invalid API key?",
        "it says model not found",
        "Rate limit reached, the server is overloaded",
        r#"{"message": "Insufficient balance"}"#,
    ];
    for prompt in prompts {
        let messages = [
            format!("Cannot use {}", json!(prompt)),
            format!("1 validation error: Input should be a list [input_value='{prompt}', input_type=str]"),
            format!("messages.0.content: expected a list, got {prompt}"),
        ];
        for message in &messages {
            assert_messages(InvalidRequest, &[(400, message), (422, message)]);
            assert_messages(ServerError, &[(500, message)]);
        }
        let named = json!({"error": {"message": format!("Bad: {prompt}"), "param": "messages[0].content"}});
        assert_eq!(failure_of(400, &[], &named).class, InvalidRequest, "{prompt}");
    }
    assert_messages(
        InvalidRequest,
        &[(400, "Invalid role: 'my prompt is too long'"), (400, "MCP server: invalid API key")],
    );
    assert_messages(Throttled, &[(429, "Slow down. You sent 'I am out of credits, Limit 5, Requested 9'")]);
}

#[test]
fn the_retry_delay_is_read_in_every_format_by_precedence() {
    let (plain, date) = (with_message("Slow down."), ("date", "Fri, 15 Jan 2027 07:00:00 GMT"));
    let echoed = json!({"error": {"metadata": {"headers": {"X-RateLimit-Reset": "1800000042000"}}}});
    let cases = [
        (vec![("retry-after-ms", "250"), ("retry-after", "1")], with_message("Try again in 9s"), Some(0.25)),
        (vec![("retry-after-ms", "soon"), ("retry-after", " 2.5 ")], with_message("Try again in 9s"), Some(2.5)),
        (vec![("retry-after", "Fri, 15 Jan 2027 08:00:30 GMT")], plain.clone(), Some(30.0)),
        (vec![("retry-after", "Fri, 15 Jan 2027 07:00:20 GMT"), date], plain.clone(), Some(20.0)),
        (vec![("retry-after", "Fri, 15 Jan 2027 06:00:00 GMT")], plain.clone(), Some(0.0)),
        (vec![], with_message("Please try again in 1m42.6s. See the docs."), Some(102.6)),
        (vec![], with_message("Retry in 450ms"), Some(0.45)),
        (vec![], with_message("Please RETRY AFTER 12 seconds."), Some(12.0)),
        (vec![], json!("try again in 2 minutes"), Some(120.0)),
        (vec![], with_message("Please wait 59 seconds before retrying."), Some(59.0)),
        (vec![], with_message("Retry after 3 different keys have failed."), None),
        (vec![], google("Please retry in 7.8s.", &["RequestsPerMinute"]), Some(7.8)),
        (vec![], google("", &["RequestsPerMinute"]), Some(7.0)),
        (vec![("x-ratelimit-reset", "3")], plain.clone(), Some(3.0)),
        (vec![], echoed, Some(42.0)),
        (vec![("x-ratelimit-reset-tokens", "55s")], plain.clone(), None),
    ];
    for (headers, body, wait) in cases {
        let found = failure_of(429, &headers, &body).wait;
        assert_eq!(
            found.map(|wait| (wait * 1000.0).round()),
            wait.map(|wait: f64| (wait * 1000.0).round()),
            "{headers:?} {body}"
        );
    }
    for nonsense in ["-5", "NaN", "inf", "1e400", "99999999999999999999", "", "soon"] {
        assert_eq!(failure_of(429, &[("retry-after", nonsense)], &plain), Throttled.into(), "{nonsense}");
    }
    assert_eq!(failure_of(429, &[("retry-after", "5")], &with_code("insufficient_quota")).wait, None);
}

#[test]
fn a_rate_limit_error_can_name_its_limit() {
    let rate = |resource, period, limit| NamedLimit::Rate { resource, period, limit };
    for (body, named) in [
        (
            google("", &["GenerateContentInputTokensPerModelPerMinute"]),
            rate(Resource::InputTokens, Period::Minute, 15.0),
        ),
        (google("", &["GenerateRequestsPerMinutePerProject"]), rate(Resource::Requests, Period::Minute, 15.0)),
        (google("", &["GenerateRequestsPerDayPerProject"]), NamedLimit::PacificDay),
        (
            with_message("On tokens per day (TPD): Limit 9000, Used 8990. Try again in 9s."),
            rate(Resource::Tokens, Period::Day, 9000.0),
        ),
        (
            with_message("Over the rate limit of 8,000 output tokens per minute."),
            rate(Resource::OutputTokens, Period::Minute, 8000.0),
        ),
        (with_message("Too many concurrent requests."), NamedLimit::Concurrency),
    ] {
        assert_eq!(failure_of(429, &[], &body).named, Some(named), "{body}");
    }
}
