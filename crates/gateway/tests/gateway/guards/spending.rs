//! The guard on spending far above a caller's usual rate.

use serde_json::json;

use super::stopped_at;
use crate::budgets::PRICES;
use crate::client::{TestRequest, all, answered, chat, chat_with, get};
use crate::harness::Rig;
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

/// A call costs $0.20 if its prompt has "Wild", $0.025 if it has "Fan", and $0.002 otherwise.
fn provider() -> Mock {
    Mock::new(|_, seen| {
        let prices = [("Wild", 100_000), ("Fan", 12_500), ("", 1000)];
        Script::using(prices.into_iter().find(|(word, _)| seen.body.contains(word)).unwrap().1, 0).after(0.5)
    })
}

async fn calm_for(minutes: usize, rig: &Rig, from: impl Fn(&str) -> TestRequest) {
    for call in 0..minutes * 6 {
        from(&format!("Calm {call}")).to(rig).await;
        pause(10.0).await;
    }
}

fn agent(text: &str) -> TestRequest {
    chat(text).agent("a")
}

#[tokio::test(start_paused = true)]
async fn a_fan_out_after_a_quiet_period_is_not_stopped() {
    for width in [1, 10, 100] {
        let rig = provider().behind(PRICES).await;
        calm_for(11, &rig, agent).await;
        for wave in 0..100 / width {
            let replies = all(&rig, (0..width).map(|item| agent(&format!("Fan {wave}-{item}")))).await;
            assert!(answered(&replies) == width && replies.iter().all(|got| got.took < 1.6));
        }
        assert!(agent("Sum up.").to(&rig).await.header("x-tidegate-warning").contains("its cost velocity"));
        assert_eq!(rig.events_starting_with("GuardTripped"), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_spending_burst_is_stopped_once_given_a_baseline_that_survives_restarts() {
    for (minutes, stopped) in [(11, true), (2, false)] {
        let site = Site::new(provider().dial());
        let before = site.replica(PRICES).await;
        calm_for(minutes, &before, agent).await;
        before.engine.close().await;
        let rig = [site.replica(PRICES).await];
        let wild = |call| agent(&format!("Wild {call}"));
        let at = stopped_at(&rig, 1.0, wild).await;
        assert!(at.is_some() == stopped && at.is_none_or(|at| (20..30).contains(&at)), "{at:?}");
        assert_eq!(chat("hi").agent("b").to(&rig[0]).await.status, 200);
        pause(300.0).await;
        assert_eq!(stopped_at(&rig, 2.0, wild).await, None, "the rate that was reported is accepted");
    }
}

#[tokio::test(start_paused = true)]
async fn a_spending_burst_stops_only_the_task_user_or_conversation_that_caused_it() {
    type From = fn(&str, &str) -> TestRequest;
    let callers: [(From, &str); 3] = [
        (|who, text| agent(text).task(who), "task"),
        (|who, text| chat_with(text, json!({"user": who})).agent("service"), "user"),
        (
            |who, text| {
                chat_with(
                    "",
                    json!({"messages": [{"role": "user", "content": who}, {"role": "user", "content": text}]}),
                )
            },
            "conversation",
        ),
    ];
    for (from, kind) in callers {
        let rig = [provider().behind(PRICES).await];
        calm_for(11, &rig[0], |text| from("grace", text)).await;
        let at = stopped_at(&rig, 0.0, |call| from("ada", &format!("Wild {call}"))).await;
        assert!(at.is_some_and(|at| (20..30).contains(&at)), "{kind}: {at:?}");
        assert_eq!(get("/tidegate/v1/guards").to(&rig[0]).await.json()["stopped"][0]["kind"], kind);
        assert_eq!(from("ada", "Calm").to(&rig[0]).await.status, 429);
        let other = from("grace", "Calm").to(&rig[0]).await;
        assert_eq!((other.status, other.header("x-tidegate-warning")), (200, ""));
    }
}

#[tokio::test(start_paused = true)]
async fn a_spending_burst_with_no_identifiable_caller_raises_an_alert_and_is_not_stopped() {
    let rig = [provider().behind(PRICES).await];
    calm_for(11, &rig[0], chat).await;
    assert_eq!(stopped_at(&rig, 0.0, |call| chat(&format!("Wild {call}"))).await, None);
    assert!(matches!(&rig[0].events_starting_with("Alert")[..], [alert] if alert.contains("would have been stopped")));
}
