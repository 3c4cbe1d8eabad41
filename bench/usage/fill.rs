//! Fills a usage ledger with 13 months of calls, through the code that gateways use, and prints their total cost in
//! billionths of a dollar. The arguments are a data directory or a Redis URL, the number of calls and that of agents.

use anyhow::Context;
use tidegate_engine::config::Sources;
use tidegate_engine::{open_ledger, wall_time};
use tidegate_ledger::{Hour, Names, Recorder, Totals, compact};

const HOURS: u32 = 396 * 24;
const MODELS: [&str; 3] = ["openai/gpt-5.4", "openai/gpt-5.4-mini", "anthropic/claude-sonnet-5"];

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, store, calls, agents] = &std::env::args().collect::<Vec<_>>()[..] else { anyhow::bail!("three arguments") };
    let (calls, agents): (u64, u32) = (calls.parse()?, agents.parse()?);
    let sources = match store.starts_with("redis://") {
        true => Sources { redis: Some(store.clone()), ..Sources::default() },
        false => Sources { data_dir: Some(store.into()), ..Sources::default() },
    };
    let recorder = Recorder::new(open_ledger(&sources.read()?).context("no store")?, 1);
    let (mut random, now, mut total) = (fastrand::Rng::with_seed(1), Hour::of(wall_time()), 0);
    for hour in 0..HOURS {
        // Calls are spread evenly over agents and hours, which is the worst case: few of them share a row.
        for _ in calls * u64::from(hour) / u64::from(HOURS)..calls * u64::from(hour + 1) / u64::from(HOURS) {
            let (agent, input_tokens, output_tokens) =
                (random.u32(..agents), random.u64(200..50_000), random.u64(10..2000));
            let names = Names {
                team: format!("team-{}", agent % 20),
                key: format!("key-{}", agent % 200),
                agent: format!("agent-{agent}"),
                model: MODELS[random.usize(..MODELS.len())].into(),
            };
            let cached_tokens = random.u64(..input_tokens);
            let nano_usd = 2500 * (input_tokens - cached_tokens) + 250 * cached_tokens + 15_000 * output_tokens;
            let saved_nano_usd = 2250 * cached_tokens as i64;
            let totals = Totals {
                calls: 1,
                input_tokens,
                cached_tokens,
                output_tokens,
                nano_usd,
                estimated_nano_usd: 0,
                saved_nano_usd,
            };
            recorder.record(Hour(now.0 + 1 + hour - HOURS), names, &totals);
            total += nano_usd;
        }
        recorder.flush().await?;
        // This leaves about as much in the log as gateways do at most.
        if hour % 8 == 0 {
            compact(recorder.store(), now).await?;
        }
    }
    println!("{total}");
    Ok(())
}
