//! Decides which held calls a server gets next, and which of the calls in its queue to take back.

use super::learning::MAX_OVERTAKEN;
use super::withdrawal::Withdrawal;
use super::{Server, Signal};
use crate::{CallId, Priority, Time};

/// Room is kept for a priority for this long after its latest call.
const PRIORITY_MEMORY_SECS: f64 = 600.0;
/// Calls are ordered by conversation for this long after a call last continued one.
const CONVERSATION_MEMORY_SECS: f64 = 120.0;
/// The limit doubles each time that the server ends no call for this many service times, in case it has lost some.
const SILENCE_SERVICE_TIMES: f64 = 4.0;
const MIN_SILENCE_SECS: f64 = 2.0;
const STRAGGLER_SERVICE_TIMES: f64 = 4.0;

/// What keeps the next call from being released.
pub(super) enum Blocked {
    Limit,
    /// Holds when a conversation that is between turns gives up its place.
    Cache(Option<Time>),
}

impl Server {
    pub(super) fn has_calls_above(&self, priority: Priority, now: Time) -> bool {
        self.last_arrival[..priority as usize].iter().flatten().any(|at| now - *at < PRIORITY_MEMORY_SECS)
    }

    pub(super) fn orders_by_cache(&self, now: Time) -> bool {
        !self.ordering.is_suspended(now) && self.last_continuation.is_some_and(|at| now - at < CONVERSATION_MEMORY_SECS)
    }

    /// Whether to keep the server's queue short, at a small risk to its throughput.
    pub(super) fn is_strict(&self, now: Time) -> bool {
        self.held[Priority::Standard as usize].len() == 0
            && self.released[Priority::Batch as usize] > 0
            && self.has_calls_above(Priority::Batch, now)
    }

    /// Whether calls of this priority are subject to the limit.
    pub(super) fn holds(&self, priority: Priority, now: Time) -> bool {
        self.limit.is_some()
            && match priority {
                Priority::Interactive => false,
                Priority::Standard => {
                    self.has_calls_above(priority, now)
                        || (self.orders_by_cache(now) && self.working_set.capacity.has_missed())
                }
                Priority::Batch => true,
            }
    }

    /// The calls that were sent long before one that has been answered. They may have hung without using a slot.
    pub(super) fn stragglers(&self) -> usize {
        let Some(limit) = &self.limit else { return 0 };
        let sent_before =
            self.latest_answered.1 + -(STRAGGLER_SERVICE_TIMES * limit.service_secs()).max(2.0 * self.longest_lag);
        self.in_flight.values().take(MAX_OVERTAKEN).take_while(|(_, sent)| *sent < sent_before).count()
    }

    /// The released calls that count toward the limit.
    pub(super) fn busy(&self) -> usize {
        self.released.iter().sum::<usize>() - self.stragglers()
    }

    /// How often the limit has doubled for lack of progress, and when it will next.
    fn silence(&self, now: Time) -> (u32, Time) {
        let service_secs = self.limit.as_ref().map_or(0.0, |limit| limit.service_secs());
        let period = (SILENCE_SERVICE_TIMES * service_secs).max(MIN_SILENCE_SECS);
        let periods = (now.since(self.last_progress) / period + 1e-6).floor();
        ((periods as u32).min(16), self.last_progress + (periods + 1.0) * period)
    }

    /// The next call of `priority` to release, and whether it was chosen for its place in the cache.
    fn next_release(&self, priority: Priority, now: Time) -> Option<Result<(CallId, bool), Blocked>> {
        let held = &self.held[priority as usize];
        let oldest = held.oldest()?;
        let Some(limit) = self.limit.as_ref().filter(|_| self.holds(priority, now)) else {
            return Some(Ok((oldest, false)));
        };
        let (released, (doublings, _)) = (self.busy(), self.silence(now));
        let is_strict = priority == Priority::Batch && self.is_strict(now);
        // Each priority may always have one call, so that none starves.
        let has_call = self.released[priority as usize] > 0;
        if has_call && doublings == 0 && self.held[..priority as usize].iter().any(|held| held.len() > 0) {
            return None;
        }
        let is_at_limit = has_call && released >= limit.limit(is_strict) << doublings;
        if !self.orders_by_cache(now) || doublings > 0 {
            return Some(if is_at_limit { Err(Blocked::Limit) } else { Ok((oldest, false)) });
        }
        let (call, has_room) = self.choose_by_cache(priority, limit.min_busy, now)?;
        // The limit was measured with misses. Hits are cheaper, so it applies to them only for the sake of other calls.
        let counts_on_hits = self.working_set.capacity.longest_hit().is_some()
            && self.calls[&call].turn.is_some()
            && !self.has_calls_above(priority, now);
        Some(if is_at_limit && !counts_on_hits { Err(Blocked::Limit) } else { has_room.map(|()| (call, true)) })
    }

    /// Releases and withdraws every call that should be, and returns the calls that must be told.
    pub fn dispatch(&mut self, now: Time) -> impl Iterator<Item = Signal> {
        let (mut next_check, mut is_at_limit) = (None, false);
        self.is_cache_full = false;
        for priority in [Priority::Standard, Priority::Batch] {
            while let Some(next) = self.next_release(priority, now) {
                match next {
                    Ok((call, was_ordered)) => {
                        self.release(call, was_ordered, now);
                        self.signals.push(Signal::Wake(call));
                        continue;
                    }
                    Err(Blocked::Limit) => is_at_limit = true,
                    Err(Blocked::Cache(expiry)) => (self.is_cache_full, next_check) = (true, expiry),
                }
                break;
            }
        }
        let (is_strict, released) = (self.is_strict(now), self.busy());
        if let Some(limit) = self.limit.as_mut().filter(|_| is_at_limit) {
            limit.start_round(released, is_strict);
        }
        self.withdraw(now);
        let owner = self.held.iter().find_map(|held| held.oldest());
        self.last_hold = owner.map_or(self.last_hold, |_| now);
        let timer = owner.map(|owner| (next_check.into_iter().fold(self.silence(now).1, Time::min), owner));
        if let Some((at, owner)) = timer
            && self.timer.is_none_or(|(old_at, old_owner)| old_owner != owner || at < old_at)
        {
            self.signals.push(Signal::Wake(owner));
        }
        self.timer = timer;
        self.signals.drain(..)
    }

    fn withdraw(&mut self, now: Time) {
        let Some(limit) = self.limit.as_ref().filter(|_| self.withdrawn_through < self.calls_sent) else { return };
        let is_needed = self.has_calls_above(Priority::Batch, now) || self.orders_by_cache(now);
        let overtaken = self.in_flight.range(..self.latest_answered.0).take(MAX_OVERTAKEN).count();
        let Some(positions) = self.withdrawal.positions(limit, self.in_flight.len(), overtaken, is_needed) else {
            return;
        };
        let Some((&first, _)) = self.in_flight.iter().nth(positions.start) else { return };
        // A test needs a whole block of calls. Otherwise each call is examined only once.
        let is_test = self.withdrawal == Withdrawal::Untested;
        let first = if is_test { first } else { first.max(self.withdrawn_through + 1) };
        let mut block = self.in_flight.range(first..).take(positions.len());
        if is_test && !block.all(|(_, (call, _))| self.calls[call].can_withdraw) {
            return;
        }
        self.withdrawal.record_withdrawn(limit, &positions, overtaken);
        self.withdrawn_through = if is_test { 0 } else { self.calls_sent };
        let mut withdrawn = 0;
        for (id, _) in self.in_flight.range(first..).map(|(_, call)| call) {
            let Some(call) = self.calls.get_mut(id) else { continue };
            call.withdrawn_ahead += withdrawn;
            if withdrawn < positions.len() && std::mem::take(&mut call.can_withdraw) {
                withdrawn += 1;
                self.signals.push(Signal::Withdraw(*id));
            }
        }
    }
}
