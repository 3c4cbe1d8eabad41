//! Admits calls under rate limits and budgets. Holds this replica's copy of the limiter state and its waiting calls,
//! and shares the state through the store.

mod admission;
mod budget_hold;
mod budget_queue;
mod clock_sync;
mod format_1;
mod lease;
mod membership;
mod renewer;
mod save_job;
mod schedule;
mod stats;
mod store_health;
mod store_waits;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::task::Waker;

pub(crate) use admission::{AdmissionError, AdmissionRequest};
pub(crate) use budget_hold::BudgetHold;
use budget_queue::BudgetQueue;
pub(crate) use lease::{Bill, Lease};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
pub(crate) use renewer::Renewer;
use schedule::ScheduleState;
pub(crate) use schedule::Ticket;
pub use stats::{PoolListing, PoolStats};
use store_waits::{Refresh, StoreWaiter};
use tidegate_policy::{
    Blocker, BreakerRules, CallId, CircuitId, Decision, FastHashMap, LimiterState, Period, Pool, PoolId, PoolSpec,
    Replica, Spender, Time,
};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::config::Settings;
use crate::problems::Problems;
use crate::{Clock, Event, Observer};

/// The memory that a waiting call uses besides its body: connection buffers and its task.
const WAITER_BYTES: usize = 16 << 10;
/// A pool stays saturated until its queue has been empty for this long.
const SATURATION_RESET_SECS: f64 = 10.0;

/// Counts of this replica's own calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activity {
    /// Calls that wait for anything: a limit, a budget, a breaker, a guard or their next attempt.
    pub waiting: usize,
    pub in_flight: usize,
    pub queued_bytes: usize,
    /// The limit or pause that blocks the longest queue.
    pub blocker: Option<Blocker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    /// How many replicas are known to be alive, this one included.
    pub replicas: usize,
    /// While the store is unreachable, this replica uses only its share of every limit.
    pub store_reachable: bool,
    /// This process was paused, and admits no call until it has heard from the store.
    pub is_catching_up: bool,
}

enum WaitSlot {
    Waiting(Option<Waker>),
    Decided(Decision),
}

/// When a pool must next try to admit its waiting calls, which of them runs that timer, and what they wait for.
#[derive(Clone, Copy)]
struct NextDispatch {
    at: Time,
    timer_owner: CallId,
    blocker: Blocker,
}

struct State {
    limiter_state: LimiterState,
    wait_slots: FastHashMap<CallId, WaitSlot>,
    next_dispatch: FastHashMap<PoolId, NextDispatch>,
    /// For each pool blocked by a per-minute limit or a pause: when that began, and the earliest that it can end.
    saturated: FastHashMap<PoolId, (Time, Time)>,
    budget_queues: FastHashMap<Spender, BudgetQueue>,
    store_waiters: Vec<StoreWaiter>,
    refreshes: Vec<Refresh>,
    in_flight: usize,
    store_reachable: bool,
    /// The engine has closed, so every call is refused.
    is_closed: bool,
}

impl State {
    /// Admits the waiting calls that the pool has room for, and schedules its next dispatch.
    fn dispatch(&mut self, pool: PoolId, now: Time) {
        let Some(dispatch) = self.limiter_state.with_pool(pool, now, |pool| pool.dispatch(now)) else { return };
        for (call, decision) in dispatch.decided {
            if let Some(WaitSlot::Waiting(Some(waker))) = self.wait_slots.insert(call, WaitSlot::Decided(decision)) {
                waker.wake();
            }
        }
        let Some((at, timer_owner, blocker)) = dispatch.next else {
            self.next_dispatch.remove(&pool);
            return;
        };
        let before = self.next_dispatch.insert(pool, NextDispatch { at, timer_owner, blocker });
        if before.is_none_or(|before| before.timer_owner != timer_owner || at < before.at)
            && let Some(WaitSlot::Waiting(Some(waker))) = self.wait_slots.get(&timer_owner)
        {
            waker.wake_by_ref();
        }
        if matches!(blocker, Blocker::Limit(limit) if limit.period == Period::Minute) || blocker == Blocker::Pause {
            let (since, until) = self.saturated.entry(pool).or_insert((now, now));
            if now - *until > SATURATION_RESET_SECS {
                *since = now;
            }
            *until = at;
        }
    }

    fn dispatch_all(&mut self, now: Time) {
        let queued = self.limiter_state.pools().filter(|(_, pool)| pool.has_own_waiters()).map(|(id, _)| id);
        for pool in queued.collect::<Vec<_>>() {
            self.dispatch(pool, now);
        }
        self.budget_queues.values().for_each(BudgetQueue::wake_first);
    }

    fn wake_budget_waiter(&self, spender: &Spender) {
        if let Some(queue) = self.budget_queues.get(spender) {
            queue.wake_first();
        }
    }
}

/// One lock covers all pools and budgets, so that a call reserves in all of them atomically.
pub(crate) struct Limiter {
    me: Replica,
    state: Mutex<State>,
    /// Has its own lock, because no other replica shares it.
    schedule: Mutex<ScheduleState>,
    clock: Clock,
    /// Seconds by which the store's clock is ahead of ours, as the bits of an `f64`.
    clock_offset: AtomicU64,
    pub observer: Arc<dyn Observer>,
    pub problems: Arc<Problems>,
    /// Notified when the store turns out to have lost data.
    pub data_lost: Notify,
    wake_renewer: Notify,
    next_call: AtomicU32,
    waiting: AtomicUsize,
    queued_bytes: AtomicUsize,
    max_queue_bytes: AtomicUsize,
}

/// Counts a call as waiting, and its bytes against `max_queue`, until this value is dropped.
pub(crate) struct QueuedBytes<'a> {
    limiter: &'a Limiter,
    bytes: usize,
    pub over_cap: bool,
}

impl Drop for QueuedBytes<'_> {
    fn drop(&mut self) {
        self.limiter.waiting.fetch_sub(1, Relaxed);
        self.limiter.queued_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Limiter {
    pub fn new(
        me: Replica,
        settings: &Settings,
        has_store: bool,
        clock: Clock,
        observer: Arc<dyn Observer>,
    ) -> Arc<Limiter> {
        let mut limiter_state = LimiterState::new(me, has_store);
        limiter_state.set_rules(settings.breaker, settings.guards);
        let state = State {
            limiter_state,
            wait_slots: FastHashMap::default(),
            next_dispatch: FastHashMap::default(),
            saturated: FastHashMap::default(),
            budget_queues: FastHashMap::default(),
            store_waiters: Vec::new(),
            refreshes: Vec::new(),
            in_flight: 0,
            store_reachable: true,
            is_closed: false,
        };
        Arc::new(Limiter {
            me,
            state: Mutex::new(state),
            schedule: Mutex::default(),
            clock,
            clock_offset: AtomicU64::new(0),
            observer,
            problems: Arc::default(),
            data_lost: Notify::new(),
            wake_renewer: Notify::new(),
            next_call: AtomicU32::new(0),
            waiting: AtomicUsize::new(0),
            queued_bytes: AtomicUsize::new(0),
            max_queue_bytes: settings.max_queue_bytes.into(),
        })
    }

    /// Applies new rules and limits. Spending is kept, and waiting calls keep their queue positions.
    pub fn reconfigure(&self, settings: &Settings) {
        self.max_queue_bytes.store(settings.max_queue_bytes, Relaxed);
        self.change(|state, now| {
            state.limiter_state.set_rules(settings.breaker, settings.guards);
            for (id, spec) in settings.revised_pool_specs(state.limiter_state.own_specs()) {
                state.limiter_state.configure(id, &spec, now);
            }
            state.dispatch_all(now);
        });
    }

    /// Applies the limits of a pool that no model stands behind, such as a tool's or a Tidegate key's.
    pub fn configure_own_pool(&self, pool: PoolId, spec: &PoolSpec, circuit: CircuitId, breaker: BreakerRules) {
        self.with_state(|state, now| {
            state.configure(pool, spec, now);
            state.set_breaker_rules(circuit, breaker);
        });
    }

    fn clock_offset(&self) -> f64 {
        f64::from_bits(self.clock_offset.load(Relaxed))
    }

    /// The time that all replicas agree on.
    pub fn now(&self) -> Time {
        self.clock.now() + self.clock_offset()
    }

    fn shift_clock(&self, seconds: f64) {
        self.clock_offset.store((self.clock_offset() + seconds).to_bits(), Relaxed);
    }

    fn instant(&self, time: Time) -> Instant {
        self.clock.instant(time + -self.clock_offset())
    }

    pub fn new_call(&self) -> CallId {
        self.me.call(self.next_call.fetch_add(1, Relaxed))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Changes the state, and wakes the renewer if that brings the next renewal forward.
    fn change<T>(&self, change: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut state = self.lock();
        let due = state.limiter_state.next_renewal();
        let result = change(&mut state, self.now());
        if state.limiter_state.next_renewal().is_some_and(|at| due.is_none_or(|due| at < due)) {
            self.wake_renewer.notify_one();
        }
        result
    }

    /// Locks the state for an access that needs no clock and changes no row.
    pub fn limiter_state(&self) -> MappedMutexGuard<'_, LimiterState> {
        MutexGuard::map(self.lock(), |state| &mut state.limiter_state)
    }

    pub fn with_state<T>(&self, update: impl FnOnce(&mut LimiterState, Time) -> T) -> T {
        self.change(|state, now| update(&mut state.limiter_state, now))
    }

    pub fn count_queued(&self, body_bytes: usize) -> QueuedBytes<'_> {
        self.waiting.fetch_add(1, Relaxed);
        let bytes = body_bytes + WAITER_BYTES;
        let over_cap = self.queued_bytes.fetch_add(bytes, Relaxed) + bytes > self.max_queue_bytes.load(Relaxed);
        QueuedBytes { limiter: self, bytes, over_cap }
    }

    fn queue_full(&self) -> AdmissionError {
        AdmissionError::QueueFull { cap: self.max_queue_bytes.load(Relaxed) }
    }

    fn report(&self, events: &[Event]) {
        events.iter().for_each(|event| self.observer.observe(event));
    }

    /// Releases a task's reservations. Returns whether it had any.
    pub fn release(&self, task: u64) -> bool {
        self.change(|state, now| {
            let had_reservation = state.limiter_state.release(task, now);
            state.dispatch_all(now);
            had_reservation
        })
    }

    /// Fails all waiting and future calls, which could not learn of freed capacity once the renewer has stopped.
    pub fn close(&self) {
        let mut state = self.lock();
        state.is_closed = true;
        state.store_waiters.clear();
        state.refreshes.clear();
        state.budget_queues.values().for_each(BudgetQueue::wake_first);
        for slot in state.wait_slots.values() {
            if let WaitSlot::Waiting(Some(waker)) = slot {
                waker.wake_by_ref();
            }
        }
    }

    pub fn health(&self) -> Health {
        let (state, now) = (self.lock(), self.now());
        let (replicas, is_catching_up) = (state.limiter_state.replicas(), state.limiter_state.is_behind(now));
        Health { replicas, store_reachable: state.store_reachable, is_catching_up }
    }

    pub fn activity(&self) -> Activity {
        let hold = self.change_schedule(|state, _| state.held.values().next().map(|(_, hold)| *hold));
        let state = self.lock();
        let longest =
            state.next_dispatch.iter().max_by_key(|(pool, _)| state.limiter_state.pool(**pool).map(Pool::waiting));
        Activity {
            waiting: self.waiting.load(Relaxed),
            in_flight: state.in_flight,
            queued_bytes: self.queued_bytes.load(Relaxed),
            blocker: longest.map(|(_, next)| next.blocker).or(hold.map(Blocker::Held)),
        }
    }
}
