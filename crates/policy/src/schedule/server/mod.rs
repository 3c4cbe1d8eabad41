//! Holds calls back from a server that queues and never refuses, so that Tidegate and not the server picks their order.
//!
//! Nothing is held until latency shows a queue. From then on the server gets enough calls to keep it busy: those of a
//! higher priority first, and then those whose conversation is still in its cache.

mod cache_capacity;
mod cache_order;
mod held_calls;
mod latency;
mod learning;
mod moments;
mod ordering_trial;
mod queue_detector;
mod release;
mod slot_limit;
#[cfg(test)]
mod tests;
mod withdrawal;
mod working_set;

use std::collections::BTreeMap;

use cache_capacity::Reuse;
use held_calls::{HeldCall, HeldCalls};
use ordering_trial::OrderingTrial;
use queue_detector::QueueDetector;
use slot_limit::SlotLimit;
use withdrawal::Withdrawal;
use working_set::{Turn, WorkingSet};

use super::{Arrival, Hold, WarmPrefix};
use crate::{CallId, FastHashMap, Priority, Time, Usage};

/// Replies quicker than this are not worth ordering, and their latency is mostly noise.
const MIN_LATENCY_SECS: f64 = 0.05;
/// The share of its allowed wait for which a `batch` call may be held. The rest is left for retries.
const BATCH_HOLD_SHARE: f64 = 0.9;
/// A `standard` call is held no longer than this, or than the slowest reply so far if that is longer.
const STANDARD_HOLD_SECS: f64 = 30.0;
/// After this share of its longest hold, a call goes first whatever that does to the cache.
const OVERDUE_SHARE: f64 = 0.75;
/// A call keeps this multiple of the time that the server needs for all its calls, out of the caller's timeout.
const QUEUE_MARGIN: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Signal {
    Wake(CallId),
    Withdraw(CallId),
}

struct ServerCall {
    priority: Priority,
    /// `None` if the call has no prompt worth caching.
    turn: Option<Turn>,
    can_withdraw: bool,
    /// It was released in the order that suits the cache.
    was_ordered: bool,
    reuse: Option<Reuse>,
    /// Set when the call is sent: its number, and the concurrency.
    sent: Option<(u64, usize)>,
    /// How many of the calls that were ahead of it have been withdrawn.
    withdrawn_ahead: usize,
    started: Option<Time>,
}

#[derive(Default)]
pub(super) struct Server {
    pub provider: u64,
    calls: FastHashMap<CallId, ServerCall>,
    /// These arrays are by priority.
    held: [HeldCalls; 3],
    released: [usize; 3],
    /// When a call last arrived for any of the provider's models.
    pub last_arrival: [Option<Time>; 3],
    /// By number: the calls in flight, and when they were sent.
    in_flight: BTreeMap<u64, (CallId, Time)>,
    calls_sent: u64,
    /// Of the answered calls, the one that was sent last: its number, and when it was sent.
    latest_answered: (u64, Time),
    /// The most seconds by which a recently answered call was sent before one that overtook it.
    longest_lag: f64,
    /// No call up to this number will be withdrawn.
    withdrawn_through: u64,
    last_continuation: Option<Time>,
    /// When a call last ended, or was sent to an idle server.
    last_progress: Time,
    last_hold: Time,
    no_limit_until: Time,
    slowest_reply: f64,
    detector: QueueDetector,
    limit: Option<SlotLimit>,
    working_set: WorkingSet,
    ordering: OrderingTrial,
    withdrawal: Withdrawal,
    /// The cache, and not the limit, holds the next call back.
    is_cache_full: bool,
    /// When to dispatch again if nothing else happens, and the held call that will do so.
    timer: Option<(Time, CallId)>,
    signals: Vec<Signal>,
}

impl Server {
    pub fn load(&self) -> usize {
        self.calls.len()
    }

    pub fn slots(&self) -> Option<(u32, usize)> {
        self.limit
            .as_ref()
            .filter(|limit| limit.is_certain)
            .map(|limit| (limit.slots.round() as u32, self.in_flight.len()))
    }

    pub fn reset(&mut self) {
        (self.detector, self.limit, self.ordering, self.withdrawal, self.no_limit_until) = Default::default();
        self.working_set.capacity = Default::default();
    }

    pub fn arrive(&mut self, arrival: &Arrival, conversation: u64, warm: WarmPrefix, now: Time) {
        let Arrival { call, priority, max_wait, can_withdraw, .. } = *arrival;
        if priority != Priority::Interactive {
            self.forget_stale_limit(can_withdraw, now);
        }
        let turn = arrival.prompt.as_ref().map(|prompt| Turn { conversation, tokens: prompt.tokens, warm });
        let last_use = self.working_set.arrive(conversation, now);
        self.last_continuation = last_use.map(|_| now).or(self.last_continuation);
        let server_call = ServerCall {
            priority,
            turn,
            can_withdraw: can_withdraw && priority == Priority::Batch,
            was_ordered: false,
            reuse: None,
            sent: None,
            withdrawn_ahead: 0,
            started: None,
        };
        self.calls.insert(call, server_call);
        if !self.holds(priority, now) {
            return self.release(call, false, now);
        }
        let max_hold = match priority {
            Priority::Batch => BATCH_HOLD_SHARE * max_wait,
            _ => STANDARD_HOLD_SECS.max(self.slowest_reply).min(max_wait / 2.0),
        };
        // In order of arrival a call waits about as long as it would at the server. Any other order can take longer,
        // which is safe only within a timeout that is known, or for a batch call.
        let timeout = arrival.timeout.unwrap_or(if priority == Priority::Batch { f64::MAX } else { 0.0 });
        let spare_secs = timeout - QUEUE_MARGIN * self.calls.len() as f64 / self.ordering.baseline;
        if spare_secs <= 0.0 && !self.has_calls_above(priority, now) {
            return self.release(call, false, now);
        }
        let overdue = now + (OVERDUE_SHARE * max_hold).min(spare_secs).max(0.0);
        let tokens = turn.map_or(0.0, |turn| turn.own_tokens());
        let held = HeldCall { overdue, deadline: now + max_hold, last_use, tokens };
        self.held[priority as usize].insert(call, held);
    }

    fn held_call(&self, call: CallId) -> Option<&HeldCall> {
        self.held.iter().find_map(|held| held.get(call))
    }

    /// If the call is held: why, and when it must poll again.
    pub fn hold_of(&self, call: CallId) -> Option<(Hold, Time)> {
        let timer = self.timer.filter(|(_, owner)| *owner == call).map(|(at, _)| at);
        let until = timer.into_iter().fold(self.held_call(call)?.deadline, Time::min);
        Some((if self.is_cache_full { Hold::Cache } else { Hold::Server }, until))
    }

    pub fn release_if_due(&mut self, call: CallId, now: Time) {
        if self.held_call(call).is_some_and(|held| now >= held.deadline) {
            self.release(call, false, now);
        }
    }

    fn release(&mut self, id: CallId, was_ordered: bool, now: Time) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        call.can_withdraw &= self.held[call.priority as usize].remove(id).is_none();
        call.was_ordered = was_ordered;
        call.reuse = call.turn.and_then(|turn| self.working_set.start(&turn, now));
        if self.released == [0; 3] {
            self.last_progress = now;
        }
        self.released[call.priority as usize] += 1;
    }

    pub fn record_sent(&mut self, id: CallId, now: Time) {
        let stragglers = self.stragglers();
        let Some(call) = self.calls.get_mut(&id) else { return };
        self.calls_sent += 1;
        self.in_flight.insert(self.calls_sent, (id, now));
        let (number, concurrency) = *call.sent.insert((self.calls_sent, self.in_flight.len() - stragglers));
        self.detector.record_sent(number, concurrency, now);
        if let Some(limit) = &mut self.limit {
            limit.record_sent(number, concurrency);
        }
    }

    /// Corrects the tokens that a conversation shares with no other. Calls that start together cannot tell at first.
    pub fn record_size(&mut self, conversation: u64, own_tokens: f64) {
        self.working_set.resize(conversation, own_tokens);
    }

    pub fn record_started(&mut self, id: CallId, now: Time) {
        if let Some(call) = self.calls.get_mut(&id) {
            (call.started, call.can_withdraw) = (Some(now), false);
        }
    }

    pub fn finish(&mut self, id: CallId, is_answered: bool, usage: Option<&Usage>, now: Time) {
        let Some(call) = self.calls.remove(&id) else { return };
        if self.held[call.priority as usize].remove(id).is_some() {
            return;
        }
        self.released[call.priority as usize] -= 1;
        self.last_progress = now;
        if let Some(turn) = call.turn {
            self.working_set.end(turn.conversation, is_answered, now);
        }
        let Some((number, concurrency)) = call.sent else { return };
        let sent = self.in_flight.remove(&number).map_or(now, |(_, sent)| sent);
        if is_answered && now - sent >= MIN_LATENCY_SECS {
            self.learn_from_answer(&call, (number, concurrency, sent), usage, now);
        } else {
            self.detector.record_failure(number, concurrency);
            self.limit.iter_mut().for_each(|limit| limit.record_failure(number));
        }
    }
}
