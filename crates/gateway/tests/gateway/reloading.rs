//! Changing the configuration, rotating an API key and shutting down, with calls in flight.

use crate::client::{all, answered, chat, get};
use crate::harness::settings;
use crate::mock::{Mock, Script, pause};
use crate::queueing::{limited, one_a_second};

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_used_quota_and_admits_waiting_calls_in_order() {
    let mock = Mock::playing([Script::ok().after(100.0)]);
    let rig = mock.behind(&limited("rpd = 7\nconcurrency = 1")).await;
    let mut calls = Vec::new();
    for number in 0..5 {
        calls.push(chat(&format!("call {number}")).spawn(&rig));
        pause(0.1).await;
    }
    rig.gateway.reload(settings(&limited("rpd = 6\nconcurrency = 5"))).unwrap();
    pause(1.0).await;
    assert_eq!(mock.seen().len(), 5);
    assert!(mock.seen().iter().enumerate().all(|(number, seen)| seen.body.contains(&format!("call {number}"))));
    for call in calls {
        assert_eq!(call.await.unwrap().status, 200);
    }
    assert_eq!(answered(&all(&rig, vec![chat("hi"); 3]).await), 1);
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_idempotent_calls_and_applies_new_breaker_and_webhook_settings() {
    let mock = Mock::new(|index, _| if index == 0 { Script::ok().after(5.0) } else { Script::error(500, "") });
    let (rig, keyed) = (mock.behind("").await, chat("hi").header("idempotency-key", "one"));
    let first = keyed.clone().spawn(&rig);
    pause(1.0).await;
    rig.gateway.reload(settings("[breaker]\nfailures = 1\n[alerts]\nwebhook = 'http://hooks.test'")).unwrap();
    assert_eq!(keyed.to(&rig).await.header("x-tidegate-replayed"), "true");
    assert_eq!((first.await.unwrap().status, mock.seen().len()), (200, 1));
    assert_eq!(chat("hi").profile("interactive").to(&rig).await.header("x-tidegate-attempts"), "1");
    pause(1.0).await;
    assert!(mock.seen().iter().any(|seen| seen.host == "hooks.test"));
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_needs_a_restart_is_refused_and_changes_nothing() {
    let rig = Mock::playing([Script::ok()]).behind(&limited("rpd = 1")).await;
    for more in ["[server]\nlisten = '127.0.0.1:1'", "[server]\nredis = 'redis://elsewhere.test'", "[cache]\nttl = 5"] {
        let refused = rig.gateway.reload(settings(&format!("{}\n{more}", limited("rpd = 9"))));
        assert!(refused.unwrap_err().contains("needs a restart"));
    }
    assert_eq!(answered(&all(&rig, vec![chat("hi"); 3]).await), 1);
}

#[tokio::test(start_paused = true)]
async fn a_rotated_api_key_applies_to_queued_calls_and_keeps_the_counters() {
    let (folder, mock) = (tempfile::tempdir().unwrap(), Mock::playing([Script::ok().after(5.0)]));
    let file = folder.path().join("key");
    std::fs::write(&file, "\u{feff}sk-the-first\r\n").unwrap();
    let limits = "[[providers.main.limits]]\nconcurrency = 1\nrpd = 3";
    let rig = mock.behind(&format!("[providers.main]\nkind = 'openai'\napi_key_file = {file:?}\n{limits}")).await;
    let calls = [chat("one").spawn(&rig), chat("two").spawn(&rig)];
    pause(1.0).await;
    std::fs::write(&file, "sk-the-second").unwrap();
    for call in calls {
        call.await.unwrap();
    }
    std::fs::write(&file, "").unwrap();
    assert_eq!(answered(&all(&rig, vec![chat("hi"); 2]).await), 1);
    let sent: Vec<_> = mock.seen().iter().map(|seen| seen.headers["authorization"].clone()).collect();
    assert_eq!(sent, ["Bearer sk-the-first", "Bearer sk-the-second", "Bearer sk-the-second"]);
}

#[tokio::test(start_paused = true)]
async fn shutdown_finishes_calls_in_flight_and_tells_waiting_calls_to_retry() {
    let content = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"},\"finish_reason\":\"stop\"}]}\n\n";
    let mock = Mock::new(move |index, _| match index {
        0 => Script::stream().send(content).wait(40.0).send("data: [DONE]\n\n"),
        1 => Script::error(500, "").header("retry-after", "30"),
        _ => Script::ok().after(20.0),
    });
    let rig = mock.behind(&one_a_second()).await;
    let mut calls = Vec::new();
    for ask in [
        chat("streams"),
        chat("backs off"),
        chat("runs"),
        chat("queues"),
        chat("is keyed").header("idempotency-key", "k"),
    ] {
        calls.push(ask.spawn(&rig));
        pause(0.01).await;
    }
    pause(2.5).await;
    rig.engine.begin_shutdown();
    calls.push(chat("is late").spawn(&rig));
    assert_eq!((get("/readyz").to(&rig).await.status, get("/healthz").to(&rig).await.status), (503, 200));
    rig.gateway.drain().await;
    for (index, call) in calls.into_iter().enumerate() {
        let got = call.await.unwrap();
        match index {
            0 => assert!(got.body.ends_with("[DONE]\n\n")),
            2 => assert_eq!(got.status, 200),
            _ => assert!(
                got.verdict() == (503, "overloaded", "") && got.header("retry-after") == "1" && got.took < 3.0,
                "{got:?}"
            ),
        }
    }
    assert_eq!((mock.seen().len(), rig.engine.activity()), (3, Default::default()));
}

#[tokio::test(start_paused = true)]
async fn removing_a_limit_admits_its_waiting_calls_and_leaves_open_streams_running() {
    let content = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"},\"finish_reason\":\"stop\"}]}\n\n";
    let mock = Mock::playing([Script::stream().send(content).wait(30.0).send("data: [DONE]\n\n"), Script::ok()]);
    let toml = limited("concurrency = 1");
    let rig = mock.behind(&toml).await;
    let stream = chat("streams").spawn(&rig);
    pause(1.0).await;
    let waiter = chat("waits").spawn(&rig);
    pause(1.0).await;
    rig.gateway.reload(settings(toml.split("[[").next().unwrap())).unwrap();
    assert!(waiter.await.unwrap().took < 1.1 && stream.await.unwrap().body.ends_with("[DONE]\n\n"));
}
