//! Malformed input is refused before anything is sent, with an error that names the field.

use serde_json::{Value, json};
use tidegate::{
    AnthropicBackend, Error, GeminiBackend, Message, Need, OpenAIBackend, Request, RetryPolicy, RouteBackend, Scope,
    Service,
};

use crate::support::*;

fn field<T>(result: Result<T, Error>) -> String {
    match result.map(drop) {
        Err(Error::InvalidInput(input)) => input.field,
        other => panic!("{other:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn malformed_messages_and_options_are_refused_with_the_field_name() {
    let (mock, llm) = scripted([answer("Hi")], retries_without_jitter(0)).await;
    let after_hello = |message: Value| Request::new(&[Message::user("Hello"), message.into()]);
    let plain = || Request::new(&hello());
    for (request, name) in [
        (Request::new(&[]), "messages"),
        (Request::from_json("\"Hello\"".into()), "messages"),
        (Request::from_json("[".repeat(100_000)), "messages"),
        (Request::new(&[Message::user("x".repeat(65 << 20))]), "messages"),
        (after_hello(json!("Hello")), "messages[1]"),
        (after_hello(json!({"content": "Hi"})), "messages[1].role"),
        (after_hello(json!({"role": "usr", "content": "Hi"})), "messages[1].role"),
        (after_hello(json!({"role": "user"})), "messages[1].content"),
        (after_hello(json!({"role": "user", "content": 5})), "messages[1].content"),
        (after_hello(json!({"role": "user", "content": [{"type": "text"}]})), "messages[1].content[0].text"),
        (
            after_hello(json!({"role": "user", "content": [{"type": "image_url", "image_url": "u"}]})),
            "messages[1].content[0].image_url",
        ),
        (after_hello(json!({"role": "tool", "content": "Hi"})), "messages[1].tool_call_id"),
        (
            after_hello(
                json!({"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": {}}}]}),
            ),
            "messages[1].tool_calls[0].function.arguments",
        ),
        (plain().temperature(f64::NAN), "temperature"),
        (plain().temperature(-1.0), "temperature"),
        (plain().top_p(1.5), "top_p"),
        (plain().max_tokens(0), "max_tokens"),
        (plain().set("max_tokens", -5), "max_tokens"),
        (plain().set("n", 2), "n"),
        (plain().set("model", "other"), "model"),
        (plain().set("tools", json!([{"name": "f"}])), "tools[0].function"),
        (plain().header("x-note", "a\r\nb: c"), "headers"),
    ] {
        assert_eq!(field(llm.complete(request).await), name);
    }
    assert_eq!(field(Scope::default().profile("urgent").unwrap().run(llm.complete(hello())).await), "profile");
    assert_eq!(field(llm.reserve(Need::default()).await), "calls");
    assert_eq!(field(llm.reserve(Need { calls: Some(1), tokens: Some(0) }).await), "tokens");
    assert!(mock.seen().is_empty());
}

#[test]
fn malformed_settings_are_refused_with_the_field_name() {
    let (unset, nan) = (&|_: &str| None, RetryPolicy { factor: f64::NAN, ..RetryPolicy::default() });
    let local = || OpenAIBackend::builder("m").base_url(URL);
    assert_eq!(field(local().retry(nan).build_in(unset)), "factor");
    assert_eq!(field(local().api_key("sk-a\nb").build_in(unset)), "api_key");
    assert_eq!(field(local().base_url("localhost:11434").build_in(unset)), "base_url");
    assert_eq!(field(local().timeout(secs(0.0)).build_in(unset)), "timeout");
    assert_eq!(field(OpenAIBackend::builder(" ").build_in(unset)), "model");
    assert_eq!(field(AnthropicBackend::builder("m").build_in(unset)), "api_key");
    assert_eq!(field(GeminiBackend::builder("../files?x=").api_key("k").build_in(unset)), "model");
    assert_eq!(field(RouteBackend::builder("smart").build_in(unset)), "route");
    assert_eq!(field(Scope::default().agent("a\r\nx-tidegate-profile: batch")), "agent");
    assert_eq!(field(Service::builder("search").rpm(0).build()), "rpm");
    assert_eq!(field(Service::builder("search").burst(secs(1.0)).build()), "burst");
}
