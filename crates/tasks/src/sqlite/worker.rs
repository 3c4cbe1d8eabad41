//! A worker, as its host and its program see it.

use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tidegate_policy::Time;
use tokio::sync::{oneshot, watch};

use super::committer::Committer;
use super::run_cache::RunCache;
use super::watchers::{Page, Reply, WatchRequest};
use crate::{AttemptReport, Ended, Error, HostCommand, Name, Run, Slot, Start, Until, WorkerHandle};

pub(super) const CLOSED: Error = Error::Closed("these tasks have been closed");

#[derive(Clone)]
pub struct Settings {
    pub data_dir: PathBuf,
    /// It takes up runs of these tasks alone.
    pub tasks: Vec<Name>,
    /// The most runs that it has in memory.
    pub concurrency: usize,
    /// How long another worker may be frozen before its runs are taken.
    pub lease: Duration,
    pub clock: fn() -> Time,
}

/// What the host's threads and the keeper's share.
#[derive(Default)]
pub(super) struct Shared {
    pub runs: RunCache,
    pub starts: Vec<(Start, Reply<bool>)>,
    pub wishes: Vec<WatchRequest>,
    /// The keeper has to look at once.
    pub nudged: bool,
    /// When attempts are interrupted, once the worker is closing.
    pub closing: Option<Instant>,
    /// Why nothing more is taken.
    pub stopped: Option<Error>,
    pub host: Option<Waker>,
    /// How far the store's entries went when the keeper last looked.
    pub position: i64,
}

pub(super) struct WorkerShared {
    pub shared: Mutex<Shared>,
    pub work: Condvar,
    /// Set when the keeper has ended, with its error if it had one.
    pub ended: watch::Sender<Option<Result<(), Error>>>,
}

/// Cloning it is cheap.
#[derive(Clone)]
pub struct Worker {
    link: Arc<WorkerShared>,
    clock: fn() -> Time,
    process: u32,
}

impl Worker {
    /// Opens the store and starts to take up runs. It blocks.
    pub fn open(settings: Settings) -> Result<Worker, Error> {
        let link =
            Arc::new(WorkerShared { shared: Mutex::default(), work: Condvar::new(), ended: watch::Sender::new(None) });
        let (clock, committer) = (settings.clock, Committer::open(settings, link.clone())?);
        let thread = std::thread::Builder::new().name("tidegate-store".into()).spawn(|| committer.run());
        thread.map_err(|error| Error::Store(format!("cannot start the store's thread: {error}")))?;
        Ok(Worker { link, clock, process: std::process::id() })
    }

    fn change<T>(&self, change: impl FnOnce(&mut RunCache, Time) -> T) -> T {
        let mut shared = self.link.shared.lock();
        let runs = &mut shared.runs;
        let needs = |runs: &RunCache| (runs.urgent, runs.is_dirty(), runs.next_timer());
        let before = needs(runs);
        let value = change(runs, (self.clock)());
        let (wakes_keeper, has_orders) = (needs(runs) != before, !runs.ready.is_empty());
        let host = shared.host.take_if(|_| has_orders);
        drop(shared);
        if wakes_keeper {
            self.link.work.notify_one();
        }
        host.into_iter().for_each(Waker::wake);
        value
    }

    fn ask<T: Send + 'static>(&self, put: impl FnOnce(&mut Shared, Reply<T>)) -> oneshot::Receiver<Result<T, Error>> {
        let (reply, answer) = oneshot::channel();
        if self.is_inherited() {
            let _ = reply.send(Err(Error::Closed("these tasks belong to the process that this one was forked from")));
            return answer;
        }
        let mut shared = self.link.shared.lock();
        match shared.stopped.clone() {
            Some(error) => drop(reply.send(Err(error))),
            None => put(&mut shared, reply),
        }
        self.link.work.notify_one();
        answer
    }

    /// Ends once the run is stored. Says whether it is new.
    pub async fn start(&self, start: Start) -> Result<bool, Error> {
        self.ask(|shared, reply| shared.starts.push((start, reply))).await.unwrap_or(Err(CLOSED))
    }

    pub async fn watch(&self, id: Name, until: Until) -> Result<Ended, Error> {
        self.ask(|shared, reply| shared.wishes.push(WatchRequest::Run(id, until, reply))).await.unwrap_or(Err(CLOSED))
    }

    /// Where [`transitions`](Worker::transitions) begins, for those from now on.
    pub fn position(&self) -> i64 {
        self.link.shared.lock().position
    }

    /// The next transitions, and the position after them.
    pub async fn transitions(&self, after: i64) -> Result<Page, Error> {
        self.ask(|shared, reply| shared.wishes.push(WatchRequest::Transitions(after, reply)))
            .await
            .unwrap_or(Err(CLOSED))
    }

    /// Ends when the worker has closed, or has given up on its store.
    pub async fn closed(&self) -> Result<(), Error> {
        if self.is_inherited() {
            return Ok(());
        }
        let mut ended = self.link.ended.subscribe();
        ended.wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone()).unwrap_or(Ok(()))
    }
}

impl WorkerHandle for Worker {
    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    fn poll_orders(&self, cx: &mut Context) -> Poll<Option<Vec<HostCommand>>> {
        let mut shared = self.link.shared.lock();
        if !shared.runs.ready.is_empty() {
            return Poll::Ready(Some(std::mem::take(&mut shared.runs.ready)));
        }
        if self.link.ended.borrow().is_some() {
            return Poll::Ready(None);
        }
        shared.host = Some(cx.waker().clone());
        Poll::Pending
    }

    fn settle(&self, slot: Slot, probe: u64) {
        self.change(|runs, now| runs.settle(slot, probe, now));
    }

    fn close(&self, grace: Duration) {
        if !self.is_inherited() {
            let (mut shared, deadline) = (self.link.shared.lock(), Instant::now() + grace);
            (shared.closing, shared.nudged) = (shared.closing.into_iter().chain([deadline]).min(), true);
            drop(shared);
            self.change(RunCache::wind_down);
            self.link.work.notify_one();
        }
    }

    fn with_run(&self, slot: Slot, change: &mut dyn FnMut(&mut Run, Time)) {
        self.change(|runs, now| runs.with_run(slot, now, |run| change(run, now)));
    }

    fn ended(&self, slot: Slot, entry: u64, report: AttemptReport) {
        self.change(|runs, now| runs.with_run(slot, now, |run| run.ended(entry, report, now)));
    }
}
