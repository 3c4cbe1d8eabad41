//! Repetition that may be legitimate is slowed a little, and is stopped only after it has wasted `waste_usd`.

use serde_json::{Value, json};

use super::{conversations, same_answer_provider, saying, stopped_at};
use crate::budgets::PRICES;
use crate::client::{TestRequest, all, answered, chat, chat_with};
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

/// Each call costs $0.20.
fn costly() -> Mock {
    Mock::playing([Script::using(100_000, 0).after(2.0)])
}

fn cycle(call: usize) -> TestRequest {
    chat(&format!("Question {}", call % 5))
}

fn try_again_conversation(turns: usize, answer: fn(usize) -> String) -> TestRequest {
    let pair = |turn| {
        [json!({"role": "assistant", "content": answer(turn)}), json!({"role": "user", "content": "Wrong. Try again."})]
    };
    let first = json!({"role": "user", "content": "Solve it."});
    chat_with("", json!({"messages": std::iter::once(first).chain((0..turns).flat_map(pair)).collect::<Value>()}))
}

#[tokio::test(start_paused = true)]
async fn an_eval_that_repeats_prompts_finishes_with_a_slowed_warning() {
    let rig = same_answer_provider().behind("").await;
    let (mut held, mut slowed) = (0.0, 0);
    for call in 0..50 {
        let got = cycle(call).agent("eval").to(&rig).await;
        assert_eq!(got.status, 200);
        assert_eq!(got.header("x-tidegate-warning").contains("slowed by"), got.took > 0.21, "{got:?}");
        (held, slowed) = (held + got.took - 0.2, slowed + usize::from(got.took > 0.21));
    }
    assert!(slowed > 20 && held < 12.0, "{slowed} calls were held for {held} s");
    for call in 0..100 {
        assert_eq!(chat(&format!("Block {}", call / 20)).agent("eval").to(&rig).await.status, 200);
    }
    assert_eq!(rig.events_starting_with("GuardTripped"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn pacing_never_makes_a_call_fail() {
    let rig = [same_answer_provider().behind("").await];
    assert_eq!(stopped_at(&rig, 0.0, cycle).await, None);
    let [rig] = rig;
    let usual = cycle(0).to(&rig).await;
    assert!((1.19..1.21).contains(&usual.took) && usual.header("x-tidegate-queued-ms") == "0", "{usual:?}");
    for hurried in [cycle(1).max_wait("0"), cycle(2).header("x-stainless-timeout", "0.5")] {
        let got = hurried.to(&rig).await;
        assert!(got.status == 200 && got.took < 0.25, "{got:?}");
    }
    let held = cycle(3).spawn(&rig);
    pause(0.1).await;
    rig.gateway.drain().await;
    assert_eq!(held.await.unwrap().status, 200);
}

#[tokio::test(start_paused = true)]
async fn suspected_loops_are_stopped_after_a_few_dollars() {
    type Prompts = fn(usize) -> TestRequest;
    let loops: [(Prompts, f64); 4] = [
        (cycle, 0.0),
        (|_| chat("Any news?"), 5.0),
        (|turns| try_again_conversation(turns, |_| "It is 42.".into()), 0.0),
        (|turns| conversations(turns, &|_| (json!({"job": 7}), "running".into()))[0].clone(), 5.0),
    ];
    for (index, (ask, gap)) in loops.into_iter().enumerate() {
        let rig = [costly().behind(PRICES).await];
        let at = stopped_at(&rig, gap, ask).await;
        assert!(at.is_some_and(|at| (20..32).contains(&at)), "{index}: {at:?}");
        assert!(ask(at.unwrap()).to(&rig[0]).await.body.contains("brought nothing new, and cost $4."));
        assert_eq!(chat("Something else.").to(&rig[0]).await.status, 200);
        let lenient = [costly().behind(&format!("{PRICES}[guards]\nwaste_usd = 100")).await];
        assert_eq!(stopped_at(&lenient, gap, ask).await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn waste_is_counted_across_restarts() {
    let mock = costly();
    let site = Site::new(mock.dial());
    for turns in [0..15, 15..30, 30..45] {
        let rig = site.replica(PRICES).await;
        for _ in turns {
            try_again_conversation(mock.seen().len(), |_| "It is 42.".into()).to(&rig).await;
        }
        rig.engine.close().await;
    }
    assert!((20..30).contains(&mock.seen().len()), "{}", mock.seen().len());
}

#[tokio::test(start_paused = true)]
async fn calls_with_new_prompts_or_answers_are_never_slowed_whatever_they_cost() {
    let asks: [fn(usize) -> TestRequest; 3] = [
        |turns| try_again_conversation(turns, |turn| format!("It is {turn}.")),
        |item| chat(&format!("Is order {:08x}-9b1d-4c2e an error?", item * 104_729)),
        |item| chat(&format!("Is a latency of {item}ms acceptable?")),
    ];
    for ask in asks {
        let rig = costly().behind(PRICES).await;
        for call in 0..60 {
            let got = ask(call).agent("a").to(&rig).await;
            assert_eq!((got.status, got.header("x-tidegate-warning")), (200, ""));
        }
    }
    let rig = costly().behind(PRICES).await;
    for question in 0..3 {
        let wave = all(&rig, vec![chat(&format!("Sample {question}")); 50]).await;
        assert!(answered(&wave) == 50 && wave.iter().all(|got| got.took < 2.7), "{wave:?}");
    }
    let mostly_yes = Mock::new(|index, _| saying(if index % 15 == 14 { "No" } else { "Yes" }, index));
    assert_eq!(stopped_at(&[mostly_yes.behind("").await], 0.0, |_| chat("Toss a coin.")).await, None);
}
