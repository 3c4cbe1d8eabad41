//! Servers that queue and never refuse.

use std::sync::{Arc, Mutex};

use http::Uri;
use tidegate_sim::{Fleet, PromptCache, Provider, Spec};

use super::workload::{Workload, connect_to};
use crate::harness::{Pipes, Rig, settings, to_sim};
use crate::mock::pause;

const BATCH: Fleet =
    Fleet { profile: Some("batch"), named: true, declares_timeout: true, step_chars: 100, ..Fleet::DEFAULT };

fn flood(slots: u64, workers: u64, calls_each: u64) -> Workload {
    let spec = Spec { slots: Some(slots), latency: 1.0, reply_tokens: 4, ..Spec::DEFAULT };
    Workload {
        spec,
        fleet: Fleet { agents: workers, calls: 1, tasks: calls_each, ..BATCH },
        person_every: Some((8.0 / slots as f64).max(1.0)),
    }
}

/// Each conversation starts at about 1,000 tokens, which take 0.2 s to process.
fn conversations(agents: u64, cached_conversations: u64) -> Workload {
    let spec = Spec {
        prompt_cache: PromptCache::Server,
        cache_tokens: Some(1300 * cached_conversations),
        slots: Some(32),
        prefill: Some(5000.0),
        latency: 0.3,
        spread: 0.1,
        reply_tokens: 8,
        ..Spec::DEFAULT
    };
    Workload::of(spec, Fleet { agents, calls: 8, opening_chars: 4000, think_time_secs: 0.1, ..BATCH })
}

#[tokio::test(start_paused = true)]
async fn people_go_before_a_flood_and_the_server_stays_busy() {
    for (slots, workers, calls_each) in [(8, 200, 2), (16, 300, 3), (32, 200, 8)] {
        for seed in 1..=3 {
            let outcome = flood(slots, workers, calls_each).seeded(seed).through_tidegate().await;
            let (median, p90) = (outcome.people_percentile(50), outcome.people_percentile(90));
            let busy = outcome.stats.busy_seconds / slots as f64 / outcome.report.seconds;
            assert!(median < 1.5 && p90 < 2.0 && busy > 0.93, "{slots} slots, seed {seed}: {median} {p90} {busy}");
            assert_eq!(outcome.report.tasks_done, workers * calls_each);
        }
    }
    assert!(flood(8, 200, 2).direct().await.people_percentile(50) > 10.0);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_runs_abandoned_calls_loses_only_a_few_to_withdrawal() {
    for spread in [0.0, 0.5] {
        let mut workload = flood(8, 200, 2);
        workload.spec = Spec { ignore_disconnects: true, spread, ..workload.spec };
        let outcome = workload.through_tidegate().await;
        assert!((1..=30).contains(&outcome.stats.disconnected), "{:?}", outcome.stats);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_has_grown_since_the_last_flood_gets_the_next_one_whole() {
    let (small, large) = (Provider::new(flood(2, 0, 0).spec), Provider::new(flood(100, 0, 0).spec));
    let serving = Arc::new(Mutex::new(small.clone()));
    let dialled = serving.clone();
    let dial = Pipes(move |_: &Uri, far| {
        dialled.lock().unwrap().accept(far);
        Ok(())
    });
    let rig = Rig::new(settings(""), Arc::new(dial)).await;
    let connect = move || rig.connect();
    flood(2, 40, 2).run(&small, connect.clone()).await;
    *serving.lock().unwrap() = large.clone();
    // Idle connections to the old server are closed by then.
    pause(400.0).await;
    assert!(flood(100, 100, 1).seeded(2).run(&large, connect).await.report.seconds < 2.5);
}

#[tokio::test(start_paused = true)]
async fn holding_stops_when_other_clients_fill_the_queue() {
    let workload = flood(8, 300, 1);
    let provider = Provider::new(workload.spec.clone());
    let rig = Rig::new(settings(""), to_sim(&provider)).await;
    let others = async {
        pause(8.0).await;
        Workload { person_every: None, ..flood(8, 48, 1000) }.run(&provider, connect_to(provider.clone())).await
    };
    tokio::select! {
        _ = others => panic!("the other clients finished first"),
        // With no gateway, the flood is ahead of them all and takes 39 s.
        outcome = workload.run(&provider, move || rig.connect()) => {
            assert!(outcome.report.seconds < 60.0, "{}", outcome.report.seconds)
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_may_cost_money_is_never_withdrawn() {
    let mut workload = flood(8, 200, 2);
    workload.fleet.model = "gpt-4o-mini";
    let outcome = workload.through_tidegate().await;
    assert_eq!(outcome.stats.disconnected, 0);
    assert!(outcome.people_percentile(25) < 2.0, "people go first once the first backlog is gone");
}

#[tokio::test(start_paused = true)]
async fn as_many_conversations_run_as_the_cache_holds() {
    let with = |change: fn(&mut Workload)| {
        let mut workload = conversations(48, 15);
        change(&mut workload);
        workload
    };
    let cases = [
        ("a third fit", conversations(48, 15), 3.5),
        ("few fit", conversations(36, 6), 2.0),
        ("most fit", conversations(48, 30), 4.0),
        (
            "fewer fit than keep the server busy",
            with(|workload| {
                workload.spec =
                    Spec { cache_tokens: Some(3200), prefill: Some(1000.0), latency: 0.1, ..workload.spec.clone() };
                workload.fleet = Fleet { agents: 12, calls: 12, shared_chars: 300, ..workload.fleet.clone() };
            }),
            2.0,
        ),
        ("streamed", with(|workload| workload.fleet.streamed = true), 3.5),
        ("a shared system prompt", with(|workload| workload.fleet.shared_chars = 6000), 3.0),
        ("hits are not reported", with(|workload| workload.spec.hide_cached_tokens = true), 2.5),
        ("no profile", with(|workload| workload.fleet.profile = None), 2.0),
        ("slow tools", with(|workload| workload.fleet.think_time_secs = 1.0), 1.8),
    ];
    for (name, workload, min_speedup) in cases {
        let (direct, tidegate) = (workload.direct().await, workload.through_tidegate().await);
        let speedup = direct.report.seconds / tidegate.report.seconds;
        assert!(speedup > min_speedup && tidegate.cached_share() > 0.6, "{name}: {speedup} {:?}", tidegate.stats);
        assert_eq!(tidegate.report.tasks_failed, 0, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_conversation_with_no_profile_does_not_wait_for_batch_conversations_to_end() {
    let workload = conversations(96, 15);
    let provider = Provider::new(workload.spec.clone());
    let rig = Rig::new(settings(""), to_sim(&provider)).await;
    let person =
        Fleet { agents: 1, calls: 3, tasks: 4, profile: None, name: "person", seed: 9, ..workload.fleet.clone() };
    let (person, connect) = (Workload::of(Spec::DEFAULT, person), move || rig.connect());
    let later = async {
        pause(15.0).await;
        person.run(&provider, connect.clone()).await
    };
    let (_, person) = tokio::join!(workload.run(&provider, connect.clone()), later);
    assert!(person.report.call_seconds.iter().all(|seconds| *seconds < 2.0), "{:?}", person.report);
}

#[tokio::test(start_paused = true)]
async fn a_call_with_no_profile_and_an_unknown_timeout_waits_no_longer_than_with_no_gateway() {
    let mut workload = conversations(48, 15);
    workload.fleet = Fleet { profile: None, declares_timeout: false, ..workload.fleet };
    let (direct, tidegate) = (workload.direct().await.report, workload.through_tidegate().await.report);
    assert!(tidegate.call_seconds.last().unwrap() < &(1.1 * direct.call_seconds.last().unwrap()));
}

#[tokio::test(start_paused = true)]
async fn no_call_is_held_past_its_allowed_wait_or_fails_for_it() {
    // The backlog lasts 300 s, and a batch call may wait for 240 s.
    let outcome = Workload { person_every: None, ..flood(1, 300, 2) }.through_tidegate().await;
    assert_eq!(outcome.report.tasks_done, 600);
    assert!(outcome.report.seconds < 630.0, "{:?}", outcome.stats);
}

#[tokio::test(start_paused = true)]
async fn conversations_spread_over_equal_servers_and_stay_where_they_are_cached() {
    let mut workload = conversations(96, 15);
    workload.fleet = Fleet { model: "local", shared_chars: 6000, ..workload.fleet };
    let servers = [0, 1].map(|_| Provider::new(workload.spec.clone()));
    let provider =
        |name| format!("[providers.{name}]\nkind = 'openai-compatible'\nbase_url = 'http://{name}.test/v1'\n");
    let toml = provider("a") + &provider("b") + "[routes.local]\ntargets = [['a/m', 'b/m']]";
    let dialled = servers.clone();
    let dial = Pipes(move |uri: &Uri, far| {
        dialled[usize::from(uri.host() == Some("b.test"))].accept(far);
        Ok(())
    });
    let rig = Rig::new(settings(&toml), Arc::new(dial)).await;
    let outcome = workload.run(&servers[0], move || rig.connect()).await;
    assert!(outcome.report.seconds < 36.0 && outcome.cached_share() > 0.85, "{outcome:?}");
    assert!(servers.iter().all(|server| server.stats().served > 350));
}
