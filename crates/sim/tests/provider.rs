//! The simulated provider's prompt cache and slots, as a client sees them.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::handshake;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tidegate_sim::{Api, Fleet, FleetReport, PromptCache, Provider, Spec};
use tokio::io::{DuplexStream, duplex};
use tokio::time::{sleep, timeout};

fn steady() -> Spec {
    Spec { latency: 1.0, spread: 0.0, ..Spec::DEFAULT }
}

fn connect(provider: &Provider) -> DuplexStream {
    let (client, server) = duplex(1 << 16);
    provider.accept(server);
    client
}

async fn post(provider: &Provider, path: &str, body: Value) -> String {
    let (mut sender, connection) = handshake(TokioIo::new(connect(provider))).await.unwrap();
    tokio::spawn(connection);
    let request = http::Request::post(path).body(Full::<Bytes>::from(body.to_string())).unwrap();
    let body = sender.send_request(request).await.unwrap().collect().await.unwrap().to_bytes();
    String::from_utf8(body.into()).unwrap()
}

async fn usage(provider: &Provider, path: &str, body: Value) -> Value {
    serde_json::from_str::<Value>(&post(provider, path, body).await).unwrap()["usage"].take()
}

async fn run(provider: &Provider, fleet: Fleet) -> FleetReport {
    let provider = provider.clone();
    fleet.run(move || ready(Ok(connect(&provider))), Arc::default()).await
}

fn assert_near(seconds: f64, expected: f64) {
    assert!((seconds - expected).abs() < 0.02, "{seconds} is not {expected}");
}

#[tokio::test(start_paused = true)]
async fn a_hosted_cache_stores_marked_prefixes_for_five_minutes() {
    let provider = Provider::new(Spec { prompt_cache: PromptCache::Hosted, ..steady() });
    let (long, mark) = ("x".repeat(8000), json!({"type": "ephemeral"}));
    let read_and_written = async |body| {
        let usage = usage(&provider, "/v1/messages", body).await;
        ["cache_read_input_tokens", "cache_creation_input_tokens"].map(|field| usage[field].as_u64().unwrap())
    };
    let first = json!({"role": "user", "content": long});
    let marked = json!({"role": "user", "content": [{"type": "text", "text": long, "cache_control": mark}]});
    let longer = json!({"cache_control": mark, "messages": [first, {"role": "assistant", "content": "Fine"}]});
    assert_eq!(read_and_written(json!({"cache_control": mark, "system": "Too short"})).await, [0, 0]);
    assert_eq!(read_and_written(json!({"messages": [first]})).await, [0, 0]);
    assert_eq!(read_and_written(json!({"messages": [marked]})).await, [0, 2004]);
    assert_eq!(read_and_written(longer.clone()).await, [2004, 5]);
    for (idle_secs, expected) in [(290, [2009, 0]), (290, [2009, 0]), (300, [0, 2009])] {
        sleep(Duration::from_secs(idle_secs)).await;
        assert_eq!(read_and_written(longer.clone()).await, expected);
    }
    let stream = post(&provider, "/v1/messages", json!({"messages": [marked], "stream": true})).await;
    assert!(stream.lines().nth(1).unwrap().contains(r#""cache_creation_input_tokens":2004"#), "{stream}");
}

#[tokio::test(start_paused = true)]
async fn calls_that_start_together_each_write_and_then_read_their_own_conversation() {
    for api in [Api::Chat, Api::Responses, Api::Messages, Api::Gemini] {
        let provider = Provider::new(Spec { prompt_cache: PromptCache::Hosted, first_token: 0.5, ..steady() });
        let fleet = Fleet { api, agents: 4, calls: 1, shared_chars: 8000, ..Fleet::DEFAULT };
        run(&provider, fleet.clone()).await;
        let first = provider.stats();
        assert_eq!((first.cached_tokens, first.written_tokens), (0, first.input_tokens), "{api:?}");
        run(&provider, Fleet { calls: 2, streamed: true, ..fleet }).await;
        assert_eq!(provider.stats().cached_tokens, 2 * first.input_tokens, "{api:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_shares_blocks_and_evicts_the_least_recently_used() {
    let provider = Provider::new(Spec { prompt_cache: PromptCache::Server, cache_tokens: Some(1924), ..steady() });
    let cached = async |ending: &str| {
        let body = json!({"messages": [{"role": "user", "content": "s".repeat(2560) + &ending.repeat(2560)}]});
        usage(&provider, "/v1/chat/completions", body).await["prompt_tokens_details"]["cached_tokens"].take()
    };
    for (ending, expected) in [("a", 0), ("b", 644), ("a", 1284), ("c", 644), ("a", 1284), ("b", 644)] {
        assert_eq!(cached(ending).await, expected, "{ending}");
    }
    provider.change(|spec| spec.hide_cached_tokens = true);
    assert_eq!(cached("b").await, Value::Null);
}

#[tokio::test(start_paused = true)]
async fn calls_share_slots_prefill_and_speed() {
    let fleet = Fleet { agents: 4, calls: 1, step_chars: 0, ..Fleet::DEFAULT };
    for (spec, expected, busy) in [
        (Spec { slots: Some(2), ..steady() }, [1.0, 1.0, 2.0, 2.0], 4.0),
        (Spec { prefill: Some(8.0), ..steady() }, [1.5, 2.0, 2.5, 3.0], 9.0),
        (Spec { slots: Some(3), slowdown: 0.5, ..steady() }, [2.0, 2.0, 2.0, 3.0], 7.0),
    ] {
        let provider = Provider::new(spec);
        let report = run(&provider, fleet.clone()).await;
        (0..4).for_each(|index| assert_near(report.call_seconds[index], expected[index]));
        assert_near(report.mean_task_seconds, expected.iter().sum::<f64>() / 4.0);
        assert_near(provider.stats().busy_seconds, busy);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_leaves_with_its_client_unless_disconnects_are_ignored() {
    for (ignore_disconnects, busy) in [(false, 0.1), (true, 2.0)] {
        for stream in [false, true] {
            let provider = Provider::new(Spec { slots: Some(1), ignore_disconnects, ..steady() });
            let body = json!({"input": "Hello", "stream": stream});
            let call = || timeout(Duration::from_millis(100), post(&provider, "/v1/responses", body.clone()));
            assert!(matches!(tokio::join!(call(), call()), (Err(_), Err(_))));
            sleep(Duration::from_secs(5)).await;
            let stats = provider.stats();
            assert_eq!((stats.disconnected, stats.served, stats.in_flight), (2, 0, 0));
            assert_near(stats.busy_seconds, busy);
        }
    }
}
