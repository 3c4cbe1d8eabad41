//! Picks the held call that makes the best use of a server's prefix cache.

use super::Server;
use super::release::Blocked;
use super::working_set::Active;
use crate::{CallId, Priority, Time};

/// A conversation joins the running ones only up to this share of the capacity, which leaves them room to grow.
const JOIN_SHARE: f64 = 0.96;
/// Until a miss is seen, conversations that have begun may grow to this multiple of what is known to fit.
const GROWTH_ALLOWED: f64 = 1.2;

impl Server {
    fn has_place(&self, call: CallId, now: Time) -> bool {
        self.calls[&call].turn.is_some_and(|turn| self.working_set.has_place(&turn, now))
    }

    /// A call that helps to find the capacity, while that is uncertain.
    ///
    /// Running more and more conversations would find it with a miss for every one of them. So the search uses those
    /// that wait, one at a time: one that misses had been evicted anyway. If too few wait, new conversations displace
    /// some running ones, which then wait.
    fn capacity_probe(&self, priority: Priority, active: &Active, min_busy: usize, now: Time) -> Option<CallId> {
        let (held, working_set) = (&self.held[priority as usize], &self.working_set);
        let untried = working_set.capacity.untried()?;
        let has_hit = untried.start > 0.0;
        if !has_hit && held.warmest().is_some_and(|call| self.has_place(call, now)) {
            return None;
        }
        let (from, until) = (working_set.last_use_within(untried.end), working_set.last_use_within(untried.start));
        let candidates = || held.used_since(from).take_while(|(last_use, _)| *last_use < until);
        // The first try is the coldest, which settles the matter if the cache holds everything.
        let index = if working_set.capacity.has_missed() { candidates().count() / 3 } else { 0 };
        let probe = candidates().nth(index).filter(|_| !active.is_probing);
        let are_few_waiting = has_hit && held.used_since(from).nth(min_busy).is_none();
        probe.map(|(_, call)| call).or(held.oldest_new().filter(|_| are_few_waiting && active.joining < min_busy))
    }

    /// The next call, and whether there is room for it. `min_busy` is how many misses keep the server busy.
    pub(super) fn choose_by_cache(
        &self,
        priority: Priority,
        min_busy: usize,
        now: Time,
    ) -> Option<(CallId, Result<(), Blocked>)> {
        let (held, working_set) = (&self.held[priority as usize], &self.working_set);
        let (capacity, active) = (&working_set.capacity, working_set.active(now));
        let may_join = active.joining < min_busy;
        // If everything fits, the order of arrival is better: it does not leave a few conversations to run last alone.
        let all_fit = capacity.probably_holds(active.tokens + self.held.iter().map(|held| held.tokens).sum::<f64>());
        let in_turn = held.oldest().filter(|call| all_fit && (may_join || self.has_place(*call, now)));
        let (overdue, probe) = (held.most_overdue(now), self.capacity_probe(priority, &active, min_busy, now));
        let call = overdue.or(probe).or(in_turn).or(held.warmest()).or(held.oldest())?;
        let Some(turn) = self.calls[&call].turn else { return Some((call, Ok(()))) };

        // A slot is kept idle for a conversation only if its pause is shorter than a call.
        let is_pause_short = working_set.usual_pause() < min_busy as f64 / self.ordering.baseline;
        let released = self.busy();
        let min_running = self.ordering.min_running(min_busy);
        let would_idle = if is_pause_short { released + active.paused < min_running } else { released <= min_busy };
        let cached_from = working_set.last_use_within(capacity.longest_hit().unwrap_or(0.0));
        let is_cached = held.get(call)?.last_use.is_some_and(|last_use| last_use >= cached_from);
        let max_tokens = if would_idle || overdue.is_some() {
            f64::MAX
        } else if !capacity.has_missed() && capacity.longest_hit().is_some() && held.oldest_new().is_none() {
            GROWTH_ALLOWED * capacity.tokens()
        } else if self.has_place(call, now) || probe.is_some() {
            capacity.tokens()
        } else if is_cached || (may_join && !active.is_probing) {
            JOIN_SHARE * capacity.tokens()
        } else {
            // Conversations that miss join a few at a time, which is enough to keep the server busy.
            0.0
        };
        let has_room = active.tokens + turn.own_tokens() <= max_tokens;
        Some((call, if has_room { Ok(()) } else { Err(Blocked::Cache(active.first_expiry)) }))
    }
}
