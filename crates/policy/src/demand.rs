//! What a call asks for, and what it turned out to use.

use serde::{Deserialize, Serialize};

/// Tokens of output that a call with no cap is taken to allow.
const UNCAPPED_OUTPUT: f64 = 32_768.0;

/// Estimated input tokens by kind of content. Tokenizers differ by kind, so each is corrected on its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InputMix {
    pub words: f64,
    /// Digits and punctuation: what makes code and data dense.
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    pub input: InputMix,
    /// Characters of text, which some providers meter by instead of tokens.
    pub characters: f64,
    /// The most output that the call allows, over all its choices. Zero for embeddings.
    pub output_cap: Option<f64>,
    /// How many answers it asks for beyond the first.
    pub more_choices: f64,
    /// The call marks a prefix for the provider's prompt cache.
    pub cacheable: bool,
    /// The call refers to input that the provider holds or will fetch.
    pub hidden_input: bool,
    pub offers_tools: bool,
    pub streamed: bool,
    pub tier: Tier,
    /// A hash of the person that it names to the provider, or zero.
    #[serde(default)]
    pub user: u64,
}

impl Demand {
    /// About the most that a provider would set aside for it.
    pub(crate) fn most_tokens(&self) -> f64 {
        self.input.total() + self.output_cap.unwrap_or(UNCAPPED_OUTPUT)
    }

    /// `usage`, cut down to what this call can have used. One wild figure must not empty a limit for hours.
    pub(crate) fn plausible(&self, usage: &Usage) -> Usage {
        // Hosted tools and media add input that the body does not show.
        let is_open_ended = self.hidden_input || self.offers_tools || self.input.media > 0.0;
        let most_input = 8.0 * self.input.total() + if is_open_ended { 1_000_000.0 } else { 20_000.0 };
        // Some providers leave reasoning out of the cap.
        let most_output = self.output_cap.unwrap_or(0.0) + 4.0 * UNCAPPED_OUTPUT;
        let [input, cache_read] = [usage.input, usage.cache_read].map(|tokens| tokens.min(most_input as u64));
        Usage { input, cache_read, output: usage.output.min(most_output as u64), ..*usage }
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
    /// No limit counts these, so other replicas are not told of them.
    #[serde(skip)]
    pub extras: Extras,
}

/// What bears on a call's price besides its totals of tokens.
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
    /// It ran in one region, at the caller's wish.
    pub is_regional: bool,
    /// It adds up many calls, so its input is no sign of a long context.
    pub is_total: bool,
}

impl Usage {
    /// The sum of the tokens of both.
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

/// A call's usage as far as it can be foreseen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Estimate {
    pub likely: Usage,
    pub most_input: u64,
    /// The longest of the recent answers, once there has been one.
    pub peak_output: Option<u64>,
}

/// A call's size in every term that a provider might meter it by: predicted at first, exact once usage is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Size {
    /// One, unless the call was never sent.
    pub requests: f64,
    pub input: f64,
    pub uncached: f64,
    /// Input at four characters a token.
    pub by_characters: f64,
    pub output: f64,
    /// The output cap, or `output` if the call has none.
    pub cap: f64,
}

impl Size {
    pub fn new(demand: &Demand, input: f64, uncached: f64, output: f64) -> Size {
        let by_characters = demand.characters / 4.0 + demand.input.framing + demand.input.media;
        Size { requests: 1.0, input, uncached, by_characters, output, cap: demand.output_cap.unwrap_or(output) }
    }

    pub fn used(demand: &Demand, usage: &Usage) -> Size {
        Size::new(demand, usage.input as f64, usage.input.saturating_sub(usage.cache_read) as f64, usage.output as f64)
    }
}
