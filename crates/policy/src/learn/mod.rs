//! Learning a provider's limits from what it says.
//!
//! Headers feed a [`QuotaEstimator`] of each counter. A refusal that no header explains feeds a [`StatedLimit`] limit if it
//! names one, and a [`InferredRate`] or a number of [`ConcurrencyLimit`] if it does not. [`RefusalStats`] keeps stray ones from teaching
//! anything, and [`Confidence`] has every lesson tested.

mod concurrency;
mod confidence;
mod estimator;
mod inferred_rate;
mod refill;
mod refusals;
mod stated;
mod unconfirmed;

use serde::{Deserialize, Serialize};

pub(crate) use concurrency::{ConcurrencyDetector, ConcurrencyLimit};
pub(crate) use confidence::{Confidence, MAX_UNTESTED};
pub(crate) use estimator::QuotaEstimator;
pub(crate) use inferred_rate::InferredRate;
pub(crate) use refusals::RefusalStats;
pub(crate) use stated::StatedLimit;
pub(crate) use unconfirmed::{UnconfirmedCall, UnconfirmedCalls};

use crate::{Period, Resource};

/// A figure that a provider has rounded.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    pub low: f64,
    pub high: f64,
}

/// One counter as a reply's headers show it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CounterReading {
    pub resource: Resource,
    /// The period, if the header's name gives it.
    pub period: Option<Period>,
    /// A project's own limit, beside its organisation's.
    pub project: bool,
    pub limit: Option<f64>,
    pub remaining: Range,
    /// Seconds until the allowance is full again.
    pub reset: Option<Range>,
}
