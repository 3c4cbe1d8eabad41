//! The calls with an idempotency key that are running on this replica, and their replies so far.

use std::collections::HashMap;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use tokio::sync::watch;

/// The part of a reply that has arrived so far.
#[derive(Default)]
pub(crate) struct PartialResponse {
    pub head: Option<(StatusCode, HeaderMap)>,
    pub chunks: Vec<Bytes>,
    /// The last chunk has arrived.
    pub is_complete: bool,
    /// The reply is replayed from the store.
    pub is_replayed: bool,
}

pub(crate) type Id = (blake3::Hash, blake3::Hash);

#[derive(Default)]
pub(crate) struct InFlightKeys(pub Mutex<HashMap<Id, watch::Sender<PartialResponse>>>);

impl InFlightKeys {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

/// Removes a call from `InFlightKeys` however its task ends. Otherwise requests with the same idempotency key, and a
/// graceful shutdown, would wait for ever.
pub(crate) struct InFlightGuard<'a>(pub &'a InFlightKeys, pub Id);

impl Drop for InFlightGuard<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
