//! Keys in requests: finding them, keeping them from the wrong provider, and blanking them out of replies.

use std::borrow::Cow;

use bytes::Bytes;
use http::header::{self, HeaderName};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Uri};

use crate::config::Kind;
use crate::keys::is_ours;
use crate::route::short_hash;

/// Anything shorter is a placeholder, such as `none`, and blanking it out would mangle ordinary words.
const SHORTEST_SECRET: usize = 8;
pub(crate) static CREDENTIALS: [HeaderName; 4] = [
    header::AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("api-key"),
    HeaderName::from_static("x-goog-api-key"),
];
/// One key can draw on several quotas, chosen by these.
pub(crate) static QUOTA_SELECTORS: [HeaderName; 3] = [
    HeaderName::from_static("openai-organization"),
    HeaderName::from_static("openai-project"),
    HeaderName::from_static("anthropic-workspace-id"),
];

/// The keys that went out with a request. Some providers echo a rejected one.
#[derive(Clone, Default)]
pub(crate) struct Secrets(Vec<Bytes>);

/// Whatever stands where the SDKs put a key.
pub(crate) fn presented<'a>(headers: &'a HeaderMap, uri: &'a Uri) -> impl Iterator<Item = &'a [u8]> {
    let in_headers = CREDENTIALS.iter().flat_map(|name| headers.get_all(name)).map(HeaderValue::as_bytes);
    let in_query =
        uri.query().into_iter().flat_map(|query| query.split('&')).filter_map(|pair| pair.strip_prefix("key="));
    let after_scheme = |value: &'a [u8]| memchr::memrchr(b' ', value).map_or(value, |space| &value[space + 1..]);
    in_headers.chain(in_query.map(str::as_bytes)).map(after_scheme)
}

impl Secrets {
    pub fn of(headers: &HeaderMap, uri: &Uri) -> Secrets {
        Secrets(presented(headers, uri).map(Bytes::copy_from_slice).collect())
    }

    /// Stands for whoever holds these keys. A client may send one key in two headers.
    pub fn hash(&self) -> u64 {
        let distinct = self.0.iter().enumerate().filter(|(index, secret)| !self.0[..*index].contains(secret));
        if self.any() { short_hash(distinct.map(|(_, secret)| &secret[..])) } else { 0 }
    }

    /// The vendors that their prefixes give away.
    pub fn issuers(&self) -> impl Iterator<Item = Kind> {
        self.0.iter().filter_map(|secret| Kind::issuer_of(secret))
    }

    pub fn has_tidegate_key(&self) -> bool {
        self.0.iter().any(|secret| is_ours(secret))
    }

    pub fn any(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn redact<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        let mut text = Cow::Borrowed(text);
        for secret in self.0.iter().filter(|secret| secret.len() >= SHORTEST_SECRET) {
            if memchr::memmem::find(&text, secret).is_none() {
                continue;
            }
            let (mut clean, mut copied) = (Vec::new(), 0);
            for at in memchr::memmem::find_iter(&text, secret) {
                clean.extend_from_slice(&text[copied..at]);
                clean.extend_from_slice(b"[redacted]");
                copied = at + secret.len();
            }
            if copied > 0 {
                clean.extend_from_slice(&text[copied..]);
                text = Cow::Owned(clean);
            }
        }
        text
    }

    pub fn redact_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.redact(text.as_bytes())).into_owned()
    }

    pub fn redact_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            if let Cow::Owned(clean) = self.redact(value.as_bytes()) {
                *value = HeaderValue::try_from(clean).unwrap_or(HeaderValue::from_static(""));
            }
        }
    }

    pub fn redact_reply(&self, headers: &mut HeaderMap, body: &mut Bytes) {
        self.redact_headers(headers);
        if let Cow::Owned(clean) = self.redact(body) {
            *body = clean.into();
            headers.remove(header::CONTENT_LENGTH);
        }
    }
}

/// Removes the caller's key, and what selects an account under it.
pub(crate) fn strip_credentials(head: &mut Parts) {
    for name in CREDENTIALS.iter().chain(&QUOTA_SELECTORS) {
        head.headers.remove(name);
    }
    if head.uri.query().is_some() {
        head.uri = with_query(head.uri.path().to_owned(), &head.uri, |name| name != "key").unwrap_or_default();
    }
}

/// Keeps only what the dialect itself needs. Any other header or parameter could be a credential for a proxy.
pub(crate) fn keep_only_protocol(head: &mut Parts) {
    const HEADERS: [&str; 8] = [
        "content-type",
        "accept",
        "user-agent",
        "traceparent",
        "tracestate",
        "anthropic-version",
        "anthropic-beta",
        "openai-beta",
    ];
    let kept = head.headers.iter().filter(|(name, _)| HEADERS.contains(&name.as_str()));
    head.headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
    let is_protocol = |name: &str| matches!(name, "alt" | "api-version" | "beta");
    head.uri = with_query(head.uri.path().to_owned(), &head.uri, is_protocol).unwrap_or_default();
}

/// `path` with those parameters of `original` whose names pass `keep`.
pub(crate) fn with_query(mut path: String, original: &Uri, keep: impl Fn(&str) -> bool) -> Option<Uri> {
    let pairs = original.query().into_iter().flat_map(|query| query.split('&'));
    for (index, pair) in pairs.filter(|pair| pair.split('=').next().is_some_and(&keep)).enumerate() {
        path.extend([if index == 0 { "?" } else { "&" }, pair]);
    }
    path.try_into().ok()
}
