//! Budgets are enforced, without needlessly delaying calls.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::json;

use super::{checked_total_usd, fleet_budget, json_reply};
use crate::budgets::{budget, spent};
use crate::client::{all, answered, chat, chat_with, get, post};
use crate::mock::{Mock, Script, pause};

#[tokio::test(start_paused = true)]
async fn fifty_calls_with_no_cap_run_side_by_side() {
    for model in ["gpt-6-luna", "gpt-6.1-sol", "gpt-6.3-astra", "claude-fable-5", "unknown"] {
        let rig = Mock::playing([Script::using(20, 200).after(3.0)]).behind(&fleet_budget(5.0)).await;
        let replies = all(&rig, (0..50).map(|call| chat_with(&call.to_string(), json!({"model": model})))).await;
        let took = replies.iter().map(|got| got.took).fold(0.0, f64::max);
        println!("{model}: {took:.1} s");
        assert!(answered(&replies) == 50 && took < 15.0, "{model}: {took}");
    }
}

#[tokio::test(start_paused = true)]
async fn uncapped_calls_with_long_replies_overspend_by_no_more_than_the_documented_bound() {
    let mock = Mock::new(|index, _| Script::using(10, if index == 0 { 10 } else { 16_384 }).after(3.0));
    let rig = mock.behind(&fleet_budget(0.1)).await;
    chat("first").to(&rig).await;
    all(&rig, (0..200).map(|call| chat(&call.to_string()))).await;
    assert!((0.1..=32.0 * 0.1 + 0.14).contains(&spent(&rig).await));
}

#[tokio::test(start_paused = true)]
async fn a_free_model_is_served_after_the_budget_is_spent() {
    let toml = fleet_budget(0.005) + "[prices.local]\ninput = 0\noutput = 0";
    let rig = Mock::playing([Script::using(1000, 1000)]).behind(&toml).await;
    assert_eq!(answered(&all(&rig, vec![chat("hi"); 2]).await), 1);
    assert_eq!(answered(&all(&rig, vec![chat_with("hi", json!({"model": "local"})); 5]).await), 5);
}

#[tokio::test(start_paused = true)]
async fn input_stored_at_the_provider_counts_against_the_budget() {
    let reply = |id: usize| json!({"id": format!("r{id}"), "status": "completed", "usage": {"input_tokens": 125_000}});
    let file = json!([{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]);
    for (field, value, is_known) in [
        ("previous_response_id", json!("r0"), true),
        ("previous_response_id", json!("elsewhere"), false),
        ("conversation", json!({"id": "c"}), false),
        ("input", file, false),
    ] {
        let mock = Mock::new(move |index, _| json_reply(reply(index)).after(1.0));
        let rig = mock.behind(&fleet_budget(1.3)).await;
        if is_known {
            post("/v1/responses", r#"{"model":"m","max_output_tokens":10}"#).to(&rig).await;
        }
        let ask = post("/v1/responses", json!({"model": "m", "max_output_tokens": 10, field: value}).to_string());
        all(&rig, vec![ask; 100]).await;
        assert_eq!(spent(&rig).await, 1.5, "{field}");
        assert!(mock.times()[5] < 4.5, "{field}: {:?}", mock.times());
    }
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_call_is_charged_what_the_provider_bills() {
    let mock = Mock::playing([Script::using(10, 16_000).after(10.0)]);
    let rig = mock.behind(&fleet_budget(1.0)).await;
    for call in 0..100 {
        let asked = chat(&call.to_string()).spawn(&rig);
        pause(1.0).await;
        asked.abort();
    }
    pause(20.0).await;
    let bill = super::rounded(mock.seen().len() as f64 * 0.12802);
    assert!(checked_total_usd(&rig).await == bill && bill < 1.0 + 0.13, "{bill}");
    assert_eq!(rig.engine.activity(), Default::default());
}

#[tokio::test(start_paused = true)]
async fn a_refreshed_auth_token_keeps_its_budget_and_its_pool() {
    let jwt = |who: &str, issued: u32| {
        let claims = json!({"iss": "i", "sub": who, "exp": issued + 3600}).to_string();
        format!("eyJhbGciOiJSUzI1NiJ9.{}.signed{issued}", URL_SAFE_NO_PAD.encode(claims))
    };
    for (first, refreshed) in [(jwt("ann", 1), jwt("ann", 2)), ("sk-ant-oat01-one".into(), "sk-ant-oat01-two".into())] {
        let rig = Mock::playing([Script::using(1000, 1000)])
            .behind(&budget("scope = 'key'\nperiod = 'day'\nusd = 0.015"))
            .await;
        for (token, status) in [(&first, 200), (&refreshed, 200), (&refreshed, 429), (&jwt("bob", 1), 200)] {
            assert_eq!(chat("hi").key(token).to(&rig).await.status, status);
        }
        assert_eq!(get("/tidegate/v1/status").to(&rig).await.json()["pools"].as_array().unwrap().len(), 2);
    }
}
