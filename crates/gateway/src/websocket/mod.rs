//! Serves WebSockets. A socket for the Responses API ends at the gateway, and each `response.create` on it is run as a
//! streamed HTTP call, so it is governed like any other. Other sockets are relayed to the provider.

mod connection;
mod frames;
mod handshake;
mod lane;
mod relay;
mod upload;

pub use handshake::{accept, governed_endpoint};
pub use relay::relay;
