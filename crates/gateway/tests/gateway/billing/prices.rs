//! The price of a single call.

use serde_json::{Value, json};

use super::{checked_total_usd, events, fleet_budget, json_reply};
use crate::client::{TestRequest, all, answered, chat, chat_with, get, post};
use crate::mock::{Mock, Script, pause};
use crate::routes::route;

const COST: &str = "x-tidegate-cost-usd";
const ESTIMATED: &str = "x-tidegate-cost-estimated";

fn asking(path: &str, model: &str) -> TestRequest {
    post(path, json!({"model": model, "max_tokens": 10, "input": "hi", "messages": []}).to_string())
}

#[tokio::test(start_paused = true)]
async fn every_field_of_usage_is_priced() {
    let message = |usage: Value| (asking("/v1/messages", "claude-sonnet-4-6"), json!({"content": [], "usage": usage}));
    let response = |model, mut reply: Value| {
        reply["status"] = "completed".into();
        (asking("/v1/responses", model), reply)
    };
    let chat = |model, usage: Value| (asking("/v1/chat/completions", model), json!({"choices": [{}], "usage": usage}));
    let pass =
        |kind, model: Value, input| json!({"type": kind, "model": model, "input_tokens": input, "output_tokens": 1000});
    let written = json!({"cache_write_tokens": 100_000, "cache_write_tokens_details": {"ttl_12h_tokens": 100_000}});
    let drawn = json!({"image_gen": {"input_tokens": 0, "output_tokens": 1000}, "web_search": {"num_requests": 3}});
    let grounded = json!({"finishReason": "STOP", "groundingMetadata": {"webSearchQueries": ["a", "b"]}});
    let spoken = json!({"promptTokenCount": 1000, "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 1000}]});
    let iterations = [
        pass("compaction", Value::Null, 100_000),
        pass("advisor_message", "claude-opus-4-7".into(), 10_000),
        pass("message", Value::Null, 20_000),
    ];
    for ((ask, reply), usd) in [
        (
            message(json!({"input_tokens": 20_000, "output_tokens": 1000, "iterations": iterations})),
            0.315 + 0.075 + 0.075,
        ),
        (message(json!({"input_tokens": 100_000, "inference_geo": "us"})), 0.33),
        (message(json!({"input_tokens": 1000, "server_tool_use": {"web_search_requests": 5}})), 0.053),
        (response("gpt-6.1-sol", json!({"service_tier": "ultrafast", "usage": {"input_tokens": 100_000}})), 1.2),
        (response("gpt-6.1-sol", json!({"usage": {"input_tokens": 100_000, "input_tokens_details": written}})), 0.5),
        (response("gpt-6.1-sol", json!({"usage": {"input_tokens": 1000}, "tool_usage": drawn})), 0.002 + 0.04 + 0.03),
        (chat("gpt-audio", json!({"prompt_tokens": 1000, "prompt_tokens_details": {"audio_tokens": 1000}})), 0.032),
        (chat("anthropic/claude-opus-5.6", json!({"prompt_tokens": 1000})), 0.004),
        (chat("ft:gpt-4.1-2025-04-14:acme::x", json!({"prompt_tokens": 1000})), 0.003),
        (chat("vendor/new", json!({"prompt_tokens": 1000, "cost": 0.0123})), 0.0123),
        (chat("vendor/new", json!({"prompt_tokens": 1000, "cost": 0})), 0.0),
        (chat("m", json!({"prompt_tokens": 1000, "cost": 0})), 0.002),
        (
            chat(
                "m",
                json!({"prompt_tokens": 1, "cost": 0.1, "is_byok": true, "cost_details": {"upstream_inference_cost": 2}}),
            ),
            2.1,
        ),
        (chat("grok", json!({"prompt_tokens": 1000, "cost_in_usd_ticks": 50_000_000})), 0.005),
        (
            (
                post("/v1beta/models/gemini-3-flash-preview:generateContent", "{}"),
                json!({"candidates": [grounded], "usageMetadata": spoken}),
            ),
            0.001 + 0.028,
        ),
    ] {
        let rig = Mock::playing([json_reply(reply.clone())]).behind(&fleet_budget(100.0)).await;
        let got = ask.to(&rig).await;
        assert_eq!((got.header(COST), got.header(ESTIMATED)), (&*format!("{usd:.8}"), ""), "{reply}");
        assert_eq!(checked_total_usd(&rig).await, super::rounded(usd));
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_that_failed_or_came_back_empty_are_part_of_the_cost() {
    let usage = json!({"prompt_tokens": 1000, "completion_tokens": 1000});
    let empty = json_reply(json!({"choices": [], "usage": usage}));
    let mock = Mock::playing([Script::error(500, ""), empty, Script::using(1000, 1000)]);
    let rig = mock.behind(&fleet_budget(5.0)).await;
    assert_eq!(chat("hi").to(&rig).await.header(COST), "0.02000000");
    assert_eq!(checked_total_usd(&rig).await, 0.02);

    let failed = json!({"error": {"code": "server_error", "message": "x"}, "usage": {"input_tokens": 1000, "output_tokens": 1000}});
    let rig = Mock::playing([events([json!({"type": "response.failed", "response": failed})])])
        .behind(&fleet_budget(5.0))
        .await;
    let got = post("/v1/responses", r#"{"model":"m","stream":true}"#).profile("interactive").to(&rig).await;
    assert_eq!((got.header(COST), checked_total_usd(&rig).await), ("0.03000000", 0.03));
}

#[tokio::test(start_paused = true)]
async fn a_truncated_stream_has_the_same_estimated_cost_in_every_report() {
    let chunk = json!({"choices": [{"delta": {"content": "word".repeat(1000)}}]});
    let rig = Mock::playing([events(vec![chunk; 50]).then_break()]).behind(&fleet_budget(5.0)).await;
    chat_with("hi", json!({"stream": true, "max_tokens": 60_000})).to(&rig).await;
    assert!((0.4..0.41).contains(&checked_total_usd(&rig).await));
    assert_eq!(get("/tidegate/v1/calls").to(&rig).await.json()["calls"][0]["estimated"], true);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_stream_is_charged_for_the_time_that_it_ran_and_not_for_its_cap() {
    let stream = events([json!({"choices": [{"delta": {"content": "Ah"}}]})]).wait(60.0);
    let rig = Mock::playing([stream]).behind(&fleet_budget(5.0)).await;
    let call = chat_with("hi", json!({"stream": true, "max_tokens": 4096})).spawn(&rig);
    pause(5.0).await;
    call.abort();
    pause(1.0).await;
    // 200 tokens for each second, at $8 a million.
    assert!((0.008..0.0082).contains(&checked_total_usd(&rig).await));
}

#[tokio::test(start_paused = true)]
async fn a_configured_price_scales_the_list_prices_that_it_leaves_out() {
    let cached = json!({"cache_read_input_tokens": 100_000, "cache_creation_input_tokens": 10_000, "input_tokens": 0});
    let spoken = json!({"prompt_tokens": 1000, "prompt_tokens_details": {"audio_tokens": 1000}});
    for (path, model, prices, usage, cost) in [
        ("/v1/messages", "claude-haiku-4-5", "input = 0.5", &cached, "0.01125000"),
        ("/v1/messages", "claude-haiku-4-5", "input = 0.5\ncache_read = 0.5", &cached, "0.05625000"),
        ("/v1/messages", "claude-haiku-4-5", "input = 0.5\ncache_write = 0.5", &cached, "0.01000000"),
        ("/v1/messages", "unlisted", "input = 0.5", &cached, "0.05500000"),
        ("/v1/chat/completions", "gpt-audio", "input = 1.25", &spoken, "0.01600000"),
    ] {
        let mock = Mock::playing([json_reply(json!({"content": [], "choices": [{}], "usage": usage}))]);
        let rig = mock.behind(&format!("[prices.'*']\noutput = 2.5\n{prices}")).await;
        assert_eq!(asking(path, model).to(&rig).await.header(COST), cost, "{model}: {prices}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_unknown_model_is_charged_a_default_price_and_raises_one_alert() {
    for (more, usd) in [("", "0.06000000"), ("[unknown_models]\ninput = 1\noutput = 2", "0.00300000")] {
        let rig = Mock::playing([Script::using(1000, 1000)]).behind(&(fleet_budget(5.0) + more)).await;
        for got in all(&rig, vec![asking("/v1/chat/completions", "new"); 3]).await {
            assert_eq!((got.status, got.header(COST), got.header(ESTIMATED)), (200, usd, "true"));
        }
        pause(1.0).await;
        assert_eq!(rig.events_starting_with("Alert").iter().filter(|alert| alert.contains("price_unknown")).count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn models_used_by_coding_agents_have_known_prices() {
    for model in ["claude-opus-5-6", "claude-sonnet-5-6", "codex-auto-review"] {
        let rig = Mock::playing([Script::using(1000, 1000)])
            .behind(&(fleet_budget(5.0) + "[unknown_models]\nrefuse = true"))
            .await;
        let path = if model.starts_with("claude") { "/v1/messages" } else { "/v1/responses" };
        assert_eq!(asking(path, model).to(&rig).await.status, 200);
        assert!(checked_total_usd(&rig).await > 0.01);
    }
}

#[tokio::test(start_paused = true)]
async fn interactions_decisions_and_gemini_compatible_calls_obey_limits_and_budgets() {
    let usage = json!({"total_input_tokens": 1000, "total_output_tokens": 400, "total_thought_tokens": 600});
    let interaction = json!({"id": "i", "status": "completed", "usage": usage});
    let stream = events([
        json!({"event_type": "interaction.created", "interaction": {"id": "i", "status": "in_progress"}}),
        json!({"event_type": "step.delta", "delta": {"type": "text", "text": "Ahoy"}}),
        json!({"event_type": "interaction.completed", "interaction": interaction}),
    ]);
    let decision = json_reply(json!({"answers": [1], "usage": usage}));
    for (path, reply) in [
        ("/v1beta/interactions", json_reply(interaction.clone())),
        ("/v1/interactions", stream),
        ("/v1beta/openai/chat/completions", Script::using(1000, 1000)),
        ("/v1beta/decisions", decision.clone()),
        ("/v1/decisions", decision),
    ] {
        let mock = Mock::playing([reply]);
        let providers =
            "[providers.google]\nkind = 'gemini'\napi_key_env = 'KEY'\nlimits = [{ rpm = 2, refill = 'window' }]\n";
        let rig = mock.behind(&(fleet_budget(0.03) + providers)).await;
        let ask = post(path, r#"{"model":"m","input":"hi"}"#).header("x-goog-api-key", "k");
        assert_eq!(answered(&all(&rig, vec![ask; 5]).await), 3, "{path}");
        assert!(mock.times()[2] >= 60.0 && checked_total_usd(&rig).await == 0.03, "{path}");
        let headers = &mock.seen()[0].headers;
        assert_eq!(headers.contains_key("authorization"), path.contains("openai"), "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn semantic_cache_embeddings_are_charged_to_the_caller() {
    let embedded = json!({"data": [{"index": 0, "embedding": [1]}, {"index": 1, "embedding": [1]}], "usage": {"prompt_tokens": 5000}});
    let message = json!({"role": "assistant", "content": "Oslo"});
    let answer = json!({"choices": [{"message": message, "finish_reason": "stop"}], "usage": {"prompt_tokens": 1000}});
    let mock = Mock::new(move |index, seen| match index {
        _ if seen.host == "b" => json_reply(embedded.clone()),
        0 => json_reply(answer.clone()),
        _ => Script::error(503, ""),
    });
    let cache = "cache = 'semantic'\n[cache]\nembedding_model = 'b/m'\n";
    let budget = crate::budgets::budget("scope = 'agent'\nperiod = 'day'\nusd = 5");
    let rig = mock.behind(&(route("['a/m']") + cache + &budget)).await;
    let ask = |text| crate::routes::smart(text).agent("asker");
    ask("What is the capital of Norway?").to(&rig).await;
    pause(1.0).await;
    let got = ask("What's the capital of Norway?").to(&rig).await;
    assert_eq!((got.header("x-tidegate-cache"), got.header(COST)), ("semantic", "0.01000000"));
    assert_eq!(checked_total_usd(&rig).await, 0.012);
}

#[tokio::test(start_paused = true)]
async fn tool_use_model_and_input_size_reported_by_the_reply_set_the_price() {
    let usage = json!({"input_tokens": 1000, "output_tokens": 1000});
    let discount = "[prices.'gpt-5.4']\ninput = 2.0\noutput = 12.0\n";
    for (model, toml, reply, usd, is_estimate) in [
        ("gpt-5.4", "", json!({"output": [{"type": "web_search_call"}], "usage": usage}), 0.0175 + 0.01, false),
        ("gpt-5.4", "", json!({"output": [{"type": "image_generation_call"}], "usage": usage}), 0.0175 + 0.26, true),
        ("alias", "", json!({"model": "gpt-5.4", "output": [{}], "usage": usage}), 0.0175, false),
        ("gpt-5.4", discount, json!({"output": [{}], "usage": {"input_tokens": 300_000}}), 1.2, false),
    ] {
        let rig = Mock::playing([json_reply(reply.clone())]).behind(&(fleet_budget(100.0) + toml)).await;
        let got = asking("/v1/responses", model).to(&rig).await;
        assert_eq!(
            (got.header(COST), !got.header(ESTIMATED).is_empty()),
            (&*format!("{usd:.8}"), is_estimate),
            "{reply}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_disconnects_at_the_finish_reason_is_charged_the_usage_that_follows() {
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": 40_000}});
    let finished = events([json!({"choices": [{"delta": {"content": "Ah"}, "finish_reason": "stop"}]})]);
    let mock = Mock::playing([finished.wait(2.0).send(format!("data: {usage}\n\ndata: [DONE]\n\n"))]);
    let rig = mock.behind(&fleet_budget(5.0)).await;
    let call = chat_with("hi", json!({"stream": true})).spawn(&rig);
    crate::mock::pause(1.0).await;
    call.abort();
    crate::mock::pause(10.0).await;
    assert_eq!(checked_total_usd(&rig).await, 0.32);
}
