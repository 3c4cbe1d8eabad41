//! Classifies errors for retrying.

use std::fmt;

use http::{HeaderMap, StatusCode};
use tidegate_engine::{Receipt, wall_time};
use tidegate_policy::{Class, Failure, MAX_THROTTLE_SECS};
use tidegate_wire::{classify, wait_in};

/// Whether and when a failure can be retried.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RetryClass {
    /// A retry cannot succeed, or a lower layer has already used up its retries.
    Final,
    /// Not retried by `with_retry` or a tool, but the rate limit or outage should end in about this many seconds.
    Later(f64),
    /// The work was cancelled by a timeout.
    TimedOut,
    /// Any other failure. Its `class` decides whether it is retried.
    Failed(Failure),
}

/// An error that must not be retried returns this as its `source`, so that the fact survives any wrapping.
#[derive(Debug)]
pub(crate) struct FinalMarker;

impl fmt::Display for FinalMarker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("it is final, and is not retried")
    }
}

impl std::error::Error for FinalMarker {}

impl RetryClass {
    /// An unrecognized error, which is retried like a server error.
    pub const UNKNOWN: RetryClass = RetryClass::Failed(Failure { class: Class::ServerError, wait: None, named: None });

    /// Classifies a rate-limit error that asked for a wait of `wait` seconds.
    pub fn throttled(wait: Option<f64>) -> RetryClass {
        let class = if wait > Some(MAX_THROTTLE_SECS) { Class::QuotaExhausted } else { Class::Throttled };
        RetryClass::Failed(Failure { class, wait, named: None })
    }

    /// Classifies a failure that the engine has given up on.
    pub fn from_exhausted(class: Class, wait: Option<f64>) -> RetryClass {
        match (class, wait) {
            (Class::Throttled | Class::Deadline | Class::CircuitOpen, wait) => {
                RetryClass::Later(wait.unwrap_or_default())
            }
            (Class::QuotaExhausted | Class::Budget, Some(wait)) => RetryClass::Later(wait),
            _ => RetryClass::Final,
        }
    }

    /// Classifies an HTTP error response from any API.
    pub fn from_reply(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> RetryClass {
        let has_header = |name: &str, value: &str| headers.get(name).is_some_and(|actual| actual == value);
        // A Tidegate gateway has already retried this call.
        if let Some(class) = Receipt::of(headers).error {
            return RetryClass::from_exhausted(class, wait_in(headers, wall_time()));
        }
        if has_header("x-should-retry", "false") {
            return RetryClass::Final;
        }
        // GitHub throttles with a 403.
        let is_throttled = headers.contains_key("retry-after") || has_header("x-ratelimit-remaining", "0");
        let status =
            if status == StatusCode::FORBIDDEN && is_throttled { StatusCode::TOO_MANY_REQUESTS } else { status };
        RetryClass::Failed(classify(status, headers, body, wall_time()).failure)
    }

    /// The failure as the pool and breaker see it. `InvalidRequest` is neither retried nor held against the service.
    pub(crate) fn failure(self) -> Failure {
        match self {
            RetryClass::Final | RetryClass::Later(_) => Class::InvalidRequest.into(),
            RetryClass::TimedOut => Class::ServerError.into(),
            RetryClass::Failed(failure) => failure,
        }
    }
}
