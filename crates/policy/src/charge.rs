//! What a call is charged, and what is assumed while its usage is not known.

use crate::{Amount, Demand, Estimate, Usage};

/// A call with no output cap holds budget for at least its model's maximum output divided by this.
const MIN_HOLD_DIVISOR: u64 = 32;
/// A provider finishes an interrupted call that is not streamed. It is charged its whole output cap, up to this size.
const SMALL_CAP_TOKENS: f64 = 4096.0;
/// The assumed generation speed while output or reasoning is not visible.
const TOKENS_PER_SEC: f64 = 200.0;

/// The usage that a provider reported for a request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageReport {
    /// The usage that counts against the model's rate limits.
    pub usage: Usage,
    /// The name and usage of each model that worked on the request. If not empty, this is billed instead of `usage`.
    pub usage_by_model: Vec<(Option<String>, Usage)>,
    /// The cost in US dollars, if the provider stated it.
    pub stated_usd: Option<f64>,
    /// The model that the reply names.
    pub model: Option<String>,
    /// Part of the usage was not reported and is estimated.
    pub is_estimate: bool,
}

impl From<Usage> for UsageReport {
    fn from(usage: Usage) -> UsageReport {
        UsageReport { usage, ..UsageReport::default() }
    }
}

/// What one attempt, or several together, cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Charge {
    pub usage: Usage,
    pub usd: f64,
    /// What the provider's prompt cache saved, net of premiums for writes. `None` if no model had a known price.
    pub cache_saved_usd: Option<f64>,
    /// The provider did not report usage.
    pub lacks_usage: bool,
    /// The model has no known price, so a conservative default is used.
    pub lacks_price: bool,
}

impl Charge {
    pub fn is_estimated(&self) -> bool {
        self.lacks_usage || self.lacks_price
    }

    pub fn amount(&self) -> Amount {
        Amount { tokens: self.usage.input as f64 + self.usage.output as f64, usd: self.usd }
    }

    pub fn plus(self, other: Charge) -> Charge {
        Charge {
            usage: self.usage.plus(other.usage),
            usd: self.usd + other.usd,
            cache_saved_usd: self.cache_saved_usd.into_iter().chain(other.cache_saved_usd).reduce(|a, b| a + b),
            lacks_usage: self.lacks_usage || other.lacks_usage,
            lacks_price: self.lacks_price || other.lacks_price,
        }
    }

    pub fn add_to(self, total: &mut Option<Charge>) {
        *total = Some(total.map_or(self, |total| total.plus(self)));
    }

    /// The part of this running total that exceeds what is already `charged`.
    pub fn beyond(self, charged: Amount) -> Charge {
        let total = self.amount();
        let new = total.minus(charged);
        let share = new.tokens / total.tokens.max(1.0);
        let part = |tokens: u64| (tokens as f64 * share).round() as u64;
        let Usage { input, cache_read, output, .. } = self.usage;
        let usage =
            Usage { input: part(input), cache_read: part(cache_read), output: part(output), ..Usage::default() };
        Charge { usage, usd: new.usd, cache_saved_usd: self.cache_saved_usd.map(|usd| usd * share), ..self }
    }
}

/// The output tokens to hold budget for when a call has no cap, given the model's longest recent output.
pub fn usual_output_hold(max_output: u64, peak_output: Option<u64>) -> u64 {
    peak_output.unwrap_or(0).saturating_mul(2).clamp(max_output / MIN_HOLD_DIVISOR, max_output)
}

/// The output tokens to charge for a stream interrupted after `seconds`, with `received` tokens received.
fn output_of_cut_stream(cap: f64, received: u64, seconds: f64) -> u64 {
    cap.min(received as f64 + TOKENS_PER_SEC * seconds) as u64
}

/// The same for a call that is not streamed.
pub fn output_of_cut_call(cap: f64, received: u64, seconds: f64) -> u64 {
    if cap <= SMALL_CAP_TOKENS { cap as u64 } else { output_of_cut_stream(cap, received, seconds) }
}

/// What was observed of a call whose final usage never arrived.
#[derive(Clone, Copy, Debug)]
pub struct Unreported {
    /// Partial usage that the provider reported before the call ended.
    pub so_far: Option<Usage>,
    pub streamed_output_tokens: u64,
    /// Seconds until the call was interrupted, or `None` if the reply is complete.
    pub cut_after: Option<f64>,
}

impl Unreported {
    pub fn usage(&self, demand: &Demand, estimate: &Estimate, max_output: u64) -> Usage {
        let cap = demand.output_cap.unwrap_or(max_output as f64);
        let received = self.streamed_output_tokens.max(self.so_far.map_or(0, |usage| usage.output));
        let (input, output) = match self.cut_after {
            None => (estimate.likely.input, received.min(cap as u64)),
            Some(seconds) if demand.streamed => (estimate.max_input, output_of_cut_stream(cap, received, seconds)),
            Some(seconds) => (estimate.max_input, output_of_cut_call(cap, received, seconds)),
        };
        let usage = self.so_far.filter(|usage| usage.input > 0).unwrap_or(Usage { input, ..estimate.likely });
        // Reasoning tokens do not show even in a complete reply, so charge at least the estimate.
        Usage { output: output.max(estimate.likely.output), ..usage }
    }
}
