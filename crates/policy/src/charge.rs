//! What a call is charged, and what is assumed while its usage is not known.

use crate::{Amount, Demand, Estimate, Usage};

/// A call with no output cap holds at least this part of its model's largest output.
const MIN_HELD_SHARE: u64 = 32;
/// A call that was cut is charged its whole output cap, if that is no larger.
const SMALL_CAP: f64 = 4096.0;
/// How fast a model is taken to write, or to think, while nothing of it can be seen.
const TOKENS_A_SECOND: f64 = 200.0;

/// What a provider says that it has done for a request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageReport {
    /// What the model's own limits count.
    pub usage: Usage,
    /// If there are any, these are billed in its place, each at the price of the model that it names.
    pub passes: Vec<(Option<String>, Usage)>,
    /// The provider's own figure, in US dollars.
    pub stated_usd: Option<f64>,
    /// The model that the reply names.
    pub model: Option<String>,
    /// A part of it was not reported, and is estimated.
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
    /// The provider has not said what was used.
    pub lacks_usage: bool,
    /// The model has no known price, and a cautious one stands in.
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
            lacks_usage: self.lacks_usage || other.lacks_usage,
            lacks_price: self.lacks_price || other.lacks_price,
        }
    }

    pub fn add_to(self, total: &mut Option<Charge>) {
        *total = Some(total.map_or(self, |total| total.plus(self)));
    }

    /// The part of a running total that comes after `charged`.
    pub fn beyond(self, charged: Amount) -> Charge {
        let (all, new) = (self.amount(), self.amount().minus(charged));
        let part = |tokens: u64| (tokens as f64 * new.tokens / all.tokens.max(1.0)).round() as u64;
        let Usage { input, cache_read, output, .. } = self.usage;
        let usage =
            Usage { input: part(input), cache_read: part(cache_read), output: part(output), ..Usage::default() };
        Charge { usage, usd: new.usd, ..self }
    }
}

/// The output that a call with no cap holds, given the longest of its model's recent answers.
pub fn usual_output_hold(max_output: u64, peak_output: Option<u64>) -> u64 {
    peak_output.unwrap_or(0).saturating_mul(2).clamp(max_output / MIN_HELD_SHARE, max_output)
}

/// The output that a call is charged for if it was cut after `seconds`, having shown `shown` tokens.
pub fn output_of_cut_call(cap: f64, shown: u64, seconds: f64) -> u64 {
    (if cap <= SMALL_CAP { cap } else { cap.min(shown as f64 + TOKENS_A_SECOND * seconds) }) as u64
}

/// What has been seen of a call whose usage never came.
#[derive(Clone, Copy, Debug)]
pub struct Unreported {
    /// What the provider had counted before its end.
    pub so_far: Option<Usage>,
    pub output_shown: u64,
    /// How long it ran, unless its answer is whole.
    pub cut_after: Option<f64>,
}

impl Unreported {
    pub fn usage(&self, demand: &Demand, estimate: &Estimate, max_output: u64) -> Usage {
        let cap = demand.output_cap.unwrap_or(max_output as f64);
        let shown = self.output_shown.max(self.so_far.map_or(0, |usage| usage.output));
        let (input, output) = match self.cut_after {
            None => (estimate.likely.input, shown.min(cap as u64)),
            Some(seconds) => (estimate.most_input, output_of_cut_call(cap, shown, seconds)),
        };
        let usage = self.so_far.filter(|usage| usage.input > 0).unwrap_or(Usage { input, ..estimate.likely });
        // Even a whole answer does not show its reasoning.
        Usage { output: output.max(estimate.likely.output), ..usage }
    }
}
