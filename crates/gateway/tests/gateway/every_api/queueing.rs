//! Queueing for a limit, cancellation, and reloading and shutting down under load.

use tidegate_engine::Activity;

use super::{PROVIDERS, text_variants, variants};
use crate::client::{all, answered, spread};
use crate::harness::settings;
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

#[tokio::test(start_paused = true)]
async fn estimates_are_reserved_first_and_settled_to_real_usage() {
    for variant in text_variants() {
        let mock = Mock::playing([variant.answer(2.0)]);
        let rig = mock.behind(&variant.limited("tpm = 2700").replace("base_url", "charges = 'used'\nbase_url")).await;
        let replies = all(&rig, vec![variant.ask("hi"); 50]).await;
        let first = mock.times().iter().filter(|at| **at < 2.0).count();
        assert_eq!(first, 5, "there is room for five reservations");
        assert!(replies.iter().all(|got| got.status == 200 && got.took < 25.0), "{:?}", mock.times());
    }
}

#[tokio::test(start_paused = true)]
async fn three_replicas_and_two_names_for_a_model_stay_within_its_one_limit() {
    for variant in variants() {
        let mock = Mock::playing([variant.answer(1.0)]);
        let alias = format!("[routes.alias]\ntargets = ['{}/m']", variant.provider());
        let rigs = Site::new(mock.dial()).three(&(variant.limited("rpd = 10") + &alias)).await;
        let replies = spread(&rigs, (0..30).map(|call| variant.ask_model(["m", "alias"][call % 2], "hi"))).await;
        assert_eq!((answered(&replies), mock.seen().len()), (10, 10));
        assert!(replies.iter().all(|got| got.status == 200 || variant.is_sdk_readable_error(got)));
    }
}

#[tokio::test(start_paused = true)]
async fn one_agents_backlog_does_not_hold_up_another() {
    for variant in variants() {
        let rig = Mock::playing([variant.answer(0.1)]).behind(&variant.limited("rpm = 60\nburst = 1")).await;
        let _backlog: Vec<_> = (0..100).map(|_| variant.ask("hi").agent("greedy").spawn(&rig)).collect();
        pause(3.5).await;
        let got = variant.ask("hi").agent("modest").to(&rig).await;
        assert!(got.status == 200 && got.took < 2.2, "{got:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_past_the_deadline_is_refused_with_the_limit_and_retry_after() {
    for variant in variants() {
        let rig = Mock::playing([variant.answer(0.0)]).behind(&variant.limited("rpm = 1")).await;
        variant.ask("hi").to(&rig).await;
        let got = variant.ask("hi").max_wait("5").to(&rig).await;
        assert!(got.status == 429 && got.took < 0.1 && variant.is_sdk_readable_error(&got), "{got:?}");
        assert!(got.body.contains("1 request") && ["60", "61"].contains(&got.header("retry-after")), "{got:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_outcome_frees_the_slot_and_a_call_cancelled_in_the_queue_is_never_sent() {
    for variant in variants() {
        let mock =
            Mock::playing([variant.answer(100.0), Script::error(400, "bad"), Script::hang_up(), variant.answer(1.0)]);
        let rig = mock.behind(&variant.limited("concurrency = 1")).await;
        let running = variant.ask("running").spawn(&rig);
        pause(1.0).await;
        for leaving in [variant.ask("queued").spawn(&rig), running] {
            pause(1.0).await;
            leaving.abort();
        }
        assert_eq!(variant.ask("hi").to(&rig).await.status, 400);
        let got = variant.ask("hi").to(&rig).await;
        assert!(got.status == 200 && got.took < 2.1, "{got:?}");
        assert!(mock.seen().iter().all(|seen| !seen.body.contains("queued")));
        assert!(mock.connections.lock().unwrap()[0].1.is_some_and(|closed| closed < 3.1));
        assert_eq!(rig.engine.activity(), Activity::default());
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttle_with_no_quota_left_pauses_all_calls_until_retry_after() {
    for variant in variants() {
        let mock = Mock::playing(
            [&Script::answer_then_throttle(variant.answer(0.0), 7.0)[..], &[variant.answer(0.1).after(0.5)]].concat(),
        );
        let rig = mock.behind(PROVIDERS).await;
        variant.ask("early").to(&rig).await;
        let first = variant.ask("hi").spawn(&rig);
        pause(1.0).await;
        assert_eq!((answered(&all(&rig, vec![variant.ask("hi"); 20]).await), first.await.unwrap().status), (20, 200));
        let times = mock.times();
        assert!(times[2] >= 7.0 && times[22] > times[2], "{times:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_counters_and_waiters_and_a_shutdown_finishes_calls_in_flight() {
    for variant in variants() {
        let mock = Mock::playing([variant.answer(10.0)]);
        let rig = mock.behind(&variant.limited("rpd = 9\nconcurrency = 1")).await;
        let calls = [(); 3].map(|()| variant.ask("hi").spawn(&rig));
        pause(1.0).await;
        rig.gateway.reload(settings(&variant.limited("rpd = 3\nconcurrency = 2"))).unwrap();
        pause(1.0).await;
        assert_eq!((mock.seen().len(), rig.engine.activity().waiting), (2, 1));
        rig.engine.begin_shutdown();
        let mut replies = Vec::new();
        for call in calls {
            replies.push(call.await.unwrap());
        }
        replies.sort_by_key(|got| got.status);
        assert!(answered(&replies) == 2 && replies[..2].iter().all(|got| !got.body.contains("error")), "{replies:?}");
        assert!(replies[2].status == 503 && variant.is_sdk_readable_error(&replies[2]), "{replies:?}");
    }
}
