//! Learns a provider's rate and concurrency limits from its responses.
//!
//! Rate limit headers feed one [`QuotaEstimator`] per counter. A refusal (a throttling error) that no header explains
//! feeds a [`HeaderlessLimit`] if it names a limit, and otherwise an [`InferredRate`] or a [`ConcurrencyLimit`].
//! [`RefusalStats`] filters out stray refusals that no limit caused, and [`Confidence`] schedules probes of learned
//! limits.

mod concurrency;
mod confidence;
mod estimator;
mod headerless;
mod inferred_rate;
mod refill;
mod refusals;
mod unconfirmed;

use serde::{Deserialize, Serialize};

pub(crate) use concurrency::{ConcurrencyDetector, ConcurrencyLimit};
pub(crate) use confidence::{Confidence, MAX_UNTESTED_SECS};
pub(crate) use estimator::QuotaEstimator;
pub(crate) use headerless::HeaderlessLimit;
pub(crate) use inferred_rate::InferredRate;
pub(crate) use refusals::RefusalStats;
pub(crate) use unconfirmed::{UnconfirmedCall, UnconfirmedCalls};

use crate::{Period, Resource};

/// The bounds of a value that the provider has rounded.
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
    /// The limit is the project's, as opposed to the organisation's.
    pub project: bool,
    pub limit: Option<f64>,
    pub remaining: Range,
    /// Seconds until the counter is full again.
    pub reset: Option<Range>,
}
