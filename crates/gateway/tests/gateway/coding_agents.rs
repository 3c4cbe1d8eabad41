//! What coding agents need of a gateway: errors that they act on, token counts, names, and paths with no version.

use serde_json::{Value, json};

use crate::client::{TestRequest, chat_with, get, post};
use crate::mock::{Mock, Script};
use crate::routes::route;

const OVERFLOW: &str =
    "This model's maximum context length is 128000 tokens. Your messages resulted in 130,500 tokens.";
const COUNTS: [(&str, &str); 3] = [
    ("/v1/messages/count_tokens", "input_tokens"),
    ("/v1/responses/input_tokens", "input_tokens"),
    ("/v1beta/models/smart:countTokens", "totalTokens"),
];

fn claude_code() -> TestRequest {
    let body = json!({"model": "smart", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]});
    post("/v1/messages", body.to_string()).header("user-agent", "claude-cli/2.1.361 (external, cli)")
}

fn codex() -> TestRequest {
    post("/v1/responses", r#"{"model":"smart","input":"hi"}"#).header("user-agent", "codex_exec/0.182.0")
}

fn gemini_cli() -> TestRequest {
    post("/v1beta/models/smart:generateContent", r#"{"contents":[{"role":"user","parts":[{"text":"hi"}]}]}"#)
        .header("user-agent", "GeminiCLI/0.72.0")
        .header("x-goog-api-client", "google-genai-sdk/1.30.0")
}

fn failing(status: u16, message: &str) -> Script {
    Script::status(status, &json!({"error": {"message": message}}).to_string())
}

fn message(body: Value) -> String {
    body["error"]["message"].as_str().unwrap().to_owned()
}

#[tokio::test(start_paused = true)]
async fn an_overflow_has_the_form_of_the_callers_own_vendor_whichever_target_sent_it() {
    for target in ["['b/small']", "['claude/small']"] {
        let rig = Mock::playing([failing(500, OVERFLOW)]).behind(&route(target)).await;
        let [claude, codex, gemini] =
            [claude_code().to(&rig).await, codex().to(&rig).await, gemini_cli().to(&rig).await];
        for got in [&claude, &codex, &gemini] {
            assert_eq!(got.verdict(), (400, "context_length", "false"), "{target}");
            assert!(message(got.json()).ends_with(OVERFLOW));
        }
        assert!(message(claude.json()).starts_with("prompt is too long: 130500 tokens > 128000 maximum"));
        assert_eq!(codex.json()["error"]["code"], "context_length_exceeded");
        assert!(message(gemini.json()).starts_with("The input token count exceeds the maximum number of tokens"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_that_an_agent_already_acts_on_is_unchanged() {
    let lower_cap = "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000";
    for (ask, target, status, error) in [
        (claude_code(), "['claude/m']", 400, json!({"message": "prompt is too long: 2000 tokens > 1000 maximum"})),
        (claude_code(), "['claude/m']", 400, json!({"message": lower_cap})),
        (codex(), "['b/m']", 429, json!({"type": "usage_limit_reached", "resets_at": 1_800_003_600})),
    ] {
        let body = json!({"error": error, "request_id": "r1"}).to_string();
        let got = ask.to(&Mock::playing([Script::status(status, &body)]).behind(&route(target)).await).await;
        assert_eq!((got.status, got.body), (status, body));
    }
}

#[tokio::test(start_paused = true)]
async fn an_agent_is_told_to_compact_when_only_a_smaller_target_is_up() {
    let mock = Mock::new(|_, seen| if seen.host == "b" { failing(400, OVERFLOW) } else { Script::error(503, "") });
    let tiny = "[prices.tiny]\ninput = 1\noutput = 1\nmax_input = 1";
    for targets in ["['claude/big', 'b/small']", "['claude/big', 'b/tiny']"] {
        let rig = mock.behind(&format!("{}{tiny}", route(targets))).await;
        let claude = claude_code().to(&rig).await;
        assert_eq!((claude.verdict(), claude.header("retry-after")), ((400, "context_length", "false"), ""));
        assert!(message(claude.json()).starts_with("prompt is too long"), "{}", claude.body);
        assert_eq!(codex().to(&rig).await.json()["error"]["code"], "context_length_exceeded");
        // Other callers would fail on an overflow, whereas they retry an outage.
        assert_eq!(claude_code().without("user-agent").to(&rig).await.status, 503);
    }
    assert!(!mock.seen().iter().any(|seen| seen.body.contains("tiny")));
}

#[tokio::test(start_paused = true)]
async fn an_overflow_after_the_headers_have_gone_out_is_an_event_that_codex_reads() {
    let late = Script::stream().wait(5.0).send(format!("data: {}\n\n", json!({"error": {"message": OVERFLOW}})));
    let rig = Mock::playing([late]).behind(&route("['claude/small']")).await;
    let got = post("/v1/responses", r#"{"model":"smart","input":"hi","stream":true}"#).to(&rig).await;
    let event: Value = serde_json::from_str(got.body.rsplit_once("data: ").unwrap().1).unwrap();
    assert_eq!((got.status, &event["type"]), (200, &json!("error")));
    assert_eq!(event["error"]["code"], "context_length_exceeded");
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_or_credit_comes_in_words_and_in_a_form_that_is_not_retried() {
    let budget = "[[budgets]]\nscope = 'fleet'\nperiod = 'day'\ntokens = 1";
    let no_credit = Mock::playing([failing(429, "Your credit balance is too low.")]);
    for (extra, target, words) in [(budget, "['b/m']", "the budget of 1 tokens"), ("", "['claude/m']", "credit")] {
        let toml = format!("{}{extra}", route(target));
        let claude = claude_code().to(&no_credit.behind(&toml).await).await;
        assert_eq!((claude.status, claude.header("x-should-retry")), (429, "false"));
        let codex = codex().to(&no_credit.behind(&toml).await).await;
        assert_eq!((codex.status, &codex.json()["error"]["type"]), (429, &json!("usage_limit_reached")));
        let gemini = gemini_cli().to(&no_credit.behind(&toml).await).await;
        assert_eq!(gemini.status, 402);
        for text in [&claude.body, codex.header("x-codex-promo-message"), &gemini.body] {
            assert!(text.contains(words), "{text}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_with_no_plain_message_gets_a_useful_one() {
    let detail = json!([{"loc": ["body", "top_k"], "msg": "Extra inputs are not permitted", "input": "secret"}]);
    let explained = "body.top_k: Extra inputs are not permitted";
    for (body, expected) in [
        (json!({"detail": detail}).to_string(), explained),
        (json!({"object": "error", "message": {"detail": detail}}).to_string(), explained),
        ("".into(), "Tidegate: the provider replied 422 Unprocessable Entity with no message"),
        (
            "<html><title>Blocked</title></html>".into(),
            "Tidegate: the provider replied 422 Unprocessable Entity: Blocked",
        ),
    ] {
        let rig = Mock::playing([Script::status(422, &body)]).behind(&route("['b/m']")).await;
        assert_eq!(message(claude_code().to(&rig).await.json()), expected);
    }
    let rig = Mock::playing([Script::status(403, "")]).behind("").await;
    assert!(message(chat_with("hi", json!({})).to(&rig).await.json()).contains("403 Forbidden with no message"));
}

fn count(path: &str) -> TestRequest {
    let text = "the tide is high ".repeat(250);
    let body = match path.rsplit(['/', ':']).next().unwrap() {
        "count_tokens" => json!({"model": "smart", "messages": [{"role": "user", "content": text}]}),
        "input_tokens" => json!({"model": "smart", "input": text}),
        _ => json!({"generateContentRequest": {"contents": [{"parts": [{"text": text}]}]}}),
    };
    post(path, body.to_string())
}

#[tokio::test(start_paused = true)]
async fn a_route_counts_tokens_at_a_target_that_can_and_otherwise_estimates() {
    let google = "[providers.google]\nkind = 'gemini'\nbase_url = 'http://google'\napi_key_env = 'KEY'";
    let all = route("['b/m', 'claude/m', 'google/m']") + google;
    for ((path, field), other) in COUNTS.into_iter().zip(["['b/m']", "['claude/m']", "['b/m']"]) {
        let exact = Script::status(200, &json!({field: 7}).to_string());
        let got = count(path).to(&Mock::playing([exact.clone()]).behind(&all).await).await;
        assert_eq!((&got.json()[field], got.header("x-tidegate-tokens-estimated")), (&json!(7), ""));
        let invalid = count(path).to(&Mock::playing([failing(400, "Bad role.")]).behind(&all).await).await;
        assert_eq!(invalid.status, 400);

        for (script, toml, sent) in [
            (exact.clone(), &route(other), 0),
            (exact.after(600.0), &all, 1),
            (Script::error(503, ""), &all, 1),
            (Script::error(404, ""), &all, 1),
            (Script::hang_up(), &all, 1),
            (failing(400, "Invalid `signature` in `thinking` block"), &all, 1),
        ] {
            let mock = Mock::playing([script]);
            let got = count(path).to(&mock.behind(toml).await).await;
            assert_eq!((got.status, got.header("x-tidegate-tokens-estimated"), mock.seen().len()), (200, "true", sent));
            assert!((800..1400).contains(&got.json()[field].as_u64().unwrap()) && got.took < 6.0, "{got:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_path_with_no_version_is_handled_like_the_one_with_it() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind("").await;
    for (path, version, is_call) in [
        ("/messages?beta=true", "/v1", true),
        ("/chat/completions", "/v1", true),
        ("/responses", "/v1", true),
        ("/embeddings", "/v1", true),
        ("/models/flash:generateContent", "/v1beta", true),
        ("/messages/count_tokens", "/v1", false),
        ("/models/flash:countTokens", "/v1beta", false),
    ] {
        let got = post(path, r#"{"model":"flash"}"#).to(&rig).await;
        assert_eq!((got.status, got.headers.contains_key("x-tidegate-cost-usd")), (200, is_call), "{path}");
        assert_eq!(mock.seen().last().unwrap().uri, [version, path].concat());
    }
    get("/models").to(&rig).await;
    assert_eq!(mock.seen().last().unwrap().uri, "/v1/models");
}

#[tokio::test(start_paused = true)]
async fn a_codex_session_is_a_task_and_its_threads_are_agents() {
    let rig = Mock::playing([Script::ok()]).behind("").await;
    for (ask, agent, task) in [
        (codex().header("session-id", "s1").header("thread-id", "t1"), "t1", json!("s1")),
        (codex().header("session-id", "s1").header("thread-id", "t1").agent("review"), "review", json!("s1")),
        (codex().header("session-id", &"s".repeat(300)), "codex", Value::Null),
        (gemini_cli(), "gemini-cli", Value::Null),
    ] {
        assert_eq!(ask.to(&rig).await.status, 200);
        let call = &get("/tidegate/v1/calls?limit=1").to(&rig).await.json()["calls"][0];
        assert_eq!((&call["agent"], &call["task"]), (&json!(agent), &task));
    }
}

#[tokio::test(start_paused = true)]
async fn a_guard_stops_a_looping_session_in_words_and_leaves_the_others_alone() {
    let rig = Mock::playing([Script::ok()]).behind("").await;
    let session = |id| codex().header("session-id", id).header("thread-id", id);
    for _ in 0..30 {
        session("stuck").to(&rig).await;
        gemini_cli().to(&rig).await;
    }
    let stopped = session("stuck").to(&rig).await;
    assert_eq!(
        (stopped.verdict(), &stopped.json()["error"]["code"]),
        ((400, "guard", "false"), &json!("invalid_prompt"))
    );
    assert_eq!(session("honest").to(&rig).await.status, 200);
    assert_eq!(gemini_cli().to(&rig).await.header("x-tidegate-error"), "guard");
    let other_gemini = post("/v1beta/models/smart:generateContent", "{}").header("user-agent", "GeminiCLI/0.72.0");
    assert_eq!(other_gemini.to(&rig).await.status, 200);
}
