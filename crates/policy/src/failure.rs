//! Failure classes, which determine how a failed call is handled.

use serde::de::value::{self, StrDeserializer};
use serde::{Deserialize, Serialize};

use crate::{Period, Resource};

/// If a provider asks for a longer wait than this, the failure counts as an exhausted quota, not a rate limit.
pub const MAX_THROTTLE_SECS: f64 = 300.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Throttled,
    Overloaded,
    ServerError,
    QuotaExhausted,
    TooLarge,
    ContextLength,
    Auth,
    NotFound,
    InvalidRequest,
    ContentFilter,
    /// The call would have exceeded its maximum wait.
    Deadline,
    Budget,
    CircuitOpen,
    Guard,
}

impl Class {
    /// Whether the same request is worth sending to the same target soon.
    pub fn is_retryable(self) -> bool {
        matches!(self, Class::Throttled | Class::Overloaded | Class::ServerError)
    }

    /// Whether the failure points to a provider outage.
    pub fn is_outage(self) -> bool {
        matches!(self, Class::Overloaded | Class::ServerError)
    }

    pub fn named(name: &str) -> Option<Class> {
        Class::deserialize(StrDeserializer::<value::Error>::new(name)).ok()
    }

    pub fn name(self) -> &'static str {
        match self {
            Class::Throttled => "throttled",
            Class::Overloaded => "overloaded",
            Class::ServerError => "server_error",
            Class::QuotaExhausted => "quota_exhausted",
            Class::TooLarge => "too_large",
            Class::ContextLength => "context_length",
            Class::Auth => "auth",
            Class::NotFound => "not_found",
            Class::InvalidRequest => "invalid_request",
            Class::ContentFilter => "content_filter",
            Class::Deadline => "deadline",
            Class::Budget => "budget",
            Class::CircuitOpen => "circuit_open",
            Class::Guard => "guard",
        }
    }
}

/// The limit that a refusal says was hit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NamedLimit {
    /// At most `limit` of `resource` in each `period`.
    Rate { resource: Resource, period: Period, limit: f64 },
    /// A limit on the calls in flight.
    Concurrency,
    /// A daily quota that resets at midnight Pacific time.
    PacificDay,
    /// A token quota of unstated size, of which running calls hold a part until they end.
    ReservedTokens,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub class: Class,
    /// The wait that the provider stated, in seconds.
    pub wait: Option<f64>,
    pub named: Option<NamedLimit>,
}

impl From<Class> for Failure {
    fn from(class: Class) -> Failure {
        Failure { class, wait: None, named: None }
    }
}
