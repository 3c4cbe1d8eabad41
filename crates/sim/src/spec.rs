//! How the simulated provider behaves.

use clap::{Args, ValueEnum};

/// What counts against `tpm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Charge {
    /// The larger of the input and the output cap
    Larger,
    /// The input plus the output cap
    Sum,
    /// The input plus the output produced
    Used,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Refill {
    /// Continuously, as a token bucket does
    Continuous,
    /// All at once, a minute after the first call
    Window,
    /// A minute after each call
    Sliding,
}

/// What the provider reveals about its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum HeaderStyle {
    /// Rate-limit headers on every reply
    Headers,
    /// No rate-limit headers; a 429 names the limit and the wait
    Refusals,
    /// No rate-limit headers; a 429 has only Retry-After
    Wait,
    /// A bare 429
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Fault {
    /// A 500
    Error,
    /// A 503, or Anthropic's 529
    Overloaded,
    /// A 429 that asks for a one-second wait
    Throttle,
    /// Exhausted credit
    NoCredit,
    /// A rejected API key
    BadKey,
    /// A prompt too long for the model
    Context,
    /// A stream that opens and then reports overload
    StreamError,
    /// A reply that ends early
    Cut,
    /// A reply that never ends
    Stall,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum PromptCache {
    /// No prompt cache
    Off,
    /// A vendor's: from 1,024 tokens, for five minutes, and readable from the writer's first token
    Hosted,
    /// A self-hosted server's: any prefix, until it is evicted, and readable once the prompt is processed
    Server,
}

fn number_in(text: &str, range: std::ops::RangeInclusive<f64>) -> Result<f64, String> {
    let wanted = || format!("expected a number from {} to {}", range.start(), range.end());
    text.parse().ok().filter(|number| range.contains(number)).ok_or_else(wanted)
}

#[derive(Clone, Debug, Args)]
pub struct Spec {
    /// Requests per minute
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub rpm: Option<u64>,
    /// Tokens per minute
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub tpm: Option<u64>,
    /// Input tokens per minute
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub input_tpm: Option<u64>,
    /// Output tokens per minute
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub output_tpm: Option<u64>,
    /// The maximum number of concurrent calls
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub concurrency: Option<u64>,
    /// What counts against --tpm
    #[arg(long, value_enum, default_value_t = Spec::DEFAULT.charge)]
    pub charge: Charge,
    /// How a limit refills
    #[arg(long, value_enum, default_value_t = Spec::DEFAULT.refill)]
    pub refill: Refill,
    /// Seconds' worth of --rpm that can be spent at once, with continuous refill
    #[arg(long, default_value_t = Spec::DEFAULT.burst, value_parser = |text: &str| number_in(text, 0.1..=60.0))]
    pub burst: f64,
    /// What the provider reveals about its limits
    #[arg(long, value_enum, default_value_t = Spec::DEFAULT.says)]
    pub says: HeaderStyle,
    /// The fraction of each limit that other clients use, with continuous refill
    #[arg(long, default_value_t = Spec::DEFAULT.others, value_parser = |text: &str| number_in(text, 0.0..=0.95))]
    pub others: f64,
    /// Characters per token
    #[arg(long, default_value_t = Spec::DEFAULT.chars_per_token, value_parser = |text: &str| number_in(text, 0.1..=100.0))]
    pub chars_per_token: f64,
    /// Mean tokens in a reply
    #[arg(long, default_value_t = Spec::DEFAULT.reply_tokens, value_parser = clap::value_parser!(u64).range(1..=100_000))]
    pub reply_tokens: u64,
    /// Mean seconds that a reply takes
    #[arg(long, default_value_t = Spec::DEFAULT.latency, value_parser = |text: &str| number_in(text, 0.0..=3600.0))]
    pub latency: f64,
    /// How far a reply's time varies either way, as a fraction of --latency
    #[arg(long, default_value_t = Spec::DEFAULT.spread, value_parser = |text: &str| number_in(text, 0.0..=1.0))]
    pub spread: f64,
    /// The fraction of a reply's time that passes before its first token, and before a stream's headers
    #[arg(long, default_value_t = Spec::DEFAULT.first_token, value_parser = |text: &str| number_in(text, 0.0..=1.0))]
    pub first_token: f64,
    /// The kind of prompt cache
    #[arg(long, value_enum, default_value_t = Spec::DEFAULT.prompt_cache)]
    pub prompt_cache: PromptCache,
    /// The tokens that `--prompt-cache server` holds [default: no limit]
    #[arg(long)]
    pub cache_tokens: Option<u64>,
    /// Leave cache reads and writes out of each reply's usage
    #[arg(long)]
    pub hide_cached_tokens: bool,
    /// The number of calls that run at once. Others wait in order of arrival, and are never refused
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub slots: Option<u64>,
    /// Uncached input tokens processed per second, one call at a time, before --latency starts
    #[arg(long, value_parser = |text: &str| number_in(text, 1.0..=1e9))]
    pub prefill: Option<f64>,
    /// The fraction by which each other running call lengthens a reply
    #[arg(long, default_value_t = Spec::DEFAULT.slowdown, value_parser = |text: &str| number_in(text, 0.0..=10.0))]
    pub slowdown: f64,
    /// Run a call to its end even if its client disconnects
    #[arg(long)]
    pub ignore_disconnects: bool,
    /// The fraction of calls that fail with one of --faults
    #[arg(long, default_value_t = Spec::DEFAULT.fault_rate, value_parser = |text: &str| number_in(text, 0.0..=1.0))]
    pub fault_rate: f64,
    /// The faults to draw from [default: error]. A request can also ask for one: `x-sim-fault: cut`
    #[arg(long, value_enum, value_delimiter = ',')]
    pub faults: Vec<Fault>,
    /// Start an outage, in which every call fails, after this many seconds
    #[arg(long, requires = "outage_for", value_parser = |text: &str| number_in(text, 0.0..=86_400.0))]
    pub outage_after: Option<f64>,
    /// The length of the outage, in seconds
    #[arg(long, value_parser = |text: &str| number_in(text, 0.0..=86_400.0))]
    pub outage_for: Option<f64>,
    /// The random seed for latencies, reply lengths and faults
    #[arg(long, default_value_t = Spec::DEFAULT.seed)]
    pub seed: u64,
}

impl Spec {
    pub const DEFAULT: Spec = Spec {
        rpm: None,
        tpm: None,
        input_tpm: None,
        output_tpm: None,
        concurrency: None,
        charge: Charge::Larger,
        refill: Refill::Continuous,
        burst: 60.0,
        says: HeaderStyle::Headers,
        others: 0.0,
        chars_per_token: 4.0,
        reply_tokens: 60,
        latency: 0.4,
        spread: 0.5,
        first_token: 0.0,
        prompt_cache: PromptCache::Off,
        cache_tokens: None,
        hide_cached_tokens: false,
        slots: None,
        prefill: None,
        slowdown: 0.0,
        ignore_disconnects: false,
        fault_rate: 0.0,
        faults: Vec::new(),
        outage_after: None,
        outage_for: None,
        seed: 1,
    };
}
