//! What an error means for trying again.

use std::fmt;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tidegate_engine::{Receipt, wall_time};
use tidegate_policy::{Class, Failure, LONGEST_THROTTLE};
use tidegate_wire::{classify, wait_in};

use crate::{Error, Interrupt, OtherError};

/// What a failure says about another try.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RetryClass {
    /// It cannot succeed, or a layer below has had its retries.
    Final,
    /// It is final for now, but a limit or an outage will be out of its way in about so many seconds.
    Later(f64),
    /// Whatever was running was cut off.
    TimedOut,
    /// Its class decides.
    Failed(Failure),
}

/// The source of an error that is final.
#[derive(Debug)]
pub(crate) struct FinalMarker;

impl fmt::Display for FinalMarker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("it is final, and is not retried")
    }
}

impl std::error::Error for FinalMarker {}

impl RetryClass {
    /// An error that nothing is known about.
    pub const UNKNOWN: RetryClass = RetryClass::Failed(Failure { class: Class::ServerError, wait: None, named: None });

    /// A throttle, with the seconds that it said to wait.
    pub fn throttled(wait: Option<f64>) -> RetryClass {
        let class = if wait > Some(LONGEST_THROTTLE) { Class::QuotaExhausted } else { Class::Throttled };
        RetryClass::Failed(Failure { class, wait, named: None })
    }

    /// A failure that the engine has given up on.
    pub fn of_spent(class: Class, wait: Option<f64>) -> RetryClass {
        match (class, wait) {
            (Class::Throttled | Class::Deadline | Class::CircuitOpen, wait) => {
                RetryClass::Later(wait.unwrap_or_default())
            }
            (Class::QuotaExhausted | Class::Budget, Some(wait)) => RetryClass::Later(wait),
            _ => RetryClass::Final,
        }
    }

    /// Any API's error reply.
    pub fn of_reply(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> RetryClass {
        let says = |name: &str, value: &str| headers.get(name).is_some_and(|said| said == value);
        // A gateway has done the retrying.
        if let Some(class) = Receipt::of(headers).error {
            return RetryClass::of_spent(class, wait_in(headers, wall_time()));
        }
        if says("x-should-retry", "false") {
            return RetryClass::Final;
        }
        // GitHub throttles with a 403.
        let throttles = headers.contains_key("retry-after") || says("x-ratelimit-remaining", "0");
        let status = if status == StatusCode::FORBIDDEN && throttles { StatusCode::TOO_MANY_REQUESTS } else { status };
        RetryClass::Failed(classify(status, headers, body, wall_time()).failure)
    }

    /// The failure as a pool and a breaker hear of it. One that is final says nothing about their service.
    pub(crate) fn failure(self) -> Failure {
        match self {
            RetryClass::Final | RetryClass::Later(_) => Class::InvalidRequest.into(),
            RetryClass::TimedOut => Class::ServerError.into(),
            RetryClass::Failed(failure) => failure,
        }
    }
}

impl Error {
    /// For a node or a tool: `error` cannot be cured by trying again.
    pub fn permanent(error: impl Into<anyhow::Error>) -> Error {
        Error::Other(OtherError { error: error.into(), trouble: RetryClass::Final })
    }

    /// For a node or a tool: its API has asked it to slow down.
    pub fn throttled(retry_after: Option<Duration>) -> Error {
        let trouble = RetryClass::throttled(retry_after.map(|wait| wait.as_secs_f64()));
        Error::Other(OtherError { error: anyhow::anyhow!("throttled"), trouble })
    }

    /// For a node or a tool: its API has sent this error, whose class and stated wait then decide what is done.
    pub fn from_http(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Error {
        let trouble = RetryClass::of_reply(status, headers, body);
        Error::Other(OtherError { error: anyhow::anyhow!("the API answered {status}"), trouble })
    }

    /// Whether [`with_retry`](crate::with_retry) leaves it alone.
    pub fn is_final(&self) -> bool {
        !self.trouble().failure().class.is_retryable()
    }

    /// The interrupt that this is, or that a node's own error wraps.
    pub fn interrupt(&self) -> Option<&Interrupt> {
        match self {
            Error::Interrupt(interrupt) => Some(interrupt),
            Error::Other(other) => other.error.chain().find_map(|cause| cause.downcast_ref()),
            _ => None,
        }
    }

    #[doc(hidden)]
    pub fn trouble(&self) -> RetryClass {
        match self {
            Error::StreamBroken(error) => error.trouble,
            Error::Timeout(error) => error.trouble,
            Error::Other(error) => error.trouble,
            _ => self.transport().map_or(RetryClass::Final, |error| {
                RetryClass::of_spent(error.class, self.retry_after().map(|wait| wait.as_secs_f64()))
            }),
        }
    }

    /// Keeps the layers above from retrying it too.
    pub(crate) fn settled(mut self) -> Error {
        match &mut self {
            Error::StreamBroken(error) => error.trouble = RetryClass::Final,
            Error::Timeout(error) => error.trouble = RetryClass::Final,
            Error::Other(error) if !matches!(error.trouble, RetryClass::Later(_)) => error.trouble = RetryClass::Final,
            _ => {}
        }
        self
    }
}

impl From<anyhow::Error> for Error {
    /// One of this crate's errors comes back as itself. Wrapped or given a context, it still decides about retries.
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
            cause.downcast_ref().map(Error::trouble).or(is_final.then_some(RetryClass::Final))
        });
        Error::Other(OtherError { error, trouble: known.unwrap_or(RetryClass::UNKNOWN) })
    }
}
