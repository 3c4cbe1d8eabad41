//! Seeded fleets against simulated providers, with no configuration.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use tidegate_engine::Activity;
use tidegate_sim::{Api, Charge, Fault, Fleet, HeaderStyle, Provider, Refill, Spec};
use tokio::time::sleep;

use crate::harness::{Rig, settings, to_sim};

#[derive(Debug)]
struct Outcome {
    failed: u64,
    /// The number of 429s, as a share of calls.
    refused: f64,
    over_floor: f64,
    seconds: f64,
}

async fn run(provider: &Provider, fleet: &Fleet, toml: &str) -> Outcome {
    let rig = Rig::new(settings(toml), to_sim(provider)).await;
    let gateway = rig.clone();
    let report = fleet.run(move || ready(Ok(gateway.connect())), Arc::default()).await;
    assert_eq!(report.tasks_done + report.tasks_failed, fleet.agents * fleet.tasks);
    assert_eq!(rig.engine.activity(), Activity::default(), "every counter is back to zero at rest");
    Outcome {
        failed: report.tasks_failed,
        refused: provider.stats().throttled as f64 / (fleet.agents * fleet.tasks * fleet.calls) as f64,
        over_floor: report.seconds / provider.min_seconds(),
        seconds: report.seconds,
    }
}

/// Asserts that every case finishes all tasks on every seed, within its bounds on 429s and on time over the minimum.
async fn check(cases: Vec<(&str, Spec, Fleet, f64, f64)>, seeds: u64) {
    let mut misses = Vec::new();
    for (name, spec, fleet, max_refused, max_over_floor) in cases {
        for seed in 1..=seeds {
            let outcome =
                run(&Provider::new(Spec { seed, ..spec.clone() }), &Fleet { seed, ..fleet.clone() }, "").await;
            let line = format!("{name}, seed {seed}: {outcome:.3?}");
            println!("{line}");
            if outcome.failed > 0 || outcome.refused > max_refused || outcome.over_floor > max_over_floor {
                misses.push(line);
            }
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

const FLEET: Fleet = Fleet::DEFAULT;
const SHORT: Fleet = Fleet { step_chars: 400, ..FLEET };

fn tokens() -> Spec {
    Spec { rpm: Some(500), tpm: Some(200_000), ..Spec::DEFAULT }
}

fn requests(rpm: u64, refill: Refill, says: HeaderStyle) -> Spec {
    Spec { rpm: Some(rpm), refill, says, ..Spec::DEFAULT }
}

fn anthropic() -> Spec {
    Spec { rpm: Some(1000), input_tpm: Some(200_000), output_tpm: Some(40_000), ..Spec::DEFAULT }
}

#[tokio::test(start_paused = true)]
async fn the_limit_and_token_counting_rule_are_learned_from_headers() {
    let big_cap = Fleet { max_tokens: 2000, ..SHORT };
    let messages = Fleet { api: Api::Messages, ..FLEET };
    let cases = vec![
        ("tokens", tokens(), FLEET, 0.01, 1.03),
        ("tokens, streamed", tokens(), Fleet { streamed: true, ..FLEET }, 0.01, 1.03),
        ("responses", tokens(), Fleet { api: Api::Responses, streamed: true, ..FLEET }, 0.01, 1.03),
        ("requests", tokens(), Fleet { agents: 170, step_chars: 100, max_tokens: 60, ..FLEET }, 0.01, 1.03),
        (
            "summed",
            Spec { charge: Charge::Sum, ..tokens() },
            Fleet { step_chars: 700, max_tokens: 700, ..FLEET },
            0.01,
            1.03,
        ),
        ("large caps held", tokens(), big_cap.clone(), 0.01, 1.03),
        ("large caps summed", Spec { charge: Charge::Sum, ..tokens() }, big_cap, 0.01, 1.03),
        (
            "large caps not charged",
            Spec { charge: Charge::Used, ..tokens() },
            Fleet { max_tokens: 32_000, ..FLEET },
            0.01,
            1.03,
        ),
        ("dense text", Spec { chars_per_token: 1.5, ..tokens() }, FLEET, 0.01, 1.03),
        ("sparse text", Spec { chars_per_token: 6.0, ..tokens() }, Fleet { step_chars: 3000, ..FLEET }, 0.01, 1.03),
        ("slow replies", Spec { latency: 8.0, ..tokens() }, Fleet { agents: 100, ..FLEET }, 0.01, 1.08),
        ("slow and dense", Spec { latency: 8.0, chars_per_token: 1.5, ..tokens() }, FLEET, 0.02, 1.08),
        ("small limit", Spec { tpm: Some(20_000), ..tokens() }, Fleet { agents: 12, ..FLEET }, 0.02, 1.03),
        (
            "crowd on a small limit",
            Spec { tpm: Some(30_000), latency: 3.0, ..tokens() },
            Fleet { agents: 100, calls: 2, ..FLEET },
            0.03,
            1.03,
        ),
        ("input tokens", anthropic(), Fleet { max_tokens: 8000, ..messages.clone() }, 0.01, 1.05),
        (
            "output tokens",
            Spec { reply_tokens: 400, latency: 2.0, ..anthropic() },
            Fleet { step_chars: 100, max_tokens: 32_000, ..messages.clone() },
            0.02,
            1.06,
        ),
        (
            "output tokens, streamed",
            Spec { reply_tokens: 400, latency: 2.0, ..anthropic() },
            Fleet { step_chars: 100, max_tokens: 32_000, streamed: true, ..messages.clone() },
            0.02,
            1.06,
        ),
        (
            "few requests",
            Spec { rpm: Some(50), ..anthropic() },
            Fleet { agents: 17, step_chars: 400, ..messages },
            0.02,
            1.05,
        ),
    ];
    check(cases, 3).await;
}

#[tokio::test(start_paused = true)]
async fn the_refill_pattern_is_learned_from_headers() {
    let sliced = |burst| Spec { burst, ..requests(600, Refill::Continuous, HeaderStyle::Headers) };
    let many_calls = Fleet { agents: 40, calls: 10, step_chars: 200, ..FLEET };
    let cases = vec![
        ("1 s slices", sliced(1.0), many_calls.clone(), 0.05, 1.05),
        ("10 s slices", sliced(10.0), many_calls.clone(), 0.02, 1.05),
        ("1 s slices, slow replies", Spec { latency: 2.0, ..sliced(1.0) }, many_calls, 0.05, 1.12),
        (
            "one call a second",
            Spec { burst: 1.0, ..requests(60, Refill::Continuous, HeaderStyle::Headers) },
            Fleet { agents: 20, ..SHORT },
            0.05,
            1.08,
        ),
        ("fixed window", requests(100, Refill::Window, HeaderStyle::Headers), SHORT, 0.01, 1.03),
        ("fixed window of tokens", Spec { refill: Refill::Window, tpm: Some(130_000), ..tokens() }, FLEET, 0.01, 1.03),
        (
            "fixed window, slow replies",
            Spec { latency: 5.0, ..requests(100, Refill::Window, HeaderStyle::Headers) },
            SHORT,
            0.01,
            1.12,
        ),
        ("sliding window", requests(100, Refill::Sliding, HeaderStyle::Headers), SHORT, 0.02, 1.06),
    ];
    check(cases, 3).await;
}

#[tokio::test(start_paused = true)]
async fn the_limit_is_learned_from_429s_when_there_are_no_headers() {
    let gemini = Fleet { api: Api::Gemini, ..SHORT };
    let silent_tokens =
        |refill| Spec { input_tpm: Some(130_000), refill, says: HeaderStyle::Refusals, ..Spec::DEFAULT };
    let cases = vec![
        ("named window", requests(100, Refill::Window, HeaderStyle::Refusals), gemini.clone(), 0.02, 1.04),
        ("named window of tokens", silent_tokens(Refill::Window), Fleet { api: Api::Gemini, ..FLEET }, 0.02, 1.04),
        ("named bucket", requests(100, Refill::Continuous, HeaderStyle::Refusals), gemini.clone(), 0.02, 1.04),
        ("named bucket of tokens", silent_tokens(Refill::Continuous), FLEET, 0.04, 1.05),
        ("named sliding window", requests(100, Refill::Sliding, HeaderStyle::Refusals), gemini, 0.02, 1.04),
        (
            "named slices",
            Spec { burst: 1.0, ..requests(300, Refill::Continuous, HeaderStyle::Refusals) },
            SHORT,
            0.05,
            1.15,
        ),
        ("unnamed window", requests(100, Refill::Window, HeaderStyle::Wait), SHORT, 0.04, 1.05),
        ("unnamed bucket", requests(100, Refill::Continuous, HeaderStyle::Wait), SHORT, 0.12, 1.06),
        ("unnamed tokens", Spec { says: HeaderStyle::Wait, ..tokens() }, FLEET, 0.15, 1.08),
        (
            "unnamed slices",
            Spec { burst: 1.0, ..requests(300, Refill::Continuous, HeaderStyle::Wait) },
            SHORT,
            0.12,
            1.1,
        ),
        ("bare bucket", requests(100, Refill::Continuous, HeaderStyle::Nothing), SHORT, 0.1, 1.08),
        ("bare window", requests(100, Refill::Window, HeaderStyle::Nothing), SHORT, 0.03, 1.1),
    ];
    check(cases, 3).await;
}

#[tokio::test(start_paused = true)]
async fn no_task_fails_with_provider_faults_or_other_users_of_the_api_key() {
    let faults = vec![Fault::Error, Fault::Overloaded, Fault::StreamError];
    let cases = vec![
        ("flaky", Spec { fault_rate: 0.05, faults: faults.clone(), ..tokens() }, FLEET, 0.01, 1.08),
        ("flaky streams", Spec { fault_rate: 0.05, faults, ..tokens() }, Fleet { streamed: true, ..FLEET }, 0.01, 1.25),
        ("half used by others", Spec { others: 0.5, ..tokens() }, FLEET, 0.02, 1.05),
        ("half used by others, slow replies", Spec { others: 0.5, latency: 5.0, ..tokens() }, FLEET, 0.03, 1.1),
        (
            "requests used by others",
            Spec { others: 0.7, ..requests(150, Refill::Continuous, HeaderStyle::Headers) },
            SHORT,
            0.02,
            1.05,
        ),
        (
            "used by others, unseen",
            Spec { others: 0.5, ..requests(150, Refill::Continuous, HeaderStyle::Refusals) },
            SHORT,
            0.08,
            1.08,
        ),
    ];
    check(cases, 3).await;
}

#[tokio::test(start_paused = true)]
async fn an_hour_of_traffic_runs_at_the_limit() {
    let hour = |fleet: Fleet, tasks| Fleet { tasks, think_time_secs: 2.0, ..fleet };
    let cases = vec![
        ("tokens", Spec { latency: 3.0, fault_rate: 0.02, ..tokens() }, hour(FLEET, 37), 0.002, 1.01),
        (
            "streams",
            Spec { latency: 6.0, reply_tokens: 300, ..anthropic() },
            hour(Fleet { api: Api::Messages, streamed: true, max_tokens: 4096, ..SHORT }, 33),
            0.01,
            1.02,
        ),
        (
            "named window",
            requests(100, Refill::Window, HeaderStyle::Refusals),
            hour(Fleet { api: Api::Gemini, ..SHORT }, 25),
            0.01,
            1.02,
        ),
        ("unnamed bucket", requests(100, Refill::Continuous, HeaderStyle::Wait), hour(SHORT, 25), 0.06, 1.02),
    ];
    check(cases, 2).await;
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_changes_is_followed_down_and_up() {
    for says in [HeaderStyle::Headers, HeaderStyle::Refusals, HeaderStyle::Wait] {
        let provider = Provider::new(requests(300, Refill::Continuous, says));
        let changes = async {
            let mut rates = Vec::new();
            for rpm in [300, 60, 600] {
                provider.change(|spec| spec.rpm = Some(rpm));
                sleep(Duration::from_secs(if says == HeaderStyle::Headers { 60 } else { 720 })).await;
                let before = provider.stats().served;
                sleep(Duration::from_secs(120)).await;
                rates.push((provider.stats().served - before) as f64 / 2.0 / rpm as f64);
            }
            rates
        };
        let fleet = Fleet { tasks: 60, calls: 5, step_chars: 50, ..FLEET };
        let (outcome, rates) = tokio::join!(run(&provider, &fleet, ""), changes);
        println!("{says:?}: {rates:.2?} {outcome:.3?}");
        assert!(rates.iter().all(|share| *share > 0.9), "{says:?}: {rates:?}");
        assert!(outcome.failed == 0 && outcome.refused < 0.06, "{says:?}: {outcome:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_limit_is_learned_from_refusals() {
    let provider = Provider::new(Spec { concurrency: Some(8), latency: 2.0, ..Spec::DEFAULT });
    let outcome = run(&provider, &Fleet { tasks: 4, ..SHORT }, "").await;
    println!("{outcome:.3?}");
    let floor = 1000.0 * 2.0 / 8.0;
    assert!(outcome.failed == 0 && outcome.refused < 0.03 && outcome.seconds < 1.1 * floor, "{outcome:?}");
}

#[tokio::test(start_paused = true)]
async fn a_configured_limit_avoids_all_429s() {
    let toml = "[providers.g]\nkind = 'gemini'\n[[providers.g.limits]]\nrpm = 100\nconcurrency = 30";
    let provider = Provider::new(requests(100, Refill::Window, HeaderStyle::Nothing));
    let outcome = run(&provider, &Fleet { api: Api::Gemini, ..SHORT }, toml).await;
    assert!(outcome.failed == 0 && outcome.refused == 0.0 && outcome.over_floor < 1.03, "{outcome:?}");
    assert_eq!(provider.stats().most_in_flight, 30);
}
