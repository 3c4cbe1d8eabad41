//! Several gateways with skewed clocks that share one quota.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::json;
use tidegate_sim::{Charge, Fleet, HeaderStyle, Provider, Spec};

use crate::budgets::{budget, spent};
use crate::client::{all, answered, chat, chat_with, get, spread};
use crate::harness::{NO_LOOP_GUARD, Rig, to_sim};
use crate::mock::{Mock, Script, pause};
use crate::queueing::limited;
use crate::site::Site;

/// Runs the default fleet over `rigs`. Returns its share of 429s, and its time divided by the minimum possible.
async fn run_fleet(rigs: &[Rig; 3], provider: &Provider) -> (f64, f64) {
    let (rigs, next) = (rigs.clone(), Arc::new(AtomicUsize::new(0)));
    let report =
        Fleet::DEFAULT.run(move || ready(Ok(rigs[next.fetch_add(1, Relaxed) % 3].connect())), Arc::default()).await;
    assert_eq!(report.tasks_done, 50);
    (provider.stats().throttled as f64 / 250.0, report.seconds / provider.min_seconds())
}

fn most_in_any(seconds: f64, times: &[f64]) -> usize {
    times.iter().map(|from| times.iter().filter(|at| (*from..from + seconds).contains(at)).count()).max().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_limit_learned_by_one_replica_paces_all_replicas() {
    let tokens = Spec { rpm: Some(500), tpm: Some(200_000), ..Spec::DEFAULT };
    for spec in [
        tokens.clone(),
        Spec { latency: 4.0, ..tokens.clone() },
        Spec { says: HeaderStyle::Refusals, charge: Charge::Used, ..tokens },
    ] {
        let provider = Provider::new(spec);
        let (refused, over_floor) = run_fleet(&Site::new(to_sim(&provider)).three("").await, &provider).await;
        println!("three replicas: {refused:.3} refused, {over_floor:.3} of the floor");
        assert!(refused <= 0.02 && over_floor <= 1.05);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fleet_finishes_through_ten_seconds_without_the_store() {
    for seed in 1..=4 {
        let provider = Provider::new(Spec { rpm: Some(500), tpm: Some(200_000), seed, ..Spec::DEFAULT });
        let site = Site::new(to_sim(&provider));
        let rigs = site.three("").await;
        let outage = async {
            for (seconds, frozen) in [(15.0, true), (10.0, false)] {
                pause(seconds).await;
                site.freeze(frozen);
            }
        };
        let ((refused, over_floor), ()) = tokio::join!(run_fleet(&rigs, &provider), outage);
        println!("through an outage: {refused:.3} refused, {over_floor:.3} of the floor");
        assert!(refused <= 0.008 && over_floor <= 1.05);
    }
}

#[tokio::test(start_paused = true)]
async fn simultaneous_calls_never_overdraw_a_configured_limit() {
    let mock = Mock::playing([Script::ok().after(1.0)]);
    let rigs = Site::new(mock.dial()).three(&limited("rpd = 50\nconcurrency = 4")).await;
    assert_eq!(answered(&spread(&rigs, vec![chat("hi"); 90]).await), 50);
    let times: Vec<f64> = mock.seen().iter().map(|seen| seen.at).collect();
    assert!(most_in_any(1.0, &times) == 4 && times[49] - times[0] < 13.5, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn replicas_that_race_for_the_last_daily_quota_refuse_no_call_that_fits() {
    for (left, calls) in [(6, [4, 4, 4]), (6, [2, 5, 5]), (6, [1, 9, 9]), (3, [1, 3, 3]), (12, [10, 10, 10])] {
        let mock = Mock::playing([Script::ok(), Script::ok().after(30.0)]);
        let rigs = Site::new(mock.dial()).three(&limited(&format!("rpd = {}", left + 1))).await;
        chat("hi").to(&rigs[0]).await;
        pause(1.0).await;
        let asks = |replica: usize| all(&rigs[replica], vec![chat("hi"); calls[replica]]);
        let replies: Vec<_> = <[_; 3]>::from(tokio::join!(asks(0), asks(1), asks(2))).into_iter().flatten().collect();
        assert_eq!(answered(&replies), left, "{calls:?}");
        assert!(replies.iter().all(|got| got.status == 200 || got.took < 2.0), "{replies:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttle_on_one_replica_pauses_the_others() {
    let mock = Mock::playing([&Script::answer_then_throttle(Script::ok(), 8.0)[..], &[Script::ok()]].concat());
    let rigs = Site::new(mock.dial()).three("").await;
    chat("early").to(&rigs[0]).await;
    chat("hi").max_wait("0").to(&rigs[0]).await;
    pause(0.05).await;
    assert!(spread(&rigs, vec![chat("hi"); 3]).await.iter().all(|got| got.status == 200 && got.took > 7.8));
}

#[tokio::test(start_paused = true)]
async fn far_from_a_limit_no_call_waits_for_the_store() {
    let mock = Mock::playing([Script::ok()]);
    let site = Site::new(mock.dial());
    let rigs = site
        .three(&format!(
            "{}{}{NO_LOOP_GUARD}",
            limited("rpm = 100_000"),
            budget("scope = 'fleet'\nperiod = 'day'\nusd = 1000")
        ))
        .await;
    let cold = spread(&rigs, vec![chat("hi"); 400]).await;
    assert!(cold.iter().all(|got| got.took < 1.0));
    pause(1.0).await;
    let before = site.renewals();
    for call in 0..300 {
        assert_eq!(chat("hi").to(&rigs[call % 3]).await.took, 0.0);
    }
    assert!(site.renewals() - before < 10);
    spread(&rigs, vec![get("/readyz"); 9]).await;
    assert_eq!(mock.seen().len(), 700, "health checks spend no quota");
}

#[tokio::test(start_paused = true)]
async fn a_killed_replicas_slots_and_queue_positions_are_released() {
    let mock = Mock::new(|_, seen| Script::ok().after(if seen.body.contains("doomed") { 500.0 } else { 0.1 }));
    let site = Site::new(mock.dial());
    let [dying, living, _third] = site.three(&limited("concurrency = 2")).await;
    let _doomed: Vec<_> = (0..20).map(|_| chat("doomed").spawn(&dying)).collect();
    pause(8.0).await;
    let newcomer = site.replica(&limited("concurrency = 2")).await;
    assert_eq!(
        chat("hi").max_wait("1").to(&newcomer).await.status,
        429,
        "a replica that joins hears of calls in flight"
    );
    site.kill(0);
    let replies = spread(&[living.clone(), newcomer], vec![chat("hi"); 6]).await;
    assert!(replies.iter().all(|got| got.status == 200 && (4.0..7.0).contains(&got.took)), "{replies:?}");
    assert_eq!(living.engine.health().replicas, 3);
}

#[tokio::test(start_paused = true)]
async fn without_the_store_each_replica_keeps_to_its_share_stays_ready_and_rejoins_without_a_burst() {
    let mock = Mock::playing([Script::ok()]);
    let site = Site::new(mock.dial());
    let rigs = site.three(&limited("rpm = 180\nburst = 2")).await;
    let watch = async {
        pause(10.0).await;
        site.freeze(true);
        pause(5.0).await;
        let (health, before) = (get("/readyz").to(&rigs[0]).await, mock.seen().len());
        assert_eq!((health.status, &health.json()["status"]), (200, &"degraded".into()));
        pause(20.0).await;
        assert!((55..=63).contains(&(mock.seen().len() - before)), "{:?}", mock.times());
        site.freeze(false);
    };
    let (replies, ()) = tokio::join!(spread(&rigs, vec![chat("hi"); 180]), watch);
    assert!(answered(&replies) == 180 && most_in_any(10.0, &mock.times()) <= 37, "{:?}", mock.times());
    assert!(*mock.times().last().unwrap() < 64.0, "{:?}", mock.times());
    for rig in &rigs {
        assert_eq!(get("/healthz").to(rig).await.json()["status"], "ok");
        assert!(rig.events_starting_with("Alert")[0].contains("store_down"));
    }
}

#[tokio::test(start_paused = true)]
async fn without_the_store_a_budget_is_split_and_all_spending_is_counted_afterwards() {
    let site = Site::new(Mock::playing([Script::using(1000, 1000)]).dial());
    let rigs = site.three(&budget("scope = 'fleet'\nperiod = 'day'\nusd = 0.3")).await;
    site.freeze(true);
    pause(2.0).await;
    assert_eq!(answered(&spread(&rigs, vec![chat("hi"); 90]).await), 30);
    site.freeze(false);
    pause(4.0).await;
    assert_eq!(spent(&rigs[1]).await, 0.3);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_comes_back_empty_is_refilled_and_reported() {
    let site = Site::new(Mock::playing([Script::using(1000, 1000)]).dial());
    let toml = format!("{}{}", limited("rpd = 10"), budget("scope = 'fleet'\nperiod = 'day'\nusd = 1"));
    let rigs = site.three(&toml).await;
    spread(&rigs, vec![chat("hi"); 6]).await;
    pause(1.0).await;
    site.empty();
    pause(1.0).await;
    assert_eq!(
        rigs.iter()
            .flat_map(|rig| rig.events_starting_with("Alert"))
            .filter(|alert| alert.contains("records_lost"))
            .count(),
        1
    );
    let newcomer = site.replica(&toml).await;
    assert_eq!((spent(&newcomer).await, answered(&all(&newcomer, vec![chat("hi"); 9]).await)), (0.06, 4));
}

#[tokio::test(start_paused = true)]
async fn a_store_that_comes_back_with_old_data_loses_no_spending() {
    for size in [1, 3] {
        let site = Site::new(Mock::playing([Script::using(1000, 1000)]).dial());
        site.set_rows(Default::default());
        let toml = format!("{}{}", limited("rpd = 10"), budget("scope = 'fleet'\nperiod = 'day'\nusd = 1"));
        let rigs = if size == 1 { vec![site.replica(&toml).await] } else { site.three(&toml).await.into() };
        spread(&rigs, vec![chat("hi"); 3]).await;
        pause(1.0).await;
        let dump = site.rows();
        spread(&rigs, vec![chat("hi"); 3]).await;
        pause(100.0).await;
        site.set_rows(dump);
        pause(2.0).await;
        let newcomer = site.replica(&toml).await;
        assert_eq!(answered(&all(&newcomer, vec![chat("hi"); 9]).await), 4);
        assert_eq!(spent(&newcomer).await, 0.1);
    }
}

#[tokio::test(start_paused = true)]
async fn what_one_replica_has_used_up_stays_used_up_on_the_others_without_the_store() {
    let of_task = budget("scope = 'task'\nperiod = 'day'\nusd = 0.2");
    for toml in [limited("rpd = 20"), of_task] {
        let site = Site::new(Mock::playing([Script::using(1000, 1000)]).dial());
        let rigs = site.three(&format!("{toml}{NO_LOOP_GUARD}")).await;
        let calls = || vec![chat("hi").task("one").max_wait("3"); 30];
        assert_eq!(answered(&all(&rigs[0], calls()).await), 20);
        pause(1.0).await;
        site.freeze(true);
        pause(2.0).await;
        assert_eq!(answered(&spread(&rigs[1..], calls()).await), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_needs_most_of_a_budget_gets_the_others_leases() {
    for scope in ["fleet", "agent"] {
        let site = Site::new(Mock::playing([Script::using(10, 10)]).dial());
        let rigs = site.three(&budget(&format!("scope = '{scope}'\nperiod = 'day'\ntokens = 10_000"))).await;
        let ask = |tokens: u32| chat_with("hi", json!({"max_tokens": tokens})).agent("one").max_wait("0");
        spread(&rigs, vec![ask(10); 3]).await;
        pause(1.0).await;
        let got = ask(9500).to(&rigs[0]).await;
        assert!(got.status == 200 && got.took < 0.3, "{got:?}");
    }
}
