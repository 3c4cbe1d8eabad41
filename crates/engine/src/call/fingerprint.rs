//! Identifies a call across runs of a program.

use bytes::Bytes;
use http::{HeaderValue, Request};
use tidegate_wire::{Api, Endpoint, canonical_request};

use super::{Caller, invalid, process_body};
use crate::credentials::QUOTA_SELECTORS;
use crate::hash::short_hash;
use crate::{Cipher, Engine, Refusal};

/// The request headers that change an answer. SDKs vary many of the others from call to call.
const ANSWER_HEADERS: [&str; 4] = ["anthropic-version", "anthropic-beta", "openai-beta", "api-revision"];

pub struct Fingerprint {
    /// Derived from what the call asks for.
    pub cipher: Cipher,
    /// A hash of the caller's credential and the server that it calls. It is salted with the request.
    pub account: u64,
}

impl Engine {
    /// `None` if the call has side effects at the provider, so that an earlier answer cannot stand in for it.
    pub async fn fingerprint(
        &self,
        endpoint: &Endpoint,
        api: Api,
        request: &Request<Bytes>,
    ) -> Result<Option<Fingerprint>, Refusal> {
        let (head, body) = request.clone().into_parts();
        let caller = Caller::identify(&self.settings, &head)?;
        let scan = self.scan_body(api, &body, &caller).await?;
        if !scan.replayable {
            return Ok(None);
        }
        let values = |name: &str| head.headers.get_all(name).iter().map(HeaderValue::as_bytes);

        let body_hash = process_body(&body, |body| canonical_request(body).map(|bytes| blake3::hash(&bytes))).await?;
        let mut query: Vec<_> = head.uri.query().unwrap_or_default().split('&').map(str::as_bytes).collect();
        query.retain(|pair| !pair.is_empty() && !pair.starts_with(b"key="));
        let options = ANSWER_HEADERS.map(|name| {
            values(name).flat_map(|list| list.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii).collect()
        });
        let mut material = [body_hash.as_bytes(), head.uri.path().as_bytes()].concat();
        for mut list in [query].into_iter().chain(options) {
            list.sort_unstable();
            material.push(b'\n');
            material.extend(list.join(&0));
        }

        let tenant = caller.tenant.to_le_bytes();
        let model = endpoint.model_in(&head.uri).or(scan.model.as_deref()).unwrap_or_default();
        // A route may have no provider in the caller's dialect.
        let provider = self.router.choose_provider(endpoint, model).ok();
        let server = provider
            .iter()
            .flat_map(|(index, model)| self.settings.providers[*index].address().into_iter().chain([model.as_bytes()]));
        let selectors = QUOTA_SELECTORS.iter().flat_map(|name| values(name.as_str()));
        let account = short_hash([&material[..], &tenant].into_iter().chain(server).chain(selectors));
        let cipher = Cipher::derive(&material).ok_or_else(|| invalid("no key can be derived from the request"))?;
        Ok(Some(Fingerprint { cipher, account }))
    }
}
