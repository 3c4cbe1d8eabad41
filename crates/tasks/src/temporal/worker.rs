//! The Temporal worker: caches runs between their turns, and connects them to the host.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tidegate_policy::Time;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::Instant;

use super::TemporalClient;
use super::blob_store::BlobStore;
use crate::chain::Head;
use crate::{
    Action, AttemptReport, AttemptSpec, Emitted, Error, HostCommand, Item, Name, Run, Slot, Transition, WorkerHandle,
};

/// How many transitions are kept for subscribers. One that falls further behind gets an error.
const MAX_TRANSITIONS: usize = 100_000;

pub type NotifyFn = Arc<dyn Fn(Item) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

#[derive(Clone)]
pub struct Settings {
    pub tasks: Vec<Name>,
    /// The most runs to keep in memory.
    pub concurrency: usize,
    /// How long an activity may go without a heartbeat before its worker counts as lost.
    pub lease: Duration,
    pub notify: Option<NotifyFn>,
}

impl Settings {
    /// The time between heartbeats, which is also how long a cancellation can take to arrive.
    pub fn heartbeat_interval(&self) -> Duration {
        self.lease / 6
    }
}

pub(super) struct CachedRun {
    pub run: Run,
    /// Set to `None` during a turn, so that a failed turn forces a reload from the history.
    pub between_turns: Option<BetweenTurns>,
    pub jobs: Vec<AttemptSpec>,
    pub interrupts: Vec<u64>,
    /// The host has been asked to report when the run's code blocks.
    pub awaiting_blocked_report: bool,
    /// The code is blocked until it gets another outcome.
    pub blocked: bool,
    pub changed: Arc<Notify>,
}

/// What a worker keeps from one turn of a run for the next.
pub(super) struct BetweenTurns {
    pub token: u64,
    pub since: Instant,
    pub head: Head,
    pub blobs: BlobStore,
    pub created_at: Time,
    pub declined_by: Vec<u64>,
}

#[derive(Default)]
pub(super) struct TurnCache {
    pub cached_runs: HashMap<Slot, CachedRun>,
    pub slots: HashMap<Name, Slot>,
    pub last_slot: Slot,
    pub commands: Vec<HostCommand>,
    /// The attempts that this worker is executing. Their runs may be on any worker.
    pub attempts: HashMap<Slot, oneshot::Sender<AttemptReport>>,
    /// Where each attempt emits. Its activity stops listening when it gives the attempt up.
    pub progress: HashMap<Slot, mpsc::WeakUnboundedSender<Emitted>>,
    pub transitions: VecDeque<Transition>,
    host_waker: Option<Waker>,
}

pub struct TemporalWorker {
    pub client: TemporalClient,
    pub settings: Settings,
    pub(super) id: u64,
    cache: Mutex<TurnCache>,
    /// Set once the worker is closing, to the time at which attempts are interrupted.
    pub(super) closing: watch::Sender<Option<Instant>>,
    exit_result: watch::Sender<Option<Result<(), Error>>>,
    /// How many transitions this worker has published.
    position: watch::Sender<i64>,
    process_id: u32,
}

impl TurnCache {
    pub fn new_slot(&mut self) -> Slot {
        self.last_slot += 1;
        self.last_slot
    }

    /// Applies `change` to the run and collects its actions. Does nothing if the run has been evicted.
    pub fn with_cached<T>(&mut self, slot: Slot, change: impl FnOnce(&mut CachedRun) -> T) -> Option<T> {
        let cached = self.cached_runs.get_mut(&slot)?;
        let value = change(cached);
        for action in cached.run.take_actions() {
            match action {
                Action::Execute(job) => cached.jobs.push(*job),
                Action::Interrupt(entry) => cached.interrupts.push(entry),
                action => self.commands.extend(HostCommand::from_action(action, slot, &cached.run)),
            }
        }
        Some(value)
    }

    pub fn evict(&mut self, slot: Slot) {
        if let Some(cached) = self.cached_runs.remove(&slot) {
            self.slots.remove(cached.run.id());
            self.commands.push(HostCommand::Drop { slot });
            cached.changed.notify_one();
        }
    }

    /// Caches a run. Evicts its earlier copy or else, if the cache is full, the run that has been idle longest.
    pub fn admit(&mut self, run: Run, capacity: usize) -> Slot {
        let waiting =
            self.cached_runs.iter().filter_map(|(slot, cached)| Some((cached.between_turns.as_ref()?.since, *slot)));
        let oldest = (self.cached_runs.len() >= capacity).then(|| waiting.min()).flatten().map(|(_, slot)| slot);
        self.slots.get(run.id()).copied().or(oldest).into_iter().for_each(|slot| self.evict(slot));
        let slot = self.new_slot();
        self.slots.insert(run.id().clone(), slot);
        let (jobs, interrupts, changed) = Default::default();
        let cached = CachedRun {
            run,
            between_turns: None,
            jobs,
            interrupts,
            awaiting_blocked_report: false,
            blocked: false,
            changed,
        };
        self.cached_runs.insert(slot, cached);
        slot
    }
}

impl TemporalWorker {
    pub fn new(client: TemporalClient, settings: Settings) -> TemporalWorker {
        let (cache, closing, exit_result, position) = Default::default();
        let (id, process_id) = (fastrand::u64(..), std::process::id());
        TemporalWorker { client, settings, id, cache, closing, exit_result, position, process_id }
    }

    pub(super) fn with_cache<T>(&self, change: impl FnOnce(&mut TurnCache) -> T) -> T {
        let mut cache = self.cache.lock();
        let value = change(&mut cache);
        let has_events = !cache.commands.is_empty() || self.exit_result.borrow().is_some();
        let host_waker = cache.host_waker.take_if(|_| has_events);
        drop(cache);
        host_waker.into_iter().for_each(Waker::wake);
        value
    }

    pub(super) fn publish(&self, cache: &mut TurnCache, transition: Transition) {
        cache.transitions.push_back(transition);
        cache.transitions.drain(..cache.transitions.len().saturating_sub(MAX_TRANSITIONS));
        self.position.send_modify(|position| *position += 1);
    }

    pub fn position(&self) -> i64 {
        *self.position.borrow()
    }

    /// The next transitions of runs on this worker, and the position after them.
    pub async fn transitions(&self, after: i64) -> Result<(Vec<Transition>, i64), Error> {
        let _ = self.position.subscribe().wait_for(|position| *position > after).await;
        self.with_cache(|cache| {
            let first = cache.transitions.len().checked_sub((self.position() - after) as usize);
            let first = first.ok_or(Error::Closed("transitions were missed, because they were not read in time"))?;
            Ok((cache.transitions.range(first..).cloned().collect(), self.position()))
        })
    }

    /// Completes when the worker starts to close.
    pub fn closing(&self) -> impl Future<Output = ()> + use<> {
        let mut closing = self.closing.subscribe();
        async move { drop(closing.wait_for(Option::is_some).await) }
    }

    /// Waits until the worker starts to close, and meanwhile wakes parked runs. The adapter runs this beside its SDK's
    /// workers, and shuts them down when it returns.
    pub async fn until_closing(&self) {
        let wake_parked = async {
            // This worker may have the code that parked runs wait for. If waking fails, a person can retry them.
            let _ = self.client.wake_parked(&self.settings.tasks).await;
            std::future::pending().await
        };
        tokio::select! { () = self.closing() => {}, () = wake_parked => {} }
    }

    /// Reports that the adapter's workers have stopped.
    pub fn end(&self, failure: Option<String>) {
        self.close(Duration::ZERO);
        let result = failure.map_or(Ok(()), |cause| Err(Error::Store(format!("the Temporal worker failed: {cause}"))));
        self.with_cache(|cache| {
            cache.slots.values().copied().collect::<Vec<_>>().into_iter().for_each(|slot| cache.evict(slot));
            self.exit_result.send_replace(Some(result));
        });
    }

    pub async fn closed(&self) -> Result<(), Error> {
        let mut exit_result = self.exit_result.subscribe();
        exit_result.wait_for(Option::is_some).await.ok().and_then(|exit_result| exit_result.clone()).unwrap_or(Ok(()))
    }

    pub(super) fn with_cached<T>(&self, slot: Slot, change: impl FnOnce(&mut CachedRun) -> T) -> Option<T> {
        self.with_cache(|cache| cache.with_cached(slot, change))
    }

    fn update_and_notify(&self, slot: Slot, change: impl FnOnce(&mut CachedRun, Time)) {
        self.with_cached(slot, |cached| {
            change(cached, (self.client.clock)());
            cached.changed.notify_one();
        });
    }
}

impl WorkerHandle for TemporalWorker {
    fn poll_commands(&self, cx: &mut Context) -> Poll<Option<Vec<HostCommand>>> {
        let mut cache = self.cache.lock();
        if !cache.commands.is_empty() || self.exit_result.borrow().is_some() {
            return Poll::Ready(Some(std::mem::take(&mut cache.commands)).filter(|commands| !commands.is_empty()));
        }
        cache.host_waker = Some(cx.waker().clone());
        Poll::Pending
    }

    fn with_run(&self, slot: Slot, change: &mut dyn FnMut(&mut Run, Time)) {
        self.update_and_notify(slot, |cached, now| {
            change(&mut cached.run, now);
            cached.blocked = false;
        });
    }

    fn report_blocked(&self, slot: Slot, probe: u64) {
        self.update_and_notify(slot, |cached, now| {
            cached.run.report_blocked(probe, now);
            (cached.awaiting_blocked_report, cached.blocked) = (false, cached.run.delivery_count() == Some(probe));
        });
    }

    fn report_attempt(&self, slot: Slot, _: u64, report: AttemptReport) {
        self.with_cache(|cache| cache.progress.remove(&slot).and(cache.attempts.remove(&slot)))
            .map(|attempt| attempt.send(report));
    }

    fn emit(&self, slot: Slot, emitted: Emitted) {
        self.cache.lock().progress.get(&slot).and_then(|sender| sender.upgrade()).map(|sender| sender.send(emitted));
    }

    fn close(&self, grace: Duration) {
        if !self.is_inherited() {
            self.closing
                .send_modify(|closing| *closing = closing.iter().copied().chain([Instant::now() + grace]).min());
        }
    }

    fn is_inherited(&self) -> bool {
        self.process_id != std::process::id()
    }
}
