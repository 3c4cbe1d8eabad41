//! Configured limits, queue order and cancellation.

use serde_json::json;
use tidegate_engine::Activity;

use crate::client::{all, chat, chat_with};
use crate::mock::{Mock, Script, pause};

pub fn limited(limits: &str) -> String {
    format!(
        "[providers.main]\nkind = 'openai-compatible'\nbase_url = 'http://provider.test'\n[[providers.main.limits]]\n{limits}\n"
    )
}

/// One call a second, with no burst.
pub fn one_a_second() -> String {
    limited("rpm = 60\nburst = 1")
}

#[tokio::test(start_paused = true)]
async fn a_provider_with_no_limit_never_holds_a_call_for_a_second() {
    let rig = Mock::playing([Script::ok().after(30.0)]).behind("").await;
    let queued = |got: &crate::client::TestResponse| got.header("x-tidegate-queued-ms").parse::<u64>().unwrap();
    assert!(all(&rig, vec![chat("cold"); 400]).await.iter().all(|got| got.status == 200 && queued(got) < 700));
    assert!(all(&rig, vec![chat("warm"); 2000]).await.iter().all(|got| queued(got) == 0));
}

#[tokio::test(start_paused = true)]
async fn ramping_up_does_not_refuse_calls_with_a_max_wait_of_zero() {
    let rig = Mock::playing([Script::ok().after(5.0)]).behind("").await;
    assert!(all(&rig, vec![chat("hi").max_wait("0"); 100]).await.iter().all(|got| got.status == 200));
}

#[tokio::test(start_paused = true)]
async fn estimates_are_reserved_before_sending_and_settled_after() {
    let mock = Mock::playing([Script::using(10, 10).after(2.0)]);
    let rig = mock.behind(&limited("tpm = 2700")).await;
    let replies = all(&rig, vec![chat_with("hi", json!({"max_tokens": 500})); 50]).await;
    assert_eq!(mock.times().iter().filter(|at| **at < 2.0).count(), 5, "there is room for five reservations");
    assert!(replies.iter().all(|got| got.status == 200 && got.took < 5.0), "their refunds make room for the rest");
}

#[tokio::test(start_paused = true)]
async fn a_configured_limit_spans_keys_and_the_models_listed_together() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind(&limited("models = ['a', 'b*']\nrpm = 60\nburst = 1")).await;
    let ask = |model: &str, key: &str| chat_with("hi", json!({"model": model})).header("authorization", key);
    all(&rig, [ask("a", "one"), ask("b-mini", "one"), ask("main/a", "two"), ask("unlisted", "one")]).await;
    let times = mock.times();
    assert!(times[1] < 0.2 && times[2] >= 1.0 && times[3] >= 2.0, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn a_throttled_api_key_does_not_block_others_under_a_shared_limit() {
    let broke = |seen: &crate::mock::ReceivedRequest| seen.headers["authorization"] == "paused";
    let mock = Mock::new(move |_, seen| if broke(seen) { Script::throttle("100") } else { Script::ok() });
    let rig = mock.behind(&limited("rpm = 600")).await;
    let _stuck = chat("hi").header("authorization", "paused").spawn(&rig);
    pause(1.0).await;
    assert!(chat("hi").to(&rig).await.took < 0.1);
}

#[tokio::test(start_paused = true)]
async fn interactive_goes_first_and_batch_is_not_starved() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind(&one_a_second()).await;
    let backlog = (0..30).map(|_| chat("standard")).chain((0..3).map(|_| chat("batch").profile("batch")));
    let late = async {
        pause(3.5).await;
        chat("interactive").profile("interactive").to(&rig).await
    };
    let (_, interactive) = tokio::join!(all(&rig, backlog), late);
    assert!(interactive.status == 200 && interactive.took < 1.1);
    let batch_turns: Vec<_> =
        mock.seen().iter().enumerate().filter(|(_, seen)| seen.body.contains("batch")).map(|(turn, _)| turn).collect();
    assert!((8..=11).contains(&batch_turns[0]) && batch_turns[1] - batch_turns[0] == 10, "{batch_turns:?}");
}

#[tokio::test(start_paused = true)]
async fn a_large_call_is_not_starved_by_small_ones() {
    let mock = Mock::playing([Script::status(200, r#"{"choices":[{}]}"#)]);
    let rig = mock.behind(&limited("tpm = 6000")).await;
    let sized = |tokens: u64| chat_with("hi", json!({"max_tokens": tokens}));
    let _before = (0..14).map(|_| sized(490).spawn(&rig)).collect::<Vec<_>>();
    pause(1.0).await;
    let large = chat(&"large ".repeat(3000)).spawn(&rig);
    pause(0.1).await;
    all(&rig, vec![sized(10); 50]).await;
    assert_eq!(large.await.unwrap().status, 200);
    assert!(mock.seen()[14].body.contains("large"));
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_refuses_interactive_calls_at_once_and_others_keep_their_place_on_retry() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind(&one_a_second()).await;
    let replies = all(&rig, vec![chat("hi").profile("interactive"); 40]).await;
    let refused: Vec<_> = replies.iter().filter(|got| got.status != 200).collect();
    assert!((18..=21).contains(&refused.len()));
    assert!(refused.iter().filter(|got| got.took < 0.1).count() >= 18);
    assert!(
        refused.iter().all(|got| got.verdict() == (429, "deadline", "") && got.body.contains("60 requests a minute"))
    );

    let _ahead: Vec<_> = (0..8).map(|_| chat("ahead").spawn(&rig)).collect();
    pause(0.1).await;
    let mine = chat("mine").max_wait("5").spawn(&rig);
    pause(0.1).await;
    let _behind: Vec<_> = (0..60).map(|_| chat("behind").spawn(&rig)).collect();
    let sent_away = mine.await.unwrap();
    assert!(sent_away.verdict() == (429, "deadline", "") && (5.0..5.1).contains(&sent_away.took), "{sent_away:?}");
    pause(sent_away.header("retry-after").parse().unwrap()).await;
    assert_eq!(chat("mine").max_wait("5").to(&rig).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_call_cancelled_in_the_queue_is_never_sent_and_blocks_no_other_call() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind(&one_a_second()).await;
    chat("first").to(&rig).await;
    let leavers: Vec<_> = (0..20).map(|_| chat("leaver").spawn(&rig)).collect();
    pause(0.1).await;
    let stayer = chat("stayer").spawn(&rig);
    pause(0.1).await;
    leavers.iter().for_each(|leaver| leaver.abort());
    assert!(stayer.await.unwrap().took < 1.1);
    assert_eq!((mock.seen().len(), rig.engine.activity()), (2, Activity::default()));
}

#[tokio::test(start_paused = true)]
async fn disconnecting_cancels_the_call_and_its_retries_and_frees_its_slot() {
    for script in [Script::ok().after(500.0), Script::stream().wait(500.0), Script::error(500, "")] {
        let mock = Mock::playing([script]);
        let rig = mock.behind(&limited("concurrency = 1")).await;
        let call = chat("hi").spawn(&rig);
        pause(0.5).await;
        call.abort();
        pause(0.1).await;
        assert_eq!(rig.engine.activity(), Activity::default());
        pause(30.0).await;
        assert_eq!(mock.seen().len(), 1);
    }
    let mock = Mock::playing([Script::ok().after(500.0)]);
    let call = chat("hi").spawn(&mock.behind("").await);
    pause(2.0).await;
    call.abort();
    pause(0.1).await;
    assert_eq!(*mock.connections.lock().unwrap(), [(0.0, Some(2.0))], "the provider sees the connection close");
}

#[tokio::test(start_paused = true)]
async fn a_spent_daily_limit_refuses_calls_until_midnight() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind(&limited("rpd = 3")).await;
    let replies = all(&rig, vec![chat("hi"); 5]).await;
    let refused: Vec<_> = replies.iter().filter(|got| got.status != 200).collect();
    assert_eq!((refused.len(), refused[0].verdict()), (2, (429, "quota_exhausted", "false")));
    assert_eq!(refused[0].header("retry-after"), "57600");
    pause(57_600.0).await;
    assert_eq!(chat("hi").to(&rig).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn with_no_output_cap_a_small_limit_still_admits_an_ordinary_call() {
    let rig = Mock::playing([Script::ok()]).behind(&limited("tpm = 100\noutput_tpm = 50")).await;
    assert!(all(&rig, vec![chat("hi"); 3]).await.iter().all(|got| got.status == 200 && got.took < 1.0));
}

#[tokio::test(start_paused = true)]
async fn cache_reads_do_not_count_against_anthropics_input_limit() {
    let usage = json!({"input_tokens": 50, "cache_read_input_tokens": 20_000, "output_tokens": 5});
    let mock = Mock::playing([Script::status(200, &json!({"content": [], "usage": usage}).to_string())]);
    let rig = mock.behind("[providers.a]\nkind = 'anthropic'\n[[providers.a.limits]]\ninput_tpm = 10_000").await;
    let system = json!([{"type": "text", "text": "word ".repeat(20_000), "cache_control": {"type": "ephemeral"}}]);
    let ask = crate::client::post("/v1/messages", json!({"model": "m", "system": system, "messages": []}).to_string());
    assert!(all(&rig, vec![ask; 20]).await.iter().all(|got| got.status == 200 && got.took < 1.0));
}

#[tokio::test(start_paused = true)]
async fn a_call_too_large_for_the_remaining_daily_quota_is_refused_at_once() {
    let mock = Mock::playing([Script::using(12_000, 1), Script::ok().after(15.0)]);
    let rig = mock.behind(&limited("tpd = 20_000")).await;
    let large = chat(&"word ".repeat(11_000));
    large.clone().to(&rig).await;
    let _running = chat("slow").spawn(&rig);
    pause(1.0).await;
    let refused = large.to(&rig).await;
    assert!(refused.verdict() == (429, "quota_exhausted", "false") && refused.took < 0.1, "{refused:?}");
}

#[tokio::test(start_paused = true)]
async fn output_weight_multiplies_output_tokens_against_the_limit() {
    let mock = Mock::playing([Script::using(100, 100)]);
    let rig = mock.behind(&limited("tpd = 3100").replace("base_url", "output_weight = 5\nbase_url")).await;
    while chat_with("hi", json!({"max_tokens": 100})).to(&rig).await.status == 200 {}
    assert_eq!(mock.seen().len(), 5);
}

#[tokio::test(start_paused = true)]
async fn one_unexpected_quota_header_does_not_pause_a_quiet_pool_for_minutes() {
    let showing = |left: u64| {
        let counter = Script::using(10, 5).header("x-ratelimit-limit-tokens", "6000");
        let reset = format!("{}ms", (6000 - left) * 10);
        counter.header("x-ratelimit-remaining-tokens", &left.to_string()).header("x-ratelimit-reset-tokens", &reset)
    };
    let rig = Mock::playing([showing(5900), showing(100), showing(5000)]).behind("").await;
    for _ in 0..2 {
        chat("hi").to(&rig).await;
    }
    let got = chat_with("hi", json!({"max_tokens": 3000})).to(&rig).await;
    assert!(got.status == 200 && got.took < 60.0, "{got:?}");
}
