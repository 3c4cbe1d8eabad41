//! Credentials go only to their own provider, and prompts are never logged.

use bytes::Bytes;
use http::Request;
use serde_json::json;
use tidegate_engine::config::Settings;
use tidegate_wire::{Api, Endpoint};

use crate::client::{CHAT, chat, chat_with, get, post};
use crate::harness::Rig;
use crate::keys::Keys;
use crate::mock::{Mock, Script, pause};
use crate::routes::route;

#[tokio::test(start_paused = true)]
async fn a_request_goes_to_its_own_vendor_or_to_none() {
    let (mock, mut settings) = (Mock::playing([Script::ok()]), Settings::default());
    settings.add_vendors();
    let rig = Rig::new(settings, mock.dial()).await;
    let login = || post("/v1/oauth/token", r#"{"assertion":"identity"}"#).without("authorization");
    for (ask, host) in [
        (login().header("anthropic-beta", "oauth-2025-04-20"), Some("api.anthropic.com")),
        (login(), Some("api.anthropic.com")),
        (post("/v1/deployments/d/run", "{}").header("anthropic-version", "1"), Some("api.anthropic.com")),
        (post("/v1beta/openai/embeddings", "{}"), Some("generativelanguage.googleapis.com")),
        (post("/v1/rerank", "{}").header("user-agent", "OpenAI/Python 3"), Some("api.openai.com")),
        (post("/v1/rerank", "{}").header("x-tidegate-vendor", "openai"), Some("api.openai.com")),
        (post("/v1/rerank", "{}"), None),
        (get("/v1/files").header("anthropic-version", "1").header("x-goog-api-key", "k"), None),
    ] {
        let before = mock.seen().len();
        let got = ask.to(&rig).await;
        assert_eq!(mock.seen().get(before).map(|seen| &*seen.host), host, "{got:?}");
        assert_eq!(host.is_none(), got.body.contains("x-tidegate-vendor"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_google_key_on_its_compatible_path_does_not_follow_a_route_to_openai() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind(&route("['a/m']")).await;
    post("/v1beta/openai/chat/completions", r#"{"model":"smart"}"#).key("googles").to(&rig).await;
    let seen = &mock.seen()[0];
    assert!(seen.uri == CHAT && !seen.headers.contains_key("authorization"), "{seen:?}");
}

#[tokio::test(start_paused = true)]
async fn the_results_of_a_batch_are_fetched_through_the_gateway() {
    let batch = json!({"id": "b1", "results_url": "https://api.anthropic.com/v1/messages/batches/b1/results"});
    let listed = json!({"data": [batch, {"id": "b2", "results_url": null}]});
    let rig = Mock::playing([batch, listed].map(|body| Script::status(200, &body.to_string()))).behind("").await;
    let one = get("/v1/messages/batches/b1").header("x-stainless-lang", "python").to(&rig).await.json();
    assert_eq!(one["results_url"], "/v1/messages/batches/b1/results");
    let all = get("/v1/messages/batches").header("host", "localhost:8787").to(&rig).await.json();
    assert_eq!(all["data"][0]["results_url"], "http://localhost:8787/v1/messages/batches/b1/results");
    assert!(all["data"][1]["results_url"].is_null());
}

#[tokio::test(start_paused = true)]
async fn a_tidegate_keys_holder_cannot_choose_the_billed_account() {
    let (keys, mock) = (Keys::new(), Mock::playing([Script::ok()]));
    let key = keys.create("crawler", |entry| entry.passthrough = true);
    let rig = keys.before(&mock, "").await;
    for name in ["anthropic-workspace-id", "openai-project", "openai-organization", "x-goog-user-project"] {
        for ask in [chat("hi"), get("/v1/files").header("x-tidegate-vendor", "openai")] {
            assert_eq!(ask.header("x-tidegate-key", &key).header(name, "theirs").to(&rig).await.status, 200);
            assert!(!mock.seen().last().unwrap().headers.contains_key(name));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_that_quotes_the_prompt_reaches_only_its_caller() {
    for (status, code) in [(402, "insufficient_quota"), (429, "rate_limit_exceeded"), (503, "overloaded")] {
        let error = json!({"error": {"code": code, "message": "Cannot serve: the secret plan"}});
        let mock = Mock::playing([Script::status(status, &error.to_string())]);
        let rig = mock.behind(&route("['a/m', 'b/m']")).await;
        chat_with("the secret plan", json!({"model": "smart"})).max_wait("5").to(&rig).await;
        let direct = chat_with("the secret plan", json!({"model": "local/m"})).max_wait("0").to(&rig).await;
        pause(1.0).await;
        let shown = format!("{:?} {}", rig.events, get("/tidegate/v1/calls").to(&rig).await.body);
        assert!(direct.body.contains("secret plan") && !shown.contains("secret plan"), "{shown}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_engine_refuses_a_call_that_has_not_been_authenticated() {
    let mock = Mock::playing([Script::ok()]);
    let request = Request::post(CHAT).body(Bytes::from_static(b"{}")).unwrap();
    let endpoint = Endpoint::of(request.method(), request.uri(), request.headers()).unwrap();
    let reply = mock.behind("").await.engine.call(&endpoint, Api::Chat, request).await;
    assert_eq!((reply.status().as_u16(), mock.seen().len()), (401, 0));
}
