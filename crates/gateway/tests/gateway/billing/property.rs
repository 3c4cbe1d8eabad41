//! Seeded mixes of streams, hang-ups, retries, fallbacks, background calls and restarts, against a provider that keeps
//! its own bill. `SEEDS=500` runs more of them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{events, fleet_budget, json_reply, set_aside};
use crate::budgets::spent;
use crate::client::{TestRequest, chat_with, get, post};
use crate::mock::{Mock, ReceivedRequest, Script, pause};
use crate::routes::route;
use crate::site::Site;

const SEEDS_IN_CI: u64 = 60;
const MAX_INPUT: u64 = 2000;
const MAX_OUTPUT: u64 = 16_384;
/// The provider writes this many tokens a second.
const SPEED: f64 = 150.0;

fn usd(input: u64, output: u64) -> f64 {
    (2 * input + 8 * output) as f64 / 1e6
}

struct Provider {
    random: Rng,
    /// Whether some calls are billed without their usage being reported.
    may_be_silent: bool,
    bill: f64,
    /// When each background response is done, and its usage.
    jobs: HashMap<String, (f64, Value)>,
}

impl Provider {
    fn reply(&mut self, index: usize, seen: &ReceivedRequest) -> Script {
        if let Some((done_at, usage)) = seen.uri.rsplit('/').next().and_then(|id| self.jobs.get(id)) {
            let done = json!({"status": "completed", "usage": usage});
            return json_reply(if seen.at < *done_at { json!({"status": "in_progress"}) } else { done });
        }
        let Ok(body) = serde_json::from_str::<Value>(&seen.body) else { return Script::error(404, "") };
        let fate = self.random.u32(..20);
        if fate < 2 || (fate < 6 && seen.host == "a") {
            return Script::error([503, 429][fate as usize % 2], "");
        }
        let cap = body["max_tokens"].as_u64().or(body["max_output_tokens"].as_u64()).unwrap_or(MAX_OUTPUT / 8);
        let (input, output) = (seen.body.matches("word").count() as u64, self.random.u64(1..=cap));
        let (usage, seconds) = (json!({"prompt_tokens": input, "completion_tokens": output}), output as f64 / SPEED);
        self.bill += usd(input, output);
        if body["background"] == true {
            self.jobs.insert(format!("resp_{index}"), (seen.at + seconds, usage));
            return json_reply(json!({"id": format!("resp_{index}"), "status": "queued"})).after(0.5);
        }
        let content = json!({"choices": [{"delta": {"content": "word".repeat(output as usize)}}]});
        let end = json!({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage});
        match (body["stream"] == true, fate) {
            (true, 6) if self.may_be_silent => events([content]).wait(seconds).then_break(),
            (false, 6) if self.may_be_silent => Script::hang_up().after(seconds),
            (true, _) => events([content]).wait(seconds).send(format!("data: {end}\n\ndata: [DONE]\n\n")),
            (false, 7) => json_reply(json!({"choices": [], "usage": usage})).after(seconds),
            (false, _) => json_reply(json!({"choices": [{}], "usage": usage})).after(seconds),
        }
    }
}

/// Returns a random call, and whether it is streamed.
fn draw_call(random: &mut Rng, number: usize, are_capped: bool) -> (TestRequest, bool) {
    let text = format!("{number} {}", "word ".repeat(random.usize(1..MAX_INPUT as usize)));
    let cap = (are_capped || random.bool()).then(|| random.u64(1..=2000));
    if random.u32(..6) == 0 {
        let body = json!({"model": "b/m", "input": text, "background": true, "max_output_tokens": cap});
        return (post("/v1/responses", body.to_string()), false);
    }
    let streamed = random.bool();
    (chat_with(&text, json!({"model": "smart", "stream": streamed, "max_tokens": cap})), streamed)
}

/// Returns the budget, Tidegate's total and the provider's bill, in USD.
async fn run(seed: u64, may_be_silent: bool, are_capped: bool) -> (f64, f64, f64) {
    let mut random = Rng::with_seed(seed);
    let provider = Provider { random: random.fork(), may_be_silent, bill: 0.0, jobs: HashMap::new() };
    let provider = Arc::new(Mutex::new(provider));
    let billing = provider.clone();
    let site = Site::new(Mock::new(move |index, seen| billing.lock().unwrap().reply(index, seen)).dial());
    let limit = [0.1, 0.4, 100.0][random.usize(..3)];
    let toml = route("['a/m', 'b/m']") + &fleet_budget(limit);
    let (mut rig, mut replica, mut calls) = (site.replica(&toml).await, 0, Vec::new());
    for number in 0..80 {
        let (ask, streamed) = draw_call(&mut random, number, are_capped);
        let call = ask.spawn(&rig);
        // An abandoned stream never reports its usage.
        if random.u32(..5) == 0 && (may_be_silent || !streamed) {
            let (call, after) = (call.abort_handle(), 5.0 * random.f64());
            tokio::spawn(async move {
                pause(after).await;
                call.abort();
            });
        }
        calls.push(call);
        pause(random.f64().powi(4) * 5.0).await;
        if random.u32(..8) == 0 {
            get(&format!("/v1/responses/resp_{}", random.usize(..=number))).spawn(&rig);
        }
        if random.u32(..40) == 0 {
            if may_be_silent {
                pause(0.2).await;
                site.kill(replica);
                calls.drain(..).for_each(|call| call.abort());
            }
            rig.engine.begin_shutdown();
            while !may_be_silent && rig.engine.activity().in_flight > 0 {
                pause(0.1).await;
            }
            rig.engine.close().await;
            (rig, replica) = (site.replica(&toml).await, replica + 1);
        }
    }
    pause(1000.0).await;
    assert_eq!(set_aside(&rig).await, 0.0, "seed {seed}");
    let total = spent(&rig).await;
    (limit, total, provider.lock().unwrap().bill)
}

#[test]
fn recorded_spending_covers_the_providers_bill_and_the_bill_stays_within_bounds() {
    let (mut highest_ratio, mut worst_overshoot) = (1.0_f64, 0.0_f64);
    for seed in 0..std::env::var("SEEDS").map_or(SEEDS_IN_CI, |count| count.parse().unwrap()) {
        let (may_be_silent, are_capped) = (seed % 2 == 0, seed % 4 < 2);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let (limit, total, bill) = runtime.block_on(run(seed, may_be_silent, are_capped));
        let case = format!("seed {seed}: a budget of {limit}, our total {total}, the bill {bill}");
        assert!(bill > 0.0 && total > bill - 1e-6 && (may_be_silent || total < bill + 1e-6), "{case}");
        let one_call = usd(MAX_INPUT, if are_capped { 2000 } else { MAX_OUTPUT });
        assert!(bill <= one_call + if are_capped { limit } else { 32.0 * limit }, "{case}");
        (highest_ratio, worst_overshoot) = (highest_ratio.max(total / bill), worst_overshoot.max(bill / limit));
    }
    println!("our total was at most {highest_ratio:.2} times the bill, and that {worst_overshoot:.2} times the budget");
}
