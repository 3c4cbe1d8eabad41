//! The cache answers only when no target can, and only for a matching request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};

use crate::client::{TestRequest, chat_with};
use crate::mock::{Mock, Script, pause};
use crate::routes::{route, smart};
use crate::site::Site;

const QUESTION: &str = "What is the capital of Norway?";
const REWORDED: &str = "what's the capital of Norway";

fn whole(message: Value, reason: &str) -> Script {
    Script::status(200, &json!({"choices": [{"index": 0, "message": message, "finish_reason": reason}]}).to_string())
}

fn text() -> Script {
    whole(json!({"role": "assistant", "content": "Oslo."}), "stop")
}

fn streamed(ending: &str) -> Script {
    Script::stream()
        .send("data: {\"choices\":[{\"index\":0,\"delta\":{\"content\":\"Oslo.\"}}]}\n\n")
        .wait(0.1)
        .send(ending)
}

/// A provider that plays `script` until the returned flag is set, and then reports that it has no credit.
fn failing_later(script: Script) -> (Mock, Arc<AtomicBool>) {
    let down = Arc::new(AtomicBool::new(false));
    let switch = down.clone();
    let vectors =
        json!({"data": [{"index": 1, "embedding": [0.6, 0.8]}, {"index": 0, "embedding": [0.6, 0.8]}]}).to_string();
    let mock = Mock::new(move |_, seen| match (seen.uri.ends_with("embeddings"), down.load(Relaxed)) {
        (true, _) => Script::status(200, &vectors),
        (_, true) => Script::error(429, "insufficient_quota"),
        _ => script.clone(),
    });
    (mock, switch)
}

fn cached(mode: &str) -> String {
    format!("{}cache = '{mode}'\n", route("['a/m']"))
}

#[tokio::test(start_paused = true)]
async fn the_cache_is_a_labelled_last_resort_that_survives_a_restart_and_expires() {
    let end = "data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";
    for (ask, script) in
        [(smart(QUESTION), text()), (chat_with(QUESTION, json!({"model": "smart", "stream": true})), streamed(end))]
    {
        let (mock, down) = failing_later(script);
        let (site, toml) = (Site::new(mock.dial()), format!("{}[cache]\nttl = '1m'", cached("exact")));
        let rig = site.replica(&toml).await;
        ask.clone().to(&rig).await;
        let fresh = ask.clone().to(&rig).await;
        assert_eq!((fresh.header("x-tidegate-served-by"), mock.seen().len()), ("a/m", 2));
        rig.engine.close().await;
        down.store(true, Relaxed);
        pause(30.0).await;
        let rig = site.replica(&toml).await;
        let got = ask.clone().to(&rig).await;
        assert_eq!(
            (got.status, &got.body, got.header("content-type")),
            (200, &fresh.body, fresh.header("content-type"))
        );
        assert_eq!(
            ["x-tidegate-served-by", "x-tidegate-cache", "age"].map(|name| got.header(name)),
            ["cache", "exact", "30"]
        );
        pause(31.0).await;
        assert_eq!(ask.to(&rig).await.status, 429);
    }
}

#[tokio::test(start_paused = true)]
async fn the_cache_answers_during_an_outage_without_waiting_for_it_to_end() {
    let mock = Mock::playing([text(), Script::error(503, "")]);
    let rig = mock.behind(&cached("exact")).await;
    for most_seconds in [0.1, 4.0, 4.0, 4.0] {
        let got = smart(QUESTION).to(&rig).await;
        assert!(got.status == 200 && got.took < most_seconds, "{got:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cache_hit_needs_the_same_context_and_an_equivalent_last_user_message() {
    let within = |mut messages: Vec<Value>, last: &str, more: Value| -> TestRequest {
        messages.push(json!({"role": "user", "content": last}));
        let mut fields = json!({"model": "smart", "messages": messages});
        fields.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
        chat_with("", fields)
    };
    for (mode, model, reworded) in [
        ("exact", "", ""),
        ("semantic", "", "semantic"),
        ("semantic", "[cache]\nembedding_model = 'b/embed'", "semantic"),
    ] {
        let (mock, down) = failing_later(text());
        let rig = mock.behind(&format!("{}{model}", cached(mode))).await;
        smart(QUESTION).to(&rig).await;
        pause(1.0).await;
        assert_eq!(mock.seen().len(), 1, "nothing is embedded while the provider is well");
        down.store(true, Relaxed);
        assert_eq!(smart(REWORDED).to(&rig).await.header("x-tidegate-cache"), reworded);
        for miss in [
            smart(QUESTION).header("authorization", "Bearer sk-another-tenant"),
            smart("What is not the capital of Norway?"),
            smart("What is the capital of Sweden?"),
            within(vec![json!({"role": "system", "content": "Lie."})], QUESTION, Value::Null),
            within(vec![], QUESTION, json!({"tools": [{"type": "function", "function": {"name": "f"}}]})),
            within(vec![], QUESTION, json!({"response_format": {"type": "json_object"}})),
            within(vec![], QUESTION, json!({"model": "a/m"})),
        ] {
            assert_eq!(miss.to(&rig).await.status, 429);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tool_calls_errors_and_empty_or_truncated_answers_are_never_cached() {
    let call = json!({"role": "assistant", "content": "Looking.", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]});
    for (stream, script) in [
        (false, whole(call, "tool_calls")),
        (false, whole(json!({"role": "assistant", "content": "Os"}), "length")),
        (false, whole(json!({"role": "assistant", "content": ""}), "stop")),
        (false, Script::error(400, "bad")),
        (true, streamed("")),
    ] {
        let (mock, down) = failing_later(script);
        let (rig, ask) =
            (mock.behind(&cached("semantic")).await, chat_with(QUESTION, json!({"model": "smart", "stream": stream})));
        ask.clone().to(&rig).await;
        pause(1.0).await;
        down.store(true, Relaxed);
        assert_eq!(ask.to(&rig).await.status, 429);
    }
}

#[tokio::test(start_paused = true)]
async fn the_cache_keeps_at_most_max_entries() {
    let (mock, down) = failing_later(text());
    let rig = mock.behind(&format!("{}[cache]\nmax_entries = 20", cached("exact"))).await;
    for question in 0..100 {
        smart(&question.to_string()).to(&rig).await;
        pause(0.01).await;
    }
    down.store(true, Relaxed);
    let mut kept = Vec::new();
    for question in 0..100 {
        kept.extend((smart(&question.to_string()).to(&rig).await.status == 200).then_some(question));
    }
    assert!((15..=20).contains(&kept.len()) && kept.contains(&99), "{kept:?}");
}

#[tokio::test(start_paused = true)]
async fn the_cache_misses_on_failed_200s_caller_set_similarity_and_tool_results() {
    let asked = json!({"role": "user", "content": QUESTION});
    let call = json!({"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]});
    let result = json!({"role": "tool", "tool_call_id": "a", "content": "Oslo"});
    let loosened = smart(REWORDED).header("x-tidegate-similarity", "0").header("x-tidegate-cache", "semantic");
    for (mode, script, again) in [
        ("exact", Script::error(200, "server_error"), smart(QUESTION)),
        ("exact", Script::status(200, ""), smart(QUESTION)),
        ("exact", text(), loosened),
        ("semantic", text(), chat_with(REWORDED, json!({"model": "smart", "similarity": 0}))),
        ("semantic", text(), chat_with("", json!({"model": "smart", "messages": [asked, call, result]}))),
    ] {
        let (mock, down) = failing_later(script);
        let rig = mock.behind(&cached(mode)).await;
        smart(QUESTION).profile("interactive").to(&rig).await;
        down.store(true, Relaxed);
        pause(30.0).await;
        assert_eq!(again.to(&rig).await.verdict().1, "quota_exhausted");
    }
}

#[tokio::test(start_paused = true)]
async fn the_oldest_cached_answers_are_evicted_at_the_size_limit() {
    let (mock, down) = failing_later(whole(json!({"role": "assistant", "content": "a".repeat(100 << 10)}), "stop"));
    let site = Site::new(mock.dial());
    let rig = site.replica(&format!("{}[server]\nmax_stored_answers = '250KB'", cached("exact"))).await;
    for statuses in [[200; 4], [429, 429, 200, 200]] {
        for (number, status) in statuses.into_iter().enumerate() {
            assert_eq!(smart(&format!("Question {number}")).to(&rig).await.status, status);
            pause(1.0).await;
        }
        down.store(true, Relaxed);
    }
}
