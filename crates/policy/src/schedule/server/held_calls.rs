//! The calls of one priority that wait for a server, in each of the orders in which they may be released.

use std::collections::{BTreeMap, BTreeSet};

use crate::{CallId, Replica, Time};

#[derive(Clone, Copy)]
pub(super) struct HeldCall {
    /// From this time the call goes before those that are not overdue.
    pub overdue: Time,
    /// At this time the call is sent, whatever the server's load.
    pub deadline: Time,
    /// When the call's conversation was last used, if it continues one.
    pub last_use: Option<u64>,
    pub tokens: f64,
}

#[derive(Default)]
pub(super) struct HeldCalls {
    /// Calls are numbered in order of arrival.
    by_arrival: BTreeMap<CallId, HeldCall>,
    by_overdue: BTreeSet<(Time, CallId)>,
    by_last_use: BTreeSet<(Option<u64>, CallId)>,
    pub tokens: f64,
}

impl HeldCalls {
    pub fn len(&self) -> usize {
        self.by_arrival.len()
    }

    pub fn get(&self, call: CallId) -> Option<&HeldCall> {
        self.by_arrival.get(&call)
    }

    pub fn insert(&mut self, call: CallId, held: HeldCall) {
        self.by_arrival.insert(call, held);
        self.by_overdue.insert((held.overdue, call));
        self.by_last_use.insert((held.last_use, call));
        self.tokens += held.tokens;
    }

    pub fn remove(&mut self, call: CallId) -> Option<HeldCall> {
        let held = self.by_arrival.remove(&call)?;
        self.by_overdue.remove(&(held.overdue, call));
        self.by_last_use.remove(&(held.last_use, call));
        self.tokens = if self.by_arrival.is_empty() { 0.0 } else { self.tokens - held.tokens };
        Some(held)
    }

    pub fn oldest(&self) -> Option<CallId> {
        self.by_arrival.keys().next().copied()
    }

    /// The oldest of the calls that continue no conversation.
    pub fn oldest_new(&self) -> Option<CallId> {
        self.by_last_use.first().filter(|(last_use, _)| last_use.is_none()).map(|(_, call)| *call)
    }

    pub fn most_overdue(&self, now: Time) -> Option<CallId> {
        self.by_overdue.first().filter(|(overdue, _)| now >= *overdue).map(|(_, call)| *call)
    }

    /// The calls whose conversation was last used at `from` or later, with that use, earliest first.
    pub fn used_since(&self, from: u64) -> impl Iterator<Item = (u64, CallId)> {
        let calls = self.by_last_use.range((Some(from), Replica(0).call(0))..);
        calls.filter_map(|(last_use, call)| Some(((*last_use)?, *call)))
    }

    /// The call whose conversation was used most recently.
    pub fn warmest(&self) -> Option<CallId> {
        self.by_last_use.last().filter(|(last_use, _)| last_use.is_some()).map(|(_, call)| *call)
    }
}
