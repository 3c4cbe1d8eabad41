//! The engine's thread, on which all model calls run.
//!
//! A call that is not polled would block others: a queued call runs its pool's timer, and a stream holds a concurrency
//! slot. So calls run on a dedicated thread, which always polls them and outlives the program's own runtimes.

use std::future::pending;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{MutexGuard, PoisonError, mpsc};
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tidegate_engine::{SqlitePause, close_for_fork};
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;

use crate::Error;

static RUNTIME: Mutex<Option<Handle>> = Mutex::new(None);
static FORK_COUNT: AtomicU64 = AtomicU64::new(0);
static FORKING: std::sync::Mutex<()> = std::sync::Mutex::new(());

/// How many forks led to this process. An engine or task that was created at a lower count must be neither used nor
/// dropped, since its sockets still belong to the parent process.
pub fn fork_count() -> u64 {
    FORK_COUNT.load(Relaxed)
}

pub(crate) fn handle() -> Result<Handle, Error> {
    let mut shared_handle = RUNTIME.lock();
    if let Some(handle) = &*shared_handle {
        return Ok(handle.clone());
    }
    let start = || -> std::io::Result<Handle> {
        let runtime = Builder::new_current_thread().enable_all().thread_name("tidegate").build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new().name("tidegate".into()).spawn(move || runtime.block_on(pending::<()>()))?;
        Ok(handle)
    };
    let handle = start().map_err(|error| Error::Engine(format!("cannot start Tidegate's thread: {error}")))?;
    Ok(shared_handle.insert(handle).clone())
}

/// Runs `work` on the engine's thread, where Tokio's timers are available. Does not start an engine.
pub fn spawn<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<Task<T>, Error> {
    Ok(Task::spawn(&handle()?, work))
}

/// Work on the engine's thread. Dropping it cancels the work.
pub struct Task<T> {
    work: JoinHandle<Result<T, Error>>,
    fork_count: u64,
}

impl<T: Send + 'static> Task<T> {
    pub(crate) fn spawn(runtime: &Handle, work: impl Future<Output = Result<T, Error>> + Send + 'static) -> Task<T> {
        Task { work: runtime.spawn(work), fork_count: fork_count() }
    }
}

impl<T> Task<T> {
    /// Whether the task was started in the parent process, before a fork.
    pub fn is_inherited(&self) -> bool {
        self.fork_count != fork_count()
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<T, Error>> {
        if self.is_inherited() {
            let message = "this call belongs to the process that this one was forked from";
            return Poll::Ready(Err(Error::Engine(message.into())));
        }
        let joined = ready!(Pin::new(&mut self.work).poll(cx));
        Poll::Ready(joined.unwrap_or_else(|error| Err(Error::Engine(format!("the engine stopped: {error}")))))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.work.abort();
        }
    }
}

/// Keeps the engine's thread paused at a point where it holds no lock. The parent drops it after the fork.
pub struct ForkGuard {
    _sqlite_pause: SqlitePause,
    _resume: mpsc::Sender<()>,
    _fork_lock: MutexGuard<'static, ()>,
}

/// Call just before `fork`. Blocks until the engine's thread has paused between tasks.
pub fn before_fork() -> ForkGuard {
    let fork_lock = FORKING.lock().unwrap_or_else(PoisonError::into_inner);
    let (resume, resumed) = mpsc::channel();
    let runtime = RUNTIME.lock().clone();
    if let Some(runtime) = runtime {
        // Both channels signal by dropping their sender. This task blocks the thread until `resume` is dropped.
        let (announce_pause, paused) = mpsc::channel::<()>();
        runtime.spawn(async move {
            drop(announce_pause);
            resumed.recv()
        });
        let _ = paused.recv();
    }
    ForkGuard { _sqlite_pause: close_for_fork(), _resume: resume, _fork_lock: fork_lock }
}

impl ForkGuard {
    /// Abandons the parent's engine. The child's next call starts a new one.
    pub fn in_child(self) {
        FORK_COUNT.fetch_add(1, Relaxed);
        std::mem::forget((RUNTIME.lock().take(), self._resume));
        fastrand::seed(fastrand::u64(..) ^ u64::from(std::process::id()));
    }
}
