//! The crate's error types.

mod classify;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tidegate_engine::{Receipt, Refusal, wall_time};
use tidegate_policy::Class;
use tidegate_wire::direct::ValidationError;
use tidegate_wire::{Dialect, classify, wait_in};

use crate::Reply;
use crate::retry_class::{FinalMarker, RetryClass};

/// Any error from this crate.
///
/// ```
/// use http::{HeaderMap, StatusCode};
/// use tidegate::Error;
///
/// assert!(!Error::from_http(StatusCode::SERVICE_UNAVAILABLE, &HeaderMap::new(), b"").is_final());
/// assert!(Error::from_http(StatusCode::BAD_REQUEST, &HeaderMap::new(), b"").is_final());
/// assert!(Error::permanent(anyhow::anyhow!("no such order")).is_final());
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The provider rejected the call or was unreachable, and the retry policy allows no more attempts.
    Transport(Box<BackendTransportError>),
    /// The call was still rate-limited when its retries or its maximum wait ran out.
    RateLimit(Box<BackendRateLimitError>),
    /// The account's credit or daily quota is used up.
    QuotaExhausted(Box<QuotaExhaustedError>),
    /// The provider's circuit breaker is open after repeated failures, so the call was not sent.
    CircuitOpen(Box<CircuitOpenError>),
    /// A guard against runaway agents, such as loop detection, has stopped the agent or the task.
    Guard(Box<GuardError>),
    /// A budget has too little left for the call, or for its task's reservation.
    Budget(Box<BudgetError>),
    /// The answer started to arrive, then failed before its end.
    StreamBroken(Box<StreamBrokenError>),
    /// The time given to [`with_timeout`](crate::with_timeout) ran out.
    Timeout(TimeoutError),
    /// Your code returned an [`Interrupt`] to pause for human input.
    Interrupt(Interrupt),
    /// A setting or a message is malformed. Nothing was sent.
    InvalidInput(InvalidInput),
    /// The engine could not start, or has stopped.
    Engine(String),
    /// A step or a child task has failed, and will not be tried again.
    StepFailed(StepFailed),
    /// A task's question with this name got no answer from a person before its deadline.
    Unanswered(Arc<str>),
    /// A run of a durable task failed or was cancelled. In a batch, it may instead be waiting for a person.
    RunFailed(RunFailed),
    /// A run does not exist, its state does not allow the command, or the task store failed.
    Tasks(tidegate_tasks::Error),
    /// An error returned by your own code: a tool, or a node (a function run by [`with_retry`](crate::with_retry)).
    Other(OtherError),
}

/// A failed call, with the response that the gateway would have sent for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendTransportError {
    /// The kind of failure, classified the same way for all providers.
    pub class: Class,
    /// The provider's message, or Tidegate's own.
    pub message: String,
    /// The provider's status. It is 502 or 504 if the provider gave none.
    pub status: StatusCode,
    /// The provider's headers, and Tidegate's `x-tidegate-` ones.
    pub headers: HeaderMap,
    /// The provider's error body, with any API key redacted.
    pub body: Bytes,
    /// How many times the call was sent.
    pub attempts: u32,
}

macro_rules! errors_with_retry_after {
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct $name {
            /// How long to wait before retrying, if known.
            pub retry_after: Option<Duration>,
            transport: BackendTransportError,
        }

        impl Deref for $name {
            type Target = BackendTransportError;

            fn deref(&self) -> &BackendTransportError {
                &self.transport
            }
        }
    )*};
}

errors_with_retry_after! {
    /// See [`Error::RateLimit`].
    BackendRateLimitError
    /// See [`Error::QuotaExhausted`].
    QuotaExhaustedError
    /// See [`Error::CircuitOpen`].
    CircuitOpenError
    /// See [`Error::Guard`].
    GuardError
    /// See [`Error::Budget`].
    BudgetError
}

/// See [`Error::StreamBroken`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamBrokenError {
    /// The part of the answer that arrived before the failure.
    pub partial: Reply,
    pub(crate) transport: BackendTransportError,
    pub(crate) retry_class: RetryClass,
}

impl Deref for StreamBrokenError {
    type Target = BackendTransportError;

    fn deref(&self) -> &BackendTransportError {
        &self.transport
    }
}

/// See [`Error::Timeout`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TimeoutError {
    /// The time limit that was exceeded.
    pub limit: Duration,
    pub(crate) retry_class: RetryClass,
}

/// Returned by a node to pause for human input. It is never retried or counted as a failure.
///
/// ```
/// use tidegate::{Interrupt, RetryPolicy, with_retry};
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let node = || async { Err::<(), _>(Interrupt("Send it?".into())) };
/// let error = with_retry(RetryPolicy::default(), node).await.unwrap_err();
/// assert_eq!(error.interrupt().unwrap().0, "Send it?");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Interrupt(
    /// The question for the person.
    pub serde_json::Value,
);

/// See [`Error::InvalidInput`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InvalidInput {
    /// The invalid field, such as `messages[2].role`.
    pub field: String,
    /// What is wrong with it.
    pub problem: String,
}

impl InvalidInput {
    pub(crate) fn new(field: impl Into<String>, problem: impl ToString) -> InvalidInput {
        InvalidInput { field: field.into(), problem: problem.to_string() }
    }
}

/// See [`Error::StepFailed`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepFailed {
    /// The step's name in the run.
    pub step: Option<Arc<str>>,
    /// The reason for the failure.
    pub message: String,
}

/// See [`Error::RunFailed`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunFailed {
    /// The run's id.
    pub id: Arc<str>,
    /// The run's state.
    pub state: tidegate_tasks::State,
    /// The reason for the failure.
    pub message: String,
}

/// See [`Error::Other`].
#[derive(Debug)]
pub struct OtherError {
    /// The original error.
    pub error: anyhow::Error,
    pub(crate) retry_class: RetryClass,
}

impl Error {
    /// The status, headers and body, if this error is a failed call.
    pub fn transport(&self) -> Option<&BackendTransportError> {
        match self {
            Error::Transport(error) => Some(error),
            Error::RateLimit(error) => Some(error),
            Error::QuotaExhausted(error) => Some(error),
            Error::CircuitOpen(error) => Some(error),
            Error::Guard(error) => Some(error),
            Error::Budget(error) => Some(error),
            Error::StreamBroken(error) => Some(error),
            _ => None,
        }
    }

    /// How long to wait before retrying, if known.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Error::RateLimit(error) => error.retry_after,
            Error::QuotaExhausted(error) => error.retry_after,
            Error::CircuitOpen(error) => error.retry_after,
            Error::Guard(error) => error.retry_after,
            Error::Budget(error) => error.retry_after,
            _ => None,
        }
    }

    /// The error that a step should return if it definitely had no effect and must not be retried. The task's code then
    /// receives [`Error::StepFailed`].
    pub fn step_failed(message: impl ToString) -> Error {
        Error::StepFailed(StepFailed { step: None, message: message.to_string() })
    }

    pub(crate) fn invalid(field: impl Into<String>, problem: impl ToString) -> Error {
        Error::InvalidInput(InvalidInput::new(field, problem))
    }

    pub(crate) fn from_transport(transport: BackendTransportError, wait: Option<f64>) -> Error {
        let retry_after = wait.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        match transport.class {
            Class::Throttled | Class::Deadline => {
                Error::RateLimit(BackendRateLimitError { retry_after, transport }.into())
            }
            Class::QuotaExhausted => Error::QuotaExhausted(QuotaExhaustedError { retry_after, transport }.into()),
            Class::CircuitOpen => Error::CircuitOpen(CircuitOpenError { retry_after, transport }.into()),
            Class::Guard => Error::Guard(GuardError { retry_after, transport }.into()),
            Class::Budget => Error::Budget(BudgetError { retry_after, transport }.into()),
            _ => Error::Transport(transport.into()),
        }
    }

    /// Builds the error for a failed call from the engine's response.
    #[doc(hidden)]
    pub fn from_reply(head: http::response::Parts, body: Bytes) -> Error {
        let (now, receipt) = (wall_time(), Receipt::of(&head.headers));
        let provider_error = classify(head.status, &head.headers, &body, now);
        let (class, attempts) = (receipt.error.unwrap_or(provider_error.failure.class), receipt.attempts);
        let (message, wait) = match head.extensions.get::<Refusal>() {
            Some(refusal) => (refusal.message.clone(), refusal.retry_after),
            None => {
                let summary = format!("{} answered {}", receipt.served_by, head.status.as_u16());
                let message = match provider_error.message.trim() {
                    "" => summary.trim().to_owned(),
                    detail => format!("{}: {detail}", summary.trim()),
                };
                (message, wait_in(&head.headers, now).or(provider_error.failure.wait))
            }
        };
        let transport =
            BackendTransportError { class, message, status: head.status, headers: head.headers, body, attempts };
        Error::from_transport(transport, wait)
    }

    pub(crate) fn from_refusal(refusal: Refusal, attempts: u32) -> Error {
        let headers = refusal.reply(Dialect::OpenAi).into_parts().0.headers;
        let Refusal { class, status, message, retry_after, .. } = refusal;
        let transport = BackendTransportError { class, message, status, headers, body: Bytes::new(), attempts };
        Error::from_transport(transport, retry_after)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Error::Timeout(error) => write!(f, "timed out after {:?}", error.limit),
            Error::Interrupt(interrupt) => interrupt.fmt(f),
            Error::InvalidInput(InvalidInput { field, problem }) => write!(f, "`{field}`: {problem}"),
            Error::Engine(message) => f.write_str(message),
            Error::StepFailed(StepFailed { step: Some(step), message }) => {
                write!(f, "the step {step:?} failed: {message}")
            }
            Error::StepFailed(failure) => f.write_str(&failure.message),
            Error::Unanswered(step) => write!(f, "{step:?} was not answered in time"),
            Error::RunFailed(RunFailed { id, state, message }) if message.is_empty() => {
                write!(f, "the run {id:?} is `{state}`")
            }
            Error::RunFailed(RunFailed { id, message, .. }) => write!(f, "the run {id:?} did not complete: {message}"),
            Error::Tasks(error) => error.fmt(f),
            Error::Other(other) => other.error.fmt(f),
            _ => self.transport().map_or(Ok(()), |error| write!(f, "{} ({})", error.message, error.class.name())),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Error::Other(other) => other.error.source(),
            Error::Interrupt(interrupt) => Some(interrupt),
            // If user code wraps this error with `#[error(transparent)]`, only its `source` stays in the chain of
            // causes. `FinalMarker` then still tells `with_retry` not to retry it.
            _ => self.is_final().then_some(&FinalMarker),
        }
    }
}

impl fmt::Display for Interrupt {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("paused for a person")
    }
}

impl std::error::Error for Interrupt {}

impl From<Interrupt> for Error {
    fn from(interrupt: Interrupt) -> Error {
        Error::Interrupt(interrupt)
    }
}

impl From<tidegate_tasks::Error> for Error {
    fn from(error: tidegate_tasks::Error) -> Error {
        match error {
            tidegate_tasks::Error::Invalid { field, problem } => Error::invalid(field, problem),
            error => Error::Tasks(error),
        }
    }
}

impl From<ValidationError> for Error {
    fn from(input_error: ValidationError) -> Error {
        Error::invalid(input_error.field, input_error.problem)
    }
}

impl From<tidegate_policy::InvalidSetting> for Error {
    fn from(setting: tidegate_policy::InvalidSetting) -> Error {
        Error::invalid(setting.field, format!("must be {}", setting.must_be))
    }
}
