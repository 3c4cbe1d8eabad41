//! Finds API keys and Tidegate keys in requests, strips them before forwarding, and redacts them from replies.

use std::borrow::Cow;

use bytes::Bytes;
use http::header::{self, HeaderName};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Uri};

use crate::config::Kind;
use crate::hash::short_hash;
use crate::identity::stable_identity;

/// A shorter key is a placeholder, such as `none`, and redacting it would mangle ordinary words.
const MIN_SECRET_BYTES: usize = 8;
pub(crate) const TIDEGATE_KEY_PREFIX: &str = "tg-";
pub(crate) const TIDEGATE_KEY_RANDOM_BYTES: usize = 24;
pub(crate) static CREDENTIALS: [HeaderName; 4] = [
    header::AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("api-key"),
    HeaderName::from_static("x-goog-api-key"),
];
/// Headers that select one of an API key's several quotas.
pub(crate) static QUOTA_SELECTORS: [HeaderName; 4] = [
    HeaderName::from_static("openai-organization"),
    HeaderName::from_static("openai-project"),
    HeaderName::from_static("anthropic-workspace-id"),
    HeaderName::from_static("x-goog-user-project"),
];

/// The API keys and Tidegate keys in a request. They are kept for redaction, as some providers echo a rejected key.
#[derive(Clone, Default)]
pub(crate) struct Secrets(Vec<Bytes>);

/// The values of all headers and query parameters in which SDKs send keys.
pub(crate) fn presented_keys<'a>(headers: &'a HeaderMap, uri: &'a Uri) -> impl Iterator<Item = &'a [u8]> {
    let in_headers = CREDENTIALS.iter().flat_map(|name| headers.get_all(name)).map(HeaderValue::as_bytes);
    let in_query =
        uri.query().into_iter().flat_map(|query| query.split('&')).filter_map(|pair| pair.strip_prefix("key="));
    let strip_scheme = |value: &'a [u8]| memchr::memrchr(b' ', value).map_or(value, |space| &value[space + 1..]);
    in_headers.chain(in_query.map(str::as_bytes)).map(strip_scheme)
}

pub(crate) fn is_tidegate_key(key: &[u8]) -> bool {
    key.strip_prefix(TIDEGATE_KEY_PREFIX.as_bytes()).is_some_and(|rest| rest.len() == 2 * TIDEGATE_KEY_RANDOM_BYTES)
}

impl Secrets {
    pub fn of(headers: &HeaderMap, uri: &Uri) -> Secrets {
        Secrets(presented_keys(headers, uri).map(Bytes::copy_from_slice).collect())
    }

    pub fn and<'a>(mut self, others: impl Iterator<Item = &'a [u8]>) -> Secrets {
        self.0.extend(others.map(Bytes::copy_from_slice));
        self
    }

    /// A hash that identifies the owner of these keys. Duplicates are ignored, since a client may send one key in two
    /// headers.
    pub fn hash(&self) -> u64 {
        let distinct = self.0.iter().enumerate().filter(|(index, secret)| !self.0[..*index].contains(secret));
        let identities: Vec<_> = distinct.map(|(_, secret)| stable_identity(secret)).collect();
        if self.any() { short_hash(identities.iter().map(|identity| &identity[..])) } else { 0 }
    }

    /// The vendors that issued the keys, judged by their prefixes.
    pub fn issuers(&self) -> impl Iterator<Item = Kind> {
        self.0.iter().filter_map(|secret| Kind::issuer_of(secret))
    }

    pub fn has_tidegate_key(&self) -> bool {
        self.0.iter().any(|secret| is_tidegate_key(secret))
    }

    pub fn any(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn redact<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        let mut text = Cow::Borrowed(text);
        for secret in self.0.iter().filter(|secret| secret.len() >= MIN_SECRET_BYTES) {
            if memchr::memmem::find(&text, secret).is_none() {
                continue;
            }
            let (mut redacted, mut copied_to) = (Vec::new(), 0);
            for at in memchr::memmem::find_iter(&text, secret) {
                redacted.extend_from_slice(&text[copied_to..at]);
                redacted.extend_from_slice(b"[redacted]");
                copied_to = at + secret.len();
            }
            redacted.extend_from_slice(&text[copied_to..]);
            text = Cow::Owned(redacted);
        }
        text
    }

    pub fn redact_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.redact(text.as_bytes())).into_owned()
    }

    pub fn redact_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            if let Cow::Owned(redacted) = self.redact(value.as_bytes()) {
                *value = HeaderValue::try_from(redacted).unwrap_or(HeaderValue::from_static(""));
            }
        }
    }

    pub fn redact_reply(&self, headers: &mut HeaderMap, body: &mut Bytes) {
        self.redact_headers(headers);
        if let Cow::Owned(redacted) = self.redact(body) {
            *body = redacted.into();
            headers.remove(header::CONTENT_LENGTH);
        }
    }
}

/// Removes the keys that `presented_keys` finds, and the `QUOTA_SELECTORS`.
pub(crate) fn strip_credentials(head: &mut Parts) {
    for name in CREDENTIALS.iter().chain(&QUOTA_SELECTORS) {
        head.headers.remove(name);
    }
    if head.uri.query().is_some() {
        head.uri = with_query(head.uri.path().to_owned(), &head.uri, |name| name != "key").unwrap_or_default();
    }
}

/// The headers that the provider APIs need. Any other header could carry a credential meant for a proxy.
pub(crate) const PROTOCOL_HEADERS: [&str; 9] = [
    "content-type",
    "accept",
    "user-agent",
    "traceparent",
    "tracestate",
    "anthropic-version",
    "anthropic-beta",
    "openai-beta",
    "api-revision",
];

pub(crate) fn is_protocol_parameter(name: &str) -> bool {
    matches!(name, "alt" | "api-version" | "beta")
}

pub(crate) fn keep_only_protocol(head: &mut Parts) {
    let kept = head.headers.iter().filter(|(name, _)| PROTOCOL_HEADERS.contains(&name.as_str()));
    head.headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
    head.uri = with_query(head.uri.path().to_owned(), &head.uri, is_protocol_parameter).unwrap_or_default();
}

/// `path` with those parameters of `original` whose names pass `keep`.
pub(crate) fn with_query(mut path: String, original: &Uri, keep: impl Fn(&str) -> bool) -> Option<Uri> {
    let pairs = original.query().into_iter().flat_map(|query| query.split('&'));
    for (index, pair) in pairs.filter(|pair| pair.split('=').next().is_some_and(&keep)).enumerate() {
        path.extend([if index == 0 { "?" } else { "&" }, pair]);
    }
    path.try_into().ok()
}
