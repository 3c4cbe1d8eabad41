//! Relays WebSocket messages between the caller and the provider. A `SocketMeter` sees each message. It records
//! usage, and may refuse a message from the caller.

use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tidegate_engine::SocketMeter;
use tidegate_engine::keys::Grant;
use tokio::sync::Mutex;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::{Error, Message};

use super::frames::{close_message, config};
use crate::state::Shared;

fn payload(message: &Message) -> Option<&[u8]> {
    match message {
        Message::Text(text) => Some(text.as_bytes()),
        Message::Binary(bytes) => Some(bytes),
        _ => None,
    }
}

/// Relays messages until either side disconnects. `grant` is that of the handshake's Tidegate key.
pub async fn relay(
    shared: Arc<Shared>,
    grant: Option<Arc<Grant>>,
    caller: OnUpgrade,
    provider: OnUpgrade,
    meter: SocketMeter,
) {
    // A shutdown waits for this, as it does for a call in flight.
    let _draining = shared.draining.subscribe();
    let Ok((caller, provider)) = tokio::try_join!(caller, provider) else { return };
    let config = config(shared.state().engine.settings().max_body_bytes);
    let check = |message: &[u8]| {
        // The key may have been revoked since the handshake.
        if let Some((grant, keys)) = grant.as_ref().zip(shared.state().security.keys()) {
            keys.check_open_socket(grant)?;
        }
        meter.check_client_message(message)
    };
    let open = async |io, role| WebSocketStream::from_raw_socket(TokioIo::new(io), role, Some(config)).await.split();
    let (to_caller, mut from_caller) = open(caller, Role::Server).await;
    let (mut to_provider, mut from_provider) = open(provider, Role::Client).await;
    let to_caller = Mutex::new(to_caller);
    // Pings from either side are answered here. Only data and close frames are forwarded.
    let caller_to_provider = async {
        while let Some(message) = from_caller.next().await.transpose()? {
            match payload(&message).map(check) {
                Some(Err(refusal)) => {
                    to_caller.lock().await.send(close_message(CloseCode::Policy, &refusal.message)).await?;
                    to_provider.close().await?;
                }
                Some(Ok(())) => to_provider.send(message).await?,
                None if message.is_close() => to_provider.send(message).await?,
                None => {}
            }
        }
        Ok::<_, Error>(())
    };
    let provider_to_caller = async {
        while let Some(message) = from_provider.next().await.transpose()? {
            match payload(&message) {
                Some(payload) => meter.record_provider_message(payload),
                None if message.is_close() => {}
                None => continue,
            }
            to_caller.lock().await.send(message).await?;
        }
        Ok::<_, Error>(())
    };
    tokio::select! { _ = caller_to_provider => {}, _ = provider_to_caller => {} }
}
