//! The figures that the ledger sums.

use serde::{Deserialize, Serialize};
use tidegate_policy::Charge;

pub(crate) const NANOS_PER_USD: f64 = 1e9;

/// Money is in billionths of a US dollar, so that sums are exact. The order of the fields is part of the stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// Requests that were charged for. An attempt that the provider rejected is not one.
    pub calls: u64,
    pub input_tokens: u64,
    /// The part of the input that was read from the provider's prompt cache.
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub nano_usd: u64,
    /// The part of the cost for which the usage or the price was not known.
    pub estimated_nano_usd: u64,
    /// What the prompt cache saved. Negative if writes cost more than reads saved.
    pub saved_nano_usd: i64,
}

impl Totals {
    pub fn of_call(charge: &Charge) -> Totals {
        let nano_usd = (charge.usd * NANOS_PER_USD).round() as u64;
        Totals {
            calls: 1,
            input_tokens: charge.usage.input,
            cached_tokens: charge.usage.cache_read,
            output_tokens: charge.usage.output,
            nano_usd,
            estimated_nano_usd: if charge.is_estimated() { nano_usd } else { 0 },
            saved_nano_usd: (charge.cache_saved_usd.unwrap_or(0.0) * NANOS_PER_USD).round() as i64,
        }
    }

    #[inline]
    pub fn add(&mut self, other: &Totals) {
        self.calls = self.calls.saturating_add(other.calls);
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(other.cached_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.nano_usd = self.nano_usd.saturating_add(other.nano_usd);
        self.estimated_nano_usd = self.estimated_nano_usd.saturating_add(other.estimated_nano_usd);
        self.saved_nano_usd = self.saved_nano_usd.saturating_add(other.saved_nano_usd);
    }
}
