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
    pub is_complete: bool,
    /// The reply is an earlier call's, read from the store.
    pub is_replayed: bool,
}

/// A hash of the tenant and the idempotency key, and a hash of the request's path and body.
pub(crate) type Id = (blake3::Hash, blake3::Hash);

#[derive(Default)]
pub(crate) struct InFlightKeys(pub Mutex<HashMap<Id, watch::Sender<PartialResponse>>>);

impl InFlightKeys {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

/// Removes a call from `InFlightKeys` when it is dropped. Otherwise requests with the same idempotency key, and a
/// graceful shutdown, would wait for ever.
pub(crate) struct InFlightGuard<'a>(pub &'a InFlightKeys, pub Id);

impl Drop for InFlightGuard<'_> {
    fn drop(&mut self) {
        let InFlightGuard(calls, id) = &*self;
        calls.0.lock().remove(id);
    }
}
