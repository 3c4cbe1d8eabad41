//! Writes this replica's journal to the shared log, and takes in the others'.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tidegate_policy::{Applied, BatchStatus, Peers, Time};
use tidegate_store::{Batch, PAGE, Position, Store, StoreError, Tail};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use super::log::{BatchKind, LogBatch, decode};
use super::membership::SnapshotState;
use super::{Limiter, PendingConfirmation};
use crate::background::catch_panic;
use crate::{Event, Problem};

/// Between looks at the log while calls wait on other replicas' turns, while the fleet is busy, and otherwise.
const PACE_WAITING: Duration = Duration::from_millis(4);
const PACE_BUSY: Duration = Duration::from_millis(25);
const PACE_IDLE: Duration = Duration::from_millis(200);
/// Seconds for which the fleet counts as busy after an entry.
const BUSY_FOR: f64 = 10.0;
const HEARTBEAT: f64 = 1.0;
const RECENT: f64 = 2.0;
const RETRY: Duration = Duration::from_millis(250);
/// What is kept for the store while it is out of reach, and the most that is sent at once.
const MOST_UNSENT_BYTES: usize = 64 << 20;
const MOST_BYTES_AT_ONCE: usize = 2 << 20;
/// Seconds for which a replica that is back keeps to its share, unless it has heard from all the others.
const REJOINING: f64 = 3.0;
/// A clock that is behind the store's by more than this many seconds jumps. Any other gap closes at `SLEW`.
const CLOCK_STEP: f64 = 2.0;
const SLEW: f64 = 0.01;

/// One of our batches that has not come back through the log yet.
struct UnconfirmedBatch {
    number: u64,
    admitted: usize,
    doubts: Vec<PendingConfirmation>,
}

pub(crate) struct Replicator {
    pub(super) fleet: Arc<Limiter>,
    pub(super) store: Arc<dyn Store>,
    pub(super) peers: Peers,
    pub(super) position: Position,
    pub(super) upkeep: SnapshotState,
    /// The number of our latest batch.
    pub(super) written: u64,
    /// What the next batch has to say about itself.
    pub(super) note: BatchKind,
    /// Since when the store has been answering. Missing while it does not.
    pub(super) listening: Option<Time>,
    pub(super) has_joined: bool,
    /// When the clock last jumped, and by how many seconds.
    jump: Option<(Time, f64)>,
    epoch: Option<u64>,
    unsent: VecDeque<Batch>,
    /// Batches that the store has had but the others may not have read. They are sent again after a failure.
    recent: VecDeque<(Time, Batch)>,
    unechoed: VecDeque<UnconfirmedBatch>,
    last_write: Time,
    last_entry: Time,
    last_exchange: Time,
}

impl Limiter {
    /// Has the journal written at once.
    pub(super) fn hurry(&self) {
        self.with_state(|limiter_state, _| limiter_state.hurry());
    }
}

impl Replicator {
    pub const TASK: &str = "shares limits and spending";

    pub(super) fn new(fleet: Arc<Limiter>, store: Arc<dyn Store>, peers: Peers, position: Position) -> Replicator {
        let long_ago = Time::default();
        Replicator {
            upkeep: SnapshotState::new(fleet.now()),
            fleet,
            store,
            peers,
            position,
            written: 0,
            note: BatchKind::Plain,
            listening: Some(long_ago),
            has_joined: false,
            jump: None,
            epoch: None,
            unsent: VecDeque::new(),
            recent: VecDeque::new(),
            unechoed: VecDeque::new(),
            last_write: long_ago,
            last_entry: long_ago,
            last_exchange: long_ago,
        }
    }

    pub async fn run(mut self, mut closing: oneshot::Receiver<()>) {
        loop {
            // Calls wait on this task, so it treats a panic as an outage and goes on.
            let round = catch_panic(self.exchange_and_keep_up()).await.unwrap_or_else(|message| {
                self.fleet.problems.report(Problem::Panicked(Replicator::TASK), &message);
                Err(StoreError { message, permanent: false })
            });
            let more = round.inspect_err(|error| self.go_alone(error)).unwrap_or(false);
            tokio::select! {
                biased;
                _ = &mut closing => return self.leave().await,
                () = self.rest(), if !more => {}
                () = std::future::ready(()), if more => {}
            }
        }
    }

    async fn exchange_and_keep_up(&mut self) -> Result<bool, StoreError> {
        let more = self.exchange().await?;
        self.keep_up().await;
        Ok(more)
    }

    /// Waits until there is something to write, or it is time to look for news.
    async fn rest(&self) {
        if self.listening.is_none() {
            return sleep(RETRY).await;
        }
        let since = Instant::now();
        loop {
            let pace = {
                let state = self.fleet.lock();
                let ((any, urgent), others) = (state.limiter_state.unwritten(), state.health.replicas > 1);
                if self.note != BatchKind::Plain || !state.doubts.is_empty() || (urgent && others) {
                    return;
                } else if others && !(state.seats.is_empty() && state.budget_waits.is_empty()) {
                    PACE_WAITING
                } else if any || (others && self.fleet.now() - self.last_entry < BUSY_FOR) {
                    PACE_BUSY
                } else {
                    PACE_IDLE
                }
            };
            tokio::select! {
                biased;
                () = sleep_until(since + pace) => return,
                () = self.fleet.written.notified() => {}
            }
        }
    }

    /// Turns the journal into a batch, and calls `also` on the books that it leaves.
    pub(super) fn seal<T>(&mut self, also: impl FnOnce(&tidegate_policy::LimiterState, Time) -> T) -> T {
        let note = std::mem::replace(&mut self.note, BatchKind::Plain);
        let mut state = self.fleet.lock();
        let now = self.fleet.now();
        if matches!(note, BatchKind::Announcing | BatchKind::Hello) {
            state.limiter_state.announce(now);
        }
        let (admitted, doubts) = (state.limiter_state.admitted_since_journal(), std::mem::take(&mut state.doubts));
        let (entries, result) = (state.limiter_state.take_journal(), also(&state.limiter_state, now));
        let has_company = state.health.replicas > 1 || state.in_flight + state.seats.len() > 0;
        let beat = has_company && self.listening.is_some() && now - self.last_write >= HEARTBEAT;
        if entries.is_empty() && doubts.is_empty() && note == BatchKind::Plain && !beat {
            return result;
        }
        state.unechoed += admitted;
        state.has_unsent |= !entries.is_empty();
        drop(state);
        (self.written, self.last_write) = (self.written + 1, now);
        self.last_entry = if entries.is_empty() { self.last_entry } else { now };
        let body = LogBatch { at: now, note, entries }.encode();
        self.upkeep.logged += body.len();
        self.unsent.push_back(Batch { author: self.fleet.me, number: self.written, body });
        self.unechoed.push_back(UnconfirmedBatch { number: self.written, admitted, doubts });
        result
    }

    /// One round trip. Says whether there is more to send or to read.
    pub(super) async fn exchange(&mut self) -> Result<bool, StoreError> {
        self.seal(|_, _| ());
        let sizes =
            self.unsent.iter().scan(0, |before, batch| Some(std::mem::replace(before, *before + batch.body.len())));
        let count = sizes.take_while(|before| *before < MOST_BYTES_AT_ONCE).take(PAGE).count();
        let asked = self.fleet.now();
        let tail = self.store.exchange(self.fleet.me, &self.unsent.make_contiguous()[..count], self.position).await?;
        self.recent.extend(self.unsent.drain(..count).map(|batch| (asked, batch)));
        if count > 0 && self.unsent.is_empty() {
            self.fleet.lock().has_unsent = false;
        }
        let kept_for = if self.peers.alive().next().is_some() { RECENT } else { -1.0 };
        while self.recent.pop_front_if(|(sent, _)| asked - *sent > kept_for).is_some() {}
        self.follow_clock(asked, tail.now);
        if self.listening.is_none() {
            (self.listening, self.note) = (Some(self.fleet.now()), BatchKind::Hello);
            self.upkeep.save_soon();
            self.fleet.lock().health.store_reachable = true;
            self.fleet.observer.observe(&Event::StoreBack);
        }
        let emptied = self.epoch.replace(tail.epoch).is_some_and(|epoch| epoch != tail.epoch);
        if emptied {
            self.fleet.observer.observe(&Event::StoreEmptied { epoch: tail.epoch });
        }
        if emptied || tail.rewound {
            // What is read twice is known by its number.
            (self.position, self.note) = (Position::default(), BatchKind::Hello);
            self.upkeep.save_soon();
            return Ok(true);
        }
        if tail.cut {
            // Others came and went while this replica was idle or suspended.
            let peers = self.absorb_snapshot().await?;
            self.peers.absorb(&peers, self.fleet.me);
            self.note = BatchKind::Hello;
        }
        let more = tail.batches.len() == PAGE || !self.unsent.is_empty();
        self.take_in(tail);
        if !more {
            self.review_peers();
        }
        Ok(more)
    }

    fn follow_clock(&mut self, asked: Time, store_time: Time) {
        let now = self.fleet.now();
        let (behind, elapsed) = (store_time - (asked + (now - asked) / 2.0), now.since(self.last_exchange).min(10.0));
        self.last_exchange = now;
        // Time never jumps back: meters would stand still until it had caught up.
        if store_time - now > CLOCK_STEP {
            self.step_clock(store_time - now);
        } else if now - asked < 0.25 {
            self.fleet.shift_clock(behind.clamp(-SLEW * elapsed, SLEW * elapsed));
        }
    }

    /// Nobody has been silent, and no call has run, for the time that the clock skips.
    fn step_clock(&mut self, seconds: f64) {
        let mut state = self.fleet.lock();
        self.fleet.shift_clock(seconds);
        state.limiter_state.postpone_leases(seconds);
        if self.has_joined {
            let now = self.fleet.now();
            (self.listening, self.jump) = (self.listening.map(|_| now), Some((now, seconds)));
        }
    }

    fn take_in(&mut self, tail: Tail) {
        let mut news = Applied::default();
        for (position, batch) in tail.batches {
            self.position = position;
            if batch.author == self.fleet.me {
                self.echo(batch.number);
            } else {
                self.upkeep.logged += batch.body.len();
                self.read(&batch, &mut news);
            }
        }
        news.pools.sort_unstable();
        news.pools.dedup();
        self.fleet.change(|state, now| {
            news.pools.into_iter().for_each(|pool| state.dispatch(pool, now));
            news.spenders.iter().for_each(|spender| state.wake_budget_waiter(spender));
        });
    }

    /// Everything that others did before our batch `number` is now known, so its doubts can be settled.
    fn echo(&mut self, number: u64) {
        let (mut state, now) = (self.fleet.lock(), self.fleet.now());
        while let Some(batch) = self.unechoed.pop_front_if(|batch| batch.number <= number) {
            state.unechoed -= batch.admitted;
            for PendingConfirmation { seat, call, claim, stands } in batch.doubts {
                let fits = seat.is_none_or(|(pool, circuit)| {
                    state.limiter_state.pool(pool).is_none_or(|pool| pool.stands(call, now))
                        && state.limiter_state.confirm_circuit(circuit, call)
                });
                let _ = stands.send(fits && claim.is_none_or(|claim| state.limiter_state.spend().stands(call, &claim)));
            }
        }
    }

    fn read(&mut self, batch: &Batch, news: &mut Applied) {
        let letter = decode::<LogBatch>(&batch.body);
        if let Some(ahead) =
            letter.as_ref().ok().map(|letter| letter.at - self.fleet.now()).filter(|ahead| *ahead > CLOCK_STEP)
        {
            self.step_clock(ahead);
        }
        let now = self.fleet.now();
        let written = letter.as_ref().map_or(now, |letter| letter.at.min(now));
        let BatchStatus::New { stranger, gap, unknown_past } = self.peers.hear(batch.author, batch.number, written)
        else {
            return;
        };
        self.upkeep.missed_entries |= gap || letter.is_err();
        if gap || unknown_past {
            self.upkeep.absorb_soon(now);
        }
        let Ok(LogBatch { note, mut entries, .. }) = letter else { return };
        if let Some((at, seconds)) = self.jump.filter(|(at, _)| now - *at < BUSY_FOR) {
            entries.iter_mut().for_each(|entry| entry.follow_jump(at, seconds));
        }
        let reply = match note {
            BatchKind::Goodbye => BatchKind::Plain,
            _ if stranger || gap => BatchKind::Hello,
            BatchKind::Hello => BatchKind::Announcing,
            BatchKind::Plain | BatchKind::Announcing => BatchKind::Plain,
        };
        self.note = self.note.max(reply);
        self.last_entry = if entries.is_empty() && note == BatchKind::Plain { self.last_entry } else { now };
        let mut state = self.fleet.lock();
        if matches!(note, BatchKind::Announcing | BatchKind::Hello) {
            state.limiter_state.forget_waiters_of(batch.author);
        }
        entries.iter().for_each(|entry| state.limiter_state.apply(entry, news, now));
        if note == BatchKind::Goodbye {
            self.peers.said_goodbye(batch.author);
            state.limiter_state.forget(batch.author, now);
        }
        if note != BatchKind::Plain {
            news.pools.extend(state.due.keys());
        }
    }

    /// Buries the silent, and takes up the whole of each limit again once the others have been heard.
    fn review_peers(&mut self) {
        let Some(listening) = self.listening else { return };
        self.fleet.change(|state, now| {
            let dead = self.peers.take_dead(listening, now);
            dead.iter().for_each(|replica| state.limiter_state.forget(*replica, now));
            state.health.replicas = 1 + self.peers.alive().count();
            let rejoins = state.limiter_state.is_alone()
                && (self.peers.all_heard_since(listening) || now - listening > REJOINING);
            if rejoins {
                state.limiter_state.rejoin();
            }
            if rejoins || !dead.is_empty() {
                state.dispatch_all(now);
            }
            state.saturated.retain(|_, (_, until)| now - *until < super::LET_UP);
        });
    }

    fn go_alone(&mut self, error: &StoreError) {
        if self.listening.take().is_some() {
            self.fleet.observer.observe(&Event::StoreDown { cause: &error.message });
        }
        let others: Vec<_> = self.peers.alive().collect();
        self.fleet.change(|state, now| {
            (state.health.store_reachable, state.unechoed) = (false, 0);
            state.limiter_state.go_alone(&others);
            state.doubts.clear();
            state.dispatch_all(now);
        });
        self.unechoed.clear();
        self.recent.drain(..).rev().for_each(|(_, batch)| self.unsent.push_front(batch));
        // The others will see the gap in the numbers, and make up for it from our next snapshot.
        let mut kept: usize = self.unsent.iter().map(|batch| batch.body.len()).sum();
        while let Some(dropped) = self.unsent.pop_front_if(|_| kept > MOST_UNSENT_BYTES) {
            kept -= dropped.body.len();
        }
    }
}
