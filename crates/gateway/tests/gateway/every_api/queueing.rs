//! Waiting for a limit, leaving, and changes made under load.

use tidegate_engine::Activity;

use super::{PROVIDERS, ways, writing_ways};
use crate::client::{all, answered, spread};
use crate::harness::settings;
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

#[tokio::test(start_paused = true)]
async fn estimates_are_reserved_first_and_settled_to_real_usage() {
    for way in writing_ways() {
        let mock = Mock::playing([way.answer(2.0)]);
        let rig = mock.behind(&way.limited("tpm = 2700").replace("base_url", "charges = 'used'\nbase_url")).await;
        let replies = all(&rig, vec![way.ask("hi"); 50]).await;
        let first = mock.times().iter().filter(|at| **at < 2.0).count();
        assert_eq!(first, 5, "there is room for five reservations");
        assert!(replies.iter().all(|got| got.status == 200 && got.took < 25.0), "{:?}", mock.times());
    }
}

#[tokio::test(start_paused = true)]
async fn three_replicas_and_two_names_for_a_model_stay_within_its_one_limit() {
    for way in ways() {
        let mock = Mock::playing([way.answer(1.0)]);
        let alias = format!("[routes.alias]\ntargets = ['{}/m']", way.provider());
        let rigs = Site::new(mock.dial()).three(&(way.limited("rpd = 10") + &alias)).await;
        let replies = spread(&rigs, (0..30).map(|call| way.ask_model(["m", "alias"][call % 2], "hi"))).await;
        assert_eq!((answered(&replies), mock.seen().len()), (10, 10));
        assert!(replies.iter().all(|got| got.status == 200 || way.reads_error(got)));
    }
}

#[tokio::test(start_paused = true)]
async fn one_agents_backlog_does_not_hold_up_another() {
    for way in ways() {
        let rig = Mock::playing([way.answer(0.1)]).behind(&way.limited("rpm = 60\nburst = 1")).await;
        let _backlog: Vec<_> = (0..100).map(|_| way.ask("hi").agent("greedy").spawn(&rig)).collect();
        pause(3.5).await;
        let got = way.ask("hi").agent("modest").to(&rig).await;
        assert!(got.status == 200 && got.took < 2.2, "{got:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_past_the_deadline_is_refused_with_the_limit_and_when_to_return() {
    for way in ways() {
        let rig = Mock::playing([way.answer(0.0)]).behind(&way.limited("rpm = 1")).await;
        way.ask("hi").to(&rig).await;
        let got = way.ask("hi").max_wait("5").to(&rig).await;
        assert!(got.status == 429 && got.took < 0.1 && way.reads_error(&got), "{got:?}");
        assert!(got.body.contains("1 request") && ["60", "61"].contains(&got.header("retry-after")), "{got:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn however_a_call_ends_its_slot_comes_back_and_one_that_left_the_queue_is_never_sent() {
    for way in ways() {
        let mock = Mock::playing([way.answer(100.0), Script::error(400, "bad"), Script::hang_up(), way.answer(1.0)]);
        let rig = mock.behind(&way.limited("concurrency = 1")).await;
        let running = way.ask("running").spawn(&rig);
        pause(1.0).await;
        for leaving in [way.ask("queued").spawn(&rig), running] {
            pause(1.0).await;
            leaving.abort();
        }
        assert_eq!(way.ask("hi").to(&rig).await.status, 400);
        let got = way.ask("hi").to(&rig).await;
        assert!(got.status == 200 && got.took < 2.1, "{got:?}");
        assert!(mock.seen().iter().all(|seen| !seen.body.contains("queued")));
        assert!(mock.connections.lock().unwrap()[0].1.is_some_and(|closed| closed < 3.1));
        assert_eq!(rig.engine.activity(), Activity::default());
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttle_at_a_counter_that_is_empty_pauses_everyone_for_as_long_as_it_says() {
    for way in ways() {
        let mock =
            Mock::playing([&Script::up_to_a_limit(way.answer(0.0), 7.0)[..], &[way.answer(0.1).after(0.5)]].concat());
        let rig = mock.behind(PROVIDERS).await;
        way.ask("early").to(&rig).await;
        let first = way.ask("hi").spawn(&rig);
        pause(1.0).await;
        assert_eq!((answered(&all(&rig, vec![way.ask("hi"); 20]).await), first.await.unwrap().status), (20, 200));
        let times = mock.times();
        assert!(times[2] >= 7.0 && times[22] > times[2], "{times:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_counters_and_waiters_and_a_shutdown_finishes_what_has_gone() {
    for way in ways() {
        let mock = Mock::playing([way.answer(10.0)]);
        let rig = mock.behind(&way.limited("rpd = 9\nconcurrency = 1")).await;
        let calls = [(); 3].map(|()| way.ask("hi").spawn(&rig));
        pause(1.0).await;
        rig.gateway.reload(settings(&way.limited("rpd = 3\nconcurrency = 2"))).unwrap();
        pause(1.0).await;
        assert_eq!((mock.seen().len(), rig.engine.activity().waiting), (2, 1));
        rig.engine.begin_shutdown();
        let mut replies = Vec::new();
        for call in calls {
            replies.push(call.await.unwrap());
        }
        replies.sort_by_key(|got| got.status);
        assert!(answered(&replies) == 2 && replies[..2].iter().all(|got| !got.body.contains("error")), "{replies:?}");
        assert!(replies[2].status == 503 && way.reads_error(&replies[2]), "{replies:?}");
    }
}
