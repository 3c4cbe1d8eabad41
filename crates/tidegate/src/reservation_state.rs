//! The state of one reservation, which a scope carries to its calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use tidegate_engine::Engine;

use crate::hub::HubState;
use crate::resolved::ResolvedBackend;

pub(crate) struct ReservationState {
    pub need: HeaderValue,
    /// `None` if the reservation is for whichever backend is called first.
    pub target: Option<(Arc<ResolvedBackend>, Arc<HubState>)>,
    pub generation: u64,
    /// Set once a call with the `x-tidegate-reserve` header has succeeded. Later calls omit the header, since sending
    /// it after the reservation is used up would reserve the capacity again.
    pub is_declared: AtomicBool,
    pub outer: Option<Arc<ReservationState>>,
    /// The backends on which this reservation, and nested ones that have ended, hold capacity. A task's reservations
    /// can only be released together, so nested ones are released with the outermost.
    pub backends: Mutex<Vec<(Arc<ResolvedBackend>, Arc<Engine>)>>,
}

impl ReservationState {
    /// Whether a call to `backend` should send this reservation's header. `None` stands for any backend.
    pub fn needs_declaring(&self, backend: Option<&ResolvedBackend>) -> bool {
        !self.is_declared.load(Relaxed)
            && backend.zip(self.target.as_ref()).is_none_or(|(backend, (target, _))| backend.shares_quota_with(target))
    }

    pub fn header(&self) -> (HeaderName, HeaderValue) {
        (HeaderName::from_static("x-tidegate-reserve"), self.need.clone())
    }

    /// Like `mark_declared`. If the reservation had no target, also records where to release it.
    pub fn mark_declared_at(&self, backend: &Arc<ResolvedBackend>, engine: &Arc<Engine>) {
        self.mark_declared();
        if self.target.is_none() {
            self.backends.lock().push((backend.clone(), engine.clone()));
        }
    }

    pub fn mark_declared(&self) {
        self.is_declared.store(true, Relaxed);
    }
}
