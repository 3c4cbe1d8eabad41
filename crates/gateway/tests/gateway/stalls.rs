//! Calls fall back from a target that has stopped answering, but not from one that is only slow.

use serde_json::json;

use crate::client::{TestRequest, TestResponse, chat_with, get};
use crate::harness::Rig;
use crate::mock::{Mock, Script, pause};
use crate::routes::route;

const OPENING: &str = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\"}}]}\n\n";
const CONTENT: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"Ahoy\"}}]}\n\n";
const END: &str = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";
const PING: &str = ": ping\n\n";
const FOR_EVER: f64 = 100_000.0;

fn ask(call: usize, streamed: bool) -> TestRequest {
    chat_with(&call.to_string(), json!({"model": "smart", "stream": streamed}))
        .header("x-stainless-read-timeout", "600")
}

fn answer(streamed: bool, after: f64) -> Script {
    if streamed {
        Script::stream().send(OPENING).wait(after).send(CONTENT).send(END)
    } else {
        Script::ok().after(after)
    }
}

fn thinking_with_pings(seconds: usize, ping_interval: usize) -> Script {
    let pings = 0..seconds / ping_interval;
    pings.fold(Script::stream(), |script, _| script.wait(ping_interval as f64).send(PING)).send(CONTENT).send(END)
}

/// A gateway with a primary and a healthy fallback. `primary` gets the request's index and returns the primary's reply.
async fn with_fallback(streamed: bool, primary: impl Fn(usize) -> Script + Send + Sync + 'static) -> (Mock, Rig) {
    let mock = Mock::new(move |index, seen| if seen.host == "a" { primary(index) } else { answer(streamed, 1.0) });
    let rig = mock.behind(&route("['a/big', 'b/small']")).await;
    (mock, rig)
}

fn is_from_fallback(got: &TestResponse, streamed: bool) -> bool {
    got.status == 200
        && if streamed { got.body.ends_with(END) } else { got.header("x-tidegate-served-by") == "b/small" }
}

#[tokio::test(start_paused = true)]
async fn a_silent_stream_falls_back_and_later_calls_go_straight_to_the_fallback() {
    let stalls = [
        Script::stream().after(FOR_EVER),
        Script::stream().wait(FOR_EVER),
        Script::stream().send(OPENING).wait(FOR_EVER),
    ];
    for stall in stalls {
        for (known, within) in [(5, 30.0), (0, 62.0)] {
            let stall = stall.clone();
            let (mock, rig) =
                with_fallback(true, move |index| if index < known { answer(true, 1.0) } else { stall.clone() }).await;
            for call in 0..known {
                ask(call, true).to(&rig).await;
            }
            let got = ask(known, true).to(&rig).await;
            assert!(is_from_fallback(&got, true) && got.took < within, "{got:?}");
            assert_eq!(got.body.matches("assistant").count(), 1, "the caller sees one opening");
            assert!(ask(99, true).to(&rig).await.took < 1.5);
            assert_eq!(mock.seen().iter().filter(|seen| seen.host == "a").count(), known + 1);
            let status = get("/tidegate/v1/status").to(&rig).await.json();
            let stalled: Vec<_> =
                status["pools"].as_array().unwrap().iter().filter(|it| it["stalled"] == true).collect();
            assert_eq!((stalled.len(), &stalled[0]["name"]), (1, &json!("a/big")));
            assert_eq!(rig.events_starting_with("Alert").iter().filter(|alert| alert.contains("stalled")).count(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn unstreamed_calls_fall_back_once_several_are_overdue_and_return_when_the_target_recovers() {
    for known in [0, 10] {
        let is_hanging = move |index| (known..known + 30).contains(&index);
        let (_, rig) =
            with_fallback(false, move |index| answer(false, if is_hanging(index) { FOR_EVER } else { 2.0 })).await;
        let mut calls = Vec::new();
        for call in 0..60 {
            calls.push(ask(call, false).spawn(&rig));
            pause(10.0).await;
        }
        let mut replies = Vec::new();
        for call in calls {
            replies.push(call.await.unwrap());
        }
        let took: Vec<_> = replies.iter().map(|got| got.took.round()).collect();
        assert!(replies.iter().all(|got| got.status == 200 && got.took <= 120.0), "{took:?}");
        assert!(is_from_fallback(&replies[known], false), "{took:?}");
        let probes = took[known + 13..].iter().filter(|took| **took > 2.0).count();
        assert!(probes <= 4, "{took:?}");
        assert_eq!(replies[59].header("x-tidegate-served-by"), "a/big");
    }
}

#[tokio::test(start_paused = true)]
async fn widely_varying_reply_times_rarely_cause_a_duplicate_call() {
    let spreads: [fn(f64) -> f64; 3] = [
        |random| 300_f64.powf(random),
        |random| 1.0 + 299.0 * random,
        |random| if random < 0.9 { 1.0 + 5.0 * random } else { 300.0 * random },
    ];
    for (spread, seconds) in spreads.into_iter().enumerate() {
        for (streamed, gap) in [(false, 1.0), (false, 10.0), (false, 100.0), (true, 1.0), (true, 10.0), (true, 100.0)] {
            let reply = move |index| answer(streamed, seconds(fastrand::Rng::with_seed(index as u64).f64()));
            let (mock, rig) = with_fallback(streamed, reply).await;
            for call in 0..1000 {
                ask(call, streamed).spawn(&rig);
                pause(gap).await;
            }
            pause(400.0).await;
            let twice = mock.seen().len() - 1000;
            assert!(twice < 10, "spread {spread}, streamed {streamed}, every {gap} s: {twice} of 1000");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn long_thinking_with_pings_finishes_and_the_pings_reach_the_caller() {
    let (mock, rig) =
        with_fallback(true, |index| if index < 30 { answer(true, 1.0) } else { thinking_with_pings(900, 15) }).await;
    for call in 0..30 {
        ask(call, true).to(&rig).await;
    }
    let got = ask(30, true).to(&rig).await;
    assert!(got.body.ends_with(END) && mock.seen().len() == 31, "{got:?}");
    assert!(got.began <= 2.1 && got.longest_silence <= 15.5, "{got:?}");

    let (mock, rig) = with_fallback(true, |_| thinking_with_pings(8, 1)).await;
    let got = ask(0, true).header("x-stainless-read-timeout", "5").to(&rig).await;
    assert!(got.body.ends_with(END) && got.longest_silence < 2.0 && mock.seen().len() == 1, "{got:?}");
}

#[tokio::test(start_paused = true)]
async fn no_pings_are_added_to_a_silent_stream() {
    for sent in [OPENING, CONTENT] {
        let rig = Mock::playing([Script::stream().send(sent).wait(100.0).then_break()]).behind("").await;
        let got = ask(0, true).header("x-stainless-read-timeout", "20").to(&rig).await;
        assert!(got.longest_silence > 97.0, "{got:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_per_provider_timeout_falls_back_after_one_attempt() {
    let mock = Mock::new(|_, seen| answer(false, if seen.host == "a" { FOR_EVER } else { 15.0 }));
    let rig = mock.behind(&(route("['a/big', 'b/small']") + "[providers.a.timeouts]\nreply = '10s'")).await;
    assert!(is_from_fallback(&ask(0, false).to(&rig).await, false));
    assert_eq!(mock.times(), [0.0, 10.0]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_answer_is_not_lost_to_a_fallback_that_hangs_or_refuses() {
    // A fallback that rejects a request also gets it once in translation.
    for (fallback, requests) in [(Script::stream().after(FOR_EVER), 8), (Script::error(400, "bad"), 9)] {
        let mock = Mock::new(move |index, seen| match &*seen.host {
            "a" => answer(true, if index < 5 { 1.0 } else { 25.0 }),
            _ => fallback.clone(),
        });
        let rig = mock.behind(&route("['a/big', 'b/small']")).await;
        for call in 0..7 {
            let got = ask(call, true).to(&rig).await;
            assert!(got.body.ends_with(END) && got.took < 25.5, "{got:?}");
        }
        assert_eq!((mock.seen().len(), rig.engine.activity()), (requests, Default::default()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_target_that_has_only_become_slow_gets_its_calls_back() {
    for (streamed, seconds) in [(true, 25.0), (false, 120.0)] {
        let (mock, rig) =
            with_fallback(streamed, move |index| answer(streamed, if index < 5 { 1.0 } else { seconds })).await;
        let mut calls = Vec::new();
        for call in 0..60 {
            calls.push(ask(call, streamed).spawn(&rig));
            pause(10.0).await;
        }
        pause(200.0).await;
        let moved_late = mock.seen().iter().filter(|seen| seen.host == "b" && seen.at > 200.0).count();
        assert_eq!((moved_late, rig.engine.activity()), (0, Default::default()), "{seconds}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_fall_back_from_a_usually_fast_target_that_sends_only_pings() {
    let (_, rig) =
        with_fallback(true, |index| if index < 5 { answer(true, 1.0) } else { thinking_with_pings(3000, 3) }).await;
    let mut calls = Vec::new();
    for call in 0..40 {
        calls.push(ask(call, true).spawn(&rig));
        pause(10.0).await;
    }
    for call in calls {
        let got = call.await.unwrap();
        assert!(got.body.ends_with(END) && got.took < 180.0, "{}", got.took);
    }
}
