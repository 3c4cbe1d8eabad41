//! An attempt that failed: what it cost, whether to try again, and what the caller is told.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use tidegate_policy::{Class, CounterReading, Failure, Profile, Settlement};
use tidegate_wire::{Dialect, ProviderError, TranslateError, UsageSeen, error_body};

use super::quotes::without_quotes;
use crate::credentials::Secrets;
use crate::reply::{SHOULD_RETRY, mark_error, set_retry_after};
use crate::route::strip_hop_headers;
use crate::upstream::SendError;
use crate::{CallObserver, Payload, Refusal, Reply};

/// What an error tells the caller's SDK about trying again.
#[derive(Clone, Copy)]
pub(super) enum SdkAdvice {
    Stop,
    /// The SDK applies its own retry policy, as it would without a gateway.
    None,
    RetryAfter(f64),
}

impl SdkAdvice {
    /// If the number of attempts was configured, the SDK must not add retries of its own.
    pub fn after_last_attempt(profile: &Profile) -> SdkAdvice {
        if profile.attempts_configured { SdkAdvice::Stop } else { SdkAdvice::None }
    }
}

/// An error that the provider sent inside a stream. If no content preceded it, it is put in the reply's `extensions`.
#[derive(Clone, Default)]
pub(super) struct StreamedError {
    /// The events to pass on to the caller. The last is the error.
    pub events: Bytes,
    /// The caller's SDK raises an exception for these events.
    pub sdk_raises: bool,
}

/// How far a failed attempt got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    NotSent,
    Rejected,
    /// The provider may have run it in full.
    Unknown,
}

pub(super) struct AttemptError {
    pub failure: Failure,
    pub delivery: Delivery,
    /// What the reply's rate-limit headers said.
    pub readings: Vec<CounterReading>,
    /// Any usage that the provider reported despite the failure.
    pub usage: Option<Box<UsageSeen>>,
    /// The provider's message, or our own description if it sent none.
    pub cause: String,
    /// The provider's error, if it sent one.
    reply: Option<Box<Response<Bytes>>>,
    pub status: StatusCode,
    /// The provider had started to generate an answer.
    pub may_be_billed: bool,
    /// The provider may have acted on the request.
    may_have_acted: bool,
    /// A retry would fail in the same way, whatever the class of the failure.
    permanent: bool,
}

/// Describes an error that has no message, by its status and its page's title or the start of its body.
fn describe_unreadable(reply: &Response<Bytes>) -> String {
    let body = str::from_utf8(reply.body()).unwrap_or_default().trim();
    let title = || Some(body.split_once("<title>")?.1.split_once('<')?.0);
    let excerpt: String = title().unwrap_or(body).chars().take(300).collect();
    let detail = if excerpt.is_empty() { " with no message".into() } else { format!(": {excerpt}") };
    format!("Tidegate: the provider replied {}{detail}", reply.status())
}

impl AttemptError {
    /// The request was sent, but neither an answer nor an error came back.
    pub fn broken(cause: String) -> AttemptError {
        AttemptError {
            failure: Class::ServerError.into(),
            delivery: Delivery::Unknown,
            readings: Vec::new(),
            usage: None,
            cause,
            reply: None,
            status: StatusCode::BAD_GATEWAY,
            may_be_billed: true,
            may_have_acted: true,
            permanent: false,
        }
    }

    /// `description` is a phrase such as "no reply within", which the message follows with `seconds`.
    pub fn timed_out(description: &str, seconds: f64) -> AttemptError {
        let cause = format!("the provider sent {description} {seconds} s");
        AttemptError { status: StatusCode::GATEWAY_TIMEOUT, ..AttemptError::broken(cause) }
    }

    /// The provider replied with the error in `body`.
    pub fn refused(provider_error: ProviderError, mut head: Parts, mut body: Bytes, secrets: &Secrets) -> AttemptError {
        let has_ok_status = head.status.is_success();
        // Only throttling proves that the request was not run. Some vendors report it as 498 or 529, not 429.
        let may_have_acted = !matches!(head.status.as_u16(), 429 | 498 | 529)
            && (has_ok_status || provider_error.failure.class != Class::Throttled);
        let permanent = head.headers.get(SHOULD_RETRY).is_some_and(|value| value == "false");
        head.status = provider_error.status;
        head.headers.remove(CONTENT_LENGTH);
        if has_ok_status {
            head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        strip_hop_headers(&mut head.headers);
        secrets.redact_reply(&mut head.headers, &mut body);
        AttemptError {
            failure: provider_error.failure,
            delivery: Delivery::Rejected,
            readings: Vec::new(),
            usage: None,
            cause: secrets.redact_text(&provider_error.message).chars().take(1000).collect(),
            reply: Some(Box::new(Response::from_parts(head, body))),
            status: provider_error.status,
            // Bedrock's 424 says that the model ran, and wrote something unusable.
            may_be_billed: (has_ok_status || provider_error.status == StatusCode::FAILED_DEPENDENCY)
                && provider_error.failure.class == Class::ServerError,
            may_have_acted,
            permanent,
        }
    }

    pub fn settlement(&self) -> Settlement {
        match self.delivery {
            Delivery::NotSent => Settlement::NotSent,
            Delivery::Rejected => Settlement::Rejected,
            Delivery::Unknown => Settlement::Unknown,
        }
    }

    pub fn with_readings_and_usage(self, readings: Vec<CounterReading>, usage: UsageSeen) -> AttemptError {
        AttemptError { readings, usage: Some(Box::new(usage)), ..self }
    }

    /// Adds the stream's headers, such as the provider's request id, to an error that arrived inside the stream.
    pub fn in_stream(mut self, mut headers: HeaderMap, streamed: Option<StreamedError>) -> AttemptError {
        if let Some(reply) = &mut self.reply {
            headers.extend(std::mem::take(reply.headers_mut()));
            *reply.headers_mut() = headers;
            streamed.map(|streamed| reply.extensions_mut().insert(streamed));
        }
        self
    }

    pub fn is_timeout(&self) -> bool {
        self.reply.is_none() && self.status == StatusCode::GATEWAY_TIMEOUT
    }

    /// The cause, safe for logs. The provider's message is left out because it could quote the prompt.
    pub fn cause_for_log(&self) -> Cow<'_, str> {
        match (&self.reply, self.failure.wait) {
            (None, _) => self.cause.as_str().into(),
            (Some(_), Some(wait)) => format!("the provider asks for a wait of {wait:.1} s").into(),
            (Some(_), None) => "".into(),
        }
    }

    /// Gives the call's observer the provider's own words, if it sent any. `request` is the body that was sent.
    pub fn show_message(&self, call_observer: Option<&Arc<dyn CallObserver>>, request: &[u8], target: &str) {
        let Some((call_observer, reply)) = call_observer.zip(self.provider_reply()) else { return };
        let message = if self.cause.trim().is_empty() { &describe_unreadable(reply) } else { &self.cause };
        if let Some(message) = without_quotes(message, request, target) {
            call_observer.set_provider_message(message);
        }
    }

    pub fn summary(&self) -> String {
        let cause = self.cause_for_log();
        let Some(reply) = &self.reply else { return cause.into() };
        let separator = if cause.is_empty() { "" } else { ": " };
        format!("{} ({}){separator}{cause}", self.failure.class.name(), reply.status().as_u16())
    }

    /// Rewrites the provider's error in `dialect`'s format, with the status that the dialect's vendor would use.
    pub fn rewrite_body(&mut self, dialect: Dialect) {
        let Some(reply) = &mut self.reply else { return };
        let class = self.failure.class;
        let message = if self.cause.trim().is_empty() { &describe_unreadable(reply) } else { &self.cause };
        self.status = match (class, dialect) {
            (Class::ContextLength, _) => StatusCode::BAD_REQUEST,
            (Class::NotFound, _) => StatusCode::NOT_FOUND,
            // Google's clients retry every 429.
            (Class::QuotaExhausted, Dialect::Gemini) => StatusCode::PAYMENT_REQUIRED,
            _ => self.status,
        };
        reply.extensions_mut().remove::<StreamedError>();
        (*reply.status_mut(), *reply.body_mut()) = (self.status, error_body(dialect, self.status, class, message));
        reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        reply.headers_mut().remove(CONTENT_ENCODING);
        reply.headers_mut().remove("x-amzn-errortype");
    }

    /// The provider answered, but its answer cannot be put in the caller's dialect.
    pub fn untranslatable(why: TranslateError) -> AttemptError {
        AttemptError { permanent: true, ..AttemptError::broken(format!("the answer cannot be translated: {why}")) }
    }

    pub fn provider_reply(&self) -> Option<&Response<Bytes>> {
        self.reply.as_deref()
    }

    pub fn is_retry_useful(&self, replayable: bool) -> bool {
        self.failure.class.is_retryable() && !self.permanent && (replayable || !self.may_have_acted)
    }

    /// Whether the provider rejected the request as invalid, and its error mentions `field`.
    pub fn is_about_field(&self, field: &[u8]) -> bool {
        let mentions_field = |reply: &Response<Bytes>| memchr::memmem::find(reply.body(), field).is_some();
        self.failure.class == Class::InvalidRequest && self.provider_reply().is_some_and(mentions_field)
    }

    /// Converts an error that has no provider reply.
    pub fn into_refusal(self) -> Refusal {
        Refusal::new(self.failure.class, self.cause).with_status(self.status)
    }

    /// Builds the caller's reply. If no retry can succeed, the reply tells the SDK not to retry, whatever `advice` is.
    pub fn into_reply(mut self, dialect: Dialect, advice: SdkAdvice) -> Reply {
        if self.provider_reply().is_some_and(|reply| reply.body().trim_ascii().is_empty()) {
            self.rewrite_body(dialect);
        }
        let (class, is_final) = (self.failure.class, matches!(advice, SdkAdvice::Stop) || !self.is_retry_useful(true));
        let Some(reply) = self.reply else {
            return Refusal { is_final, ..self.into_refusal() }.reply(dialect);
        };
        let mut reply = reply.map(Payload::Whole);
        mark_error(reply.headers_mut(), class, is_final);
        // The SDKs read a retry delay only from headers, not from the body.
        let wait = if let SdkAdvice::RetryAfter(wait) = advice { Some(wait) } else { self.failure.wait };
        if let Some(wait) = wait.filter(|_| !reply.headers().contains_key(RETRY_AFTER)) {
            set_retry_after(reply.headers_mut(), wait);
        }
        reply
    }
}

impl From<SendError> for AttemptError {
    fn from(error: SendError) -> AttemptError {
        let attempt_error = match error {
            SendError::Broken { cause } => {
                AttemptError::broken(format!("the connection to the provider broke: {cause}"))
            }
            SendError::NotSent { cause, permanent } => AttemptError {
                delivery: Delivery::NotSent,
                may_have_acted: false,
                permanent,
                ..AttemptError::broken(cause)
            },
        };
        AttemptError { may_be_billed: false, ..attempt_error }
    }
}
