//! Joining the fleet, leaving it, and the snapshots that keep its log short.

use std::sync::Arc;
use std::time::Duration;

use tidegate_policy::{Peers, Time};
use tidegate_store::{Position, Store, StoreError};
use tokio::time::{Instant, sleep};

use super::Limiter;
use super::log::{BatchKind, StoredSnapshot, decode, encode};
use super::replicator::Replicator;
use crate::{Event, Problem};

/// A snapshot is due after this many seconds or bytes of log. The log is kept back to the snapshot before it.
const SNAPSHOT_AFTER: (f64, usize) = (30.0, 32 << 20);
/// Seconds after which a snapshot that has failed is tried again.
const SNAPSHOT_RETRY: f64 = 5.0;
/// How long a store gets to come up when a replica starts, and how long the others get to greet it.
const STARTING: Duration = Duration::from_secs(10);
const GREETING: Duration = Duration::from_millis(400);

/// Seconds by which a snapshot can be from the future before a person should know.
const WRONGLY_AHEAD: f64 = 3600.0;

pub(super) struct SnapshotState {
    /// Bytes of log since the last snapshot.
    pub logged: usize,
    pub missed_entries: bool,
    saved: (Time, Position),
    forced: bool,
    retry_at: Option<Time>,
    /// Until when to look for what missed entries held in the snapshots of others, and when next.
    absorbing: Option<(Time, Time)>,
}

impl SnapshotState {
    pub fn new(now: Time) -> SnapshotState {
        SnapshotState {
            logged: 0,
            missed_entries: false,
            saved: (now, Position::default()),
            forced: false,
            retry_at: None,
            absorbing: None,
        }
    }

    pub fn absorb_soon(&mut self, now: Time) {
        self.absorbing = Some((now + 5.0, now));
    }

    /// The store may have lost something that this replica knows.
    pub fn save_soon(&mut self) {
        self.forced = true;
    }
}

impl Replicator {
    /// Reads the fleet's books from the store, and introduces this replica to the others.
    pub async fn join(fleet: Arc<Limiter>, store: Arc<dyn Store>) -> Result<Replicator, StoreError> {
        let give_up = Instant::now() + STARTING;
        let mut link = loop {
            match Replicator::load(&fleet, &store).await {
                Ok(Some(link)) => break link,
                Err(error) if error.permanent || Instant::now() > give_up => return Err(error),
                Ok(None) | Err(_) => sleep(Duration::from_millis(200)).await,
            }
        };
        let (greeted, give_up) = (fleet.now(), Instant::now() + GREETING);
        link.note = BatchKind::Hello;
        while link.exchange().await? || (!link.peers.all_heard_since(greeted) && Instant::now() < give_up) {
            sleep(Duration::from_millis(10)).await;
        }
        link.has_joined = true;
        Ok(link)
    }

    /// `None` if the log was cut while it was being read.
    async fn load(fleet: &Arc<Limiter>, store: &Arc<dyn Store>) -> Result<Option<Replicator>, StoreError> {
        let (position, saved) = match store.snapshot().await? {
            Some((position, bytes)) => (position, decode(&bytes)?),
            None => (Position::default(), StoredSnapshot::default()),
        };
        let store_time = store.exchange(fleet.me, &[], Position(u64::MAX >> 1, 0)).await?.now;
        fleet.shift_clock(store_time.max(saved.at) - fleet.now());
        if saved.at - store_time > WRONGLY_AHEAD {
            let hours = ((saved.at - store_time) / 3600.0).round();
            tracing::warn!(
                hours,
                "the store's clock was once ahead, and days and months now end early; emptying the store mends that"
            );
        }
        fleet.open_books(saved.limiter_state, true);
        let mut link = Replicator::new(fleet.clone(), store.clone(), saved.peers, position);
        while link.read_history().await? {}
        let unchanged = store.snapshot().await?.map_or(Position::default(), |(position, _)| position) == position;
        Ok(unchanged.then_some(link))
    }

    async fn read_history(&mut self) -> Result<bool, StoreError> {
        // Those who wrote it may be long gone, and get no reply.
        self.note = BatchKind::Plain;
        self.exchange().await
    }

    pub(super) async fn keep_up(&mut self) {
        let now = self.fleet.now();
        if std::mem::take(&mut self.upkeep.missed_entries) {
            self.fleet.observer.observe(&Event::EntriesMissed);
        }
        if let Some((until, _)) = self.upkeep.absorbing.filter(|(_, next)| now >= *next) {
            self.upkeep.absorbing = (now < until).then_some((until, now + 0.25));
            if let Err(error) = self.absorb_snapshot().await {
                self.note_failed_snapshot(&error);
            }
        }
        self.upkeep.forced |= self.upkeep.retry_at.take_if(|at| now >= *at).is_some();
        let SnapshotState { logged, saved: (at, position), forced, .. } = self.upkeep;
        let due = logged > SNAPSHOT_AFTER.1 || (logged > 0 && now - at > SNAPSHOT_AFTER.0);
        let my_job = self.peers.alive().all(|other| other > self.fleet.me);
        let settled = !self.fleet.lock().limiter_state.is_alone();
        if settled && (forced || (due && my_job)) {
            match self.save(if forced { Position::default() } else { position }, false).await {
                Err(error) => self.note_failed_snapshot(&error),
                Ok(()) if self.fleet.problems.clear(Problem::SnapshotFailed) => tracing::info!("snapshots work again"),
                Ok(()) => {}
            }
        }
    }

    fn note_failed_snapshot(&mut self, error: &StoreError) {
        self.fleet.problems.report(Problem::SnapshotFailed, &error.message);
        (self.upkeep.forced, self.upkeep.retry_at) = (false, Some(self.fleet.now() + SNAPSHOT_RETRY));
    }

    /// Takes in what the stored snapshot shows, and returns whose batches it includes.
    pub(super) async fn absorb_snapshot(&self) -> Result<Peers, StoreError> {
        let Some((_, bytes)) = self.store.snapshot().await? else { return Ok(Peers::default()) };
        let StoredSnapshot { limiter_state: theirs, peers, .. } = decode(&bytes)?;
        self.fleet.with_state(|limiter_state, now| limiter_state.absorb(theirs, now));
        Ok(peers)
    }

    async fn save(&mut self, keep_from: Position, leaving: bool) -> Result<(), StoreError> {
        if self.upkeep.forced || self.upkeep.absorbing.is_some() {
            // It may know what this replica does not, and is about to be replaced.
            self.absorb_snapshot().await?;
        }
        let (limiter_state, at) = self.seal(|limiter_state, now| (limiter_state.snapshot(now), now));
        let mut peers = self.peers.clone();
        peers.hear(self.fleet.me, self.written, at);
        if leaving {
            peers.said_goodbye(self.fleet.me);
        }
        (self.upkeep.logged, self.upkeep.saved, self.upkeep.forced) = (0, (at, self.position), false);
        // The copy of the books is large, and goes before the store makes copies of its own.
        let bytes = encode(&StoredSnapshot { at, limiter_state, peers });
        self.store.save_snapshot(self.position, bytes, keep_from).await
    }

    pub(super) async fn leave(mut self) {
        let farewell = async {
            while self.exchange().await? {}
            self.note = BatchKind::Goodbye;
            self.exchange().await?;
            self.fleet.change(|state, now| {
                state.has_left = true;
                state.limiter_state.forget(self.fleet.me, now);
            });
            // The last one out leaves a snapshot and no log.
            if self.peers.alive().next().is_none()
                && let Err(error) = self.save(self.position, true).await
            {
                self.note_failed_snapshot(&error);
            }
            Ok::<_, StoreError>(())
        };
        if let Err(error) = farewell.await {
            self.fleet.observer.observe(&Event::StoreDown { cause: &error.message });
        }
    }
}
