//! Model prices and cost calculation.

use serde::{Deserialize, Serialize};

use crate::{Tier, Usage};

/// A model's prices in US dollars. Token prices are per million.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Price {
    pub input: f64,
    pub cache_read: f64,
    pub cache_write: f64,
    pub long_cache_write: f64,
    pub output: f64,
    /// Media token prices are `None` where they equal the text price.
    pub audio_input: Option<f64>,
    pub image_input: Option<f64>,
    pub audio_output: Option<f64>,
    pub image_output: Option<f64>,
    pub video_output: Option<f64>,
    pub per_call: f64,
    pub per_search: f64,
    /// The provider bills one search per call, however many the call makes.
    pub searches_count_once: bool,
    pub per_image: f64,
    pub per_second: f64,
    pub per_character: f64,
    pub long_context: Option<LongContext>,
    pub factors: Factors,
}

/// What a whole call costs in another service tier or in a chosen region, as a multiple of the standard price.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct Factors {
    pub batch: f64,
    pub flex: f64,
    pub priority: f64,
    pub ultrafast: f64,
    pub regional: f64,
}

/// Used for factors that the price table omits. They assume the usual surcharges, and no discount except the batch
/// discount, which every vendor gives.
impl Default for Factors {
    fn default() -> Factors {
        Factors { batch: 0.5, flex: 1.0, priority: 2.0, ultrafast: 6.0, regional: 1.0 }
    }
}

/// Above `tokens` of input, the whole call costs more, by these factors.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct LongContext {
    pub tokens: u64,
    pub input: f64,
    pub output: f64,
}

/// The cost of `total` tokens, of which `parts` have prices of their own.
fn cost_of(total: u64, price: f64, parts: &[(u64, Option<f64>)]) -> f64 {
    let mut rest = total;
    let mut cost = 0.0;
    for &(tokens, part_price) in parts {
        cost += rest.min(tokens) as f64 * part_price.unwrap_or(price);
        rest = rest.saturating_sub(tokens);
    }
    cost + rest as f64 * price
}

impl Price {
    /// With every token's price multiplied by `factor`.
    pub fn times(mut self, factor: f64) -> Price {
        let text = [
            &mut self.input,
            &mut self.cache_read,
            &mut self.cache_write,
            &mut self.long_cache_write,
            &mut self.output,
        ];
        let media = [
            &mut self.audio_input,
            &mut self.image_input,
            &mut self.audio_output,
            &mut self.image_output,
            &mut self.video_output,
        ];
        let prices = text.into_iter().chain(media.into_iter().flatten());
        prices.for_each(|price| *price *= factor);
        self
    }

    /// The cost of `usage`, in US dollars.
    pub fn of(&self, usage: &Usage) -> f64 {
        let extras = &usage.extras;
        let long = self.long_context.filter(|long| usage.input > long.tokens && !extras.is_total);
        let (input_factor, output_factor) = long.map_or((1.0, 1.0), |long| (long.input, long.output));
        let input_parts = [
            (usage.cache_read, Some(self.cache_read)),
            (usage.long_cache_write, Some(self.long_cache_write)),
            (usage.cache_write.saturating_sub(usage.long_cache_write), Some(self.cache_write)),
            (extras.audio_input, self.audio_input),
            (extras.image_input, self.image_input),
        ];
        let output_parts = [
            (extras.audio_output, self.audio_output),
            (extras.image_output, self.image_output),
            (extras.video_output, self.video_output),
        ];
        let token_cost = cost_of(usage.input, self.input, &input_parts) * input_factor
            + cost_of(usage.output, self.output, &output_parts) * output_factor;
        let unit_cost = self.per_call
            + extras.images as f64 * self.per_image
            + extras.seconds as f64 * self.per_second
            + extras.characters as f64 * self.per_character;
        let tier_factor = match usage.tier {
            Tier::Batch => self.factors.batch,
            Tier::Flex => self.factors.flex,
            Tier::Standard => 1.0,
            Tier::Priority => self.factors.priority,
            Tier::Ultrafast => self.factors.ultrafast,
        };
        let region_factor = if extras.is_regional { self.factors.regional } else { 1.0 };
        let searches = if self.searches_count_once { extras.searches.min(1) } else { extras.searches };
        (token_cost / 1e6 + unit_cost) * tier_factor * region_factor + searches as f64 * self.per_search
    }

    /// What `usage` would cost with no prompt cache, less what it costs. Premiums for writes can make it negative.
    pub fn cache_saving(&self, usage: &Usage) -> f64 {
        self.of(&Usage { cache_read: 0, cache_write: 0, long_cache_write: 0, ..*usage }) - self.of(usage)
    }

    pub fn is_free(&self) -> bool {
        let units = [self.per_call, self.per_image, self.per_second, self.per_character];
        [self.input, self.output].into_iter().chain(units).all(|price| price == 0.0)
    }

    /// The most expensive way that the provider could bill a call of this size.
    pub fn worst_case(&self, usage: Usage, cacheable: bool) -> Usage {
        let cache_write = if cacheable && self.long_cache_write > self.input { usage.input } else { 0 };
        let tier = if usage.tier == Tier::Flex { Tier::Standard } else { usage.tier };
        let mut worst_case = Usage { cache_read: 0, cache_write, long_cache_write: cache_write, tier, ..usage };
        // In the worst case, all output is of the most expensive media type.
        let outputs = [
            (self.audio_output, &mut worst_case.extras.audio_output),
            (self.image_output, &mut worst_case.extras.image_output),
            (self.video_output, &mut worst_case.extras.video_output),
        ];
        let priced = outputs.into_iter().filter_map(|(price, tokens)| Some((price?, tokens)));
        if let Some((_, tokens)) = priced.filter(|(price, _)| *price > self.output).max_by(|a, b| a.0.total_cmp(&b.0)) {
            *tokens = usage.output;
        }
        worst_case
    }
}

/// An amount of spending in both budget units: tokens and US dollars.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amount {
    pub tokens: f64,
    pub usd: f64,
}

impl Amount {
    pub fn of(usage: &Usage, price: &Price) -> Amount {
        Amount { tokens: usage.input as f64 + usage.output as f64, usd: price.of(usage) }
    }

    /// Combines two amounts unit by unit.
    pub fn with(self, other: Amount, combine: impl Fn(f64, f64) -> f64) -> Amount {
        Amount { tokens: combine(self.tokens, other.tokens), usd: combine(self.usd, other.usd) }
    }

    pub fn plus(self, other: Amount) -> Amount {
        self.with(other, |a, b| a + b)
    }

    /// Subtracts, saturating at zero.
    pub fn minus(self, other: Amount) -> Amount {
        self.with(other, |a, b| (a - b).max(0.0))
    }

    pub fn times(self, factor: f64) -> Amount {
        Amount { tokens: self.tokens * factor, usd: self.usd * factor }
    }

    pub fn exceeds(self, limit: Amount) -> bool {
        // Allow for floating-point error.
        self.tokens > limit.tokens + 1e-6 || self.usd > limit.usd + 1e-12
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_tokens_and_long_contexts_have_their_own_prices() {
        let long_context = Some(LongContext { tokens: 1_000_000, input: 2.0, output: 1.5 });
        let price =
            Price { input: 4.0, cache_read: 0.5, cache_write: 5.0, output: 20.0, long_context, ..Price::default() };
        let usage =
            Usage { input: 1_000_000, cache_read: 500_000, cache_write: 250_000, output: 100_000, ..Usage::default() };
        assert_eq!(price.of(&usage), 1.0 + 0.25 + 1.25 + 2.0);
        assert_eq!(price.of(&Usage { input: 1_250_000, ..usage }), 2.0 * 3.5 + 1.5 * 2.0);
    }
}
