//! Tells waiting calls and background jobs that the engine is draining.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

#[derive(Default)]
pub(crate) struct Shutdown {
    has_begun: AtomicBool,
    notify: Notify,
}

impl Shutdown {
    pub fn begin(&self) {
        self.has_begun.store(true, SeqCst);
        self.notify.notify_waiters();
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.load(SeqCst)
    }

    /// Completes at the next `begin`. Create this future before checking `has_begun`, so that a `begin` in between is
    /// not missed.
    pub fn notified(&self) -> Notified<'_> {
        self.notify.notified()
    }
}
