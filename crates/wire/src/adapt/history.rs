//! Finds what binds a request to the account or the model that served its earlier turns, and removes signed reasoning.

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;

use crate::Api;
use crate::apis::PLACEHOLDER_SIGNATURE;
use crate::json::{Fields, Result, refuse};
use crate::request::reference_hash;

const SIGNATURE_BYTES_COMPARED: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// Nothing binds the request.
    Free,
    /// Stored ids, files, server state or the results of provider-run tools, which only the original account can use.
    Account(&'static str),
    /// Signed or encrypted reasoning, or references to stored messages. The request can move once these are replaced.
    Reasoning,
}

pub fn binding_of(api: Api, body: &[u8]) -> Binding {
    let protocol = api.protocol();
    if !protocol.binding_markers.iter().any(|marker| marker.find(body).is_some()) {
        return Binding::Free;
    }
    match Fields::parse(body).map_or(Ok(false), protocol.find_binding) {
        Ok(false) => Binding::Free,
        Ok(true) => Binding::Reasoning,
        Err(what) => Binding::Account(what),
    }
}

/// Removes signed reasoning from a request's first `messages` messages, without changing its dialect.
pub fn without_reasoning(api: Api, body: &[u8], messages: usize) -> Result<Bytes> {
    let stripped = (api.protocol().without_reasoning)(&Fields::parse(body)?, messages)?;
    stripped.map_or_else(|| refuse("nothing is left without the reasoning"), |json| Ok(json.into()))
}

/// A digest of each signature in a request or a reply.
pub fn signature_digests(json: &[u8]) -> impl Iterator<Item = u64> {
    static FIELDS: LazyLock<[Finder; 3]> =
        LazyLock::new(|| ["\"signature\"", "\"encrypted_content\"", "\"thoughtSignature\""].map(Finder::new));
    let values =
        FIELDS.iter().flat_map(move |field| field.find_iter(json).map(|at| &json[at + field.needle().len()..]));
    values.filter_map(|rest| {
        let value = rest.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start().strip_prefix(b"\"")?;
        // Clients escape base64's punctuation in different ways, so only letters and digits count.
        let letters = value.iter().copied().take_while(|byte| *byte != b'"').filter(u8::is_ascii_alphanumeric);
        let start: Vec<_> = letters.take(SIGNATURE_BYTES_COMPARED).collect();
        (!start.is_empty() && !value.starts_with(PLACEHOLDER_SIGNATURE.as_bytes())).then(|| reference_hash(&start))
    })
}
