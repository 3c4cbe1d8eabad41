//! The order in which queued calls are admitted.

use serde_json::json;

use crate::client::{TestRequest, all, chat, chat_with};
use crate::mock::{Mock, Script, pause};
use crate::queueing::{limited, one_a_second};
use crate::site::Site;

fn order(mock: &Mock) -> Vec<String> {
    let text = |body: &str| {
        serde_json::from_str::<serde_json::Value>(body).unwrap()["messages"][0]["content"].as_str().unwrap().to_owned()
    };
    mock.seen().iter().map(|seen| text(&seen.body)).collect()
}

#[tokio::test(start_paused = true)]
async fn another_caller_gets_one_of_the_next_three_turns_despite_a_large_backlog_on_any_replica() {
    let mock = Mock::playing([Script::ok()]);
    let rigs = Site::new(mock.dial()).three(&one_a_second()).await;
    let _flood: Vec<_> = (0..1000).map(|call| chat("flood").agent("greedy").spawn(&rigs[call % 2])).collect();
    pause(2.3).await;
    let others = [
        chat("other").agent("modest"),
        chat("other").agent("greedy").profile("interactive"),
        chat("other").header("x-claude-code-session-id", "s1"),
        chat("other").header("authorization", "Bearer sk-another-team"),
    ];
    for rig in &rigs {
        for ask in &others {
            let before = mock.seen().len();
            assert_eq!(ask.clone().to(rig).await.status, 200);
            // Each of the two replicas with a backlog may be owed a turn.
            assert!(mock.seen().len() - before <= 3, "{:?}", order(&mock));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn agents_share_the_binding_limit_equally_whatever_the_size_of_their_calls() {
    let mock = Mock::playing([Script::status(200, r#"{"choices":[{}]}"#)]);
    let rig = mock.behind(&limited("tpm = 60_000\nburst = 1")).await;
    let sized = |name: &str, tokens: u64| chat_with(name, json!({"max_tokens": tokens})).agent(name);
    let _calls: Vec<_> =
        (0..500).flat_map(|_| [sized("small", 95), sized("large", 495)]).map(|ask| ask.spawn(&rig)).collect();
    pause(60.0).await;
    let count = |name: &str| order(&mock).iter().filter(|text| *text == name).count() as f64;
    assert!((4.5..5.5).contains(&(count("small") / count("large"))), "{} to {}", count("small"), count("large"));
}

#[tokio::test(start_paused = true)]
async fn the_oldest_task_goes_first_among_agents_with_equal_shares() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind(&one_a_second()).await;
    let of = |name: &str| chat(name).agent(name).task(name);
    for name in ["old", "middle", "young"] {
        of(name).to(&rig).await;
    }
    let mut calls = Vec::new();
    for name in ["young", "middle", "old"] {
        calls.push(of(name).spawn(&rig));
        pause(0.1).await;
    }
    pause(5.0).await;
    assert_eq!(order(&mock)[3..], ["old", "middle", "young"]);
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_new_agents_does_not_starve_an_old_one() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind(&one_a_second()).await;
    let newcomers = async {
        for number in 0..120 {
            drop(chat("new").agent(&format!("new-{number}")).spawn(&rig));
            pause(0.9).await;
        }
    };
    let (replies, ()) = tokio::join!(all(&rig, vec![chat("old").agent("old"); 5]), newcomers);
    assert!(replies.iter().all(|got| got.status == 200 && got.took < 60.0));
}

#[tokio::test(start_paused = true)]
async fn calls_keep_their_queue_position_across_sdk_retries_and_replicas() {
    for named in [false, true] {
        let mock = Mock::playing([Script::ok()]);
        let rigs = Site::new(mock.dial()).three(&format!("{}[profiles.standard]\nmax_wait = 20", one_a_second())).await;
        let name = |ask: TestRequest, call: usize| if named { ask.agent(&call.to_string()) } else { ask };
        let mut calls = Vec::new();
        for call in 0..40 {
            let (rigs, ask) = (rigs.clone(), name(chat(&format!("{call:02}")), call));
            calls.push(tokio::spawn(async move {
                for retry in 0..3 {
                    let got = ask.clone().to(&rigs[(call + retry) % 3]).await;
                    if got.status == 200 {
                        return;
                    }
                    pause(got.header("retry-after-ms").parse::<f64>().unwrap() / 1000.0).await;
                }
                panic!("call {call} ran out of retries");
            }));
            pause(0.02).await;
        }
        // These later calls would overtake any call that had lost its place in the queue.
        pause(15.0).await;
        let _later: Vec<_> = (100..130).map(|call| name(chat("later"), call).spawn(&rigs[call % 3])).collect();
        for call in calls {
            call.await.unwrap();
        }
        let overtaken = order(&mock).iter().filter(|text| *text == "later").count();
        assert!(overtaken <= 2 && mock.times().last() < Some(&46.0), "{:?}", order(&mock));
    }
}
