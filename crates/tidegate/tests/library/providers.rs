//! What each provider receives: its own fields, its reasoning signatures, and only its own API key.

use serde_json::{Value, json};
use tidegate::{AnthropicBackend, GeminiBackend, Message, OpenAIBackend, Request, RouteBackend};

use crate::harness::KEY;
use crate::mock::{Mock, Script};
use crate::support::*;

fn follow_up(reply: &tidegate::Reply) -> [Message; 3] {
    [Message::user("Hello"), reply.message.clone(), Message::tool_result(&reply.tool_calls[0], "06:12")]
}

fn named(events: &[Value]) -> Script {
    let event = |event: &Value| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap());
    events.iter().map(event).fold(Script::stream(), Script::send)
}

#[tokio::test(start_paused = true)]
async fn anthropic_gets_its_own_fields_blocks_and_signed_thinking() {
    let thinking = json!({"type": "thinking", "thinking": "Let me see.", "signature": "c2ln"});
    let (redacted, call) = (
        json!({"type": "redacted_thinking", "data": "x"}),
        json!({"type": "tool_use", "id": "toolu_1", "name": "f", "input": {}}),
    );
    let start = |index, block: &Value| json!({"type": "content_block_start", "index": index, "content_block": block});
    let more = |delta| json!({"type": "content_block_delta", "index": 0, "delta": delta});
    let streamed = named(&[
        start(0, &json!({"type": "thinking", "thinking": "", "signature": ""})),
        more(json!({"type": "thinking_delta", "thinking": "Let me "})),
        more(json!({"type": "thinking_delta", "thinking": "see."})),
        more(json!({"type": "signature_delta", "signature": "c2ln"})),
        start(1, &redacted),
        start(2, &call),
        json!({"type": "content_block_stop", "index": 2}),
        json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}}),
        json!({"type": "message_stop"}),
    ]);
    let whole =
        Script::status(200, &json!({"content": [thinking, redacted, call], "stop_reason": "tool_use"}).to_string());
    for script in [streamed, whole] {
        let mock = Mock::playing([script]);
        let llm =
            built(AnthropicBackend::builder("claude-x").base_url(URL).api_key("k").hub(&hub(mock.dial(), "").await));
        let cached = json!([{"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral"}}]);
        let document = json!([{"type": "document", "source": {"type": "file", "file_id": "file_1"}}]);
        let messages =
            [json!({"role": "system", "content": cached}).into(), json!({"role": "user", "content": document}).into()];
        let reply = llm.complete(Request::new(&messages).set("thinking", json!({"type": "adaptive"}))).await.unwrap();
        let first = sent(&mock, 0);
        assert_eq!((&first["system"], &first["messages"][0]["content"]), (&cached, &document));
        assert_eq!((&first["thinking"]["type"], &first["max_tokens"]), (&json!("adaptive"), &json!(8192)));
        assert_eq!((&*reply.text, &mock.seen()[0].headers["x-api-key"]), ("", &"k".parse().unwrap()));

        llm.complete(follow_up(&reply)).await.unwrap();
        assert_eq!(sent(&mock, 1)["messages"][1]["content"], json!([thinking, redacted, call]));
    }
}

#[tokio::test(start_paused = true)]
async fn gemini_gets_its_signature_back_and_its_own_settings_beside_the_portable_ones() {
    let part = json!({"functionCall": {"name": "f", "args": {}}, "thoughtSignature": "c2ln"});
    let mock = Mock::playing([events(
        Script::stream(),
        &[json!({"candidates": [{"content": {"parts": [part]}, "finishReason": "STOP"}]})],
    )]);
    let llm = built(GeminiBackend::builder("gemini-3").base_url(URL).api_key("k").hub(&hub(mock.dial(), "").await));
    let own = json!({"thinkingConfig": {"thinkingLevel": "low"}});
    let reply = llm.complete(Request::new(&hello()).max_tokens(50).set("generationConfig", &own)).await.unwrap();
    assert_eq!(
        sent(&mock, 0)["generationConfig"],
        json!({"maxOutputTokens": 50, "thinkingConfig": own["thinkingConfig"]})
    );
    assert_eq!(mock.seen()[0].uri, "/v1beta/models/gemini-3:streamGenerateContent?alt=sse");

    llm.complete(follow_up(&reply)).await.unwrap();
    let contents = &sent(&mock, 1)["contents"];
    assert_eq!(contents[1]["parts"][0]["thoughtSignature"], "c2ln");
    assert_eq!(contents[2]["parts"][0]["functionResponse"]["name"], "f");
}

#[tokio::test(start_paused = true)]
async fn a_compatible_server_gets_the_request_as_written_and_its_reasoning_back() {
    let call = json!({"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}});
    let pieces =
        [json!({"reasoning_content": "Let me "}), json!({"reasoning_content": "see."}), json!({"tool_calls": [call]})];
    let (mock, llm) =
        scripted([ending(events(Script::stream(), &pieces.map(delta)), "tool_calls")], retries_without_jitter(0)).await;
    let schema = serde_json::value::RawValue::from_string(r#"{"properties":{"z":{},"a":{}}}"#.into()).unwrap();
    let request = Request::new(&hello()).max_tokens(5).set("seed", 1).tool("f", "", &schema).tool("g", "", json!({}));
    let reply = llm.complete(request).await.unwrap();
    let first = sent(&mock, 0);
    assert_eq!(
        (&first["max_tokens"], &first["seed"], &first["tools"][1]["function"]["name"]),
        (&json!(5), &json!(1), &json!("g"))
    );
    assert!(mock.seen()[0].body.contains(schema.get()));

    llm.complete(follow_up(&reply)).await.unwrap();
    assert_eq!(sent(&mock, 1)["messages"][1]["reasoning_content"], "Let me see.");
}

#[tokio::test(start_paused = true)]
async fn an_api_key_from_the_environment_goes_only_to_the_sdks_default_base_url() {
    let mock = Mock::playing([answer("Hi")]);
    let hub = hub(mock.dial(), "").await;
    for (given, in_variable, host, has_key) in [
        (None, None, "api.openai.com", true),
        (Some("https://api.openai.com/v1/"), None, "api.openai.com", true),
        (None, Some(URL), "provider.test", true),
        (Some("http://ollama.test:11434"), Some(URL), "ollama.test", false),
    ] {
        let variables = |name: &str| match name {
            "OPENAI_API_KEY" => Some("sk-ambient\n".to_owned()),
            "OPENAI_BASE_URL" => in_variable.map(str::to_owned),
            _ => None,
        };
        let builder =
            given.into_iter().fold(OpenAIBackend::builder("gpt-5").hub(&hub), |builder, url| builder.base_url(url));
        builder.build_in(&variables).unwrap().complete(Request::new(&hello()).max_tokens(5)).await.unwrap();
        let seen = mock.seen().pop().unwrap();
        assert_eq!((&*seen.host, &*seen.uri), (host, "/v1/chat/completions"));
        assert_eq!(seen.headers.get("authorization").map(|key| key == "Bearer sk-ambient"), has_key.then_some(true));
        assert_eq!(seen.body.contains("max_completion_tokens"), host == "api.openai.com");
    }
}

#[tokio::test(start_paused = true)]
async fn a_configured_key_is_used_unless_the_backend_has_its_own() {
    let mock = Mock::playing([answer("Hi")]);
    let hub =
        hub(mock.dial(), &format!("[providers.main]\nkind = 'openai'\nbase_url = '{URL}'\napi_key_env = 'KEY'")).await;
    built(OpenAIBackend::builder("main/auto").base_url(URL).hub(&hub)).complete(hello()).await.unwrap();
    built(openai(&hub)).complete(hello()).await.unwrap();
    let keys: Vec<_> = mock.seen().iter().map(|seen| seen.headers["authorization"].clone()).collect();
    assert_eq!(keys, [&format!("Bearer {KEY}"), "Bearer sk-callers-own"]);
    assert_eq!(sent(&mock, 0)["model"], "main/auto");
}

#[tokio::test(start_paused = true)]
async fn a_route_uses_its_first_targets_api_and_falls_back_across_vendors() {
    let toml = "[providers.claude]\nkind = 'anthropic'\nbase_url = 'http://claude.test'\napi_key_env = 'KEY'\n\
                [providers.local]\nkind = 'ollama'\nbase_url = 'http://local.test'\n\
                [routes.smart]\ntargets = ['claude/haiku', 'local/llama']";
    let mock =
        Mock::new(
            |_, seen| if seen.host == "claude.test" { Script::error(529, "overloaded_error") } else { answer("Hi") },
        );
    let llm = built(RouteBackend::builder("smart").hub(&hub(mock.dial(), toml).await));
    let reply = llm.complete(Request::new(&hello()).set("top_k", 5)).await.unwrap();
    assert_eq!((&*reply.text, &*reply.served_by, &*reply.dropped), ("Hi", "local/llama", &["top_k".to_owned()][..]));
    assert_eq!((&sent(&mock, 0)["model"], &sent(&mock, 0)["top_k"]), (&json!("haiku"), &json!(5)));
    assert!(!format!("{:?}", mock.seen().last().unwrap().headers.keys().collect::<Vec<_>>()).contains("key"));
}
