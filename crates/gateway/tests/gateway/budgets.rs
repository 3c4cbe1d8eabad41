//! Pricing calls and enforcing budgets.

use serde_json::json;

use crate::client::{all, answered, chat, chat_with, get, post, spread};
use crate::harness::{KEY, Rig};
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

/// At these prices, each call answered by `Script::using(1000, 1000)` costs a cent.
pub const PRICES: &str = "[prices.m]\ninput = 2\noutput = 8\n";

pub fn budget(fields: &str) -> String {
    format!("{PRICES}[[budgets]]\n{fields}\n")
}

pub async fn spent(rig: &Rig) -> f64 {
    let usd = get("/tidegate/v1/budgets").to(rig).await.json()["budgets"][0]["spent"]["usd"].as_f64().unwrap();
    (usd * 1e6).round() / 1e6
}

#[tokio::test(start_paused = true)]
async fn a_call_is_priced_by_its_model_and_cached_tokens_at_the_cache_rate() {
    let usage = json!({"prompt_tokens": 1_000_000, "completion_tokens": 100_000, "prompt_tokens_details": {"cached_tokens": 400_000}});
    let mock = Mock::playing([Script::status(200, &json!({"choices": [{}], "usage": usage}).to_string())]);
    let toml = "
        [providers.main]\nkind = 'openai'
        [providers.az]\nkind = 'azure'\nbase_url = 'https://az.test'\ndeployments = { prod = 'gpt-4o-mini' }
        [prices.'main/gpt-4o']\ninput = 1\ncache_read = 0.5\noutput = '$3'";
    let rig = mock.behind(toml).await;
    for (ask, cost) in [
        (chat_with("hi", json!({"model": "gpt-4o-mini"})), "0.18000000"),
        (post("/openai/deployments/prod/chat/completions", "{}"), "0.18000000"),
        (chat_with("hi", json!({"model": "gpt-4o"})), "1.10000000"),
        (chat_with("hi", json!({"model": "unheard-of"})), "11.40000000"),
    ] {
        assert_eq!(ask.to(&rig).await.header("x-tidegate-cost-usd"), cost);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_is_priced_by_the_tier_that_served_it() {
    for (served, cost) in [("priority", "2.50000000"), ("default", "1.25000000"), ("flex", "0.62500000")] {
        let reply = json!({"choices": [{}], "service_tier": served, "usage": {"prompt_tokens": 1_000_000}});
        let mock = Mock::playing([Script::status(200, &reply.to_string())]);
        let ask = chat_with("hi", json!({"model": "gpt-5", "service_tier": "priority"}));
        assert_eq!(ask.to(&mock.behind("").await).await.header("x-tidegate-cost-usd"), cost);
    }
}

#[tokio::test(start_paused = true)]
async fn a_budget_is_enforced_for_calls_that_cost_more_than_the_base_price() {
    let text = "word ".repeat(900);
    let priority = json!({"choices": [{}], "service_tier": "priority", "usage": {"prompt_tokens": 1000}});
    let split = json!({"ephemeral_1h_input_tokens": 1000});
    let cached = json!({"content": [], "usage": {"input_tokens": 0, "cache_creation_input_tokens": 1000, "cache_creation": split}});
    let mark = json!({"type": "ephemeral", "ttl": "1h"});
    let message =
        json!({"model": "m", "max_tokens": 1, "cache_control": mark, "messages": [{"role": "user", "content": text}]});
    // Either call costs a cent, twice the base price.
    let toml = "[prices.m]\ninput = 5\ncache_write = 6.25\noutput = 0\n[[budgets]]\nscope = 'fleet'\nperiod = 'day'\nusd = 0.2";
    for (ask, reply, toml) in [
        (chat_with(&text, json!({"service_tier": "fast"})), priority, toml.replace("6.25", "5")),
        (post("/v1/messages", message.to_string()), cached, toml.to_owned()),
    ] {
        let mock = Mock::playing([Script::status(200, &reply.to_string()).after(1.0)]);
        let rigs = Site::new(mock.dial()).three(&toml).await;
        spread(&rigs, vec![ask; 200]).await;
        pause(1.0).await;
        assert_eq!((mock.seen().len(), spent(&rigs[0]).await), (20, 0.2), "{reply}");
    }
}

#[tokio::test(start_paused = true)]
async fn two_hundred_parallel_calls_use_up_a_budget_and_overshoot_it_by_at_most_one() {
    // With and without an output cap, and with text three times as dense as estimated.
    for (text, fields) in [
        ("word ".repeat(900), json!({"max_tokens": 1000})),
        ("word ".repeat(900), json!({})),
        ("word ".repeat(310), json!({"max_tokens": 1000})),
    ] {
        let mock = Mock::playing([Script::using(1000, 1000).after(1.0)]);
        let rigs = Site::new(mock.dial()).three(&budget("scope = 'fleet'\nperiod = 'month'\nusd = 0.105")).await;
        let replies = spread(&rigs, vec![chat_with(&text, fields.clone()); 200]).await;
        assert_eq!((mock.seen().len(), answered(&replies)), (11, 11), "{fields}");
        assert!(replies.iter().all(|got| got.status == 200 || got.verdict() == (429, "budget", "false")));
        pause(1.0).await;
        for rig in &rigs {
            assert_eq!((spent(rig).await, rig.engine.activity()), (0.11, Default::default()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_key_agent_and_task_has_its_own_budget() {
    let own_key = format!("Bearer {KEY}");
    for (fields, header, limited, other, others_too) in [
        ("scope = 'agent'", "x-tidegate-agent", "a", "b", true),
        ("scope = 'agent'\nnames = ['intern-*']", "x-claude-code-agent-id", "intern-1", "chief", false),
        ("scope = 'task'", "x-tidegate-task", "a", "b", true),
        ("scope = 'key'", "authorization", "Bearer one", "Bearer two", true),
        ("scope = 'key'\nkey_env = 'KEY'", "authorization", &own_key, "Bearer two", false),
    ] {
        let rig = Mock::playing([Script::using(1000, 1000)])
            .behind(&budget(&format!("{fields}\nperiod = 'day'\ntokens = 4000")))
            .await;
        for (name, expected) in [(limited, 2), (other, if others_too { 2 } else { 5 })] {
            assert_eq!(
                answered(&all(&rig, vec![chat("hi").header(header, name); 5]).await),
                expected,
                "{fields}: {name}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_budget_resets_when_its_period_ends() {
    for (period, seconds) in [("day", 57_600), ("month", 57_600 + 16 * 86_400)] {
        let rig = Mock::playing([Script::using(1000, 1000)])
            .behind(&budget(&format!("scope = 'fleet'\nperiod = '{period}'\nusd = 0.01")))
            .await;
        chat("hi").to(&rig).await;
        let refused = chat("hi").to(&rig).await;
        assert_eq!(refused.header("retry-after"), seconds.to_string());
        assert!(refused.body.contains(&format!("the budget of $0.01 a {period} for the fleet")), "{}", refused.body);
        pause(f64::from(seconds)).await;
        assert_eq!(chat("hi").to(&rig).await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejected_call_costs_nothing_and_a_call_with_unknown_usage_costs_its_estimate() {
    let content = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
    let mock = Mock::playing([Script::error(400, "bad"), Script::stream().send(content).wait(100.0)]);
    let rig = mock.behind(&budget("scope = 'fleet'\nperiod = 'day'\nusd = 1")).await;
    chat("hi").to(&rig).await;
    assert_eq!(spent(&rig).await, 0.0);
    let abandoned = chat_with("hi", json!({"max_tokens": 500})).spawn(&rig);
    pause(1.0).await;
    abandoned.abort();
    pause(0.1).await;
    assert!((0.004..0.0041).contains(&spent(&rig).await));
}

#[tokio::test(start_paused = true)]
async fn spending_survives_restarts_and_a_kill() {
    let (site, toml) = (
        Site::new(Mock::playing([Script::using(1000, 1000)]).dial()),
        budget("scope = 'fleet'\nperiod = 'day'\nusd = 1"),
    );
    for run in 0..4 {
        let rig = site.replica(&toml).await;
        chat("hi").to(&rig).await;
        assert_eq!(spent(&rig).await, f64::from(run + 1) / 100.0);
        if run % 2 == 0 {
            pause([0.1, 0.0, 45.0][run as usize]).await;
            site.kill(run as usize);
        } else {
            rig.engine.close().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn spending_reaches_a_replica_that_was_suspended_or_joined_an_emptied_store() {
    let site = Site::new(Mock::playing([Script::using(1000, 1000)]).dial());
    let toml =
        format!("{}{}", budget("scope = 'fleet'\nperiod = 'day'\nusd = 1"), crate::queueing::limited("rpd = 12"));
    let sleeper = site.replica(&toml).await;
    chat("hi").to(&sleeper).await;
    pause(0.5).await;
    site.suspend(0, true);
    pause(7.0).await;
    let passer = site.replica(&toml).await;
    all(&passer, vec![chat("hi"); 8]).await;
    passer.engine.close().await;
    site.suspend(0, false);
    pause(4.0).await;
    assert_eq!(spent(&sleeper).await, 0.09);

    site.suspend(0, true);
    site.empty();
    let newcomer = site.replica(&toml).await;
    chat("hi").to(&newcomer).await;
    site.suspend(0, false);
    pause(2.0).await;
    assert_eq!((spent(&sleeper).await, spent(&newcomer).await), (0.1, 0.1));
    assert!(answered(&all(&newcomer, vec![chat("hi"); 9]).await) <= 3);
}

#[tokio::test(start_paused = true)]
async fn a_replica_wrongly_presumed_dead_is_charged_the_real_cost_of_its_calls() {
    let site = Site::new(Mock::playing([Script::using(1000, 1000).after(3.0)]).dial());
    let rigs = site.three(&budget("scope = 'fleet'\nperiod = 'day'\nusd = 100")).await;
    let call = chat_with(&"word ".repeat(50_000), json!({})).spawn(&rigs[0]);
    pause(1.0).await;
    site.suspend(0, true);
    pause(8.0).await;
    assert!(call.is_finished() && spent(&rigs[1]).await > 0.1);
    site.suspend(0, false);
    pause(1.0).await;
    assert_eq!(spent(&rigs[1]).await, 0.01);
}

#[tokio::test(start_paused = true)]
async fn calls_waiting_for_a_budget_are_ordered_by_priority_and_agent() {
    let mock = Mock::playing([Script::ok().after(1.0)]);
    let rig = mock.behind(&budget("scope = 'fleet'\nperiod = 'day'\ntokens = 30_000")).await;
    let _flood: Vec<_> =
        (0..100).map(|_| chat_with("flood", json!({"max_tokens": 16_000})).agent("greedy").spawn(&rig)).collect();
    pause(1.5).await;
    let long = || chat_with("hi", json!({"max_tokens": 16_000}));
    for ask in [long().agent("greedy").profile("interactive"), long().agent("modest")] {
        let before = mock.seen().len();
        assert!(ask.to(&rig).await.status == 200 && mock.seen().len() - before <= 3);
    }
}

#[tokio::test(start_paused = true)]
async fn an_uncapped_call_reserves_budget_for_each_of_its_n_choices() {
    let mock = Mock::playing([Script::using(10, 4 * 16_384).after(1.0)]);
    let rig = mock.behind(&budget("scope = 'fleet'\nperiod = 'day'\ntokens = 100_000")).await;
    assert_eq!(answered(&all(&rig, vec![chat_with("hi", json!({"n": 4})); 10]).await), 2);
}

#[tokio::test(start_paused = true)]
async fn an_answer_with_no_usage_is_charged_by_its_length_up_to_the_output_cap() {
    let text = |bytes| json!({"choices": [{"delta": {"content": "x".repeat(bytes)}}]}).to_string();
    for (script, cap, tokens) in [
        (Script::status(200, &text(40_000)), 20_000, 10_000.0),
        (Script::status(200, &text(40_000)), 1000, 1000.0),
        (Script::stream().send(format!("data: {}\n\n", text(2 << 20))).then_break(), 0, 4096.0),
    ] {
        let rig = Mock::playing([script]).behind(&budget("scope = 'fleet'\nperiod = 'day'\nusd = 5")).await;
        chat_with("hi", json!({"max_tokens": cap})).to(&rig).await;
        let shown = get("/tidegate/v1/calls").to(&rig).await.json()["calls"][0]["usd"].as_f64().unwrap();
        assert!((spent(&rig).await - shown).abs() < 1e-5 && (shown - tokens * 8e-6).abs() < 1e-3, "{shown}");
    }
}
