//! Rejected calls.

use serde_json::{Value, json};

use super::stopped_at;
use crate::client::{Ask, all, chat, chat_with};
use crate::mock::{Mock, Script, pause};

const NO_RETRIES: &str = "[profiles.standard]\nmax_retries = 0\n[breaker]\nenabled = false";

fn rejecting_bad() -> Mock {
    Mock::new(|_, seen| if seen.body.contains("bad") { Script::error(400, "") } else { Script::ok() }.after(0.1))
}

#[tokio::test(start_paused = true)]
async fn a_fifth_of_calls_rejected_slows_an_agent_but_only_for_its_own_mistakes() {
    for (every, error, slowed) in [
        (4, Script::error(400, "bad"), true),
        (4, Script::error(404, ""), true),
        (8, Script::error(400, "bad"), false),
        (2, Script::error(400, "content_filter"), false),
        (2, Script::error(400, "context_length_exceeded"), false),
        (2, Script::error(500, ""), false),
    ] {
        let mock = Mock::new(move |index, _| if index % every == every - 1 { error.clone() } else { Script::ok() });
        let (rig, mut warned) = (mock.behind(NO_RETRIES).await, false);
        for call in 0..100 {
            let got = chat(&call.to_string()).agent("a").to(&rig).await;
            assert!(got.header("x-tidegate-error") != "guard" && got.took < 0.1, "{got:?}");
            warned |= got.header("x-tidegate-warning").contains("its error rate");
        }
        assert_eq!(warned, slowed);
    }
    // The rejections of a burst come back before its answers.
    let rig = Mock::new(|index, _| if index % 10 == 0 { Script::error(400, "bad") } else { Script::ok().after(9.0) })
        .behind("")
        .await;
    all(&rig, (0..400).map(|call| chat(&call.to_string()).agent("a"))).await;
    assert_eq!(rig.told("GuardTripped"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_rejections_in_a_row_stop_only_a_caller_with_a_name() {
    type From = fn(&str) -> Ask;
    let callers: [(From, u16); 3] = [
        (|text| chat(text).agent("a"), 429),
        (|text| chat_with(text, json!({"user": "ada"})).agent("service"), 429),
        (chat, 200),
    ];
    for (from, status) in callers {
        let rig = [rejecting_bad().behind("").await];
        assert_eq!(stopped_at(&rig, 0.0, |call| from(&format!("bad {call}"))).await, None);
        assert_eq!(from("good").to(&rig[0]).await.status, status);
        pause(0.1).await;
        assert_eq!(rig[0].told("Alert").len(), 1);
        let other = chat_with("good", json!({"user": "grace"})).agent("service").to(&rig[0]).await;
        assert_eq!((other.status, other.header("x-tidegate-warning")), (200, ""));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejected_prompt_in_a_loop_is_stopped_and_a_mended_one_goes() {
    let rig = [rejecting_bad().behind("").await];
    assert_eq!(stopped_at(&rig, 0.0, |_| chat("bad").agent("a")).await, Some(20));
    assert_eq!(chat("good").agent("a").to(&rig[0]).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn retrying_a_call_that_the_provider_failed_is_no_loop() {
    for failure in [Script::error(500, ""), Script::error(529, ""), Script::throttle("0.01"), Script::hang_up()] {
        let rig = [Mock::playing([failure]).behind(NO_RETRIES).await];
        assert_eq!(stopped_at(&rig, 0.1, |_| chat("Again.").agent("a")).await, None);
        assert_eq!(rig[0].told("GuardTripped"), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_conversation_that_keeps_overflowing_is_stopped_until_it_is_shorter() {
    let overflowing = || {
        let too_long = Script::error(400, "context_length_exceeded");
        Mock::new(move |_, seen| if seen.body.len() > 500 { too_long.clone() } else { Script::ok() }.after(0.1))
    };
    let conversation = |opening: &str, notes: usize| {
        let texts = std::iter::once(opening.to_owned()).chain((0..notes).map(|note| format!("Note {note}")));
        chat_with(
            "",
            json!({"messages": texts.map(|text| json!({"role": "user", "content": text})).collect::<Value>()}),
        )
    };
    for growth in [0, 1] {
        let rig = [overflowing().behind("").await];
        let at = stopped_at(&rig, 0.0, |call| conversation("Go.", 30 + growth * call).task("t")).await;
        assert!(at.is_some_and(|at| (20..30).contains(&at)), "{at:?}");
        assert_eq!(conversation("Go.", 90 * growth + 30).task("t").to(&rig[0]).await.status, 429);
        assert_eq!(conversation("Go.", 2).task("t").to(&rig[0]).await.status, 200);
    }
    let rig = [overflowing().behind("").await];
    assert_eq!(stopped_at(&rig, 0.0, |call| conversation("Trimmed.", 230 - call)).await, None);
    assert_eq!(stopped_at(&rig, 0.0, |call| conversation(&format!("Document {call}"), 30)).await, None);
}
