//! A tight loop is stopped however it is run, and other callers are unaffected.

use http::Method;
use serde_json::json;

use super::{conversations, same_answer_provider, stopped_at};
use crate::client::{TestRequest, chat, chat_with, get};
use crate::harness::Rig;
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

fn looping(rig: &Rig, ask: TestRequest) -> tokio::task::JoinHandle<Option<usize>> {
    let rig = [rig.clone()];
    tokio::spawn(async move { stopped_at(&rig, 0.0, |_| ask.clone()).await })
}

#[tokio::test(start_paused = true)]
async fn threads_in_a_loop_are_stopped_within_thirty_calls_with_or_without_a_name() {
    for (threads, ask) in
        [1, 2, 4, 8, 10].into_iter().flat_map(|n| [(n, chat("Again.")), (n, chat("Again.").agent("a"))])
    {
        for spread in [0.0, 0.013] {
            let mock = same_answer_provider();
            let rig = mock.behind("").await;
            let mut running = Vec::new();
            for _ in 0..threads {
                running.push(looping(&rig, ask.clone()));
                pause(spread).await;
            }
            for thread in running {
                assert!(thread.await.unwrap().is_some());
            }
            assert!((20..=30).contains(&mock.seen().len()), "{threads} threads, {spread}: {}", mock.seen().len());
            assert_eq!(rig.events_starting_with("GuardTripped").len(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_unnamed_loop_on_a_shared_key_stops_only_its_prompt() {
    let rig = [same_answer_provider().behind("").await];
    let looper = looping(&rig[0], chat("Again."));
    pause(0.07).await;
    assert_eq!(stopped_at(&rig, 0.0, |item| chat(&format!("Question {item}"))).await, None);
    assert!(looper.await.unwrap().is_some_and(|at| at < 30));
    assert_eq!(chat("Again.").to(&rig[0]).await.status, 429);
    assert_eq!(chat("Again.").key("sk-another").to(&rig[0]).await.status, 200);

    let listed = get("/tidegate/v1/guards").to(&rig[0]).await.json()["stopped"][0].take();
    assert_eq!(listed["kind"], "prompt");
    get(&format!("/tidegate/v1/guards/{}", listed["name"].as_str().unwrap())).method(Method::DELETE).to(&rig[0]).await;
    assert_eq!(chat("Again.").to(&rig[0]).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn one_user_of_a_service_does_not_stop_the_others() {
    let ids: [fn(&str) -> serde_json::Value; 3] =
        [|id| json!({"user": id}), |id| json!({"safety_identifier": id}), |id| json!({"metadata": {"user_id": id}})];
    for id in ids {
        let rig = [same_answer_provider().behind("").await];
        let from = |user: &str| chat_with("Hello", id(user)).agent("service");
        assert_eq!(stopped_at(&rig, 0.0, |user| from(&format!("user-{user}"))).await, None);
        assert!(stopped_at(&rig, 0.0, |_| from("ada")).await.is_some_and(|at| at < 30));
        assert_eq!(from("grace").to(&rig[0]).await.status, 200);
        assert_eq!(get("/tidegate/v1/guards/service").method(Method::DELETE).to(&rig[0]).await.json()["reset"], true);
        assert_eq!(from("ada").to(&rig[0]).await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn workers_that_repeat_one_prompt_between_distinct_calls_are_not_stopped() {
    let rig = same_answer_provider().behind("").await;
    let mut workers = Vec::new();
    for worker in 0..6 {
        let rig = [rig.clone()];
        let ask = move |call| chat(&if call % 2 == 0 { "What next?".into() } else { format!("Do {worker}-{call}.") });
        workers.push(tokio::spawn(async move { stopped_at(&rig, 0.01 * worker as f64, ask).await }));
    }
    for worker in workers {
        assert_eq!(worker.await.unwrap(), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stopped_prompt_is_allowed_again_after_a_short_cooldown() {
    let rig = [same_answer_provider().behind("[guards]\ncooldown = '1s'").await];
    for _ in 0..2 {
        assert_eq!(stopped_at(&rig, 0.0, |_| chat("Again.")).await, Some(20));
        pause(1.0).await;
    }
}

#[tokio::test(start_paused = true)]
async fn restarts_neither_hide_a_loop_nor_lift_its_stop() {
    let mock = same_answer_provider();
    let site = Site::new(mock.dial());
    for _ in 0..5 {
        let rig = site.replica("").await;
        for _ in 0..7 {
            chat("Again.").to(&rig).await;
        }
        rig.engine.close().await;
    }
    assert_eq!(mock.seen().len(), 20);
}

#[tokio::test(start_paused = true)]
async fn a_restart_does_not_turn_polling_into_a_loop() {
    let mock = Mock::playing([Script::ok()]);
    let poll = |turns, result: &str| conversations(turns, &|_| (json!({"job": 7}), result.into()))[0].clone();
    let site = Site::new(mock.dial());
    for turns in [0..30, 30..60] {
        let rig = site.replica("").await;
        for turn in turns {
            assert_eq!(poll(turn, "Nothing so far.").to(&rig).await.status, 200);
            pause(5.0).await;
        }
        rig.engine.close().await;
    }
    // With no stored state, the text of the tool results decides whether this is polling.
    let fresh = mock.behind("").await;
    assert_eq!(poll(60, "still running").to(&fresh).await.status, 200);
    let failing = conversations(60, &|_| (json!({"command": "make"}), "error 2".into()))[0].clone();
    assert_eq!(failing.to(&fresh).await.status, 429);
}

#[tokio::test(start_paused = true)]
async fn two_loops_side_by_side_are_both_stopped() {
    let answer = r#"{"choices":[{"message":{"content":"No."}}]}"#;
    let rig = Mock::new(|index, _| Script::status(200, answer).after(0.2 + 0.01 * (index % 7) as f64)).behind("").await;
    let calls_until_stopped = async |prompt| {
        for call in 0..100 {
            if crate::client::chat(prompt).to(&rig).await.status != 200 {
                return call;
            }
        }
        100
    };
    let (cats, dogs) = tokio::join!(calls_until_stopped("cats"), calls_until_stopped("dogs"));
    assert!(cats < 30 && dogs < 30, "{cats} {dogs}");
}

#[tokio::test(start_paused = true)]
async fn prompts_that_ask_about_different_times_are_not_treated_as_a_loop() {
    let rig = Mock::playing([Script::status(200, r#"{"choices":[{"message":{"content":"No."}}]}"#).after(0.2)])
        .behind("")
        .await;
    for (call, between) in (0..60).zip(["T", " "].into_iter().flat_map(|between| [between; 30])) {
        let question = format!("Was the shop open at 2026-03-01{between}10:{call:02}:00?");
        assert_eq!(crate::client::chat(&question).to(&rig).await.status, 200);
    }
}
