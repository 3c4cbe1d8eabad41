//! The WebSocket settings and close frames that governed and relayed sockets share.

use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, WebSocketConfig};

/// The WebSocket protocol's limit on the reason in a close frame.
const MAX_REASON_BYTES: usize = 123;
const READ_BUFFER_BYTES: usize = 16 << 10;

pub fn config(max_message_bytes: usize) -> WebSocketConfig {
    let limit = Some(max_message_bytes);
    WebSocketConfig::default().max_message_size(limit).max_frame_size(limit).read_buffer_size(READ_BUFFER_BYTES)
}

pub fn close_message(code: CloseCode, why: &str) -> Message {
    let reason = format!("Tidegate: {why}");
    Message::Close(Some(CloseFrame { code, reason: reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into() }))
}
