//! The state of one reservation, which a scope carries to its calls.

use crate::bound::Bound;
use crate::hub::HubState;
use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tidegate_engine::Engine;

pub(crate) struct Reserved {
    pub need: HeaderValue,
    /// `None` if the reservation is for whichever backend is called first.
    pub bound: Option<(Arc<Bound>, Arc<HubState>)>,
    pub generation: u64,
    /// Set once a call has been admitted with this need. Declaring it again after its last call would reserve it twice.
    pub declared: AtomicBool,
    pub outer: Option<Arc<Reserved>>,
    /// Where this reservation and its finished inner ones are held. A task's reservations can only be released
    /// together, so inner ones wait for the outermost.
    pub held_at: Mutex<Holders>,
}

pub(crate) type Holders = Vec<(Arc<Bound>, Arc<Engine>)>;

impl Reserved {
    /// The innermost reservation whose need still has to be declared, for `backend` if that is known.
    pub(crate) fn undeclared<'a>(innermost: Option<&'a Reserved>, backend: Option<&Bound>) -> Option<&'a Reserved> {
        let mut all = std::iter::successors(innermost, |reserved| reserved.outer.as_deref());
        all.find(|reserved| {
            !reserved.declared.load(Relaxed)
                && backend.zip(reserved.bound.as_ref()).is_none_or(|(bound, own)| bound.shares_quota_with(&own.0))
        })
    }

    pub(crate) fn header(&self) -> (HeaderName, HeaderValue) {
        (HeaderName::from_static("x-tidegate-reserve"), self.need.clone())
    }

    pub(crate) fn mark_declared_at(&self, bound: &Arc<Bound>, engine: &Arc<Engine>) {
        self.mark_declared();
        self.held_at.lock().extend(self.bound.is_none().then(|| (bound.clone(), engine.clone())));
    }

    pub(crate) fn mark_declared(&self) {
        self.declared.store(true, Relaxed);
    }
}
