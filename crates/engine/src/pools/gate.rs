//! Turns a pool's pure decisions into waiting and waking.
//!
//! No task runs on a pool's behalf. The waiter that is due next holds the timer, and whoever changes the pool
//! dispatches it.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};

use bytes::Bytes;
use http::Response;
use parking_lot::Mutex;
use tidegate_policy::{
    Account, Answer, Blocker, CallId, Comeback, Decision, Denial, Ending, Memory, Pool, Request, Time,
};
use tokio::time::sleep_until;

use super::places::Places;
use super::{Activity, Commons};
use crate::Event;

/// What a waiting call holds besides its body: its connection's buffers and its task.
const WAITER_BYTES: usize = 16 << 10;

/// Why a call got no lease.
#[derive(Debug)]
pub(crate) enum Turned {
    Denied(Denial),
    QueueFull { cap: usize },
}

enum Seat {
    Waiting(Option<Waker>),
    Decided(Decision),
}

struct State {
    pool: Pool,
    seats: HashMap<CallId, Seat>,
    next: Option<(Time, CallId, Blocker)>,
    places: Places,
    /// The provider's last word on a used-up quota, which calls get while it is parked.
    exhausted: Option<(Account, Response<Bytes>)>,
    last_used: Time,
    /// The saver has been told of changes that it has not yet taken.
    save_pending: bool,
}

impl State {
    fn dispatch(&mut self, now: Time) {
        let dispatch = self.pool.dispatch(now);
        for (call, decision) in dispatch.decided {
            if let Some(Seat::Waiting(Some(waker))) = self.seats.insert(call, Seat::Decided(decision)) {
                waker.wake();
            }
        }
        if let Some((at, call, _)) = dispatch.next
            && self.next.is_none_or(|(armed, keeper, _)| keeper != call || at < armed)
            && let Some(Seat::Waiting(Some(waker))) = self.seats.get(&call)
        {
            waker.wake_by_ref();
        }
        self.next = dispatch.next;
    }

    /// The decision on a queued call, or else when it has to look again.
    fn check(&mut self, call: CallId, waker: &Waker, now: Time) -> Result<Decision, Time> {
        let due = |state: &State| {
            let own_turn = state.next.filter(|(_, keeper, _)| *keeper == call).map(|(at, ..)| at);
            own_turn.into_iter().chain(state.pool.deadline(call)).min()
        };
        if due(self).is_some_and(|at| at <= now) {
            self.dispatch(now);
        }
        if self.pool.deadline(call).is_some_and(|deadline| deadline <= now)
            && let Some(decision) = self.pool.give_up(call, now)
        {
            self.seats.insert(call, Seat::Decided(decision));
            self.dispatch(now);
        }
        if let Some(Seat::Decided(decision)) = self.seats.remove(&call) {
            return Ok(decision);
        }
        self.seats.insert(call, Seat::Waiting(Some(waker.clone())));
        Err(due(self).unwrap_or(now))
    }
}

pub(crate) struct Gate {
    key: String,
    state: Mutex<State>,
    /// The provider has refused `stream_options`, so streams are sent as they come.
    pub refuses_usage: AtomicBool,
    commons: Arc<Commons>,
}

impl Gate {
    pub(super) fn new(key: String, pool: Pool, commons: Arc<Commons>) -> Arc<Gate> {
        let (seats, places, last_used) = (HashMap::new(), Places::default(), commons.clock.now());
        let state = State { pool, seats, next: None, places, exhausted: None, last_used, save_pending: false };
        Arc::new(Gate { key, state: Mutex::new(state), refuses_usage: AtomicBool::new(false), commons })
    }

    pub(super) fn activity(&self) -> Activity {
        let state = self.state.lock();
        let blocker = state.next.map(|(.., blocker)| blocker);
        Activity { waiting: state.pool.waiting(), in_flight: state.pool.in_flight(), queued_bytes: 0, blocker }
    }

    pub(super) fn last_used(&self) -> Time {
        self.state.lock().last_used
    }

    pub(super) fn snapshot(&self) -> (&str, Memory) {
        let mut state = self.state.lock();
        state.save_pending = false;
        (&self.key, state.pool.memory())
    }

    /// Makes a change, lets through whoever it has made room for, and has it saved.
    fn change<T>(self: &Arc<Self>, account: Account, change: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut state = self.state.lock();
        let now = self.commons.clock.now();
        let result = change(&mut state, now);
        state.dispatch(now);
        state.last_used = now;
        if let Some(saver) = &self.commons.saver
            && !state.save_pending
            && state.pool.is_worth_saving(account, now)
        {
            state.save_pending = true;
            saver.save(self.clone());
        }
        result
    }

    pub fn remember_exhaustion(&self, account: Account, reply: &Response<Bytes>) {
        self.state.lock().exhausted = Some((account, reply.clone()));
    }

    pub fn exhaustion(&self, account: Account) -> Option<Response<Bytes>> {
        self.state.lock().exhausted.as_ref().filter(|(whose, _)| *whose == account).map(|(_, reply)| reply.clone())
    }

    pub fn keep_place(&self, fingerprint: u64, since: Time) {
        self.state.lock().places.keep(fingerprint, since, self.commons.clock.now());
    }

    /// When a returning call first asked. `fingerprint` hashes its body, so it is called only if places are kept.
    pub fn claim_place(&self, fingerprint: impl FnOnce() -> u64, now: Time) -> Option<Time> {
        let any = self.state.lock().places.any(now);
        let fingerprint = any.then(fingerprint)?;
        self.state.lock().places.claim(fingerprint)
    }

    /// Waits for the call's turn. Dropping the future takes it out of the queue.
    pub async fn admit(self: &Arc<Self>, request: Request, bytes: usize, target: &Arc<str>) -> Result<Lease, Turned> {
        let (call, account) = (request.call, request.account);
        let at_once = self.change(account, |state, now| {
            let decision = state.pool.request(request, now);
            if decision.is_none() {
                state.seats.insert(call, Seat::Waiting(None));
            }
            decision
        });
        let decision = match at_once {
            Some(decision) => decision,
            None => Box::pin(self.wait(call, account, bytes + WAITER_BYTES, target)).await?,
        };
        match decision {
            Decision::Go => Ok(Lease {
                gate: self.clone(),
                call,
                account,
                target: target.clone(),
                unsettled: Some(Ending::NotSent),
            }),
            Decision::Deny(denial) => Err(Turned::Denied(denial)),
        }
    }

    async fn wait(
        self: &Arc<Self>,
        call: CallId,
        account: Account,
        bytes: usize,
        target: &str,
    ) -> Result<Decision, Turned> {
        let Commons { clock, observer, queued_bytes, max_queue_bytes, .. } = &*self.commons;
        let queued = queued_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let _waiting = Waiting { gate: self, call, account, bytes };
        let mut timer = pin!(sleep_until(clock.instant(clock.now())));
        let mut announced = false;
        poll_fn(|cx| {
            loop {
                let checked = self.state.lock().check(call, cx.waker(), clock.now());
                let again = match checked {
                    Ok(decision) => return Poll::Ready(Ok(decision)),
                    Err(_) if queued > *max_queue_bytes => {
                        return Poll::Ready(Err(Turned::QueueFull { cap: *max_queue_bytes }));
                    }
                    Err(again) => again,
                };
                if !std::mem::replace(&mut announced, true) {
                    observer.observe(&Event::Queued { target });
                }
                timer.as_mut().reset(clock.instant(again));
                std::task::ready!(timer.as_mut().poll(cx));
            }
        })
        .await
    }
}

/// Clears up after a waiter, however its wait ends.
struct Waiting<'a> {
    gate: &'a Arc<Gate>,
    call: CallId,
    account: Account,
    bytes: usize,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.gate.commons.queued_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        self.gate.change(self.account, |state, now| match state.seats.remove(&self.call) {
            Some(Seat::Waiting(_)) => state.pool.cancel(self.call),
            // It left between being admitted and hearing of it.
            Some(Seat::Decided(Decision::Go)) => drop(state.pool.finish(self.call, None, &Ending::NotSent, now)),
            _ => {}
        });
    }
}

/// A call's right to be in flight. Dropping it settles the call at its estimate.
pub(crate) struct Lease {
    gate: Arc<Gate>,
    call: CallId,
    account: Account,
    target: Arc<str>,
    /// How the call ends if it is dropped now.
    unsettled: Option<Ending>,
}

impl Lease {
    pub fn mark_sent(&mut self) {
        self.unsettled = Some(Ending::Unknown);
    }

    pub fn renew(&self, expires: Time) {
        self.gate.state.lock().pool.renew(self.call, expires);
    }

    pub fn answer(&self, answer: &Answer) {
        self.learn(|pool, now| pool.answer(self.call, answer, now));
    }

    pub fn finish(mut self, answer: Option<&Answer>, ending: Ending) -> Comeback {
        self.unsettled = None;
        self.learn(|pool, now| pool.finish(self.call, answer, &ending, now))
    }

    /// Makes a change, and announces the limits that it has taught.
    fn learn(&self, change: impl FnOnce(&mut Pool, Time) -> Comeback) -> Comeback {
        let (comeback, news) = self.gate.change(self.account, |state, now| {
            let before: Vec<_> = state.pool.learned_limits(self.account).collect();
            let comeback = change(&mut state.pool, now);
            let news = state.pool.learned_limits(self.account).filter(|limit| !before.contains(limit));
            (comeback, news.collect::<Vec<_>>())
        });
        for limit in news {
            self.gate.commons.observer.observe(&Event::LimitLearned { target: &self.target, limit });
        }
        comeback
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(ending) = self.unsettled {
            self.gate.change(self.account, |state, now| state.pool.finish(self.call, None, &ending, now));
        }
    }
}
