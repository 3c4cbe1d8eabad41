//! Which failures are retried, after what delay, and which other calls have to wait.

use std::sync::Arc;

use http::Uri;
use serde_json::json;

use crate::client::{all, chat, chat_with, post};
use crate::harness::{Pipes, Rig, settings};
use crate::mock::{Mock, Script, pause};

const NO_JITTER: &str =
    "[profiles.standard]\njitter = 0\n[profiles.interactive]\njitter = 0\n[profiles.batch]\njitter = 0\n";

#[tokio::test(start_paused = true)]
async fn a_profile_with_max_retries_backs_off_by_its_policy_and_then_tells_the_sdk_to_stop() {
    for (profile, times) in [
        ("interactive", vec![0.0, 0.5, 1.5]),
        ("standard", vec![0.0, 1.0, 3.0, 7.0, 15.0]),
        // The eighth attempt would come 6 s past `max_wait`.
        ("batch", vec![0.0, 2.0, 6.0, 14.0, 30.0, 62.0, 126.0]),
    ] {
        let mock = Mock::playing([Script::status(500, "<html>down</html>")]);
        let retries = if profile == "batch" { 7 } else { times.len() - 1 };
        let toml = format!("[profiles.{profile}]\njitter = 0\nmax_retries = {retries}");
        let got = chat("hi").profile(profile).to(&mock.behind(&toml).await).await;
        assert_eq!(mock.times(), times, "{profile}");
        assert_eq!((got.verdict(), got.body.as_str()), ((500, "server_error", "false"), "<html>down</html>"));
        assert_eq!(got.header("x-tidegate-attempts"), times.len().to_string());
    }
}

#[tokio::test(start_paused = true)]
async fn permanent_failures_are_sent_once_and_returned_unchanged() {
    for (status, code, class) in [
        (429, "insufficient_quota", "quota_exhausted"),
        (401, "invalid_api_key", "auth"),
        (400, "bad", "invalid_request"),
        (400, "context_length_exceeded", "context_length"),
        (400, "content_filter", "content_filter"),
        (404, "model_not_found", "not_found"),
        (413, "", "too_large"),
    ] {
        let mock = Mock::playing([Script::error(status, code), Script::ok()]);
        let got = chat("hi").to(&mock.behind("").await).await;
        assert_eq!((got.verdict(), mock.seen().len()), ((status, class, "false"), 1));
        assert_eq!(got.json(), json!({"error": {"code": code, "message": "As scripted."}}));
    }
}

#[tokio::test(start_paused = true)]
async fn failures_that_look_like_answers_are_retried() {
    let hidden = r#" {"error":{"code":502,"message":"upstream failed"}}"#;
    for script in [
        Script::status(200, ""),
        Script::status(200, r#"{"choices":[]}"#),
        Script::status(200, "<html>log in to the hotel wifi</html>"),
        Script::status(200, hidden),
        Script::status(200, r#"{"choices":"#).then_break(),
        Script::hang_up(),
    ] {
        let mock = Mock::playing([script.clone(), Script::ok()]);
        let got = chat("hi").to(&mock.behind("").await).await;
        assert_eq!((got.status, got.header("x-tidegate-attempts")), (200, "2"));
        let got = chat("hi").to(&Mock::playing([script]).behind("").await).await;
        assert_eq!((got.status, got.verdict().1), (502, "server_error"));
        assert!(got.json()["error"]["message"].is_string());
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_with_side_effects_is_retried_only_if_the_provider_certainly_refused_it() {
    for fields in [
        json!({"conversation": "conv_1"}),
        json!({"background": true}),
        json!({"tools": [{"type": "mcp", "server_url": "https://tools.test"}]}),
    ] {
        for (first, sends) in [
            (Script::hang_up(), 1),
            (Script::error(500, ""), 1),
            (Script::throttle("1"), 2),
            (Script::error(529, ""), 2),
        ] {
            let mock = Mock::playing([first, Script::ok()]);
            let got = post("/v1/responses", fields.to_string()).to(&mock.behind("").await).await;
            assert_eq!(mock.seen().len(), sends, "{fields}");
            assert_eq!(got.header("x-should-retry"), if sends == 1 { "false" } else { "" });
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_unreachable_provider_is_retried_even_for_a_call_with_effects() {
    let rig = Rig::new(settings(""), Arc::new(Pipes(|_: &Uri, _| Err("connection refused")))).await;
    let got = chat_with("hi", json!({"background": true})).to(&rig).await;
    assert_eq!((got.verdict(), got.header("x-tidegate-attempts")), ((502, "server_error", "false"), "28"));
    assert!(got.body.contains("provider.test") && got.body.contains("connection refused"), "{}", got.body);
}

#[tokio::test(start_paused = true)]
async fn the_reply_timeout_ends_an_attempt_and_max_wait_does_not() {
    let mock = Mock::playing([Script::ok().after(1000.0), Script::ok().after(25.0)]);
    let rig = mock.behind(&format!("{NO_JITTER}[timeouts]\nreply = '30s'")).await;
    let got = chat("hi").profile("interactive").to(&rig).await;
    assert_eq!((got.status, mock.times()), (200, vec![0.0, 30.5]));
}

#[tokio::test(start_paused = true)]
async fn a_streak_of_throttles_pauses_all_calls_and_they_resume_gradually() {
    let mock = Mock::new(|_, seen| match seen.at {
        ..7.0 => Script::throttle(&format!("{:.0}", 7.5 - seen.at)).after(0.05),
        _ => Script::ok().after(5.0),
    });
    let replies = all(&mock.behind("").await, (0..40).map(|call| chat(&call.to_string()))).await;
    assert!(replies.iter().all(|got| got.status == 200));
    let times = mock.times();
    let refused = times.iter().filter(|at| **at < 7.0).count();
    assert!(refused <= 8 && times[refused + 39] < 10.0, "{times:?}");
    assert!(times[refused + 20] > times[refused] + 0.3, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn a_throttle_leaves_other_models_and_other_keys_alone() {
    let mock = Mock::playing([Script::throttle("30"), Script::ok()]);
    let rig = mock.behind("").await;
    let throttled = chat("first").spawn(&rig);
    pause(1.0).await;
    let others =
        [chat_with("hi", json!({"model": "other"})), chat("hi").header("authorization", "Bearer sk-another-key")];
    assert!(all(&rig, others).await.iter().all(|got| got.status == 200 && got.took < 0.1));
    assert!(throttled.await.unwrap().took >= 30.0);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_always_throttled_delays_no_other_call() {
    let mock =
        Mock::new(|_, seen| if seen.body.contains("cursed") { Script::throttle("5") } else { Script::ok().after(0.2) });
    let rig = mock.behind("").await;
    let cursed = chat("cursed").spawn(&rig);
    pause(0.1).await;
    let mut waits = Vec::new();
    while !cursed.is_finished() {
        waits.push(chat(&format!("fine {}", waits.len())).to(&rig).await.took);
    }
    assert!(waits.iter().all(|took| *took < 0.3), "{waits:?}");
    let got = cursed.await.unwrap();
    assert!(got.verdict() == (429, "throttled", "") && got.took < 21.0, "{got:?}");
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_past_the_deadline_is_returned_at_once() {
    let mock = Mock::playing([&Script::answer_then_throttle(Script::ok(), 45.0)[..], &[Script::ok()]].concat());
    let rig = mock.behind("").await;
    chat("early").to(&rig).await;
    let first = chat("hi").profile("interactive").to(&rig).await;
    assert_eq!((first.verdict(), first.header("retry-after")), ((429, "throttled", ""), "45"));
    pause(5.1).await;
    let second = chat("again").header("x-stainless-timeout", "60").to(&rig).await;
    assert_eq!((second.verdict(), second.header("retry-after")), ((429, "deadline", ""), "40"));
    assert!(first.took + second.took < 0.1 && mock.seen().len() == 2);
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_of_days_is_returned_and_pauses_the_pool_only_until_the_next_probe() {
    let mock = Mock::playing([Script::throttle("259200"), Script::throttle("259200"), Script::ok()]);
    let rig = mock.behind("").await;
    for call in 0..3 {
        let got = chat(&call.to_string()).to(&rig).await;
        assert_eq!((got.verdict(), got.header("retry-after")), ((429, "quota_exhausted", "false"), "259200"));
    }
    pause(60.0).await;
    assert_eq!((chat("hi").to(&rig).await.status, mock.seen().len()), (200, 3));
}

#[tokio::test(start_paused = true)]
async fn exhausted_credit_is_probed_sparingly_and_a_top_up_needs_no_restart() {
    let mock =
        Mock::new(|_, seen| if seen.at < 100.0 { Script::error(429, "insufficient_quota") } else { Script::ok() });
    let rig = mock.behind("").await;
    let mut failures = 0;
    while let got = chat("hi").to(&rig).await
        && got.status != 200
    {
        assert_eq!(got.json()["error"]["code"], "insufficient_quota");
        failures += 1;
        pause(1.0).await;
    }
    assert!((100..=115).contains(&failures) && mock.seen().len() <= 30, "{:?}", mock.times());
}

#[tokio::test(start_paused = true)]
async fn a_429_for_an_oversized_request_fails_at_once_and_pauses_no_other_call() {
    let limited = Script::throttle("20")
        .header("x-ratelimit-limit-tokens", "1000")
        .header("x-ratelimit-remaining-tokens", "1000");
    let mock = Mock::playing([limited, Script::ok().tokens_left((1000.0, 990.0, 0.6))]);
    let rig = mock.behind("").await;
    let huge = chat(&"word ".repeat(3000));
    assert_eq!(huge.clone().to(&rig).await.verdict(), (429, "too_large", "false"));
    assert!(chat("small").to(&rig).await.took < 0.1);
    assert_eq!((huge.to(&rig).await.verdict(), mock.seen().len()), ((413, "too_large", "false"), 2));
}

#[tokio::test(start_paused = true)]
async fn stray_throttles_do_not_slow_a_provider_for_long() {
    let mock =
        Mock::new(|index, _| if [3, 6].contains(&index) { Script::throttle("1") } else { Script::ok().after(0.05) });
    let rig = mock.behind("").await;
    for _ in 0..8 {
        chat("early").to(&rig).await;
    }
    let replies = all(&rig, (0..200).map(|_| chat("later"))).await;
    assert!(replies.iter().all(|got| got.status == 200 && got.took < 6.0), "{:?}", mock.times());
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_that_is_always_too_short_does_not_use_up_retries() {
    let mock =
        Mock::new(|index, seen| if index >= 20 && seen.at < 50.0 { Script::throttle("1") } else { Script::ok() });
    assert!(all(&mock.behind("").await, vec![chat("hi"); 40]).await.iter().all(|got| got.status == 200));
    assert!(mock.times().iter().filter(|at| (0.5..50.0).contains(*at)).count() <= 12, "{:?}", mock.times());
}

#[tokio::test(start_paused = true)]
async fn no_limit_is_learned_from_one_call_between_two_throttles() {
    let mock = Mock::new(|index, _| if [0, 2].contains(&index) { Script::throttle("10") } else { Script::ok() });
    let rig = mock.behind("").await;
    for _ in 0..2 {
        chat("early").to(&rig).await;
    }
    assert!(all(&rig, vec![chat("later"); 50]).await.iter().all(|got| got.took < 2.0));
}

#[tokio::test(start_paused = true)]
async fn an_unexpectedly_compressed_answer_is_relayed_and_not_retried() {
    let mock = Mock::playing([Script::status(200, "opaque").header("content-encoding", "br")]);
    let got = chat("hi").to(&mock.behind("").await).await;
    assert_eq!((got.status, got.header("content-encoding"), mock.seen().len()), (200, "br", 1));
}
