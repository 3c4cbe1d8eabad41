//! Finds what binds a request to the account or the model that served its earlier turns, and removes signed reasoning.

use bytes::Bytes;

use crate::Api;
use crate::json::{Node, Result, refuse};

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
    match Node::parse(body).and_then(Node::fields).map_or(Ok(false), protocol.find_binding) {
        Ok(false) => Binding::Free,
        Ok(true) => Binding::Reasoning,
        Err(what) => Binding::Account(what),
    }
}

/// Removes signed reasoning from a request's first `messages` messages, without changing its dialect.
pub fn without_reasoning(api: Api, body: &[u8], messages: usize) -> Result<Bytes> {
    let stripped = (api.protocol().without_reasoning)(&Node::parse(body)?.fields()?, messages)?;
    stripped.map_or_else(|| refuse("nothing is left without the reasoning"), |json| Ok(json.into()))
}
