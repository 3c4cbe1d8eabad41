//! Accepts a WebSocket for the Responses API, with no request to a provider.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, CONNECTION, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Request};
use hyper::upgrade::OnUpgrade;
use tidegate_engine::{Payload, Refusal, Reply};
use tidegate_policy::Class;
use tidegate_wire::{Api, Endpoint, Operation, Product};
use tokio_tungstenite::tungstenite::handshake::server::create_response;

use super::connection;
use crate::state::Shared;

/// With the value `relay`, asks for the provider's own socket.
const MODE_HEADER: &str = "x-tidegate-websocket";
const BETA_HEADER: HeaderName = HeaderName::from_static("openai-beta");

/// If the request opens a socket that is governed, returns the endpoint of the calls on it.
pub fn governed_endpoint(endpoint: &Endpoint, head: &Parts) -> Option<Endpoint> {
    let is_governed = endpoint.operation == Operation::Counted(Product::WebSocket)
        && head.uri.path().trim_end_matches('/').ends_with("/responses")
        && !head.headers.get(MODE_HEADER).is_some_and(|mode| mode.as_bytes().eq_ignore_ascii_case(b"relay"));
    let call_endpoint = is_governed.then(|| Endpoint::of(&Method::POST, &head.uri, &head.headers))?;
    call_endpoint.filter(|endpoint| endpoint.operation == Operation::Governed(Api::Responses))
}

pub fn accept(shared: Arc<Shared>, endpoint: Endpoint, mut head: Parts) -> Result<Reply, Refusal> {
    let invalid = |why: &str| Refusal::new(Class::InvalidRequest, format!("cannot open a WebSocket: {why}"));
    let upgrade = head.extensions.remove::<OnUpgrade>();
    // Authorization removes the Tidegate key, and each call needs it again.
    shared.state().authorize_call(&mut head.clone())?;
    if head.headers.contains_key(MODE_HEADER) {
        return Err(invalid(&format!("{MODE_HEADER} must be `relay`, or be left out")));
    }
    let request = Request::from_parts(head, ());
    let reply = create_response(&request).map_err(|error| invalid(&error.to_string()))?;
    let upgrade = upgrade.ok_or_else(|| invalid("this connection cannot be upgraded"))?;
    let draining = shared.draining.subscribe();
    tokio::spawn(connection::serve(upgrade, shared, draining, endpoint, call_head(request.into_parts().0)));
    Ok(reply.map(|()| Payload::Whole(Bytes::new())))
}

/// Turns the handshake into the head of a streamed HTTP call.
fn call_head(mut head: Parts) -> Parts {
    head.method = Method::POST;
    let headers = &mut head.headers;
    let betas = headers.get_all(BETA_HEADER).iter().filter_map(|value| value.to_str().ok());
    let betas = betas.flat_map(|value| value.split(',')).map(str::trim);
    let betas = betas.filter(|beta| !beta.starts_with("responses_websockets")).collect::<Vec<_>>().join(", ");
    // One idempotency key cannot stand for all of a socket's calls.
    let is_for_handshake = |name: &&HeaderName| {
        matches!(name.as_str(), "upgrade" | "idempotency-key")
            || [CONNECTION, BETA_HEADER].contains(name)
            || ["sec-websocket-", "content-"].iter().any(|prefix| name.as_str().starts_with(prefix))
    };
    for name in headers.keys().filter(is_for_handshake).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    headers
        .extend(HeaderValue::try_from(betas).ok().filter(|betas| !betas.is_empty()).map(|betas| (BETA_HEADER, betas)));
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream"));
    head
}
