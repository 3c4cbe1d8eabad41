//! Requests that Tidegate makes itself, to learn what a provider has done for a caller.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::{ACCEPT_ENCODING, HOST};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri};
use http_body_util::BodyExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Billing;
use crate::Payload;
use crate::credentials::{PROTOCOL_HEADERS, QUOTA_SELECTORS, Secrets, is_protocol_parameter, with_query};
use crate::route::{Target, set_api_key};

const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The size limit for a reply, or for one line of a file.
const MAX_DOCUMENT_BYTES: usize = 256 << 20;

/// The provider, query and headers that one caller used. They may hold its API key, so they are kept only in memory.
#[derive(Clone)]
pub(crate) struct RequestTemplate {
    pub provider: usize,
    /// Only its query is used.
    uri: Uri,
    headers: HeaderMap,
}

/// The non-secret part of a [`RequestTemplate`], which is stored with a job.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredRequestTemplate {
    query: String,
    headers: Vec<(String, String)>,
    /// The provider was called with the caller's API key, which the configuration does not have.
    pub needs_callers_key: bool,
}

/// A failed poll, with the HTTP status if the provider answered.
pub(super) struct PollError(pub Option<StatusCode>);

/// Whether an id from a provider or a caller is safe to put in a path unescaped.
pub(super) fn is_plain_id(id: &str) -> bool {
    let is_plain = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.=".contains(&b))
    };
    id.len() <= 512 && id.split('/').all(is_plain)
}

impl RequestTemplate {
    pub fn for_target(target: &Target) -> RequestTemplate {
        let mut headers = target.headers.clone();
        for name in ["content-length", "content-type", "accept", "idempotency-key", "traceparent"] {
            headers.remove(name);
        }
        let is_kept = |name: &str| name == "key" || (name != "alt" && is_protocol_parameter(name));
        let uri = with_query("/".into(), &target.uri, is_kept).unwrap_or_default();
        RequestTemplate { provider: target.provider_index, uri, headers }
    }

    pub(super) fn stored(&self, billing: &Billing) -> StoredRequestTemplate {
        let is_kept =
            |name: &str| PROTOCOL_HEADERS.contains(&name) || QUOTA_SELECTORS.iter().any(|selector| selector == name);
        let kept = self.headers.iter().filter(|(name, _)| is_kept(name.as_str()));
        StoredRequestTemplate {
            query: with_query("/".into(), &self.uri, is_protocol_parameter).unwrap_or_default().to_string(),
            headers: kept.filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.into()))).collect(),
            needs_callers_key: billing.settings.providers[self.provider].key.is_none()
                && Secrets::of(&self.headers, &self.uri).any(),
        }
    }

    pub(super) fn restore(
        stored: &StoredRequestTemplate,
        billing: &Billing,
        provider: usize,
    ) -> Option<RequestTemplate> {
        let header = |(name, value): &(String, String)| Some((name.parse().ok()?, value.parse().ok()?));
        let mut headers: HeaderMap = stored.headers.iter().filter_map(header).collect();
        headers.insert(HOST, billing.settings.providers[provider].base.authority().parse().ok()?);
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        (!stored.needs_callers_key).then_some(RequestTemplate { provider, uri: stored.query.parse().ok()?, headers })
    }

    /// Downloads `path`. After each chunk, `on_chunk` gets the buffer and the offset of the new bytes, and may consume
    /// from the buffer. Returns what is left.
    async fn read(
        &self,
        billing: &Billing,
        path: &str,
        mut on_chunk: impl FnMut(&mut BytesMut, usize),
    ) -> Result<Bytes, PollError> {
        let mut request = Request::new(Payload::Whole(Bytes::new()));
        let query = self.uri.query().map(|query| [if path.contains('?') { "&" } else { "?" }, query].concat());
        let uri = [path, query.as_deref().unwrap_or_default()].concat().parse().map_err(|_| PollError(None))?;
        *request.headers_mut() = self.headers.clone();
        let provider = &billing.settings.providers[self.provider];
        request.headers_mut().extend(provider.headers.clone());
        if let Some(key) = &provider.key {
            if let Some(login) = key.login() {
                login.ready().await.map_err(|_| PollError(None))?;
            }
            set_api_key(key, &uri, request.headers_mut());
        }
        *request.uri_mut() = uri;
        let sent = timeout(READ_TIMEOUT, billing.origins[self.provider].send(request, || ())).await;
        let (head, mut download) = sent.ok().and_then(Result::ok).ok_or(PollError(None))?.into_parts();
        if !head.status.is_success() {
            return Err(PollError(Some(head.status)));
        }
        let mut buffer = BytesMut::new();
        while let Some(frame) = timeout(READ_TIMEOUT, download.frame()).await.map_err(|_| PollError(None))? {
            let new_offset = buffer.len();
            buffer.extend_from_slice(&frame.map_err(|_| PollError(None))?.into_data().unwrap_or_default());
            on_chunk(&mut buffer, new_offset);
            if buffer.len() > MAX_DOCUMENT_BYTES {
                return Err(PollError(None));
            }
        }
        Ok(buffer.freeze())
    }

    pub(super) async fn get(&self, billing: &Billing, path: &str) -> Result<Bytes, PollError> {
        self.read(billing, path, |_, _| ()).await
    }

    /// Calls `on_line` for every non-blank line. Buffers one line at a time, since a batch's files can be gigabytes.
    pub(super) async fn get_lines(
        &self,
        billing: &Billing,
        path: &str,
        mut on_line: impl FnMut(&[u8]),
    ) -> Result<(), PollError> {
        let mut emit_lines = |text: &[u8]| {
            let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
            text.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty()).for_each(&mut on_line);
        };
        let take_complete_lines = |buffer: &mut BytesMut, new_offset: usize| {
            if let Some(end) = memchr::memrchr(b'\n', &buffer[new_offset..]) {
                emit_lines(&buffer.split_to(new_offset + end + 1));
            }
        };
        let last = self.read(billing, path, take_complete_lines).await?;
        emit_lines(&last);
        Ok(())
    }
}
