//! A call falls back when its target cannot serve it, and only to a target that supports the request.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::client::{TestRequest, all, answered, chat_with, post};
use crate::harness::KEY;
use crate::mock::{Mock, Script, pause};

pub const PROVIDERS: &str = "
    [profiles.standard]\njitter = 0
    [providers.a]\nkind = 'openai'\nbase_url = 'http://a'
    [providers.b]\nkind = 'openai'\nbase_url = 'http://b'\napi_key_env = 'KEY'
    [providers.local]\nkind = 'ollama'\nbase_url = 'http://local'
    [providers.groq]\nkind = 'groq'
    [providers.claude]\nkind = 'anthropic'\nbase_url = 'http://claude'\napi_key_env = 'KEY'
";

pub fn route(targets: &str) -> String {
    format!("{PROVIDERS}[routes.smart]\ntargets = {targets}\n")
}

pub fn smart(text: &str) -> TestRequest {
    chat_with(text, json!({"model": "smart"}))
}

/// The provider at `a` plays `script`, and all others answer.
fn with_primary(script: Script) -> Mock {
    let message = json!({
        "id": "msg_1", "type": "message", "role": "assistant", "model": "haiku", "stop_reason": "end_turn",
        "content": [{"type": "text", "text": "Ahoy."}], "usage": {"input_tokens": 7, "output_tokens": 2},
    });
    Mock::new(move |_, seen| match seen.host.as_str() {
        "a" => script.clone(),
        "claude" => Script::status(200, &message.to_string()),
        _ => Script::ok(),
    })
}

fn hosts(mock: &Mock) -> String {
    mock.seen().iter().map(|seen| seen.host.as_str()).collect::<Vec<_>>().join(" ")
}

#[tokio::test(start_paused = true)]
async fn a_call_falls_back_when_its_target_is_down_out_of_quota_too_small_or_throttled() {
    for (script, tried, class, took) in [
        (Script::error(500, ""), "a a a b", "server_error", 3.0),
        (Script::error(429, "insufficient_quota"), "a b", "quota_exhausted", 0.0),
        (Script::error(400, "context_length_exceeded"), "a b", "context_length", 0.0),
        (Script::error(413, ""), "a b", "too_large", 0.0),
        (Script::error(404, "model_not_found"), "a b", "not_found", 0.0),
        (Script::throttle("30"), "a b", "throttled", 0.0),
    ] {
        let mock = with_primary(script);
        let got = smart("hi").to(&mock.behind(&route("['a/big', 'b/small']")).await).await;
        assert_eq!((got.status, hosts(&mock).as_str(), got.took.round()), (200, tried, took));
        assert_eq!(
            (got.header("x-tidegate-served-by"), got.header("x-tidegate-tried")),
            ("b/small", format!("a/big={class}").as_str())
        );
        assert!(mock.seen().last().unwrap().body.contains(r#""model":"small""#));
    }
}

#[tokio::test(start_paused = true)]
async fn client_errors_and_calls_that_may_have_had_side_effects_do_not_fall_back() {
    let with_effects = post("/v1/responses", r#"{"model":"smart","background":true}"#);
    for (ask, script) in [
        (smart("hi"), Script::error(400, "bad")),
        (smart("hi"), Script::error(400, "content_filter")),
        (smart("hi"), Script::error(401, "")),
        (with_effects, Script::hang_up()),
    ] {
        let mock = with_primary(script);
        assert!(ask.to(&mock.behind(&route("['a/big', 'b/small']")).await).await.status >= 400 && hosts(&mock) == "a");
    }
}

#[tokio::test(start_paused = true)]
async fn a_primary_known_to_be_down_is_skipped_and_traffic_returns_by_itself() {
    let mock =
        Mock::new(|_, seen| if seen.host == "a" && seen.at < 30.0 { Script::error(503, "") } else { Script::ok() });
    let rig = mock.behind(&route("['a/big', 'b/small']")).await;
    all(&rig, vec![smart("first"); 5]).await;
    let mut served = Vec::new();
    for call in 0..40 {
        let got = smart(&call.to_string()).to(&rig).await;
        assert!(got.status == 200 && got.took < 0.1, "{got:?}");
        served.push(got.header("x-tidegate-served-by").to_owned());
        pause(1.0).await;
    }
    assert!(served[..28].iter().all(|by| by == "b/small") && served[32..].iter().all(|by| by == "a/big"), "{served:?}");
    assert_eq!(
        mock.seen().iter().filter(|seen| seen.host == "a" && seen.at < 30.0).count(),
        5 + 2 + 2,
        "trials and probes"
    );
}

#[tokio::test(start_paused = true)]
async fn max_retries_covers_the_whole_route_and_the_error_lists_the_targets_tried() {
    let mock = Mock::playing([Script::error(503, "")]);
    let rig = mock.behind(&route("['a/1', 'b/2', 'groq/3', 'local/4']").replace("jitter = 0", "max_retries = 4")).await;
    let got = smart("hi").to(&rig).await;
    assert_eq!((got.verdict(), hosts(&mock).as_str()), ((503, "overloaded", "false"), "a a b local local"));
    assert_eq!(got.header("x-tidegate-tried"), "a/1=overloaded, b/2=overloaded, groq/3=auth, local/4=overloaded");
    assert!(got.body.contains("groq/3: it has no key of its own") && !got.header("retry-after").is_empty(), "{got:?}");
    pause(1.0).await;
    assert!(rig.events_starting_with("Alert")[0].contains("chain_exhausted"));
}

#[tokio::test(start_paused = true)]
async fn the_callers_api_key_and_headers_are_not_sent_to_other_providers() {
    let mock = Mock::playing([Script::error(404, "")]);
    let ask = smart("hi").header("openai-organization", "org-mine").header("helicone-auth", "for-my-proxy");
    ask.to(&mock.behind(&route("['a/1', 'a/2', 'b/3', 'local/4', 'claude/5']")).await).await;
    let sent: Vec<String> = mock.seen().iter().map(|seen| format!("{:?}", seen.headers)).collect();
    let has = |text: &str| sent.iter().map(|headers| headers.contains(text)).collect::<Vec<_>>();
    assert_eq!([has("sk-callers-own"), has("org-mine"), has("for-my-proxy")], [[true, true, false, false, false]; 3]);
    assert_eq!(has(KEY), [false, false, true, false, true]);
}

#[tokio::test(start_paused = true)]
async fn a_busy_primary_is_waited_for_when_nothing_else_can_answer() {
    let mock = Mock::new(|index, seen| match (index, seen.host.as_str()) {
        (0, _) => Script::throttle("40"),
        (_, "a") => Script::ok(),
        _ => Script::error(429, "insufficient_quota"),
    });
    let got = smart("hi").to(&mock.behind(&route("['a/big', 'b/small']")).await).await;
    assert_eq!((got.header("x-tidegate-served-by"), got.took.round(), hosts(&mock).as_str()), ("a/big", 40.0, "a b a"));
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_falls_back_at_once_and_equal_targets_share_by_remaining_quota() {
    let limits = "[[providers.a.limits]]\nrpm = 30\n[[providers.b.limits]]\nrpm = 90\n";
    for (targets, calls, at_a) in [("['a/m', 'b/m']", 100, 31..=33), ("[['a/m', 'b/m']]", 80, 19..=22)] {
        let mock = Mock::playing([Script::ok().after(0.1)]);
        let replies = all(&mock.behind(&format!("{}{limits}", route(targets))).await, vec![smart("hi"); calls]).await;
        assert!(answered(&replies) == calls && replies.iter().all(|got| got.took < 5.5));
        assert!(at_a.contains(&hosts(&mock).matches('a').count()), "{}", hosts(&mock));
    }
}

fn turn(opening: &str, turns: usize, more: Value) -> TestRequest {
    let mut messages = vec![json!({"role": "user", "content": opening})];
    for number in 0..turns {
        messages.extend([
            json!({"role": "assistant", "content": "So."}),
            json!({"role": "user", "content": number.to_string()}),
        ]);
    }
    let mut body = json!({"model": "smart", "messages": messages});
    body.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    post("/v1/chat/completions", body.to_string())
}

#[tokio::test(start_paused = true)]
async fn a_conversation_stays_on_the_target_that_has_its_prompt_cached() {
    let rig = Mock::playing([Script::ok()]).behind(&route("[['a/m', 'b/m']]")).await;
    let mut homes = Vec::new();
    for conversation in 0..12 {
        let served = async |turns| {
            turn(&conversation.to_string(), turns, Value::Null).to(&rig).await.header("x-tidegate-served-by").to_owned()
        };
        homes.push(served(0).await);
        for turns in 1..5 {
            assert_eq!(served(turns).await, homes[conversation]);
        }
    }
    assert!(homes.contains(&"a/m".into()) && homes.contains(&"b/m".into()));

    for (cached, later) in [(0, "a/big"), (2000, "b/small")] {
        let usage =
            json!({"prompt_tokens": 3000, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached}});
        let answer = Script::status(200, &json!({"choices": [{}], "usage": usage}).to_string());
        let rig = Mock::playing([Script::error(404, ""), answer]).behind(&route("['a/big', 'b/small']")).await;
        turn("hi", 0, Value::Null).to(&rig).await;
        assert_eq!(turn("hi", 1, Value::Null).to(&rig).await.header("x-tidegate-served-by"), later);
        pause(301.0).await;
        assert_eq!(turn("hi", 2, Value::Null).to(&rig).await.header("x-tidegate-served-by"), "a/big");
    }
}

#[tokio::test(start_paused = true)]
async fn a_previous_response_id_goes_only_to_the_target_that_issued_it() {
    let stored = Script::status(200, r#"{"id":"resp_7","output":[]}"#);
    let mock = Mock::playing([Script::error(404, ""), stored.clone(), stored, Script::error(404, "")]);
    let rig = mock.behind(&route("['a/m', 'b/m']")).await;
    post("/v1/responses", r#"{"model":"smart","input":"hi"}"#).to(&rig).await;
    let next = post("/v1/responses", r#"{"model":"smart","input":"more","previous_response_id":"resp_7"}"#);
    assert_eq!(next.clone().to(&rig).await.status, 200);
    assert!(next.to(&rig).await.body.contains("depends on what another target holds"));
    assert_eq!(hosts(&mock), "a b b b");
}

#[tokio::test(start_paused = true)]
async fn a_call_with_signed_reasoning_falls_back_unless_the_route_keeps_reasoning() {
    let thought = json!({"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2VhbGVk".repeat(20)});
    let input = json!([{"role": "user", "content": "hi"}, thought, {"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]);
    let ask = post("/v1/responses", json!({"model": "smart", "input": input}).to_string());
    for fallback in ["b/m", "claude/haiku"] {
        let (mock, toml) = (with_primary(Script::error(404, "")), route(&format!("['a/m', '{fallback}']")));
        let keeping = mock.behind(&format!("{toml}drop_reasoning = false")).await;
        assert!(ask.clone().to(&keeping).await.body.contains("signed reasoning"));
        let dropping = mock.behind(&toml).await;
        let moved = ask.clone().to(&dropping).await;
        assert!(moved.status == 200 && moved.header("x-tidegate-dropped").contains("reasoning"), "{moved:?}");
        assert!(!mock.seen()[2].body.contains("c2VhbGVk"));
        // The next turn still has the reasoning. It tries the primary first, and is sent to the fallback without it.
        ask.clone().to(&dropping).await;
        assert!(mock.seen()[3].host == "a" && !mock.seen()[4].body.contains("c2VhbGVk"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_target_that_cannot_serve_the_call_is_skipped_without_an_attempt() {
    let embedding = post("/v1/embeddings", r#"{"model":"smart","input":"hi"}"#);
    let overflow = Script::error(400, "context_length_exceeded");
    for (ask, script, targets, tried) in [
        (turn("hi", 0, json!({"n": 3})), Script::error(404, ""), "['a/m', 'claude/haiku', 'b/m']", "a b"),
        (embedding, Script::error(404, ""), "['a/e', 'claude/e', 'local/other', 'b/e']", "a b"),
        (smart("hi"), overflow.clone(), "['a/gpt-4o', 'b/gpt-4o-mini', 'b/gpt-4.1']", "a b"),
        (smart("hi"), overflow, "['a/gpt-4o', 'b/gpt-4o']", "a"),
    ] {
        let mock = with_primary(script);
        let got = ask.to(&mock.behind(&route(targets)).await).await;
        assert_eq!(hosts(&mock), tried);
        assert!(got.status == 200 || got.json()["error"]["code"] == "context_length_exceeded", "{got:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_from_another_vendor_is_translated_and_keeps_its_model_name() {
    let mock = with_primary(Script::error(404, ""));
    let rig = mock.behind(&route("['a/m', 'claude/haiku']")).await;
    for ask in [
        smart("hi"),
        post(
            "/openai/deployments/smart/chat/completions?api-version=1",
            r#"{"messages":[{"role":"user","content":"hi"}]}"#,
        ),
    ] {
        let (got, sent) = (ask.to(&rig).await.json(), mock.seen().pop().unwrap());
        assert_eq!(
            (&got["choices"][0]["message"]["content"], &got["model"], &got["usage"]["prompt_tokens"]),
            (&json!("Ahoy."), &json!("haiku"), &json!(7))
        );
        assert!(
            sent.uri == "/v1/messages"
                && sent.headers.contains_key("anthropic-version")
                && sent.body.contains(r#""model":"haiku""#)
        );
    }
    assert!(mock.seen()[2].uri == "/v1/chat/completions" && mock.seen()[2].body.starts_with(r#"{"model":"m","#));
}

#[tokio::test(start_paused = true)]
async fn a_primary_that_callers_keep_giving_up_on_is_tried_last_for_a_while() {
    let mock = Mock::new(|_, seen| Script::ok().after(if seen.host == "a" && seen.at < 60.0 { 1000.0 } else { 0.1 }));
    let rig = mock.behind(&route("['a/big', 'b/small']")).await;
    for _ in 0..2 {
        let call = smart("hi").spawn(&rig);
        pause(20.0).await;
        call.abort();
        pause(0.1).await;
    }
    assert_eq!(smart("hi").to(&rig).await.header("x-tidegate-served-by"), "b/small");
    pause(51.0).await;
    assert_eq!(smart("hi").to(&rig).await.header("x-tidegate-served-by"), "a/big");
    assert_eq!(rig.events_starting_with("CircuitOpened"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn with_every_target_down_the_first_to_recover_serves_all_waiting_calls() {
    for back in ["a", "b"] {
        let mock = Mock::new(
            move |_, seen| if seen.host == back && seen.at > 15.0 { Script::ok() } else { Script::error(503, "") },
        );
        let replies = all(&mock.behind(&route("['a/big', 'b/small']")).await, vec![smart("hi"); 20]).await;
        assert!(replies.iter().all(|got| got.status == 200 && got.took < 26.0), "{replies:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn html_empty_and_error_bodies_open_the_breaker_but_model_refusals_do_not() {
    let refusal = json!({"choices": [{"message": {"content": null, "refusal": "No."}, "finish_reason": "stop"}]});
    for (script, served_by, requests) in [
        (Script::status(502, "<html><h1>Bad Gateway</h1></html>"), "b/m", 4),
        (Script::error(200, "server_error"), "b/m", 4),
        (Script::status(200, ""), "b/m", 4),
        (Script::status(200, &refusal.to_string()), "a/m", 10),
    ] {
        let mock = Mock::new(move |_, seen| if seen.host == "a" { script.clone() } else { Script::ok() });
        let rig = mock.behind(&format!("{}[breaker]\nfailures = 2", route("['a/m', 'b/m']"))).await;
        for call in 0..10 {
            assert_eq!(smart(&call.to_string()).to(&rig).await.header("x-tidegate-served-by"), served_by);
        }
        let asked: HashSet<_> = mock.seen().into_iter().filter(|seen| seen.host == "a").map(|seen| seen.body).collect();
        assert_eq!(asked.len(), requests);
    }
}
