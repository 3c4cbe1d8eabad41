//! Seeded workloads that the scheduler cannot speed up, or only may. None may take much longer than with no gateway.
//!
//! `CACHE_SEEDS=0..1000` chooses the workloads.

use tidegate_sim::{Api, Fleet, PromptCache, Spec};

use super::seeds;
use crate::scheduling::workload::Workload;

const SEEDS_IN_CI: &str = "0..40";
const MAX_SLOWDOWN: f64 = 1.1;
/// The gradual start of a new pool, which is not the scheduler's doing.
const RAMP_UP_SECS: f64 = 0.64;

fn draw(seed: u64) -> Workload {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut pick = |choices: &[f64]| choices[rng.usize(..choices.len())];
    let latency = pick(&[0.3, 1.0, 5.0]);
    let mut spec = Spec { latency, spread: pick(&[0.0, 0.2, 0.5, 0.95]), reply_tokens: 8, seed, ..Spec::DEFAULT };
    let mut fleet = Fleet {
        agents: pick(&[12.0, 20.0, 36.0, 70.0, 150.0]) as u64,
        calls: pick(&[1.0, 4.0, 8.0]) as u64,
        step_chars: 100,
        opening_chars: pick(&[0.0, 4000.0, 4000.0]) as usize,
        profile: (pick(&[0.0, 1.0, 1.0]) > 0.0).then_some("batch"),
        streamed: pick(&[0.0, 0.0, 1.0]) > 0.0,
        think_time_secs: latency * pick(&[0.0, 0.2, 3.0]),
        named: true,
        declares_timeout: true,
        seed,
        ..Fleet::DEFAULT
    };
    fleet.tasks = if fleet.calls == 1 { 6 } else { 1 };
    let has_people = pick(&[0.0, 1.0]) > 0.0;
    match seed % 5 {
        // Slow, but never full.
        0 => spec.slowdown = pick(&[0.0, 0.003, 0.02]),
        // A queue, and no cache.
        1 => {
            (spec.slots, fleet.shared_chars) =
                (Some(pick(&[2.0, 4.0, 8.0, 32.0]) as u64), pick(&[0.0, 6000.0]) as usize)
        }
        // A queue, and a cache that holds everything or a part.
        2 | 3 => {
            spec.prompt_cache = PromptCache::Server;
            spec.cache_tokens = (seed % 5 == 3).then(|| pick(&[5000.0, 20_000.0]) as u64);
            spec.slots = Some(pick(&[4.0, 8.0, 32.0]) as u64);
            spec.prefill = Some(pick(&[5000.0, 50_000.0]));
            spec.hide_cached_tokens = pick(&[0.0, 0.0, 1.0]) > 0.0;
        }
        // A vendor's cache with nothing shared, or a shared prefix with no cache.
        _ if pick(&[0.0, 1.0]) > 0.0 => (spec.prompt_cache, fleet.api) = (PromptCache::Hosted, Api::Messages),
        _ => fleet.shared_chars = 6000,
    }
    spec.ignore_disconnects = pick(&[0.0, 0.0, 0.0, 1.0]) > 0.0;
    // People take up to an eighth of the server.
    let person_every = has_people.then(|| latency * (8.0 / spec.slots.unwrap_or(8) as f64).max(1.0));
    Workload { spec, fleet, person_every }
}

#[tokio::test(start_paused = true)]
async fn scheduling_slows_no_fleet_by_more_than_a_tenth() {
    let (mut slowdowns, mut missed) = (Vec::new(), Vec::new());
    for seed in seeds("CACHE_SEEDS", SEEDS_IN_CI) {
        let workload = draw(seed);
        let (direct, tidegate) = (workload.direct().await.report, workload.through_tidegate().await.report);
        let slowdown =
            ((tidegate.seconds - RAMP_UP_SECS) / direct.seconds).max((tidegate.seconds / direct.seconds).min(1.0));
        // Any change in the order of calls can move the end by one reply.
        let is_slower =
            slowdown > MAX_SLOWDOWN + workload.spec.latency / direct.seconds * f64::from(workload.spec.slots.is_some());
        if is_slower || tidegate.tasks_done < direct.tasks_done {
            println!("{slowdown:.2} {workload:?}");
            missed.push(seed);
        }
        slowdowns.push(slowdown);
    }
    slowdowns.sort_by(f64::total_cmp);
    let [least, median, most] = [0, slowdowns.len() / 2, slowdowns.len() - 1].map(|index| slowdowns[index]);
    println!("{} workloads, time over direct: least {least:.2}, median {median:.2}, most {most:.2}", slowdowns.len());
    assert!(missed.is_empty(), "{} seeds: {missed:?}", missed.len());
}
