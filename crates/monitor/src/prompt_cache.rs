//! What providers' prompt caches did for a call, an agent or a whole gateway.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};
use tidegate_policy::Charge;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PromptCacheUse {
    pub read_tokens: u64,
    /// The share of input tokens that were read from the cache.
    pub hit_rate: f64,
    /// Negative if writes cost more than reads saved. `None` if no model had a known price.
    pub saved_usd: Option<f64>,
}

impl PromptCacheUse {
    pub fn of(charge: &Charge) -> PromptCacheUse {
        let own =
            PromptCacheUse { read_tokens: charge.usage.cache_read, hit_rate: 0.0, saved_usd: charge.cache_saved_usd };
        PromptCacheUse::default().plus(own, charge.usage.input)
    }

    /// `input_tokens` is all the input of both.
    pub(crate) fn plus(self, other: PromptCacheUse, input_tokens: u64) -> PromptCacheUse {
        let read_tokens = self.read_tokens.saturating_add(other.read_tokens);
        let saved_usd = self.saved_usd.into_iter().chain(other.saved_usd).reduce(|a, b| a + b);
        PromptCacheUse { read_tokens, hit_rate: (read_tokens as f64 / input_tokens.max(1) as f64).min(1.0), saved_usd }
    }

    /// Whether a cache was read, or a write was paid for.
    pub fn is_notable(&self) -> bool {
        self.read_tokens > 0 || self.saved_usd.is_some_and(|usd| usd != 0.0)
    }
}

impl Display for PromptCacheUse {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}% of input read from the prompt cache", (self.hit_rate * 100.0).round())?;
        match self.saved_usd {
            Some(usd) if usd < 0.0 => write!(f, ", which cost ${:.4} more than it saved", -usd),
            Some(usd) if usd > 0.0 => write!(f, ", which saved ${usd:.4}"),
            _ => Ok(()),
        }
    }
}
