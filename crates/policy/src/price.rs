//! What tokens cost.

use serde::{Deserialize, Serialize};

use crate::{Tier, Usage};

/// US dollars for a million tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Price {
    pub input: f64,
    pub cache_read: f64,
    pub cache_write: f64,
    pub output: f64,
    pub long_context: Option<LongContext>,
    pub tiers: TierFactors,
}

/// What a whole call costs in another service tier, as a multiple of the standard price.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TierFactors {
    pub flex: f64,
    pub priority: f64,
}

impl TierFactors {
    /// For a model that is not listed: no discount is assumed, and the usual surcharge is.
    pub const UNKNOWN: TierFactors = TierFactors { flex: 1.0, priority: 2.0 };
}

/// Above `tokens` of input, the whole call costs more, by these factors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LongContext {
    pub tokens: u64,
    pub input: f64,
    pub output: f64,
}

impl Price {
    pub fn of(&self, usage: &Usage) -> f64 {
        let long = self.long_context.filter(|long| usage.input > long.tokens);
        let (input_factor, output_factor) = long.map_or((1.0, 1.0), |long| (long.input, long.output));
        let fresh = usage.input.saturating_sub(usage.cache_read).saturating_sub(usage.cache_write);
        let input = fresh as f64 * self.input
            + usage.cache_read as f64 * self.cache_read
            + usage.cache_write as f64 * self.cache_write
            + usage.hour_cache_write as f64 * self.hour_surcharge();
        let tier_factor = match usage.tier {
            Tier::Flex => self.tiers.flex,
            Tier::Standard => 1.0,
            Tier::Priority => self.tiers.priority,
        };
        (input * input_factor + usage.output as f64 * self.output * output_factor) * tier_factor / 1e6
    }

    /// Where writing to the cache costs extra, keeping it for an hour costs twice the input price.
    fn hour_surcharge(&self) -> f64 {
        if self.cache_write > self.input { (2.0 * self.input - self.cache_write).max(0.0) } else { 0.0 }
    }

    /// The dearest way that the provider could bill a call of this size.
    pub fn dearest(&self, usage: Usage, cacheable: bool) -> Usage {
        let written = if cacheable && self.cache_write > self.input { usage.input } else { 0 };
        let tier = usage.tier.max(Tier::Standard);
        Usage { cache_read: 0, cache_write: written, hour_cache_write: written, tier, ..usage }
    }
}

/// Spending, in both units that a budget can be in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amount {
    pub tokens: f64,
    pub usd: f64,
}

impl Amount {
    pub fn of(usage: &Usage, price: Option<&Price>) -> Amount {
        Amount { tokens: usage.input as f64 + usage.output as f64, usd: price.map_or(0.0, |price| price.of(usage)) }
    }

    pub(crate) fn with(self, other: Amount, combine: impl Fn(f64, f64) -> f64) -> Amount {
        Amount { tokens: combine(self.tokens, other.tokens), usd: combine(self.usd, other.usd) }
    }

    pub fn plus(self, other: Amount) -> Amount {
        self.with(other, |a, b| a + b)
    }

    /// Never below zero.
    pub fn minus(self, other: Amount) -> Amount {
        self.with(other, |a, b| (a - b).max(0.0))
    }

    pub fn times(self, factor: f64) -> Amount {
        Amount { tokens: self.tokens * factor, usd: self.usd * factor }
    }

    pub fn exceeds(self, limit: Amount) -> bool {
        // Sums of fractions leave dust.
        self.tokens > limit.tokens + 1e-6 || self.usd > limit.usd + 1e-12
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_tokens_and_long_contexts_have_their_own_prices() {
        let long_context = Some(LongContext { tokens: 1_000_000, input: 2.0, output: 1.5 });
        let price = Price {
            input: 4.0,
            cache_read: 0.5,
            cache_write: 5.0,
            output: 20.0,
            long_context,
            tiers: TierFactors::UNKNOWN,
        };
        let usage =
            Usage { input: 1_000_000, cache_read: 500_000, cache_write: 250_000, output: 100_000, ..Usage::default() };
        assert_eq!(price.of(&usage), 1.0 + 0.25 + 1.25 + 2.0);
        assert_eq!(price.of(&Usage { input: 1_250_000, ..usage }), 2.0 * 3.5 + 1.5 * 2.0);
    }
}
