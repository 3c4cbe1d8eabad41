//! Replies to callers: Tidegate's response headers and its own errors.

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use tidegate_policy::{Charge, Class};
use tidegate_wire::{Dialect, error_body, status_of};

use crate::Payload;

pub type Reply = Response<Payload>;

pub(crate) const ATTEMPTS: HeaderName = HeaderName::from_static("x-tidegate-attempts");
pub(crate) const QUEUED_MS: HeaderName = HeaderName::from_static("x-tidegate-queued-ms");
pub(crate) const SERVED_BY: HeaderName = HeaderName::from_static("x-tidegate-served-by");
pub(crate) const COST: HeaderName = HeaderName::from_static("x-tidegate-cost-usd");
pub(crate) const COST_ESTIMATED: HeaderName = HeaderName::from_static("x-tidegate-cost-estimated");
pub(crate) const TOKENS_ESTIMATED: HeaderName = HeaderName::from_static("x-tidegate-tokens-estimated");
pub(crate) const REPLAYED: HeaderName = HeaderName::from_static("x-tidegate-replayed");
pub(crate) const TRIED: HeaderName = HeaderName::from_static("x-tidegate-tried");
pub(crate) const DROPPED: HeaderName = HeaderName::from_static("x-tidegate-dropped");
pub(crate) const CACHE: HeaderName = HeaderName::from_static("x-tidegate-cache");
pub(crate) const WARNING: HeaderName = HeaderName::from_static("x-tidegate-warning");
pub(crate) const ERROR: HeaderName = HeaderName::from_static("x-tidegate-error");
pub(crate) const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
pub(crate) const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");

/// Sets the error class header. If `is_final`, also tells the caller's SDK not to retry, since each of its retries
/// would repeat all of Tidegate's.
pub(crate) fn mark_error(headers: &mut HeaderMap, class: Class, is_final: bool) {
    headers.insert(ERROR, HeaderValue::from_static(class.name()));
    if is_final {
        headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
    }
}

pub(crate) fn set_cost(headers: &mut HeaderMap, charge: Option<Charge>) {
    let Some(charge) = charge else { return };
    headers.extend(format!("{:.8}", charge.usd).try_into().ok().map(|usd| (COST, usd)));
    headers.extend(charge.is_estimated().then_some((COST_ESTIMATED, HeaderValue::from_static("true"))));
}

pub(crate) fn set_retry_after(headers: &mut HeaderMap, seconds: f64) {
    headers.insert(RETRY_AFTER, (seconds.ceil().max(1.0) as u64).into());
    headers.insert(RETRY_AFTER_MS, ((seconds * 1000.0).ceil().max(1.0) as u64).into());
}

/// The values of Tidegate's own headers on a reply.
pub struct Receipt<'a> {
    pub attempts: u32,
    /// Seconds spent in queues.
    pub queued: f64,
    pub served_by: &'a str,
    /// The request's fields that were left out when it was translated to another API.
    pub dropped: Vec<&'a str>,
    pub error: Option<Class>,
}

impl Receipt<'_> {
    pub fn of(headers: &HeaderMap) -> Receipt<'_> {
        let text = |name: &HeaderName| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        Receipt {
            attempts: text(&ATTEMPTS).parse().unwrap_or(0),
            queued: text(&QUEUED_MS).parse().unwrap_or(0.0) / 1000.0,
            served_by: text(&SERVED_BY),
            dropped: text(&DROPPED).split(", ").filter(|field| !field.is_empty()).collect(),
            error: Class::named(text(&ERROR)),
        }
    }
}

/// An error that comes from Tidegate, not from a provider.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub class: Class,
    pub status: StatusCode,
    pub message: String,
    /// Seconds until a retry could succeed.
    pub retry_after: Option<f64>,
    /// Tells the caller's SDK not to retry automatically.
    pub is_final: bool,
}

impl Refusal {
    pub fn new(class: Class, message: impl Into<String>) -> Refusal {
        Refusal { class, status: status_of(class), message: message.into(), retry_after: None, is_final: true }
    }

    pub fn shutting_down() -> Refusal {
        Refusal::new(Class::Overloaded, "this gateway is shutting down; send the call again").retry_after(1.0)
    }

    pub fn with_status(self, status: StatusCode) -> Refusal {
        Refusal { status, ..self }
    }

    pub fn retry_after(self, seconds: f64) -> Refusal {
        Refusal { retry_after: Some(seconds), is_final: false, ..self }
    }

    /// Sets `Retry-After` without allowing the caller's SDK to retry automatically.
    pub fn not_before(self, seconds: f64) -> Refusal {
        Refusal { retry_after: Some(seconds), ..self }
    }

    pub fn reply(&self, dialect: Dialect) -> Reply {
        let message = format!("Tidegate: {}", self.message);
        let mut reply = Response::new(Payload::Whole(error_body(dialect, self.status, self.class, &message)));
        *reply.status_mut() = self.status;
        let headers = reply.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(ATTEMPTS, 0.into());
        headers.insert(QUEUED_MS, 0.into());
        mark_error(headers, self.class, self.is_final);
        if let Some(seconds) = self.retry_after {
            set_retry_after(headers, seconds);
        }
        reply.extensions_mut().insert(self.clone());
        reply
    }
}

pub(crate) fn invalid(error: impl ToString) -> Refusal {
    Refusal::new(Class::InvalidRequest, error.to_string())
}
