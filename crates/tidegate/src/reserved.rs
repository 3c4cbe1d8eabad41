//! The state of one reservation, which a scope carries to its calls.

use crate::bound::ResolvedBackend;
use crate::hub::HubState;
use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tidegate_engine::Engine;

pub(crate) struct ReservationState {
    pub need: HeaderValue,
    /// `None` if the reservation is for whichever backend is called first.
    pub resolved: Option<(Arc<ResolvedBackend>, Arc<HubState>)>,
    pub generation: u64,
    /// Set once a call with the `x-tidegate-reserve` header has been admitted. Later calls omit the header, since
    /// sending it after the reservation is used up would reserve the capacity again.
    pub declared: AtomicBool,
    pub outer: Option<Arc<ReservationState>>,
    /// The backends on which this reservation, and nested ones that have ended, hold capacity. A task's reservations
    /// can only be released together, so nested ones are released with the outermost.
    pub backends: Mutex<ReservedBackends>,
}

pub(crate) type ReservedBackends = Vec<(Arc<ResolvedBackend>, Arc<Engine>)>;

impl ReservationState {
    /// The innermost reservation whose header has yet to be sent. If `backend` is given, skips those for other quotas.
    pub(crate) fn undeclared<'a>(
        innermost: Option<&'a ReservationState>,
        backend: Option<&ResolvedBackend>,
    ) -> Option<&'a ReservationState> {
        let mut reservations = std::iter::successors(innermost, |reserved| reserved.outer.as_deref());
        reservations.find(|reserved| {
            !reserved.declared.load(Relaxed)
                && backend
                    .zip(reserved.resolved.as_ref())
                    .is_none_or(|(resolved, target)| resolved.shares_quota_with(&target.0))
        })
    }

    pub(crate) fn header(&self) -> (HeaderName, HeaderValue) {
        (HeaderName::from_static("x-tidegate-reserve"), self.need.clone())
    }

    pub(crate) fn mark_declared_at(&self, resolved: &Arc<ResolvedBackend>, engine: &Arc<Engine>) {
        self.mark_declared();
        self.backends.lock().extend(self.resolved.is_none().then(|| (resolved.clone(), engine.clone())));
    }

    pub(crate) fn mark_declared(&self) {
        self.declared.store(true, Relaxed);
    }
}
