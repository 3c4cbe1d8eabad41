//! Each seeded scenario runs twice: with the SDK's own retries alone, and through Tidegate.
//!
//! `SEEDS=0..2000` or `SEEDS=7,41` chooses the scenarios. With only one, every request and every event is printed.

mod caches;
mod limiter;
mod provider;
mod scenario;
mod sdk;

use std::sync::{Arc, Mutex};

use http::Uri;
use limiter::PROMPT_TOKENS;
use provider::{ANSWER, Provider};
use scenario::Scenario;
use sdk::Sdk;
use tidegate_engine::{Dial, Event, Observer};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::harness::{Pipes, Rig, settings};
use crate::mock::{Mock, pause};

const SEEDS_IN_CI: &str = "0..120";
/// The longest pause after a failure, in seconds. The pause starts at one second and doubles with each failure.
const MAX_PAUSE: f64 = 16.0;
const PRIMARY: &str = "[providers.primary]\nkind = 'openai-compatible'\nbase_url = 'http://primary.test/v1'\n";
const FALLBACK: &str = "[providers.fallback]\nkind = 'openai-compatible'\nbase_url = 'http://fallback.test/v1'\n\
                        [routes.m]\ntargets = ['primary/m', 'fallback/m']\n";

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    answers: u32,
    /// Requests that failed at least once after the SDK's retries.
    failures: u32,
    /// Incomplete answers for which the SDK raised no error.
    incomplete_answers: u32,
    /// Seconds from the first poison request until the same caller's next normal request.
    first_poison: Option<f64>,
}

impl Tally {
    fn success_rate(&self) -> f64 {
        1.0 - f64::from(self.failures) / f64::from(self.answers + self.failures).max(1.0)
    }
}

/// Repeats each request until it is answered, unless it is a poison request (one that always fails). A caller that
/// skipped failed requests would get more answers by failing its slowest calls.
async fn run_caller(scenario: Arc<Scenario>, dial: Arc<dyn Dial>, caller: u64, tally: Arc<Mutex<Tally>>) {
    let mut sdk = Sdk::new(scenario.clone(), dial, caller);
    pause(scenario.work * scenario.random_for([102, caller, 0])).await;
    let mut poisoned_since = None;
    for request in caller * 100_000..u64::MAX {
        if scenario.poison(request).is_some() {
            poisoned_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = poisoned_since {
            tally.lock().unwrap().first_poison.get_or_insert(since.elapsed().as_secs_f64());
        }
        let prompt = format!("#{request}#{}", " the".repeat(PROMPT_TOKENS as usize));
        for failures in 0.. {
            match sdk.complete(request, &prompt).await {
                Some(text) if text == ANSWER.concat() => {
                    tally.lock().unwrap().answers += 1;
                    break;
                }
                Some(_) => tally.lock().unwrap().incomplete_answers += 1,
                None => {}
            }
            tally.lock().unwrap().failures += u32::from(failures == 0);
            pause(2_f64.powi(failures).min(MAX_PAUSE) * (0.5 + scenario.random_for([106, request, failures as u64])))
                .await;
            if scenario.poison(request).is_some() {
                break;
            }
        }
        pause(2.0 * scenario.work * scenario.random_for([104, request, 0])).await;
    }
}

async fn gateway(scenario: &Scenario, mock: &Mock, is_traced: bool) -> Arc<dyn Dial> {
    let key = if scenario.has_key { "api_key_env = 'KEY'\n" } else { "" };
    let toml = [PRIMARY, key, if scenario.has_fallback { FALLBACK } else { "" }].concat();
    let started = Instant::now();
    let observer: Arc<dyn Observer> = Arc::new(move |event: &Event| {
        if is_traced {
            println!("{:.2} {event:?}", started.elapsed().as_secs_f64());
        }
    });
    let gateway = Rig::observed(settings(&toml), mock.dial(), observer).await.gateway;
    Arc::new(Pipes(move |_: &Uri, far| {
        gateway.accept(far);
        Ok(())
    }))
}

fn run(scenario: &Scenario, through_tidegate: bool, is_traced: bool) -> Tally {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let provider = Mutex::new(Provider::new(scenario));
        let mock = Mock::new(move |_, seen| {
            let reply = provider.lock().unwrap().reply(seen);
            if is_traced {
                let path = if through_tidegate { "tidegate" } else { "direct" };
                let request = seen.body.split('#').nth(1).unwrap();
                println!("{:.2} {path} {} #{request} {}", seen.at, seen.host, reply.status);
            }
            reply
        });
        let dial = if through_tidegate { gateway(scenario, &mock, is_traced).await } else { mock.dial() };
        let (shared, tally) = (Arc::new(scenario.clone()), Arc::<Mutex<Tally>>::default());
        let _callers: JoinSet<_> = (0..scenario.callers)
            .map(|caller| run_caller(shared.clone(), dial.clone(), caller, tally.clone()))
            .collect();
        pause(scenario.duration()).await;
        // With no other traffic, the first poison request looks like an outage, which Tidegate waits out on purpose.
        // Both runs are extended by the time that it took.
        let first_poison = tally.lock().unwrap().first_poison;
        pause(first_poison.unwrap_or(0.0) / scenario.callers as f64).await;
        *tally.lock().unwrap()
    })
}

#[derive(Debug)]
struct Comparison {
    direct: Tally,
    tidegate: Tally,
    scenario: Scenario,
}

impl Comparison {
    fn share(&self) -> f64 {
        if self.direct.answers == 0 { 1.0 } else { f64::from(self.tidegate.answers) / f64::from(self.direct.answers) }
    }

    fn is_met(&self) -> bool {
        // Far over a limit, most requests fail at least once with or without Tidegate.
        let fails_no_more =
            self.scenario.has_limit() || self.tidegate.success_rate() >= 0.95 * self.direct.success_rate();
        self.share() >= 0.95 && fails_no_more && self.tidegate.incomplete_answers == 0
    }
}

fn compare(seeds: Vec<u64>) -> Vec<Comparison> {
    let (is_traced, seeds, done) = (seeds.len() == 1, Mutex::new(seeds.into_iter()), Mutex::new(Vec::new()));
    let next = || seeds.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                for scenario in std::iter::from_fn(next).map(Scenario::draw) {
                    let [direct, tidegate] = [false, true].map(|through| run(&scenario, through, is_traced));
                    done.lock().unwrap().push(Comparison { direct, tidegate, scenario });
                }
            });
        }
    });
    done.into_inner().unwrap()
}

/// The seeds that the environment variable `name` lists, or else those in `default`.
fn seeds(name: &str, default: &str) -> Vec<u64> {
    let range = |text: &str| match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().unwrap()..text.parse::<u64>().unwrap() + 1,
    };
    std::env::var(name).as_deref().unwrap_or(default).split(',').flat_map(range).collect()
}

#[test]
fn tidegate_gets_about_as_many_answers_as_the_sdk_alone_or_more() {
    let mut all = compare(seeds("SEEDS", SEEDS_IN_CI));
    all.sort_by(|a, b| a.share().total_cmp(&b.share()));
    for (_, one) in all.iter().enumerate().filter(|(rank, one)| *rank < 5 || !one.is_met()) {
        println!("{:.3} {one:?}", one.share());
    }
    let total = |count: fn(&Comparison) -> u32| all.iter().map(count).sum::<u32>();
    println!(
        "{} scenarios, median share {:.3}; direct, Tidegate: answers {}, {}; failures {}, {}; false answers {}, {}",
        all.len(),
        all[all.len() / 2].share(),
        total(|one| one.direct.answers),
        total(|one| one.tidegate.answers),
        total(|one| one.direct.failures),
        total(|one| one.tidegate.failures),
        total(|one| one.direct.incomplete_answers),
        total(|one| one.tidegate.incomplete_answers),
    );
    let missed: Vec<_> = all.iter().filter(|one| !one.is_met()).map(|one| one.scenario.seed).collect();
    assert!(missed.is_empty(), "{} seeds: {missed:?}", missed.len());
}
