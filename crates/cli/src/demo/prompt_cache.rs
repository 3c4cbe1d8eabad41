//! The demo's second scene: a fleet that starts together on one long system prompt, which the provider can cache.

use std::net::SocketAddr;

use indicatif::HumanCount;
use tidegate_policy::{Price, Usage};
use tidegate_sim::{Api, Fleet, PromptCache, Provider, Spec, Stats};

use super::comparison::{Row, compare};

const INPUT_TPM: u64 = 450_000;
const PROMPT_TOKENS: u64 = 20_000;
const CHARS_PER_TOKEN: usize = 4;
const FLEET: Fleet = Fleet {
    api: Api::Messages,
    model: "claude-sonnet-4-6",
    agents: 30,
    named: true,
    name: "reviewer",
    calls: 3,
    step_chars: 800,
    shared_chars: PROMPT_TOKENS as usize * CHARS_PER_TOKEN,
    streamed: true,
    ..Fleet::DEFAULT
};

pub fn spec() -> Spec {
    Spec {
        input_tpm: Some(INPUT_TPM),
        prompt_cache: PromptCache::Hosted,
        latency: 1.5,
        spread: 0.2,
        first_token: 0.6,
        ..Spec::DEFAULT
    }
}

/// Both bills come from the providers' own counts, at the model's list price.
fn bill(stats: &Stats) -> f64 {
    let price = Price { input: 3.0, cache_read: 0.3, cache_write: 3.75, output: 15.0, ..Price::default() };
    let Stats { input_tokens: input, cached_tokens, written_tokens, output_tokens: output, .. } = *stats;
    price.of(&Usage { input, cache_read: cached_tokens, cache_write: written_tokens, output, ..Usage::default() })
}

pub async fn show(gateway: SocketAddr, proxied: &Provider) -> anyhow::Result<()> {
    let (Fleet { agents, calls, .. }, tokens) = (FLEET, HumanCount(PROMPT_TOKENS));
    println!("Now {agents} agents start together on one system prompt of {tokens} tokens, and make {calls}");
    println!("calls each. The provider caches prompts, and allows {} uncached tokens a", HumanCount(INPUT_TPM));
    println!("minute. Tidegate sends one call first, so that the others find the prompt cached.\n");
    let hit_rate = |stats: &Stats| 100.0 * stats.cached_tokens as f64 / stats.input_tokens.max(1) as f64;
    let rows: [Row; 2] = [
        ("Input read from the cache", &|side| format!("{:.0}%", hit_rate(&side.stats))),
        ("Bill", &|side| format!("${:.2}", bill(&side.stats))),
    ];
    compare(&FLEET, spec(), gateway, proxied, &rows).await?;
    println!("\nTry it on your own program: tidegate run -- python agent.py");
    Ok(())
}
