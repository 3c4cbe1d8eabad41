//! The prompt cache's hit rate and savings.

use serde_json::{Value, json};

use super::{json_reply, rounded};
use crate::client::{get, post};
use crate::harness::{NO_LOOP_GUARD, Rig};
use crate::mock::Mock;

const SONNET: &str = "claude-sonnet-4-6";

fn usage(uncached: u64, read: u64, written: u64) -> Value {
    json!({"input_tokens": uncached, "cache_read_input_tokens": read, "cache_creation_input_tokens": written})
}

async fn after_calls(calls: &[(&str, Value)]) -> Rig {
    let replies: Vec<_> = calls.iter().map(|(_, usage)| json_reply(json!({"content": [], "usage": usage}))).collect();
    let rig = Mock::playing(replies).behind(NO_LOOP_GUARD).await;
    for (model, _) in calls {
        post("/v1/messages", json!({"model": model, "max_tokens": 9, "messages": []}).to_string()).to(&rig).await;
    }
    rig
}

fn figures(holder: &Value) -> (f64, Option<f64>) {
    let cache = &holder["prompt_cache"];
    (cache["hit_rate"].as_f64().unwrap(), cache["saved_usd"].as_f64().map(rounded))
}

/// Asserts that the totals, the agent list and the metrics report the same hit rate and savings, and returns them.
async fn checked_figures(rig: &Rig) -> (f64, Option<f64>) {
    let metrics = get("/metrics").to(rig).await.body;
    let sum = |part: &str| {
        let series = metrics.lines().filter(|line| line.contains(part) && !line.starts_with('#'));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|a, b| a + b)
    };
    let hit_rate = sum(r#"type="cache_read""#).unwrap() / sum(r#"type="input""#).unwrap();
    let measured = (hit_rate, sum("tidegate_prompt_cache_saved_usd").map(rounded));
    assert_eq!(figures(&get("/tidegate/v1/status").to(rig).await.json()["totals"]), measured);
    assert_eq!(figures(&get("/tidegate/v1/agents").to(rig).await.json()["agents"][0]), measured);
    measured
}

#[tokio::test(start_paused = true)]
async fn savings_are_net_of_write_premiums_at_the_calls_own_rates() {
    let with = |mut usage: Value, field: &str, value: Value| {
        usage[field] = value;
        usage
    };
    let for_an_hour = json!({"ephemeral_1h_input_tokens": 10_000});
    for (model, usage, expected) in [
        (SONNET, usage(10_000, 0, 0), (0.0, Some(0.0))),
        (SONNET, usage(2000, 8000, 0), (0.8, Some(0.0216))),
        (SONNET, usage(0, 0, 10_000), (0.0, Some(-0.0075))),
        (SONNET, with(usage(0, 0, 10_000), "cache_creation", for_an_hour), (0.0, Some(-0.03))),
        (SONNET, with(usage(0, 10_000, 0), "inference_geo", json!("us")), (1.0, Some(0.0297))),
        ("unheard-of", usage(5000, 5000, 0), (0.5, None)),
    ] {
        let rig = after_calls(&[(model, usage)]).await;
        assert_eq!(checked_figures(&rig).await, expected);
        assert_eq!(figures(&get("/tidegate/v1/calls").to(&rig).await.json()["calls"][0]), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_model_with_no_price_adds_to_the_hit_rate_only() {
    let calls = [(SONNET, usage(0, 0, 10_000)), (SONNET, usage(0, 10_000, 0)), ("unheard-of", usage(0, 20_000, 0))];
    assert_eq!(checked_figures(&after_calls(&calls).await).await, (0.75, Some(0.0195)));
}
