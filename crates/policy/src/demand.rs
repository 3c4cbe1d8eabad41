//! The estimated size of a request, and its actual token usage.

use serde::{Deserialize, Serialize};

/// The output cap assumed for a call that sets none, in tokens.
const UNCAPPED_OUTPUT: f64 = 32_768.0;

/// Estimated input tokens by kind of content. Tokenizers differ by kind, so each is corrected on its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InputMix {
    pub words: f64,
    /// Digits and punctuation, which make code and data token-dense.
    pub symbols: f64,
    pub non_ascii: f64,
    /// Tokens that the provider adds around each message.
    pub framing: f64,
    pub media: f64,
}

impl InputMix {
    pub(crate) const KINDS: usize = 5;

    pub(crate) fn parts(&self) -> [f64; Self::KINDS] {
        [self.words, self.symbols, self.non_ascii, self.framing, self.media]
    }

    pub fn total(&self) -> f64 {
        self.parts().iter().sum()
    }
}

/// What a request's body shows about its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    pub input: InputMix,
    /// Characters of text, which some providers meter by instead of tokens.
    pub characters: f64,
    /// The most output tokens that the call allows, over all its choices. Zero for embeddings.
    pub output_cap: Option<f64>,
    /// The number of choices requested beyond the first.
    pub more_choices: f64,
    /// The call marks a prefix for the provider's prompt cache.
    pub cacheable: bool,
    /// The call refers to input that is not in its body: the provider has stored it, or will fetch it.
    pub hidden_input: bool,
    pub offers_tools: bool,
    pub streamed: bool,
    pub tier: Tier,
    /// A hash of the end-user ID sent to the provider, or zero.
    #[serde(default)]
    pub user: u64,
    /// The share of the input that is believed to be in the provider's prompt cache.
    #[serde(default)]
    pub cached_share: f64,
    /// Under [`TokenRule::Reserved`](crate::TokenRule::Reserved), the weight of one output token. Otherwise zero.
    #[serde(default)]
    pub settled_output_weight: u8,
}

impl Demand {
    pub(crate) fn is_warm(&self) -> bool {
        self.cached_share >= 0.5
    }

    /// Roughly the most tokens that a provider would reserve for the call.
    pub(crate) fn max_tokens(&self) -> f64 {
        self.input.total() + self.output_cap.unwrap_or(UNCAPPED_OUTPUT)
    }

    /// Clamps `usage` to what this call could have used, so that one bogus figure cannot exhaust a limit for hours.
    pub(crate) fn clamp_to_plausible(&self, usage: &Usage) -> Usage {
        // Hosted tools and media add input that the body does not show.
        let is_open_ended = self.hidden_input || self.offers_tools || self.input.media > 0.0;
        let max_input = 8.0 * self.input.total() + if is_open_ended { 1_000_000.0 } else { 20_000.0 };
        // Some providers leave reasoning out of the cap.
        let max_output = self.output_cap.unwrap_or(0.0) + 4.0 * UNCAPPED_OUTPUT;
        let [input, cache_read] = [usage.input, usage.cache_read].map(|tokens| tokens.min(max_input as u64));
        Usage { input, cache_read, output: usage.output.min(max_output as u64), ..*usage }
    }
}

/// A provider's service tier, cheapest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tier {
    Batch,
    Flex,
    #[default]
    Standard,
    Priority,
    Ultrafast,
}

impl Tier {
    pub fn name(self) -> &'static str {
        match self {
            Tier::Batch => "batch",
            Tier::Flex => "flex",
            Tier::Standard => "standard",
            Tier::Priority => "priority",
            Tier::Ultrafast => "ultrafast",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// All input, cached or not.
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    /// The part of `cache_write` that is kept for the provider's longer lifetime, such as an hour.
    pub long_cache_write: u64,
    /// All output, hidden reasoning included.
    pub output: u64,
    pub tier: Tier,
    /// Not sent to other replicas, since no rate limit counts these.
    #[serde(skip)]
    pub extras: Extras,
}

/// What affects a call's price, besides its token totals and tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    /// Parts of the input that were not read from the cache.
    pub audio_input: u64,
    pub image_input: u64,
    /// Parts of the output.
    pub audio_output: u64,
    pub image_output: u64,
    pub video_output: u64,
    pub searches: u64,
    /// For models that are priced by the image, the second or the character.
    pub images: u64,
    pub seconds: u64,
    pub characters: u64,
    /// The caller pinned the call to one region.
    pub is_regional: bool,
    /// This is the sum of many calls, so long-context pricing does not apply.
    pub is_total: bool,
}

impl Usage {
    /// Adds the token counts. The tier and extras come from `self`.
    pub fn plus(self, other: Usage) -> Usage {
        Usage {
            input: self.input.saturating_add(other.input),
            cache_read: self.cache_read.saturating_add(other.cache_read),
            cache_write: self.cache_write.saturating_add(other.cache_write),
            long_cache_write: self.long_cache_write.saturating_add(other.long_cache_write),
            output: self.output.saturating_add(other.output),
            ..self
        }
    }
}

/// A call's predicted usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Estimate {
    pub likely: Usage,
    /// An upper estimate of the input tokens.
    pub max_input: u64,
    /// The longest recent output in tokens, or `None` before the first reply.
    pub peak_output: Option<u64>,
}

/// A call's size in every unit that a provider might meter: predicted at first, exact once usage is known.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    /// One, unless the call was never sent.
    pub requests: f64,
    pub input: f64,
    /// The input that is not read from the prompt cache.
    pub uncached: f64,
    /// The input, counted as one token for every four characters.
    pub by_characters: f64,
    pub output: f64,
    /// The output cap, or `output` if the call has none. Under `TokenRule::Reserved` it is all that is charged besides
    /// the uncached input.
    pub cap: f64,
}

impl Size {
    pub fn new(demand: &Demand, input: f64, uncached: f64, output: f64) -> Size {
        let by_characters = demand.characters / 4.0 + demand.input.framing + demand.input.media;
        let cap = demand.output_cap.unwrap_or(output);
        let cap = match demand.settled_output_weight {
            0 => cap,
            // Cached input is reserved too, and the settlement can exceed the reservation.
            weight => (input - uncached + cap).max(output * f64::from(weight)),
        };
        Size { requests: 1.0, input, uncached, by_characters, output, cap }
    }

    pub fn combine(&self, other: &Size, combine: impl Fn(f64, f64) -> f64) -> Size {
        Size {
            requests: combine(self.requests, other.requests),
            input: combine(self.input, other.input),
            uncached: combine(self.uncached, other.uncached),
            by_characters: combine(self.by_characters, other.by_characters),
            output: combine(self.output, other.output),
            cap: combine(self.cap, other.cap),
        }
    }

    pub fn used(demand: &Demand, usage: &Usage) -> Size {
        let uncached = usage.input.saturating_sub(usage.cache_read);
        let size = Size::new(demand, usage.input as f64, uncached as f64, usage.output as f64);
        match demand.settled_output_weight {
            0 => size,
            weight => Size { cap: size.output * f64::from(weight), ..size },
        }
    }
}
