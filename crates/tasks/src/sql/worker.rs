//! The SQL worker's API, for the language runtime that runs task code (the host) and for the application that starts
//! and watches runs.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tidegate_policy::Time;
use tokio::sync::{oneshot, watch};

use super::committer::Committer;
use super::driver::{Location, Notice, Origin};
use super::run_cache::RunCache;
use super::watchers::{Reply, TransitionPage, WatchRequest};
use crate::progress::Emitted;
use crate::{AttemptReport, Error, HostCommand, Name, Run, RunWithResult, Slot, Start, Until, WorkerHandle};

pub(super) const CLOSED: Error = Error::Closed("these tasks have been closed");

#[derive(Clone)]
pub struct Settings {
    pub location: Location,
    /// The worker claims only runs of these tasks.
    pub tasks: Vec<Name>,
    /// The most runs to keep in memory.
    pub concurrency: usize,
    /// How long another worker may be unresponsive before this one takes over its runs.
    pub lease: Duration,
    pub clock: fn() -> Time,
}

/// State shared between the host's threads and the committer's.
#[derive(Default)]
pub(super) struct WorkerState {
    pub runs: RunCache,
    pub starts: Vec<(Start, Reply<bool>)>,
    pub watch_requests: Vec<WatchRequest>,
    /// Wakes the committer at once.
    pub wake_requested: bool,
    /// Postgres has announced that a run has mail or needs a worker.
    pub has_work: bool,
    /// A run may have entered a state without the watchers being told.
    pub has_transitions: bool,
    /// Set once the worker is closing, to the time at which attempts are interrupted.
    pub closing: Option<Instant>,
    /// Why the worker accepts no more requests.
    pub stopped: Option<Error>,
    pub host_waker: Option<Waker>,
    /// The position of the store's last entry when the committer last checked.
    pub position: i64,
}

#[derive(Default)]
pub(super) struct WorkerInner {
    pub state: Mutex<WorkerState>,
    /// Set when the committer has stopped, with its error if it had one.
    pub exit_result: watch::Sender<Option<Result<(), Error>>>,
    /// It waits with `park`. A thread that waits in `parking_lot` stays in that library's global table, which a forked
    /// child inherits and can then deadlock on.
    committer: OnceLock<Thread>,
}

impl WorkerInner {
    fn wake_committer(&self) {
        self.committer.get().into_iter().for_each(Thread::unpark);
    }

    pub fn receive(&self, notice: Notice, origin: Origin) {
        match notice {
            Notice::Work => self.state.lock().has_work = true,
            Notice::Transition(_) if origin == Origin::Other => self.state.lock().has_transitions = true,
            // The committer tells the watchers of its own transitions.
            Notice::Transition(_) | Notice::Progress(_) => return,
        }
        self.wake_committer();
    }
}

/// A handle to a worker. Cloning it is cheap.
#[derive(Clone)]
pub struct Worker {
    inner: Arc<WorkerInner>,
    clock: fn() -> Time,
    process_id: u32,
}

impl Worker {
    /// Opens the store, blocking meanwhile, and starts to claim runs.
    pub fn open(settings: Settings) -> Result<Worker, Error> {
        let inner = Arc::<WorkerInner>::default();
        let (clock, committer) = (settings.clock, Committer::open(settings, inner.clone())?);
        let thread = std::thread::Builder::new().name("tidegate-store".into()).spawn(|| committer.run());
        let thread = thread.map_err(|error| Error::Store(format!("cannot start the store's thread: {error}")))?;
        inner.committer.get_or_init(|| thread.thread().clone()).unpark();
        Ok(Worker { inner, clock, process_id: std::process::id() })
    }

    fn change<T>(&self, change: impl FnOnce(&mut RunCache, Time) -> T) -> T {
        let mut shared = self.inner.state.lock();
        let runs = &mut shared.runs;
        let wake_state = |runs: &RunCache| (runs.urgent, runs.flush_delay(), runs.next_timer());
        let before = wake_state(runs);
        let value = change(runs, (self.clock)());
        let (wakes_committer, has_commands) = (wake_state(runs) != before, !runs.ready.is_empty());
        let host_waker = shared.host_waker.take_if(|_| has_commands);
        drop(shared);
        if wakes_committer {
            self.inner.wake_committer();
        }
        host_waker.into_iter().for_each(Waker::wake);
        value
    }

    /// Queues a request for the committer, and waits for its reply.
    async fn submit<T>(&self, enqueue: impl FnOnce(&mut WorkerState, Reply<T>)) -> Result<T, Error> {
        if self.is_inherited() {
            return Err(Error::Closed("these tasks belong to the process that this one was forked from"));
        }
        let (reply, receiver) = oneshot::channel();
        {
            let mut shared = self.inner.state.lock();
            if let Some(error) = &shared.stopped {
                return Err(error.clone());
            }
            enqueue(&mut shared, reply);
            self.inner.wake_committer();
        }
        receiver.await.unwrap_or(Err(CLOSED))
    }

    /// Creates a run, and returns once it is stored. Returns whether it is new.
    pub async fn start(&self, start: Start) -> Result<bool, Error> {
        self.submit(|shared, reply| shared.starts.push((start, reply))).await
    }

    pub async fn watch(&self, id: Name, until: Until) -> Result<RunWithResult, Error> {
        self.submit(|shared, reply| shared.watch_requests.push(WatchRequest::Run(id, until, reply))).await
    }

    /// The position of the newest entry in the store. Pass it to `transitions` to get only later transitions.
    pub fn position(&self) -> i64 {
        self.inner.state.lock().position
    }

    /// The next transitions, and the position after them.
    pub async fn transitions(&self, after: i64) -> Result<TransitionPage, Error> {
        self.submit(|shared, reply| shared.watch_requests.push(WatchRequest::Transitions(after, reply))).await
    }

    /// Waits until the worker has closed, or has given up on its store.
    pub async fn closed(&self) -> Result<(), Error> {
        if self.is_inherited() {
            return Ok(());
        }
        let mut exit_result = self.inner.exit_result.subscribe();
        exit_result.wait_for(Option::is_some).await.ok().and_then(|exit_result| exit_result.clone()).unwrap_or(Ok(()))
    }
}

impl WorkerHandle for Worker {
    fn is_inherited(&self) -> bool {
        self.process_id != std::process::id()
    }

    fn poll_commands(&self, cx: &mut Context) -> Poll<Option<Vec<HostCommand>>> {
        let mut shared = self.inner.state.lock();
        if !shared.runs.ready.is_empty() {
            return Poll::Ready(Some(std::mem::take(&mut shared.runs.ready)));
        }
        if self.inner.exit_result.borrow().is_some() {
            return Poll::Ready(None);
        }
        shared.host_waker = Some(cx.waker().clone());
        Poll::Pending
    }

    fn report_blocked(&self, slot: Slot, probe: u64) {
        self.change(|runs, now| runs.report_blocked(slot, probe, now));
    }

    fn close(&self, grace: Duration) {
        if !self.is_inherited() {
            let (mut shared, deadline) = (self.inner.state.lock(), Instant::now() + grace);
            (shared.closing, shared.wake_requested) = (shared.closing.into_iter().chain([deadline]).min(), true);
            drop(shared);
            self.change(RunCache::wind_down);
            self.inner.wake_committer();
        }
    }

    fn with_run(&self, slot: Slot, change: &mut dyn FnMut(&mut Run, Time)) {
        self.change(|runs, now| runs.with_run(slot, now, |run| change(run, now)));
    }

    fn emit(&self, slot: Slot, emitted: Emitted) {
        self.change(|runs, _| runs.emit(slot, emitted));
    }

    fn report_attempt(&self, slot: Slot, entry: u64, report: AttemptReport) {
        self.change(|runs, now| runs.with_run(slot, now, |run| run.report_attempt(entry, report, now)));
    }
}
