//! Joining the fleet, leaving it, and the snapshots that keep its log short.

use std::sync::Arc;
use std::time::Duration;

use tidegate_policy::{Peers, Time};
use tidegate_store::{Position, Store, StoreError};
use tokio::time::{Instant, sleep};

use super::Limiter;
use super::log::{BatchKind, StoredSnapshot};
use super::replicator::Replicator;
use crate::codec::{decode, encode};
use crate::{Event, Problem};

/// A snapshot is due after this many seconds, or this many bytes of log. Saving one trims the log up to the previous
/// snapshot.
const SNAPSHOT_AFTER_SECS: f64 = 30.0;
const SNAPSHOT_AFTER_BYTES: usize = 32 << 20;
const SNAPSHOT_RETRY_SECS: f64 = 5.0;
/// How long a starting replica waits for the store, and then for the other replicas to answer its hello.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(10);
const HELLO_TIMEOUT: Duration = Duration::from_millis(400);

/// A warning is logged if the stored snapshot is further ahead of the store's clock than this.
const CLOCK_AHEAD_WARNING_SECS: f64 = 3600.0;

#[derive(Default)]
pub(super) struct SnapshotState {
    /// Bytes of log since the last snapshot.
    pub logged_bytes: usize,
    pub missed_entries: bool,
    last_saved: (Time, Position),
    /// The next snapshot is saved at once, even if another replica is the one that usually saves them.
    forced: bool,
    retry_at: Option<Time>,
    /// Set while the stored snapshot is polled to recover missed entries: when polling ends, and when to poll next.
    merge_polling: Option<(Time, Time)>,
}

impl SnapshotState {
    pub fn new(now: Time) -> SnapshotState {
        SnapshotState { last_saved: (now, Position::default()), ..SnapshotState::default() }
    }

    pub fn merge_soon(&mut self, now: Time) {
        self.merge_polling = Some((now + 5.0, now));
    }

    /// Forces a snapshot, because the store may have lost state that this replica still has.
    pub fn save_soon(&mut self) {
        self.forced = true;
    }
}

impl Replicator {
    /// Loads the limiter state from the store, and announces this replica to the others.
    pub async fn join(limiter: Arc<Limiter>, store: Arc<dyn Store>) -> Result<Replicator, StoreError> {
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        let mut replicator = loop {
            match Replicator::load(&limiter, &store).await {
                Ok(Some(replicator)) => break replicator,
                Err(error) if error.permanent || Instant::now() > deadline => return Err(error),
                Ok(None) | Err(_) => sleep(Duration::from_millis(200)).await,
            }
        };
        let (hello_at, deadline) = (limiter.now(), Instant::now() + HELLO_TIMEOUT);
        replicator.next_kind = BatchKind::Hello;
        while replicator.exchange().await? || (!replicator.peers.all_heard_since(hello_at) && Instant::now() < deadline)
        {
            sleep(Duration::from_millis(10)).await;
        }
        replicator.has_joined = true;
        Ok(replicator)
    }

    /// Loads the snapshot and replays the log. Returns `None` if a new snapshot may have trimmed the log meanwhile.
    async fn load(limiter: &Arc<Limiter>, store: &Arc<dyn Store>) -> Result<Option<Replicator>, StoreError> {
        let (position, stored) = match store.snapshot().await? {
            Some((position, bytes)) => (position, decode(&bytes)?),
            None => (Position::default(), StoredSnapshot::default()),
        };
        let past_end_of_log = Position(u64::MAX >> 1, 0);
        let store_time = store.exchange(limiter.me, &[], past_end_of_log).await?.now;
        limiter.shift_clock(store_time.max(stored.at) - limiter.now());
        if stored.at - store_time > CLOCK_AHEAD_WARNING_SECS {
            let hours = ((stored.at - store_time) / 3600.0).round();
            let cause = "the store's clock was set too far ahead in the past";
            tracing::warn!(hours, "{cause}, so daily and monthly limits reset early; empty the store to fix this");
        }
        limiter.load_state(stored.limiter_state, true);
        let mut replicator = Replicator::new(limiter.clone(), store.clone(), stored.peers, position);
        while replicator.exchange().await? {
            // Do not answer a `Hello` in the log's history: its replica may have left.
            replicator.next_kind = BatchKind::Plain;
        }
        let unchanged = store.snapshot().await?.map_or(Position::default(), |(position, _)| position) == position;
        Ok(unchanged.then_some(replicator))
    }

    pub(super) async fn maintain_snapshots(&mut self) {
        let now = self.limiter.now();
        if std::mem::take(&mut self.snapshots.missed_entries) {
            self.limiter.observer.observe(&Event::EntriesMissed);
        }
        if let Some((until, _)) = self.snapshots.merge_polling.filter(|(_, next)| now >= *next) {
            self.snapshots.merge_polling = (now < until).then_some((until, now + 0.25));
            if let Err(error) = self.merge_stored_snapshot().await {
                self.note_failed_snapshot(&error);
            }
        }
        self.snapshots.forced |= self.snapshots.retry_at.take_if(|at| now >= *at).is_some();
        let SnapshotState { logged_bytes, last_saved: (at, position), forced, .. } = self.snapshots;
        let due = logged_bytes > SNAPSHOT_AFTER_BYTES || (logged_bytes > 0 && now - at > SNAPSHOT_AFTER_SECS);
        let is_snapshot_writer = self.peers.alive().all(|other| other > self.limiter.me);
        let is_in_fleet = !self.limiter.lock().limiter_state.is_partitioned();
        if is_in_fleet && (forced || (due && is_snapshot_writer)) {
            match self.save(if forced { Position::default() } else { position }, false).await {
                Err(error) => self.note_failed_snapshot(&error),
                Ok(()) if self.limiter.problems.clear(Problem::SnapshotFailed) => {
                    tracing::info!("snapshots work again")
                }
                Ok(()) => {}
            }
        }
    }

    fn note_failed_snapshot(&mut self, error: &StoreError) {
        self.limiter.problems.report(Problem::SnapshotFailed, &error.message);
        (self.snapshots.forced, self.snapshots.retry_at) = (false, Some(self.limiter.now() + SNAPSHOT_RETRY_SECS));
    }

    /// Merges the stored snapshot into the local state, and returns which replicas' batches it includes.
    pub(super) async fn merge_stored_snapshot(&self) -> Result<Peers, StoreError> {
        let Some((_, bytes)) = self.store.snapshot().await? else { return Ok(Peers::default()) };
        let StoredSnapshot { limiter_state: stored, peers, .. } = decode(&bytes)?;
        self.limiter.with_state(|limiter_state, now| limiter_state.absorb(stored, now));
        Ok(peers)
    }

    async fn save(&mut self, keep_from: Position, leaving: bool) -> Result<(), StoreError> {
        if self.snapshots.forced || self.snapshots.merge_polling.is_some() {
            // The stored snapshot may hold state that this replica lacks, so merge it before replacing it.
            self.merge_stored_snapshot().await?;
        }
        let (limiter_state, at) = self.flush_and_read(|limiter_state, now| (limiter_state.snapshot(now), now));
        let mut peers = self.peers.clone();
        peers.record_batch(self.limiter.me, self.last_batch_number, at);
        if leaving {
            peers.mark_departed(self.limiter.me);
        }
        self.snapshots.logged_bytes = 0;
        self.snapshots.last_saved = (at, self.position);
        self.snapshots.forced = false;
        // The state's copy is large. Moving it into a temporary frees it before the store copies the encoded bytes.
        let bytes = encode(&StoredSnapshot { at, limiter_state, peers });
        self.store.save_snapshot(self.position, bytes, keep_from).await
    }

    pub(super) async fn leave(mut self) {
        let final_exchange = async {
            while self.exchange().await? {}
            self.next_kind = BatchKind::Goodbye;
            self.exchange().await?;
            self.limiter.change(|state, now| {
                state.has_left = true;
                state.limiter_state.forget(self.limiter.me, now);
            });
            // The last replica to leave saves a snapshot and trims the log.
            if self.peers.alive().next().is_none()
                && let Err(error) = self.save(self.position, true).await
            {
                self.note_failed_snapshot(&error);
            }
            Ok::<_, StoreError>(())
        };
        if let Err(error) = final_exchange.await {
            self.limiter.observer.observe(&Event::StoreDown { cause: &error.message });
        }
    }
}
