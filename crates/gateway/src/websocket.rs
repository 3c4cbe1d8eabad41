//! Relays the messages of a WebSocket, and shows them to its meter.

use futures_util::{SinkExt, StreamExt};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tidegate_engine::SocketMeter;
use tokio::sync::Mutex;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

/// The protocol's limit.
const MAX_REASON_BYTES: usize = 123;
const READ_BUFFER_BYTES: usize = 16 << 10;

fn payload(message: &Message) -> Option<&[u8]> {
    match message {
        Message::Text(text) => Some(text.as_bytes()),
        Message::Binary(bytes) => Some(bytes),
        _ => None,
    }
}

/// Ends when either side has hung up.
pub(crate) async fn relay(caller: OnUpgrade, provider: OnUpgrade, meter: SocketMeter, max_message_bytes: usize) {
    let Ok((caller, provider)) = tokio::try_join!(caller, provider) else { return };
    let limit = Some(max_message_bytes);
    let config =
        WebSocketConfig::default().max_message_size(limit).max_frame_size(limit).read_buffer_size(READ_BUFFER_BYTES);
    let open = async |io, role| WebSocketStream::from_raw_socket(TokioIo::new(io), role, Some(config)).await.split();
    let ((to_caller, mut from_caller), (mut to_provider, mut from_provider)) =
        (open(caller, Role::Server).await, open(provider, Role::Client).await);
    let to_caller = Mutex::new(to_caller);
    // Each side's pings are answered here, and only data and closes are passed on.
    let upward = async {
        while let Some(message) = from_caller.next().await.transpose()? {
            match payload(&message).map(|payload| meter.hear_caller(payload)) {
                Some(Err(refusal)) => {
                    let reason = format!("Tidegate: {}", refusal.message);
                    let reason = reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into();
                    to_caller
                        .lock()
                        .await
                        .send(Message::Close(Some(CloseFrame { code: CloseCode::Policy, reason })))
                        .await?;
                    to_provider.close().await?;
                }
                Some(Ok(())) => to_provider.send(message).await?,
                None if message.is_close() => to_provider.send(message).await?,
                None => {}
            }
        }
        Ok::<_, Error>(())
    };
    let downward = async {
        while let Some(message) = from_provider.next().await.transpose()? {
            if payload(&message).map(|payload| meter.hear_provider(payload)).is_some() || message.is_close() {
                to_caller.lock().await.send(message).await?;
            }
        }
        Ok::<_, Error>(())
    };
    tokio::select! { _ = upward => {}, _ = downward => {} }
}
