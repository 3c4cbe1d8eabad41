//! A failure delays only the request, tier, workspace or API key that caused it.

use serde_json::json;

use crate::client::{all, answered, chat, chat_with, get, post};
use crate::mock::{Mock, Script, pause};
use crate::routes::{route, smart};

fn error_saying(status: u16, message: &str) -> Script {
    Script::status(status, &json!({"error": {"message": message}}).to_string())
}

fn failing_on(word: &'static str, failure: Script) -> Mock {
    Mock::new(move |_, seen| if seen.body.contains(word) { failure.clone() } else { Script::ok().after(0.5) })
}

#[tokio::test(start_paused = true)]
async fn requests_that_always_fail_end_quickly_and_do_not_delay_other_calls() {
    for (poisons, head_start) in [(5, 0.0), (5, 0.3), (5, 5.0), (1, 20.0), (30, 1.0)] {
        let mock = failing_on("poison", Script::error(500, "").after(0.05));
        let rig = mock.behind("").await;
        let poison: Vec<_> = (0..poisons).map(|call| chat(&format!("poison {call}")).spawn(&rig)).collect();
        pause(head_start).await;
        let mut good = Vec::new();
        for call in 0..40 {
            good.push(chat(&format!("good {call}")).profile("interactive").spawn(&rig));
            pause(0.5).await;
        }
        for call in good {
            let got = call.await.unwrap();
            assert!(got.status == 200 && got.took < 3.0, "{poisons} after {head_start} s: {got:?}");
        }
        for call in poison {
            let got = call.await.unwrap();
            assert_eq!((got.status, got.verdict().1), (500, "server_error"));
            assert!(got.took < head_start + 25.0, "{poisons} after {head_start} s: {got:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_single_call_waits_out_an_outage_with_few_attempts() {
    for failure in [Script::error(500, ""), Script::error(503, ""), Script::error(529, ""), Script::hang_up()] {
        let mock = Mock::new(move |_, seen| if seen.at < 120.0 { failure.clone() } else { Script::ok() });
        let got = chat("hi").to(&mock.behind("").await).await;
        assert!(got.status == 200 && got.took < 131.0 && mock.seen().len() <= 20, "{:?}", mock.times());
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_error_for_a_large_call_does_not_block_smaller_calls() {
    for failure in [
        error_saying(402, "This request requires more credits, or fewer max_tokens. You can only afford 4000."),
        error_saying(429, "Rate limit reached on tokens per day (TPD): Limit 100000, Used 50000, Requested 90000.")
            .header("retry-after", "7200"),
        error_saying(429, "Rate limit reached on tokens per minute (TPM): Limit 7000, Used 0, Requested ~7895."),
    ] {
        let mock = failing_on("large", failure);
        let rig = mock.behind("").await;
        let large = (0..3).map(|call| chat_with(&format!("large {call}"), json!({"max_tokens": 90_000})));
        assert!(all(&rig, large).await.iter().all(|got| got.verdict().2 == "false" && got.took < 1.0));
        assert!(mock.seen().len() <= 3);
        let small = all(&rig, (0..24).map(|call| chat_with(&call.to_string(), json!({"max_tokens": 20})))).await;
        assert!(small.iter().all(|got| got.status == 200 && got.took < 2.5), "{small:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tier_or_a_workspace_has_its_own_pauses_and_breaker() {
    let message = |text: String, mut body: serde_json::Value| {
        (body["model"], body["messages"]) = (json!("m"), json!([{"role": "user", "content": text}]));
        post("/v1/messages", body.to_string())
    };
    for failure in [Script::throttle("30"), Script::error(503, ""), Script::error(429, "insufficient_quota")] {
        for scope in ["flex", "fast", "workspace"] {
            let ask = |text: String, is_held: bool| match (scope, is_held) {
                ("flex", true) => chat_with(&text, json!({"service_tier": "flex"})),
                ("flex", false) => chat(&text),
                ("fast", _) => message(text, if is_held { json!({"speed": "fast"}) } else { json!({}) }),
                _ => message(text, json!({})).header("anthropic-workspace-id", if is_held { "one" } else { "two" }),
            };
            let rig = failing_on("held", failure.clone()).behind("").await;
            let _held: Vec<_> = (0..30).map(|call| ask(format!("held {call}"), true).spawn(&rig)).collect();
            pause(3.0).await;
            let others = all(&rig, (0..10).map(|call| ask(call.to_string(), false).profile("interactive"))).await;
            assert!(others.iter().all(|got| got.status == 200 && got.took < 1.0), "{scope}: {others:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_revoked_configured_api_key_is_reported_and_trips_no_callers_guard() {
    let revoked = |_: usize, seen: &crate::mock::ReceivedRequest| match seen.host == "b" && seen.at < 100.0 {
        true => Script::error(401, "invalid_api_key"),
        false => Script::ok(),
    };
    let mock = Mock::new(revoked);
    let rig = mock.behind(&route("['b/big', 'local/small']")).await;
    for call in 0..300 {
        let got = chat_with(&call.to_string(), json!({"model": "b/big"})).agent("one").to(&rig).await;
        assert!(got.verdict().1 == "auth" && got.body.contains("the gateway's own key"), "{got:?}");
    }
    assert_eq!(get("/tidegate/v1/status").to(&rig).await.json()["pools"][0]["key_rejected"], true);
    assert_eq!(answered(&all(&rig, (0..50).map(|call| smart(&call.to_string()))).await), 50);
    assert!(mock.seen().iter().filter(|seen| seen.host == "b").count() <= 5, "the dead key is hardly tried");
    pause(100.0).await;
    assert_eq!(smart("again").agent("one").to(&rig).await.header("x-tidegate-served-by"), "b/big");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_fails_on_bad_input_is_sent_once_and_relayed_unchanged() {
    for code in ["invalid_image", "context_length_exceeded"] {
        let failed = json!({"type": "response.failed", "response": {"error": {"code": code, "message": "No."}}});
        let events = format!("event: response.failed\ndata: {failed}\n\n");
        let mock = Mock::playing([Script::stream().send(&events)]);
        let body = json!({"model": "m", "input": "hi", "stream": true});
        let got = post("/v1/responses", body.to_string()).to(&mock.behind("").await).await;
        assert_eq!((got.status, got.body, mock.seen().len()), (200, events, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn googles_sdk_has_throttles_waited_out_for_it_and_gets_402_for_a_spent_budget() {
    let generate = |text: &str| {
        post("/v1beta/models/m:generateContent", json!({"contents": [{"parts": [{"text": text}]}]}).to_string())
            .header("x-goog-api-client", "google-genai-sdk/2.0 gl-python/3.14")
    };
    let mock = Mock::new(|_, seen| if seen.at < 300.0 { Script::throttle("50") } else { Script::ok() });
    assert_eq!(generate("hi").to(&mock.behind("").await).await.status, 200);
    let rig = mock.behind("[[budgets]]\nscope = 'fleet'\nperiod = 'day'\ntokens = 1").await;
    assert_eq!(generate(&"word ".repeat(50)).to(&rig).await.verdict(), (402, "budget", "false"));
}

#[tokio::test(start_paused = true)]
async fn one_users_exhausted_quota_does_not_block_other_users() {
    let mock =
        Mock::new(
            |_, seen| if seen.body.contains("spent") { Script::error(429, "insufficient_quota") } else { Script::ok() },
        );
    let rig = mock.behind("").await;
    let of = |user: &str, call: usize| crate::client::chat_with(&call.to_string(), serde_json::json!({"user": user}));
    for round in 0..10 {
        crate::client::all(&rig, (0..6).map(|call| of("spent", 6 * round + call))).await;
        assert_eq!(of("other", round).to(&rig).await.status, 200);
    }
}
