//! Rate limit types: the resource counted, the period, and how the limit refills.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ResetTimeZone;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    Requests,
    Tokens,
    InputTokens,
    OutputTokens,
}

impl Resource {
    pub const ALL: [Resource; 4] =
        [Resource::Requests, Resource::Tokens, Resource::InputTokens, Resource::OutputTokens];

    pub fn name(self) -> &'static str {
        match self {
            Resource::Requests => "requests",
            Resource::Tokens => "tokens",
            Resource::InputTokens => "input tokens",
            Resource::OutputTokens => "output tokens",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Period {
    #[default]
    Minute,
    Hour,
    Day,
}

impl Period {
    pub fn seconds(self) -> f64 {
        match self {
            Period::Minute => 60.0,
            Period::Hour => 3600.0,
            Period::Day => 86_400.0,
        }
    }
}

/// How a configured limit refills.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Refill {
    /// Continuously, as a token bucket that holds at most `burst` seconds of refill.
    Continuous { burst: f64 },
    /// As a sliding window, which is safe wherever the provider's own window starts.
    Window,
    /// All at once, each day.
    AtMidnight(ResetTimeZone),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Configuration,
    Headers,
    Refusals,
    /// The slots of a server that queues.
    Latency,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub resource: Resource,
    pub period: Period,
    pub amount: f64,
    pub source: Source,
}

impl Limit {
    pub fn is_configured(&self) -> bool {
        self.source == Source::Configuration
    }

    /// Whether both limits count the same resource over the same period.
    pub(crate) fn is_same_kind(&self, other: &Limit) -> bool {
        (self.resource, self.period) == (other.resource, other.period)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let period = match self.period {
            Period::Minute => "a minute",
            Period::Hour => "an hour",
            Period::Day => "a day",
        };
        let source = match self.source {
            Source::Configuration => "configured",
            Source::Headers => "from the provider's headers",
            Source::Refusals => "from the provider's refusals",
            Source::Latency => "from the provider's latency",
        };
        write!(f, "{:.0} {} {period} ({source})", self.amount, self.resource.name())
    }
}
