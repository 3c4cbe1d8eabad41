//! Converts between the Responses API over WebSocket and the same API over HTTP.
//!
//! A [`Create`] becomes a streamed request, and [`ResponseEvents`] turns the reply into the socket's events. A
//! [`History`] is the state that `previous_response_id` refers to.

mod client_event;
mod codex;
mod error;
mod history;
mod response_events;

pub use client_event::{Amendment, ClientEvent, Create};
pub use error::SocketError;
pub use history::History;
pub use response_events::{ResponseEvents, interrupt_result};

use crate::apis::common::history::to_object;
use crate::json::Json;

/// The text of a server event, which names its lane if the lane has a name.
fn on_lane(event: Json, lane: Option<&str>) -> String {
    event.with("stream_id", lane).as_str().to_owned()
}
