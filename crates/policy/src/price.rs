//! What tokens cost.

use serde::{Deserialize, Serialize};

use crate::Usage;

/// US dollars for a million tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Price {
    pub input: f64,
    pub cache_read: f64,
    pub cache_write: f64,
    pub output: f64,
    pub long_context: Option<LongContext>,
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
            + usage.cache_write as f64 * self.cache_write;
        (input * input_factor + usage.output as f64 * self.output * output_factor) / 1e6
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
        let price = Price { input: 4.0, cache_read: 0.5, cache_write: 5.0, output: 20.0, long_context };
        let usage = Usage { input: 1_000_000, cache_read: 500_000, cache_write: 250_000, output: 100_000 };
        assert_eq!(price.of(&usage), 1.0 + 0.25 + 1.25 + 2.0);
        assert_eq!(price.of(&Usage { input: 1_250_000, ..usage }), 2.0 * 3.5 + 1.5 * 2.0);
    }
}
