//! This replica's part in the fleet: its copy of the books, the calls that wait on them, and its link to the others.

mod admission;
mod budget_hold;
mod budget_queue;
mod lease;
mod log;
mod membership;
mod replicator;
mod stats;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::task::Waker;

pub(crate) use admission::{AdmissionError, AdmissionRequest};
pub(crate) use budget_hold::BudgetHold;
use budget_queue::BudgetQueue;
pub(crate) use lease::Lease;
pub(crate) use log::{decode, encode};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
pub(crate) use replicator::Replicator;
pub use stats::{PoolListing, PoolStats};
use tidegate_policy::{
    Blocker, BreakerRules, BudgetRequest, CallId, CircuitId, Decision, FastHashMap, GuardRules, LimiterState, Period,
    Pool, PoolId, Replica, Snapshot, Spender, Time,
};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::config::Settings;
use crate::problems::Problems;
use crate::{Clock, Observer};

/// What a waiting call holds besides its body: its connection's buffers and its task.
const WAITER_BYTES: usize = 16 << 10;
/// A queue that is empty for fewer seconds than this has not let up.
const LET_UP: f64 = 10.0;

/// This replica's own calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activity {
    pub waiting: usize,
    pub in_flight: usize,
    pub queued_bytes: usize,
    /// What the longest queue waits for.
    pub blocker: Option<Blocker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    /// How many replicas are known to be alive, this one included.
    pub replicas: usize,
    /// While the store is out of reach, this replica keeps to its share of every limit.
    pub store_reachable: bool,
}

enum WaitSlot {
    Waiting(Option<Waker>),
    Decided(Decision),
}

/// When a pool with waiters has to be looked at again, by which of them, and what for.
#[derive(Clone, Copy)]
struct NextDispatch {
    at: Time,
    keeper: CallId,
    blocker: Blocker,
}

/// An admission near a limit, which waits to hear that no other replica got there first.
struct PendingConfirmation {
    /// Missing if it has drawn only on budgets.
    seat: Option<(PoolId, CircuitId)>,
    call: CallId,
    claim: Option<BudgetRequest>,
    stands: oneshot::Sender<bool>,
}

struct State {
    limiter_state: LimiterState,
    seats: FastHashMap<CallId, WaitSlot>,
    due: FastHashMap<PoolId, NextDispatch>,
    /// For pools held by a minute limit: since when, and until when at least.
    saturated: FastHashMap<PoolId, (Time, Time)>,
    budget_waits: FastHashMap<Spender, BudgetQueue>,
    doubts: Vec<PendingConfirmation>,
    in_flight: usize,
    /// Admissions that have gone to the log and not come back yet.
    unechoed: usize,
    health: Health,
    /// Entries have left the journal and not reached the store.
    has_unsent: bool,
    /// No call is admitted any more.
    is_closed: bool,
    /// The store has had this replica's last word.
    has_left: bool,
}

impl State {
    /// Lets through whoever a pool has room for.
    fn dispatch(&mut self, pool: PoolId, now: Time) {
        let Some(dispatch) = self.limiter_state.with_pool(pool, now, |pool| pool.dispatch(now)) else { return };
        for (call, decision) in dispatch.decided {
            if let Some(WaitSlot::Waiting(Some(waker))) = self.seats.insert(call, WaitSlot::Decided(decision)) {
                waker.wake();
            }
        }
        let Some((at, keeper, blocker)) = dispatch.next else {
            self.due.remove(&pool);
            return;
        };
        let before = self.due.insert(pool, NextDispatch { at, keeper, blocker });
        if before.is_none_or(|before| before.keeper != keeper || at < before.at)
            && let Some(WaitSlot::Waiting(Some(waker))) = self.seats.get(&keeper)
        {
            waker.wake_by_ref();
        }
        if matches!(blocker, Blocker::Limit(limit) if limit.period == Period::Minute) || blocker == Blocker::Pause {
            let (since, until) = self.saturated.entry(pool).or_insert((now, now));
            (*since, *until) = (if now - *until > LET_UP { now } else { *since }, at);
        }
    }

    fn dispatch_all(&mut self, now: Time) {
        let queued = self.limiter_state.pools().filter(|(_, pool)| pool.waiting() > 0).map(|(id, _)| id);
        for pool in queued.collect::<Vec<_>>() {
            self.dispatch(pool, now);
        }
        self.budget_waits.values().for_each(BudgetQueue::wake_first);
    }

    fn wake_budget_waiter(&self, spender: &Spender) {
        if let Some(line) = self.budget_waits.get(spender) {
            line.wake_first();
        }
    }
}

/// One lock covers all pools and budgets, so that a call is reserved in all of them at once and a snapshot is whole.
pub(crate) struct Limiter {
    me: Replica,
    state: Mutex<State>,
    clock: Clock,
    /// Seconds by which the store's clock is ahead of ours, as the bits of an `f64`.
    offset: AtomicU64,
    pub observer: Arc<dyn Observer>,
    pub problems: Arc<Problems>,
    rules: Mutex<(BreakerRules, GuardRules)>,
    /// Wakes the link.
    written: Notify,
    next_call: AtomicU32,
    queued_bytes: AtomicUsize,
    max_queue_bytes: AtomicUsize,
}

/// Counts a call's bytes against the queue's cap while it lives.
pub(crate) struct QueuedBytes<'a> {
    fleet: &'a Limiter,
    bytes: usize,
    pub over_cap: bool,
}

impl Drop for QueuedBytes<'_> {
    fn drop(&mut self) {
        self.fleet.queued_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Limiter {
    pub fn new(me: Replica, settings: &Settings, clock: Clock, observer: Arc<dyn Observer>) -> Arc<Limiter> {
        let state = State {
            limiter_state: LimiterState::new(me, Snapshot::default(), false),
            seats: FastHashMap::default(),
            due: FastHashMap::default(),
            saturated: FastHashMap::default(),
            budget_waits: FastHashMap::default(),
            doubts: Vec::new(),
            in_flight: 0,
            unechoed: 0,
            health: Health { replicas: 1, store_reachable: true },
            has_unsent: false,
            is_closed: false,
            has_left: false,
        };
        let fleet = Arc::new(Limiter {
            me,
            state: Mutex::new(state),
            clock,
            offset: AtomicU64::new(0),
            observer,
            problems: Arc::default(),
            written: Notify::new(),
            next_call: AtomicU32::new(0),
            queued_bytes: AtomicUsize::new(0),
            max_queue_bytes: settings.max_queue_bytes.into(),
            rules: Mutex::new((settings.breaker, settings.guards)),
        });
        fleet.open_books(Snapshot::default(), false);
        fleet
    }

    fn open_books(&self, snapshot: Snapshot, shared: bool) {
        let limiter_state = &mut self.lock().limiter_state;
        *limiter_state = LimiterState::new(self.me, snapshot, shared);
        let (breaker, guards) = *self.rules.lock();
        limiter_state.set_rules(breaker, guards);
    }

    /// Takes on new rules and limits. What has been spent stays spent, and whoever waits keeps their place.
    pub fn reconfigure(&self, settings: &Settings) {
        *self.rules.lock() = (settings.breaker, settings.guards);
        self.max_queue_bytes.store(settings.max_queue_bytes, Relaxed);
        self.change(|state, now| {
            state.limiter_state.set_rules(settings.breaker, settings.guards);
            for (id, spec) in settings.revise(state.limiter_state.own_specs()) {
                state.limiter_state.configure(id, &spec, now);
            }
            state.dispatch_all(now);
        });
    }

    fn offset(&self) -> f64 {
        f64::from_bits(self.offset.load(Relaxed))
    }

    /// The time that all replicas agree on.
    pub fn now(&self) -> Time {
        self.clock.now() + self.offset()
    }

    fn shift_clock(&self, seconds: f64) {
        self.offset.store((self.offset() + seconds).to_bits(), Relaxed);
    }

    fn instant(&self, time: Time) -> Instant {
        self.clock.instant(time + -self.offset())
    }

    pub fn new_call(&self) -> CallId {
        self.me.call(self.next_call.fetch_add(1, Relaxed))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Changes the state, and wakes the link if the others should hear of it.
    fn change<T>(&self, change: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut state = self.lock();
        let before = state.limiter_state.unwritten();
        let result = change(&mut state, self.now());
        let (any, urgent) = state.limiter_state.unwritten();
        if (any && !before.0) || (urgent && !before.1 && state.health.replicas > 1) {
            self.written.notify_one();
        }
        result
    }

    /// For what needs no clock and is not journalled.
    pub fn limiter_state(&self) -> MappedMutexGuard<'_, LimiterState> {
        MutexGuard::map(self.lock(), |state| &mut state.limiter_state)
    }

    pub fn with_state<T>(&self, act: impl FnOnce(&mut LimiterState, Time) -> T) -> T {
        self.change(|state, now| act(&mut state.limiter_state, now))
    }

    pub fn count_queued(&self, body_bytes: usize) -> QueuedBytes<'_> {
        let bytes = body_bytes + WAITER_BYTES;
        let over_cap = self.queued_bytes.fetch_add(bytes, Relaxed) + bytes > self.max_queue_bytes.load(Relaxed);
        QueuedBytes { fleet: self, bytes, over_cap }
    }

    /// Ends a task's reservations, and says whether it had any.
    pub fn release(&self, task: u64) -> bool {
        self.change(|state, now| {
            let any = state.limiter_state.release(task, now);
            state.dispatch_all(now);
            any
        })
    }

    /// Fails every call that waits or comes later. With the link gone, nothing would tell them of room.
    pub fn close(&self) {
        let mut state = self.lock();
        state.is_closed = true;
        state.doubts.clear();
        state.budget_waits.values().for_each(BudgetQueue::wake_first);
        for seat in state.seats.values() {
            if let WaitSlot::Waiting(Some(waker)) = seat {
                waker.wake_by_ref();
            }
        }
    }

    /// Whether the store, if there is one, has all that this replica has journalled.
    pub fn is_saved(&self) -> bool {
        let state = self.lock();
        state.has_left || !(state.has_unsent || state.limiter_state.unwritten().0)
    }

    pub fn health(&self) -> Health {
        self.lock().health
    }

    pub fn activity(&self) -> Activity {
        let state = self.lock();
        let longest = state.due.iter().max_by_key(|(pool, _)| state.limiter_state.pool(**pool).map(Pool::waiting));
        let for_budgets: usize = state.budget_waits.values().map(BudgetQueue::len).sum();
        Activity {
            waiting: state.seats.len() + for_budgets,
            in_flight: state.in_flight,
            queued_bytes: self.queued_bytes.load(Relaxed),
            blocker: longest.map(|(_, due)| due.blocker),
        }
    }
}
