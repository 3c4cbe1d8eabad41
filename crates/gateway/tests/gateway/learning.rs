//! Learned limits and pauses are probed, and are corrected by newer replies.

use serde_json::json;
use tokio::task::JoinSet;

use crate::client::{chat, post};
use crate::harness::Rig;
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

const CALLERS: usize = 20;

fn answer() -> Script {
    Script::ok().after(1.0)
}

fn throttle_saying(message: &str) -> Script {
    Script::status(429, &json!({"error": {"code": "rate_limit_exceeded", "message": message}}).to_string())
}

/// Starts callers that each send one call after another until the returned set is dropped.
fn callers(rig: &Rig) -> JoinSet<()> {
    let caller = |number| {
        let rig = rig.clone();
        async move {
            for call in 0..u32::MAX {
                if chat(&format!("{number} {call} {}", "word ".repeat(200))).to(&rig).await.status != 200 {
                    pause(1.0).await;
                }
            }
        }
    };
    (0..CALLERS).map(caller).collect()
}

fn requests_a_second(mock: &Mock, from: f64, to: f64) -> f64 {
    mock.times().iter().filter(|at| (from..to).contains(*at)).count() as f64 / (to - from)
}

#[tokio::test(start_paused = true)]
async fn full_speed_returns_within_a_minute_of_any_one_odd_reply() {
    let three_a_minute = "Rate limit reached on requests per min (RPM): Limit 3, Used 3. Please try again in 20s.";
    let odd_replies = [
        Script::throttle("86400"),
        Script::throttle("31536000"),
        answer().requests_left((10_000.0, 0.0, 86_400.0)),
        answer().tokens_left((100.0, 50.0, 30.0)),
        throttle_saying(three_a_minute),
        throttle_saying("Rate limit reached on requests per day (RPD): Limit 200, Used 200."),
        throttle_saying("Too many concurrent requests."),
        Script::error(429, "insufficient_quota"),
        Script::using(1_000_000_000, 1_000_000_000),
    ];
    for (case, odd) in odd_replies.into_iter().enumerate() {
        for (at, has_headers) in [(0, false), (0, true), (100, false), (100, true)] {
            let usual = match has_headers {
                true => answer().requests_left((10_000.0, 9990.0, 0.06)).tokens_left((1e7, 9.9e6, 0.6)),
                false => answer(),
            };
            let odd = odd.clone();
            let mock = Mock::new(move |index, _| if index == at { odd.clone() } else { usual.clone() });
            let _callers = callers(&mock.behind("").await);
            pause(75.0).await;
            let from = mock.times()[at] + 60.0;
            let rate = requests_a_second(&mock, from, from + 10.0);
            assert!(rate >= 18.0, "reply {case} as number {at}, headers {has_headers}: {rate} a second");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn random_throttles_do_not_slow_other_calls() {
    for (percent, has_headers) in [(1, false), (5, false), (5, true), (20, false)] {
        let mock = Mock::new(move |index, _| {
            let is_noise = fastrand::Rng::with_seed(index as u64).usize(..100) < percent;
            let reply = if is_noise { Script::error(429, "") } else { answer() };
            if has_headers { reply.requests_left((10_000.0, 9990.0, 0.06)) } else { reply }
        });
        let rig = mock.behind("").await;
        let _callers = callers(&rig);
        pause(90.0).await;
        let answers =
            rig.events_starting_with("Finished").iter().filter(|event| event.contains("failure: None")).count();
        assert!(answers as f64 >= (19.0 - 0.1 * percent as f64) * 90.0, "{percent}%: {answers}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_lifts_a_pause_on_every_replica_and_keeps_spending() {
    let mock =
        Mock::playing([Script::using(700, 0), Script::throttle("50").requests_left((10.0, 0.0, 60.0)), answer()]);
    let rigs = Site::new(mock.dial()).three("[[budgets]]\nscope = 'fleet'\nperiod = 'day'\ntokens = 9000").await;
    assert_eq!(chat("first").to(&rigs[0]).await.status, 200);
    assert_eq!(chat("second").max_wait("0").to(&rigs[0]).await.status, 429);
    pause(0.5).await;
    let held = chat("third").spawn(&rigs[1]);
    pause(0.5).await;
    assert!(!held.is_finished());

    let reset = |body: &'static str| post("/tidegate/v1/reset", body).to(&rigs[2]);
    assert_eq!(reset(r#"{"pool": "other"}"#).await.status, 404);
    assert_eq!(reset("").await.json()["pools"].as_array().unwrap().len(), 1);
    let got = held.await.unwrap();
    assert!(got.status == 200 && got.took < 2.0, "{got:?}");
    assert_eq!(rigs[1].engine.budget_statuses(None).next().unwrap().spent.tokens, 715.0);
}

#[tokio::test(start_paused = true)]
async fn random_throttles_that_report_no_quota_left_do_not_slow_other_calls() {
    let answers = async |has_headers: bool| {
        let mock = Mock::new(move |index, _| match fastrand::Rng::with_seed(index as u64).u32(..5) {
            0 if has_headers => Script::error(429, "rate_limit_exceeded").requests_left((10_000.0, 0.0, 1.0)),
            0 => Script::error(429, "rate_limit_exceeded"),
            _ => Script::ok().after(1.5),
        });
        let rig = mock.behind("").await;
        let mut callers = tokio::task::JoinSet::new();
        for (caller, rig) in (0..12).map(|caller| (caller, rig.clone())) {
            callers.spawn(async move {
                for call in 0..1000 {
                    crate::client::chat(&format!("{caller} {call}")).to(&rig).await;
                }
            });
        }
        pause(120.0).await;
        rig.events_starting_with("Finished").len() as f64
    };
    let (with, without) = (answers(true).await, answers(false).await);
    assert!(with > 0.93 * without, "{with} of {without}");
}
