//! Failures in background tasks, and closing the engine.

use serde_json::{Value, json};

use crate::client::{chat, get};
use crate::harness::Rig;
use crate::mock::{Mock, Script, pause};
use crate::queueing::limited;
use crate::site::{Fault, Site};

async fn health(rig: &Rig) -> Value {
    get("/healthz").to(rig).await.json()
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_renewal_shows_in_health_and_loses_no_call_or_count() {
    let site = Site::new(Mock::playing([Script::ok()]).dial());
    let [rig, other] = [site.replica(&limited("rpd = 4")).await, site.replica(&limited("rpd = 4")).await];
    site.inject(Some(Fault::RenewalsPanic));
    assert_eq!(chat("hi").to(&rig).await.status, 200);
    pause(0.5).await;
    site.inject(None);
    pause(5.0).await;
    let health = health(&rig).await;
    assert!(health["status"] == "degraded" && health["problems"][0].as_str().unwrap().contains("has panicked"));
    for status in [200, 200, 200, 429] {
        assert_eq!(chat("hi").to(&other).await.status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_alert_task_shows_in_health() {
    let site = Site::new(Mock::playing([Script::error(401, "")]).dial());
    let rig = site.replica("").await;
    site.inject(Some(Fault::SwapsPanic));
    chat("hi").to(&rig).await;
    pause(1.0).await;
    assert_eq!(
        health(&rig).await["problems"],
        json!(["the task that sends alerts has panicked; restart this process"])
    );

    let keyed = chat("hi").header("idempotency-key", "k").to(&rig).await;
    assert!(keyed.status >= 500 && keyed.took < 1.0, "{keyed:?}");
    rig.gateway.drain().await;
}

#[tokio::test(start_paused = true)]
async fn close_returns_whether_spending_was_saved() {
    for (calls, frozen, is_saved) in [(1, false, true), (0, true, true), (1, true, false)] {
        let site = Site::new(Mock::playing([Script::ok()]).dial());
        let rig = site.replica("").await;
        site.freeze(frozen);
        for _ in 0..calls {
            chat("hi").to(&rig).await;
        }
        assert_eq!(rig.engine.close().await, is_saved);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_the_store_ends_at_the_calls_deadline_or_when_the_engine_closes() {
    let mock = Mock::playing([Script::ok()]);
    let site = Site::new(mock.dial());
    let [rig, ..] = &site.three(&limited("rpd = 5")).await;
    site.suspend(0, true);
    let got = chat("hi").max_wait("8").to(rig).await;
    assert!(got.verdict() == (429, "deadline", "") && got.took < 10.1, "{got:?}");
    let call = chat("hi").spawn(rig);
    pause(1.0).await;
    rig.engine.close().await;
    let got = call.await.unwrap();
    assert!(got.status == 503 && got.took < 1.1 && mock.seen().is_empty(), "{got:?}");
}
