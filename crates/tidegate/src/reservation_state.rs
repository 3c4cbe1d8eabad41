//! The state of one reservation, which a scope carries to its calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use tidegate_engine::Engine;

use crate::hub::HubState;
use crate::resolved::ResolvedBackend;

pub(crate) struct ReservationState {
    pub need_header: HeaderValue,
    /// The backend that the reservation is for, and its hub. `None` means whichever backend is called first.
    pub target: Option<(Arc<ResolvedBackend>, Arc<HubState>)>,
    pub fork_count: u64,
    /// Set once a call with the `x-tidegate-reserve` header has succeeded, or the reservation is dropped. Later calls
    /// omit the header, since sending it after the reservation is used up would reserve the capacity again.
    pub is_header_done: AtomicBool,
    pub outer: Option<Arc<ReservationState>>,
    /// The backends on which this reservation, and nested ones that have ended, hold capacity. A task's reservations
    /// can only be released together, so nested ones are released with the outermost.
    pub backends: Mutex<Vec<(Arc<ResolvedBackend>, Arc<Engine>)>>,
}

impl ReservationState {
    /// Whether a call to `backend` should send this reservation's header. `None` stands for any backend.
    pub fn should_send_header(&self, backend: Option<&ResolvedBackend>) -> bool {
        !self.is_header_done.load(Relaxed)
            && backend.zip(self.target.as_ref()).is_none_or(|(backend, (target, _))| backend.shares_quota_with(target))
    }

    pub fn header(&self) -> (HeaderName, HeaderValue) {
        (HeaderName::from_static("x-tidegate-reserve"), self.need_header.clone())
    }

    /// Records that a call to `backend` made the reservation, so that it is later released there.
    pub fn record_made_at(&self, backend: &Arc<ResolvedBackend>, engine: &Arc<Engine>) {
        self.stop_sending_header();
        if self.target.is_none() {
            self.backends.lock().push((backend.clone(), engine.clone()));
        }
    }

    pub fn stop_sending_header(&self) {
        self.is_header_done.store(true, Relaxed);
    }
}
