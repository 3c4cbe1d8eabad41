//! Which provider a request goes to, with which API key, and what is forwarded unchanged.

use serde_json::json;

use crate::client::{CHAT, chat, chat_with, get, post};
use crate::harness::{KEY, Rig, settings};
use crate::mock::{Mock, Script};

async fn with_vendors(mock: &Mock) -> Rig {
    let mut settings = tidegate_engine::config::Settings::default();
    settings.add_vendors();
    Rig::new(settings, mock.dial()).await
}

#[tokio::test(start_paused = true)]
async fn bodies_and_unknown_headers_pass_unchanged_and_tidegate_headers_are_not_forwarded() {
    let body = "{ \"z\":1.0e0, \"model\" : \"m\",\n\"new_field\":{\"b\":1,\"a\":2},\"messages\":[{\"content\":\"half \\ud83d pair\"}]}";
    let answer = " {\"z\":1,\"choices\":[{\"message\":{\"content\":\"\\udc00\"}}]}";
    let mock = Mock::playing([Script::status(200, answer).header("x-request-id", "r1")]);
    let ask = post(CHAT, body).header("openai-beta", "b=1").header("x-tidegate-agent", "a").profile("batch");
    let got = ask.to(&mock.behind("").await).await;
    let seen = &mock.seen()[0];
    assert_eq!((seen.body.as_str(), got.body.as_str()), (body, answer));
    assert_eq!(
        (&seen.headers["openai-beta"], &seen.headers["host"]),
        (&"b=1".parse().unwrap(), &"provider.test".parse().unwrap())
    );
    assert!(!seen.headers.keys().any(|name| name.as_str().starts_with("x-tidegate")));
    let stamps = ["x-request-id", "x-tidegate-attempts", "x-tidegate-queued-ms", "x-tidegate-served-by"]
        .map(|name| got.header(name));
    assert_eq!(stamps, ["r1", "1", "0", "upstream/m"]);
}

#[tokio::test(start_paused = true)]
async fn each_api_goes_to_its_own_vendor_and_no_api_key_goes_to_another_vendor() {
    let mock = Mock::playing([Script::ok()]);
    let rig = with_vendors(&mock).await;
    for (ask, host) in [
        (chat("hi"), "api.openai.com"),
        (post("/v1/messages?beta=true", "{}"), "api.anthropic.com"),
        (post("/v1beta/models/m:generateContent", "{}"), "generativelanguage.googleapis.com"),
        (get("/v1/models"), "api.openai.com"),
        (get("/v1/models").header("anthropic-version", "2023-06-01"), "api.anthropic.com"),
        (get("/v1/files").header("x-goog-api-key", "k"), "generativelanguage.googleapis.com"),
    ] {
        assert_eq!(ask.to(&rig).await.status, 200);
        assert_eq!(mock.seen().last().unwrap().host, host);
    }
    let sent = mock.seen().len();
    assert_eq!(chat("hi").header("api-key", "azure-key").to(&rig).await.status, 404);
    assert_eq!(chat("hi").header("authorization", "Bearer sk-ant-api03-abc").to(&rig).await.status, 401);
    assert_eq!(mock.seen().len(), sent);
}

#[tokio::test(start_paused = true)]
async fn a_model_can_name_its_provider_and_gets_that_providers_key() {
    let toml = "
        [providers.zeta]\nkind = 'openrouter'
        [providers.alpha]\nkind = 'groq'\napi_key_env = 'KEY'
        [providers.google]\nkind = 'gemini'\napi_key_env = 'KEY'";
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind(toml).await;
    let named = post(CHAT, r#"{"a":1,"model":"alpha/meta/llama","b":2}"#).header("x-api-key", "callers").to(&rig).await;
    chat_with("hi", json!({"model": "openai/gpt-4o"})).to(&rig).await;
    post("/v1beta/models/google/flash:generateContent?key=callers&alt=json", "{}").to(&rig).await;
    let [groq, first, gemini] = &mock.seen()[..] else { panic!() };
    assert_eq!(
        (groq.uri.as_str(), groq.body.as_str()),
        ("/openai/v1/chat/completions", r#"{"a":1,"model":"meta/llama","b":2}"#)
    );
    assert!(groq.headers["authorization"] == format!("Bearer {KEY}") && !groq.headers.contains_key("x-api-key"));
    assert_eq!(named.header("x-tidegate-served-by"), "alpha/meta/llama");
    assert!(
        first.host == "openrouter.ai"
            && first.body.contains("openai/gpt-4o")
            && first.headers["authorization"] == "Bearer sk-callers-own"
    );
    assert!(gemini.uri == "/v1beta/models/flash:generateContent?alt=json" && gemini.headers["x-goog-api-key"] == KEY);
    chat_with("hi", json!({"model": "google/flash"})).to(&rig).await;
    assert_eq!(mock.seen()[3].uri, "/v1beta/models/flash:generateContent", "another dialect's call is translated");
    assert_eq!(post("/v1/messages", "{}").to(&rig).await.status, 404, "with providers in the file, no other is called");
}

#[tokio::test(start_paused = true)]
async fn an_azure_deployment_is_one_pool_whichever_token_calls_it() {
    let mock = Mock::playing([&Script::answer_then_throttle(Script::ok(), 9.0)[..], &[Script::ok()]].concat());
    let rig = mock.behind("[providers.az]\nkind = 'azure'\nbase_url = 'https://team.azure.test/openai/v1/'").await;
    let path = |deployment| format!("/openai/deployments/{deployment}/chat/completions?api-version=2024-10-21");
    for _ in 0..2 {
        post(&path("prod"), "{}").header("authorization", "Bearer eyJ-first").max_wait("0").to(&rig).await;
    }
    post(&path("other"), "{}").header("api-key", "azure-key").to(&rig).await;
    post(&path("prod"), "{}").header("authorization", "Bearer eyJ-second").to(&rig).await;
    chat("hi").to(&rig).await;
    assert_eq!(mock.times(), [0.0, 0.0, 0.0, 9.0, 9.0]);
    let seen = mock.seen().split_off(1);
    assert_eq!((&seen[1].uri, seen[3].uri.as_str()), (&path("other"), "/openai/v1/chat/completions"));
    assert!(seen[1].headers["api-key"] == "azure-key" && seen[2].headers["authorization"] == "Bearer eyJ-second");
}

#[tokio::test(start_paused = true)]
async fn ungoverned_paths_are_retried_only_if_they_have_no_side_effects() {
    let cases =
        [(get("/v1/models"), 2), (post("/v1/messages/count_tokens", "{}"), 2), (post("/v1/batches", "not JSON"), 1)];
    for (ask, sends) in cases {
        let mock = Mock::playing([Script::error(500, ""), Script::status(201, "made")]);
        let got = ask.to(&mock.behind("").await).await;
        assert_eq!((mock.seen().len(), got.status), (sends, if sends == 2 { 201 } else { 500 }));
        assert_eq!(got.header("x-should-retry"), "", "where we have not retried, the SDK decides as it always did");
    }
}

#[tokio::test(start_paused = true)]
async fn a_twenty_megabyte_body_is_retried_and_uploads_have_no_size_limit() {
    let image =
        json!([{"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "A".repeat(20 << 20))}}]);
    let body = json!({"model": "m", "messages": [{"role": "user", "content": image}]}).to_string();
    let answer = json!({"choices": [{"text": "x".repeat(20 << 20)}]}).to_string();
    let mock = Mock::playing([Script::error(500, ""), Script::status(200, &answer)]);
    let rig = mock.behind(&crate::queueing::limited("tpm = 10_000")).await;
    assert!(post(CHAT, body.clone()).to(&rig).await.body == answer && mock.seen()[1].body == body);

    let rig = Rig::new(settings("[server]\nmax_body = '1KB'"), mock.dial()).await;
    assert!(post("/v1/files", body.clone()).to(&rig).await.status == 200 && mock.seen()[2].body == body);
}

#[tokio::test(start_paused = true)]
async fn an_api_key_that_the_provider_echoes_is_redacted_from_replies_and_events() {
    let echo = json!({"error": {"code": "insufficient_quota", "message": format!("No credit on {KEY}.")}}).to_string();
    let content = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
    for (ask, script) in [
        (chat("hi"), Script::status(429, &echo).header("x-debug", KEY)),
        (chat("hi"), Script::stream().send(format!("data: {echo}\n\n"))),
        (chat("hi"), Script::stream().send(content).send(format!("data: {echo}\n\n"))),
        (get("/v1/models"), Script::status(401, &echo)),
    ] {
        let rig = Mock::playing([script]).behind("[providers.main]\nkind = 'openai'\napi_key_env = 'KEY'").await;
        let got = ask.to(&rig).await;
        assert!(got.body.contains("No credit on [redacted]."), "{got:?}");
        assert!(!format!("{got:?} {:?} {:?}", rig.events, rig.engine.settings()).contains(KEY));
    }
}

#[tokio::test(start_paused = true)]
async fn a_redirect_is_handed_back_and_never_followed() {
    let mock = Mock::playing([Script::status(307, "").header("location", "http://elsewhere.test/")]);
    assert_eq!((chat("hi").to(&mock.behind("").await).await.status, mock.seen().len()), (307, 1));
}

#[tokio::test(start_paused = true)]
async fn a_prompt_that_gemini_blocks_is_relayed_as_it_is() {
    let blocked = r#"{"promptFeedback":{"blockReason":"SAFETY"}}"#;
    let mock = Mock::playing([Script::status(200, blocked)]);
    let got = post("/v1beta/models/m:generateContent", "{}").to(&mock.behind("").await).await;
    assert_eq!((got.verdict(), got.body.as_str(), mock.seen().len()), ((200, "content_filter", ""), blocked, 1));
}

#[tokio::test(start_paused = true)]
async fn body_fields_named_like_tidegate_options_and_model_refusals_pass_unchanged() {
    let refusal = r#"{"content":[],"stop_reason":"refusal"}"#;
    let mock = Mock::playing([Script::error(500, ""), Script::status(200, refusal).header("x-debug", KEY)]);
    let rig = mock.behind("[providers.main]\nkind = 'anthropic'\napi_key_env = 'KEY'").await;
    let body = r#"{"model":"m","profile":"none","max_wait":0,"max_retries":0,"reserve":"x","messages":[]}"#;
    let got = post("/v1/messages", body).to(&rig).await;
    assert_eq!((got.status, got.body.as_str(), got.header("x-debug")), (200, refusal, "[redacted]"));
    assert_eq!(mock.seen().iter().map(|seen| &*seen.body).collect::<Vec<_>>(), [body, body]);
}
