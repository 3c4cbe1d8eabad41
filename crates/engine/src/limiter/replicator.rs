//! Writes this replica's buffered changes to the shared log in batches, and applies the others' batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tidegate_policy::{Applied, BatchStatus, LimiterState, Peers, Time};
use tidegate_store::{Batch, MAX_BATCHES_PER_READ, Position, Store, StoreError, Tail};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::log::{BatchKind, LogBatch};
use super::membership::SnapshotState;
use super::{Limiter, PendingConfirmation};
use crate::background::catch_panic;
use crate::codec::decode;
use crate::{Event, Problem};

/// How often the log is polled: while calls wait and other replicas exist, while the fleet is busy, and otherwise.
const POLL_INTERVAL_WAITING: Duration = Duration::from_millis(4);
const POLL_INTERVAL_BUSY: Duration = Duration::from_millis(25);
const POLL_INTERVAL_IDLE: Duration = Duration::from_millis(200);
/// How long the fleet counts as busy after a log entry.
const BUSY_WINDOW_SECS: f64 = 10.0;
const HEARTBEAT_SECS: f64 = 1.0;
/// If the store fails, the batches from this many seconds before its last successful round trip are sent again.
const RESEND_WINDOW_SECS: f64 = 2.0;
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// The maximum bytes buffered while the store is unreachable, and the maximum sent in one exchange.
const MAX_UNSENT_BYTES: usize = 64 << 20;
const MAX_EXCHANGE_BYTES: usize = 2 << 20;
/// After an outage, a replica keeps to its share of limits for this long, or until all the others have reported.
const REJOIN_TIMEOUT_SECS: f64 = 3.0;
/// If the local clock lags the store's by more than this, it jumps forward. Any other difference is corrected
/// gradually, by `SLEW_RATE` seconds per second.
const CLOCK_STEP_SECS: f64 = 2.0;
const SLEW_RATE: f64 = 0.01;

/// One of this replica's batches that has not been read back from the log yet.
struct UnconfirmedBatch {
    number: u64,
    admitted: usize,
    pending_confirmations: Vec<PendingConfirmation>,
}

pub(crate) struct Replicator {
    pub(super) limiter: Arc<Limiter>,
    pub(super) store: Arc<dyn Store>,
    pub(super) peers: Peers,
    pub(super) position: Position,
    pub(super) snapshots: SnapshotState,
    pub(super) last_batch_number: u64,
    /// The kind of the next batch to be written.
    pub(super) next_kind: BatchKind,
    /// When the store last became reachable. `None` during an outage.
    pub(super) connected_since: Option<Time>,
    pub(super) has_joined: bool,
    /// When the clock last jumped, and by how many seconds.
    last_clock_jump: Option<(Time, f64)>,
    epoch: Option<u64>,
    unsent: VecDeque<Batch>,
    /// Batches that were stored but that other replicas may not have read yet. They are resent after a failure.
    recent: VecDeque<(Time, Batch)>,
    unconfirmed: VecDeque<UnconfirmedBatch>,
    last_write: Time,
    last_entry: Time,
    last_exchange: Time,
}

impl Replicator {
    pub const TASK: &str = "shares limits and spending";

    pub(super) fn new(limiter: Arc<Limiter>, store: Arc<dyn Store>, peers: Peers, position: Position) -> Replicator {
        Replicator {
            snapshots: SnapshotState::new(limiter.now()),
            limiter,
            store,
            peers,
            position,
            last_batch_number: 0,
            next_kind: BatchKind::Plain,
            connected_since: Some(Time::default()),
            has_joined: false,
            last_clock_jump: None,
            epoch: None,
            unsent: VecDeque::new(),
            recent: VecDeque::new(),
            unconfirmed: VecDeque::new(),
            last_write: Time::default(),
            last_entry: Time::default(),
            last_exchange: Time::default(),
        }
    }

    pub async fn run(mut self, closing: CancellationToken) {
        loop {
            // Calls depend on this task, so it treats a panic as an outage and keeps running.
            let result = catch_panic(self.exchange_and_maintain()).await.unwrap_or_else(|message| {
                self.limiter.problems.report(Problem::Panicked(Replicator::TASK), &message);
                Err(StoreError { message, permanent: false })
            });
            let has_more = result.inspect_err(|error| self.handle_outage(error)).unwrap_or(false);
            tokio::select! {
                biased;
                () = closing.cancelled() => return self.leave().await,
                () = self.wait_for_work(), if !has_more => {}
                () = std::future::ready(()), if has_more => {}
            }
        }
    }

    async fn exchange_and_maintain(&mut self) -> Result<bool, StoreError> {
        let has_more = self.exchange().await?;
        self.maintain_snapshots().await;
        Ok(has_more)
    }

    /// Waits until there is something urgent to write, or the next poll is due.
    async fn wait_for_work(&self) {
        if self.connected_since.is_none() {
            return sleep(RETRY_DELAY).await;
        }
        let since = Instant::now();
        loop {
            let interval = {
                let state = self.limiter.lock();
                let ((has_entries, urgent), has_peers) = (state.limiter_state.unwritten(), state.health.replicas > 1);
                let has_urgent_entries = !state.pending_confirmations.is_empty() || (urgent && has_peers);
                if has_urgent_entries || self.next_kind != BatchKind::Plain {
                    return;
                } else if has_peers && !(state.wait_slots.is_empty() && state.budget_queues.is_empty()) {
                    POLL_INTERVAL_WAITING
                } else if has_entries || (has_peers && self.limiter.now() - self.last_entry < BUSY_WINDOW_SECS) {
                    POLL_INTERVAL_BUSY
                } else {
                    POLL_INTERVAL_IDLE
                }
            };
            tokio::select! {
                biased;
                () = sleep_until(since + interval) => return,
                () = self.limiter.wake_replicator.notified() => {}
            }
        }
    }

    /// Moves the unwritten entries into a batch, and calls `read_state` on the state under the same lock.
    pub(super) fn flush_and_read<T>(&mut self, read_state: impl FnOnce(&LimiterState, Time) -> T) -> T {
        let kind = std::mem::replace(&mut self.next_kind, BatchKind::Plain);
        let mut state = self.limiter.lock();
        let now = self.limiter.now();
        if matches!(kind, BatchKind::Announcing | BatchKind::Hello) {
            state.limiter_state.announce(now);
        }
        let admitted = state.limiter_state.admitted_since_flush();
        let pending_confirmations = std::mem::take(&mut state.pending_confirmations);
        let entries = state.limiter_state.take_unwritten();
        let result = read_state(&state.limiter_state, now);
        let needs_heartbeats = state.health.replicas > 1 || state.in_flight + state.wait_slots.len() > 0;
        let heartbeat_due =
            needs_heartbeats && self.connected_since.is_some() && now - self.last_write >= HEARTBEAT_SECS;
        if entries.is_empty() && pending_confirmations.is_empty() && kind == BatchKind::Plain && !heartbeat_due {
            return result;
        }
        state.unconfirmed += admitted;
        state.has_unsent |= !entries.is_empty();
        drop(state);
        self.last_batch_number += 1;
        self.last_write = now;
        self.last_entry = if entries.is_empty() { self.last_entry } else { now };
        let body = LogBatch { at: now, kind, entries }.encode();
        self.snapshots.logged_bytes += body.len();
        let number = self.last_batch_number;
        self.unsent.push_back(Batch { author: self.limiter.me, number, body });
        self.unconfirmed.push_back(UnconfirmedBatch { number, admitted, pending_confirmations });
        result
    }

    /// Sends pending batches and reads new ones in one round trip. Returns whether there is more to send or read.
    pub(super) async fn exchange(&mut self) -> Result<bool, StoreError> {
        self.flush_and_read(|_, _| ());
        let sizes =
            self.unsent.iter().scan(0, |before, batch| Some(std::mem::replace(before, *before + batch.body.len())));
        let count = sizes.take_while(|before| *before < MAX_EXCHANGE_BYTES).take(MAX_BATCHES_PER_READ).count();
        let requested_at = self.limiter.now();
        let tail = self.store.exchange(self.limiter.me, &self.unsent.make_contiguous()[..count], self.position).await?;
        self.recent.extend(self.unsent.drain(..count).map(|batch| (requested_at, batch)));
        if count > 0 && self.unsent.is_empty() {
            self.limiter.lock().has_unsent = false;
        }
        // With no other replica to resend to, a negative window drops every batch.
        let resend_window = if self.peers.alive().next().is_some() { RESEND_WINDOW_SECS } else { -1.0 };
        while self.recent.pop_front_if(|(sent, _)| requested_at - *sent > resend_window).is_some() {}
        self.sync_clock(requested_at, tail.now);
        if self.connected_since.is_none() {
            (self.connected_since, self.next_kind) = (Some(self.limiter.now()), BatchKind::Hello);
            self.snapshots.save_soon();
            self.limiter.lock().health.store_reachable = true;
            self.limiter.observer.observe(&Event::StoreBack);
        }
        let emptied = self.epoch.replace(tail.epoch).is_some_and(|epoch| epoch != tail.epoch);
        if emptied {
            self.limiter.observer.observe(&Event::StoreEmptied { epoch: tail.epoch });
        }
        if emptied || tail.rewound {
            // Read the log again from its start. Batch numbers identify the duplicates.
            (self.position, self.next_kind) = (Position::default(), BatchKind::Hello);
            self.snapshots.save_soon();
            return Ok(true);
        }
        if tail.trimmed {
            // The log was trimmed past this replica's position while it was idle or suspended.
            let peers = self.merge_stored_snapshot().await?;
            self.peers.absorb(&peers, self.limiter.me);
            self.next_kind = BatchKind::Hello;
        }
        let has_more = tail.batches.len() == MAX_BATCHES_PER_READ || !self.unsent.is_empty();
        self.apply_tail(tail);
        if !has_more {
            self.check_peer_liveness();
        }
        Ok(has_more)
    }

    fn sync_clock(&mut self, requested_at: Time, store_time: Time) {
        let now = self.limiter.now();
        let lag = store_time - (requested_at + (now - requested_at) / 2.0);
        let elapsed = now.since(self.last_exchange).min(10.0);
        self.last_exchange = now;
        // Never step the clock back: rate-limit buckets would stop refilling until it caught up.
        if store_time - now > CLOCK_STEP_SECS {
            self.step_clock(store_time - now);
        } else if now - requested_at < 0.25 {
            self.limiter.shift_clock(lag.clamp(-SLEW_RATE * elapsed, SLEW_RATE * elapsed));
        }
    }

    /// Moves the clock forward without expiring leases or heartbeats.
    fn step_clock(&mut self, seconds: f64) {
        let mut state = self.limiter.lock();
        self.limiter.shift_clock(seconds);
        state.limiter_state.postpone_leases(seconds);
        if self.has_joined {
            let now = self.limiter.now();
            (self.connected_since, self.last_clock_jump) = (self.connected_since.map(|_| now), Some((now, seconds)));
        }
    }

    fn apply_tail(&mut self, tail: Tail) {
        let mut applied = Applied::default();
        for (position, batch) in tail.batches {
            self.position = position;
            if batch.author == self.limiter.me {
                self.confirm_through(batch.number);
            } else {
                self.snapshots.logged_bytes += batch.body.len();
                self.apply_batch(&batch, &mut applied);
            }
        }
        applied.pools.sort_unstable();
        applied.pools.dedup();
        self.limiter.change(|state, now| {
            applied.pools.into_iter().for_each(|pool| state.dispatch(pool, now));
            applied.spenders.iter().for_each(|spender| state.wake_budget_waiter(spender));
        });
    }

    /// Tells each call in our batches up to `number` whether it still fits, given the others' earlier batches.
    fn confirm_through(&mut self, number: u64) {
        let (mut state, now) = (self.limiter.lock(), self.limiter.now());
        while let Some(batch) = self.unconfirmed.pop_front_if(|batch| batch.number <= number) {
            state.unconfirmed -= batch.admitted;
            for PendingConfirmation { pool_and_circuit, call, claim, reply } in batch.pending_confirmations {
                let fits_pool = pool_and_circuit.is_none_or(|(pool, circuit)| {
                    state.limiter_state.pool(pool).is_none_or(|pool| pool.is_still_valid(call, now))
                        && state.limiter_state.confirm_circuit(circuit, call)
                });
                let fits_budgets = |claim| state.limiter_state.spend().is_still_valid(call, &claim);
                let _ = reply.send(fits_pool && claim.is_none_or(fits_budgets));
            }
        }
    }

    fn apply_batch(&mut self, batch: &Batch, applied: &mut Applied) {
        let decoded = decode::<LogBatch>(&batch.body);
        let ahead_secs = decoded.as_ref().map_or(0.0, |decoded| decoded.at - self.limiter.now());
        if ahead_secs > CLOCK_STEP_SECS {
            self.step_clock(ahead_secs);
        }
        let now = self.limiter.now();
        let written_at = decoded.as_ref().map_or(now, |decoded| decoded.at.min(now));
        let BatchStatus::New { stranger, gap, unknown_past } =
            self.peers.record_batch(batch.author, batch.number, written_at)
        else {
            return;
        };
        self.snapshots.missed_entries |= gap || decoded.is_err();
        if gap || unknown_past {
            self.snapshots.merge_soon(now);
        }
        let Ok(LogBatch { kind, mut entries, .. }) = decoded else { return };
        if let Some((at, seconds)) = self.last_clock_jump.filter(|(at, _)| now - *at < BUSY_WINDOW_SECS) {
            entries.iter_mut().for_each(|entry| entry.follow_jump(at, seconds));
        }
        let kind_to_answer_with = match kind {
            BatchKind::Goodbye => BatchKind::Plain,
            _ if stranger || gap => BatchKind::Hello,
            BatchKind::Hello => BatchKind::Announcing,
            BatchKind::Plain | BatchKind::Announcing => BatchKind::Plain,
        };
        self.next_kind = self.next_kind.max(kind_to_answer_with);
        self.last_entry = if entries.is_empty() && kind == BatchKind::Plain { self.last_entry } else { now };
        let mut state = self.limiter.lock();
        if matches!(kind, BatchKind::Announcing | BatchKind::Hello) {
            state.limiter_state.forget_waiters_of(batch.author);
        }
        entries.iter().for_each(|entry| state.limiter_state.apply(entry, applied, now));
        if kind == BatchKind::Goodbye {
            self.peers.mark_departed(batch.author);
            state.limiter_state.forget(batch.author, now);
        }
        if kind != BatchKind::Plain {
            applied.pools.extend(state.next_dispatch.keys());
        }
    }

    /// Drops replicas that missed their heartbeats. After an outage, restores full limits once the rest have reported.
    fn check_peer_liveness(&mut self) {
        let Some(connected_since) = self.connected_since else { return };
        self.limiter.change(|state, now| {
            let dead = self.peers.take_dead(connected_since, now);
            dead.iter().for_each(|replica| state.limiter_state.forget(*replica, now));
            state.health.replicas = 1 + self.peers.alive().count();
            let rejoins = state.limiter_state.is_partitioned()
                && (self.peers.all_heard_since(connected_since) || now - connected_since > REJOIN_TIMEOUT_SECS);
            if rejoins {
                state.limiter_state.rejoin();
            }
            if rejoins || !dead.is_empty() {
                state.dispatch_all(now);
            }
            state.saturated.retain(|_, (_, until)| now - *until < super::SATURATION_RESET_SECS);
        });
    }

    fn handle_outage(&mut self, error: &StoreError) {
        if self.connected_since.take().is_some() {
            self.limiter.observer.observe(&Event::StoreDown { cause: &error.message });
        }
        let live_peers: Vec<_> = self.peers.alive().collect();
        self.limiter.change(|state, now| {
            (state.health.store_reachable, state.unconfirmed) = (false, 0);
            state.limiter_state.enter_partition(&live_peers);
            state.pending_confirmations.clear();
            state.dispatch_all(now);
        });
        self.unconfirmed.clear();
        self.recent.drain(..).rev().for_each(|(_, batch)| self.unsent.push_front(batch));
        // Drop the oldest batches over the cap. The other replicas see the gap in the numbers, and recover from this
        // replica's next snapshot.
        let mut unsent_bytes: usize = self.unsent.iter().map(|batch| batch.body.len()).sum();
        while let Some(dropped) = self.unsent.pop_front_if(|_| unsent_bytes > MAX_UNSENT_BYTES) {
            unsent_bytes -= dropped.body.len();
        }
    }
}
