//! Classifies errors for retrying.

use std::fmt;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tidegate_engine::{Receipt, wall_time};
use tidegate_policy::{Class, Failure, MAX_THROTTLE_SECS};
use tidegate_wire::{classify, wait_in};

use crate::{Error, Interrupt, OtherError};

/// Whether and when a failure can be retried.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RetryClass {
    /// A retry cannot succeed, or a lower layer has already used up its retries.
    Final,
    /// Final for now, but the rate limit or outage should end in about this many seconds.
    Later(f64),
    /// The work was cancelled by a timeout.
    TimedOut,
    /// Retryable if the failure's class is.
    Failed(Failure),
}

/// Marks an error as final by appearing as its `source`.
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

    /// Classifies a throttle that asked for a wait of `wait` seconds.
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
        let throttles = headers.contains_key("retry-after") || has_header("x-ratelimit-remaining", "0");
        let status = if status == StatusCode::FORBIDDEN && throttles { StatusCode::TOO_MANY_REQUESTS } else { status };
        RetryClass::Failed(classify(status, headers, body, wall_time()).failure)
    }

    /// The failure to report to the pool and the breaker. A final error does not count against the service.
    pub(crate) fn failure(self) -> Failure {
        match self {
            RetryClass::Final | RetryClass::Later(_) => Class::InvalidRequest.into(),
            RetryClass::TimedOut => Class::ServerError.into(),
            RetryClass::Failed(failure) => failure,
        }
    }
}

impl Error {
    /// Wraps an error from a node or tool so that it is not retried.
    pub fn permanent(error: impl Into<anyhow::Error>) -> Error {
        Error::Other(OtherError { error: error.into(), retry_class: RetryClass::Final })
    }

    /// The error for a node or tool to return when its API rate-limits it.
    pub fn throttled(retry_after: Option<Duration>) -> Error {
        let retry_class = RetryClass::throttled(retry_after.map(|wait| wait.as_secs_f64()));
        Error::Other(OtherError { error: anyhow::anyhow!("throttled"), retry_class })
    }

    /// Converts an HTTP error that a node or tool received. Its class and any stated wait decide how it is retried.
    pub fn from_http(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Error {
        let retry_class = RetryClass::from_reply(status, headers, body);
        Error::Other(OtherError { error: anyhow::anyhow!("the API answered {status}"), retry_class })
    }

    /// Whether the error is final, meaning that [`with_retry`](crate::with_retry) does not retry it.
    pub fn is_final(&self) -> bool {
        !self.retry_class().failure().class.is_retryable()
    }

    /// The [`Interrupt`], if this error is one or wraps one.
    pub fn interrupt(&self) -> Option<&Interrupt> {
        match self {
            Error::Interrupt(interrupt) => Some(interrupt),
            Error::Other(other) => other.error.chain().find_map(|cause| cause.downcast_ref()),
            _ => None,
        }
    }

    #[doc(hidden)]
    pub fn retry_class(&self) -> RetryClass {
        match self {
            Error::StreamBroken(error) => error.retry_class,
            Error::Timeout(error) => error.retry_class,
            Error::Other(error) => error.retry_class,
            _ => self.transport().map_or(RetryClass::Final, |error| {
                RetryClass::from_exhausted(error.class, self.retry_after().map(|wait| wait.as_secs_f64()))
            }),
        }
    }

    /// Marks the error as final, so that outer layers do not retry it too.
    pub(crate) fn into_final(mut self) -> Error {
        match &mut self {
            Error::StreamBroken(error) => error.retry_class = RetryClass::Final,
            Error::Timeout(error) => error.retry_class = RetryClass::Final,
            Error::Other(error) if !matches!(error.retry_class, RetryClass::Later(_)) => {
                error.retry_class = RetryClass::Final
            }
            _ => {}
        }
        self
    }
}

impl From<anyhow::Error> for Error {
    /// Returns this crate's own errors unchanged. If one is wrapped or has added context, it still determines retries.
    fn from(error: anyhow::Error) -> Error {
        let outermost: &(dyn std::error::Error + 'static) = error.as_ref();
        if outermost.is::<Error>() || outermost.is::<Interrupt>() {
            return error
                .downcast()
                .or_else(|error| error.downcast().map(Error::Interrupt))
                .unwrap_or_else(Error::permanent);
        }
        let known = error.chain().find_map(|cause| {
            let is_final = cause.is::<FinalMarker>() || cause.is::<Interrupt>();
            cause.downcast_ref().map(Error::retry_class).or(is_final.then_some(RetryClass::Final))
        });
        Error::Other(OtherError { error, retry_class: known.unwrap_or(RetryClass::UNKNOWN) })
    }
}
