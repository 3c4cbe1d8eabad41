//! The Tokio runtime that does one connection's I/O.
//!
//! A caller that waits for an answer runs the runtime itself, which saves two thread wake-ups for each round trip. A
//! background thread runs it the rest of the time, to receive notices.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{Notify, oneshot};

/// How long the background thread leaves the runtime to callers. A notice can be delayed by twice this.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(2);

pub struct IoRuntime {
    /// The background thread owns it, since a runtime cannot be dropped inside a Tokio task.
    runtime: Weak<Runtime>,
    handle: Handle,
    caller_waits: Arc<Notify>,
    /// Dropping it ends the background thread, which closes the socket.
    _close: oneshot::Sender<()>,
}

impl IoRuntime {
    pub fn start() -> std::io::Result<IoRuntime> {
        let (caller_waits, (_close, mut closed)) = (Arc::new(Notify::new()), oneshot::channel());
        let (send_runtime, started) = std::sync::mpsc::channel();
        let notify = caller_waits.clone();
        std::thread::Builder::new().name("tidegate-postgres".into()).spawn(move || {
            let runtime = match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => Arc::new(runtime),
                Err(error) => return drop(send_runtime.send(Err(error))),
            };
            drop(send_runtime.send(Ok((Arc::downgrade(&runtime), runtime.handle().clone()))));
            let mut is_open =
                async || tokio::select! { biased; _ = &mut closed => false, () = notify.notified() => true };
            while runtime.block_on(is_open()) {
                std::thread::sleep(BACKGROUND_PAUSE);
            }
        })?;
        let (runtime, handle) = started.recv().map_err(std::io::Error::other)??;
        Ok(IoRuntime { runtime, handle, caller_waits, _close })
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.handle.spawn(work);
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        // The caller may be inside a Tokio task, whose budget for polling is not refilled while it blocks.
        let work = tokio::task::unconstrained(work);
        // Such a caller cannot run a second runtime either.
        if Handle::try_current().is_err()
            && let Some(runtime) = self.runtime.upgrade()
        {
            self.caller_waits.notify_one();
            return runtime.block_on(work);
        }
        let _context = self.handle.enter();
        pollster::block_on(work)
    }
}
