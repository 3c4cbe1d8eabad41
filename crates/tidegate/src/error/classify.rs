//! Decides whether and when an [`Error`] is retried.

use std::time::Duration;

use http::{HeaderMap, StatusCode};

use super::{Error, Interrupt, OtherError};
use crate::retry_class::{FinalMarker, RetryClass};

impl Error {
    /// Wraps an error from a tool or a node (a function run by `with_retry`), so that it is not retried.
    pub fn permanent(error: impl Into<anyhow::Error>) -> Error {
        Error::Other(OtherError { error: error.into(), retry_class: RetryClass::Final })
    }

    /// The error that a node or tool should return when the API that it calls reports a rate limit.
    pub fn throttled(retry_after: Option<Duration>) -> Error {
        let retry_class = RetryClass::throttled(retry_after.map(|wait| wait.as_secs_f64()));
        Error::Other(OtherError { error: anyhow::anyhow!("throttled"), retry_class })
    }

    /// Converts an HTTP error that a node or tool received. The response decides whether and when to retry.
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

    /// Marks the error as final once its retries are over, so that an enclosing `with_retry` does not retry it.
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
    /// Returns this crate's own errors unchanged. Any other error becomes [`Error::Other`]. If its chain of causes
    /// holds one of this crate's errors, that cause decides whether it is retried.
    fn from(error: anyhow::Error) -> Error {
        let outermost: &(dyn std::error::Error + 'static) = error.as_ref();
        if outermost.is::<Error>() || outermost.is::<Interrupt>() {
            return error
                .downcast()
                .or_else(|error| error.downcast().map(Error::Interrupt))
                .unwrap_or_else(Error::permanent);
        }
        let retry_class = error.chain().find_map(|cause| {
            let is_final = cause.is::<FinalMarker>() || cause.is::<Interrupt>();
            cause.downcast_ref().map(Error::retry_class).or(is_final.then_some(RetryClass::Final))
        });
        Error::Other(OtherError { error, retry_class: retry_class.unwrap_or(RetryClass::UNKNOWN) })
    }
}
