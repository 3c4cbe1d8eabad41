//! Guards on calls that the provider rejects.

use serde_json::{Value, json};

use super::stopped_at;
use crate::client::{TestRequest, all, chat, chat_with};
use crate::mock::{Mock, Script, pause};

const NO_RETRIES: &str = "[profiles.standard]\nmax_retries = 0\n[breaker]\nenabled = false";

fn rejecting_bad() -> Mock {
    Mock::new(|_, seen| if seen.body.contains("bad") { Script::error(400, "") } else { Script::ok() }.after(0.1))
}

#[tokio::test(start_paused = true)]
async fn an_agent_is_warned_of_a_high_error_rate_only_for_its_own_errors() {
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
    // In a burst, the rejections arrive before the answers.
    let rig = Mock::new(|index, _| if index % 10 == 0 { Script::error(400, "bad") } else { Script::ok().after(9.0) })
        .behind("")
        .await;
    all(&rig, (0..400).map(|call| chat(&call.to_string()).agent("a"))).await;
    assert_eq!(rig.events_starting_with("GuardTripped"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_consecutive_rejections_stop_only_a_named_caller() {
    type From = fn(&str) -> TestRequest;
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
        assert_eq!(rig[0].events_starting_with("Alert").len(), 1);
        let other = chat_with("good", json!({"user": "grace"})).agent("service").to(&rig[0]).await;
        assert_eq!((other.status, other.header("x-tidegate-warning")), (200, ""));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejected_prompt_in_a_loop_is_stopped_and_a_corrected_one_is_sent() {
    let rig = [rejecting_bad().behind("").await];
    assert_eq!(stopped_at(&rig, 0.0, |_| chat("bad").agent("a")).await, Some(20));
    assert_eq!(chat("good").agent("a").to(&rig[0]).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn retrying_after_provider_failures_is_not_treated_as_a_loop() {
    for failure in [Script::error(500, ""), Script::error(529, ""), Script::throttle("0.01"), Script::hang_up()] {
        let rig = [Mock::playing([failure]).behind(NO_RETRIES).await];
        assert_eq!(stopped_at(&rig, 0.1, |_| chat("Again.").agent("a")).await, None);
        assert_eq!(rig[0].events_starting_with("GuardTripped"), [""; 0]);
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
