//! A provider that is down gets only probes. Occasional failures do not open the breaker.

use std::future::ready;
use std::sync::Arc;

use serde_json::json;
use tidegate_sim::{Fleet, Provider, Spec};

use crate::client::{all, answered, chat, chat_with, spread};
use crate::harness::{Rig, settings, to_sim};
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

const ONCE: &str = "[profiles.once]\nqueue = 'interactive'\nmax_retries = 0\n";

fn down() -> Script {
    Script::error(503, "")
}

async fn trip(rig: &Rig) {
    all(rig, vec![chat("hi").profile("once"); 5]).await;
}

#[tokio::test(start_paused = true)]
async fn failures_across_replicas_open_the_breaker_on_all_and_a_success_closes_it() {
    let mock = Mock::new(|_, seen| {
        if seen.at < 25.0 && !seen.body.contains("other") { down().after(0.5) } else { Script::ok().after(0.5) }
    });
    let rigs = Site::new(mock.dial()).three(ONCE).await;
    for call in 0..5 {
        assert_eq!(chat(&call.to_string()).profile("once").to(&rigs[call % 3]).await.verdict().1, "overloaded");
        pause(0.05).await;
    }
    for got in spread(&rigs, (0..3).map(|call| chat(&call.to_string()).profile("interactive"))).await {
        assert!(
            got.verdict() == (503, "circuit_open", "") && got.header("retry-after") == "10" && got.took < 0.1,
            "{got:?}"
        );
    }
    assert_eq!(
        chat_with("hi", json!({"model": "other"})).to(&rigs[0]).await.status,
        200,
        "one model's trouble is its own"
    );
    assert_eq!(answered(&spread(&rigs, vec![chat("hi"); 60]).await), 60);
    assert!(mock.times().iter().filter(|at| (10.0..25.0).contains(*at)).count() <= 3 * 16, "{:?}", mock.times());
    assert_eq!(
        rigs.iter()
            .flat_map(|rig| rig.events_starting_with("Alert"))
            .filter(|alert| alert.contains("circuit_open"))
            .count(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_high_failure_rate_opens_the_breaker_without_a_failure_streak() {
    let mock = Mock::new(|index, _| if index % 4 == 0 { Script::ok() } else { down() });
    let rig = mock.behind(ONCE).await;
    while rig.events_starting_with("CircuitOpened").is_empty() {
        chat(&mock.seen().len().to_string()).profile("once").to(&rig).await;
    }
    assert_eq!(mock.seen().len(), 20);
    let later = all(&rig, (0..20).map(|call| chat(&format!("later {call}")).profile("once"))).await;
    assert_eq!(answered(&later), 5, "calls with nowhere else to go still get what it answers");
}

#[tokio::test(start_paused = true)]
async fn throttles_client_errors_cancellations_and_occasional_failures_never_open_the_breaker() {
    for script in
        [Script::throttle("0.1"), Script::error(400, "bad"), Script::error(401, ""), Script::ok().after(100.0)]
    {
        let rig = Mock::playing([script]).behind(ONCE).await;
        for _ in 0..40 {
            let call = chat("hi").profile("once").spawn(&rig);
            pause(0.5).await;
            call.abort();
        }
        assert_eq!(rig.events_starting_with("CircuitOpened"), [""; 0]);
    }
    // In a burst, all the failures arrive before the first answer.
    let provider = Provider::new(Spec { fault_rate: 0.05, latency: 5.0, ..Spec::DEFAULT });
    let rig = Rig::new(settings(""), to_sim(&provider)).await;
    let (gateway, fleet) = (rig.clone(), Fleet { agents: 400, tasks: 4, step_chars: 50, ..Fleet::DEFAULT });
    assert_eq!(fleet.run(move || ready(Ok(gateway.connect())), Arc::default()).await.tasks_failed, 0);
    assert_eq!(rig.events_starting_with("CircuitOpened"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn the_breaker_recovers_whatever_the_outcome_of_a_probe() {
    for (probe, leaves, recovered_by) in [
        (Script::error(400, "bad"), false, 10.5),
        (Script::throttle("1"), false, 11.5),
        (Script::ok().after(1000.0), true, 11.5),
        (Script::ok().after(1000.0), false, 30.5),
        (Script::stream().wait(0.1), false, 20.5),
        // The probe is assumed lost, so its late failure is ignored.
        (down().after(25.0), false, 30.5),
    ] {
        let mock = Mock::playing([&vec![down(); 5][..], &[probe, Script::ok()]].concat());
        let rig = mock.behind(ONCE).await;
        trip(&rig).await;
        pause(10.1).await;
        let prober = chat("probe").profile("once").spawn(&rig);
        pause(0.05).await;
        let waiter = chat("hi").spawn(&rig);
        pause(1.0).await;
        if leaves {
            prober.abort();
        }
        assert!(waiter.await.unwrap().status == 200 && mock.times()[6] <= recovered_by, "{:?}", mock.times());
        pause(10.0).await;
        assert_eq!(chat("hi").profile("once").to(&rig).await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn the_breaker_closes_for_a_model_slower_than_the_probe_timeout() {
    let mock = Mock::playing([&vec![down(); 5][..], &[Script::ok().after(35.0)]].concat());
    let rig = mock.behind(ONCE).await;
    trip(&rig).await;
    assert_eq!(answered(&all(&rig, vec![chat("hi"); 20]).await), 20);
    assert_eq!(rig.events_starting_with("CircuitClosed").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_waited_out_up_to_max_wait() {
    let mock = Mock::new(|_, seen| if seen.at < 300.0 { down() } else { Script::ok() });
    let rig = mock.behind(ONCE).await;
    trip(&rig).await;
    let first = all(&rig, (0..10).map(|call| chat(&call.to_string()))).await;
    assert!(first.iter().all(|got| got.status == 503 && (229.0..241.0).contains(&got.took)), "{first:?}");
    let second = all(&rig, (10..20).map(|call| chat(&call.to_string()))).await;
    assert!(second.iter().all(|got| got.status == 200 && got.took < 82.0), "{second:?}");
    assert!(mock.times().iter().filter(|at| **at < 300.0).count() < 70, "{:?}", mock.times());
}

#[tokio::test(start_paused = true)]
async fn with_no_fallback_a_twenty_second_outage_loses_no_task() {
    for (seed, tpm) in [(1, None), (2, None), (1, Some(200_000)), (2, Some(200_000))] {
        let provider = Provider::new(Spec { seed, tpm, latency: 2.0, ..Spec::DEFAULT });
        let rig = Rig::new(settings(""), to_sim(&provider)).await;
        let outage = async {
            for (seconds, rate) in [(5.0, 1.0), (20.0, 0.0)] {
                pause(seconds).await;
                provider.change(|spec| spec.fault_rate = rate);
            }
        };
        let fleet = Fleet { seed, ..Fleet::DEFAULT };
        let (report, ()) = tokio::join!(fleet.run(move || ready(Ok(rig.connect())), Arc::default()), outage);
        assert!(report.tasks_done == 50 && provider.stats().faults <= 40, "{report:?} {:?}", provider.stats());
    }
}

#[tokio::test(start_paused = true)]
async fn retries_add_little_traffic_to_a_failing_provider() {
    let mock = Mock::playing([down()]);
    all(&mock.behind("[breaker]\nenabled = false").await, vec![chat("hi"); 500]).await;
    assert!(mock.seen().len() <= 500 + 50 + 20 + 240, "{}", mock.seen().len());

    // A provider that still answers most calls is retried more slowly, and no call fails.
    let provider = Provider::new(Spec { fault_rate: 0.3, ..Spec::DEFAULT });
    let rig =
        Rig::new(settings("[profiles.standard]\nmax_retries = 9\n[breaker]\nenabled = false"), to_sim(&provider)).await;
    assert_eq!(answered(&all(&rig, vec![chat("hi"); 500]).await), 500);
}
