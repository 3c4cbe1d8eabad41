//! Turns calls into running totals for the store, and the other replicas' totals back into calls.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::sharing::{Incoming, Outgoing};
use crate::{Counts, Time};

/// The others' calls since the last view are spread over that time in at most this many groups.
const MAX_GROUPS_PER_VIEW: f64 = 16.0;
const MAX_GROUPS: usize = 1024;
/// A busy row gets a new checkpoint this often.
pub(super) const CHECKPOINT_SECS: f64 = 1.0;

/// An amount in each unit that a row counts. The first unit is requests.
pub(super) type Units = [f64; 6];

fn combine(a: Units, b: Units, combine: impl Fn(f64, f64) -> f64) -> Units {
    std::array::from_fn(|unit| combine(a[unit], b[unit]))
}

pub(super) fn scale(units: Units, factor: f64) -> Units {
    units.map(|amount| amount * factor)
}

/// State that the store keeps for replicas that have not followed the row, with the totals that it includes.
#[derive(Serialize, Deserialize)]
pub(super) struct Checkpoint<T> {
    pub at: Time,
    pub totals: Counts,
    pub state: T,
}

impl<T> Checkpoint<T> {
    pub fn new(state: T, outgoing: &Outgoing) -> Checkpoint<T> {
        Checkpoint { at: outgoing.now, totals: outgoing.totals.clone().plus(outgoing.peer_totals), state }
    }

    /// Splits what was used after the checkpoint into parts, and guesses when each was used.
    pub fn spread(&self, used: Units, now: Time) -> impl Iterator<Item = (Time, Units)> + use<T> {
        let at = self.at.min(now);
        spread(used, at, now.min(at + 1.5 * CHECKPOINT_SECS))
    }
}

fn spread(used: Units, from: Time, to: Time) -> impl Iterator<Item = (Time, Units)> {
    let groups = used[0].round().clamp(1.0, MAX_GROUPS_PER_VIEW);
    let times = (0..groups as u32).rev().map(move |later| to + -(to.since(from) * f64::from(later) / groups));
    times.map(move |at| (at, scale(used, groups.recip())))
}

/// Calls of other replicas that are taken to have been sent together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Group {
    pub at: Time,
    /// The group's number among an account's calls.
    pub number: u64,
    pub estimate: Units,
}

/// Charges the other replicas' calls to a pool's or an account's meters.
pub(super) trait PeerMeters {
    /// Returns the group's number.
    fn send(&mut self, estimate: Units, at: Time) -> u64;
    /// Corrects a group's charge to `actual`.
    fn settle(&mut self, group: Group, actual: Units, now: Time);
    /// Charges, or refunds, what was used at an unknown time. `is_late` means that it may be long ago.
    fn adjust(&mut self, amount: Units, is_late: bool, now: Time);
}

#[derive(Debug, Default)]
pub(super) struct PeerCalls {
    /// This replica's calls since its last report: their estimates, what came back for those that were rejected or
    /// never sent, how many those were, and the corrections for the rest.
    sent: Units,
    refunded: Units,
    refunds: f64,
    corrected: Units,
    /// The others' calls in flight, oldest first.
    groups: VecDeque<Group>,
    pub running: u32,
}

impl PeerCalls {
    pub fn record_sent(&mut self, estimate: Units) {
        self.sent = combine(self.sent, estimate, |a, b| a + b);
    }

    pub fn record_settled(&mut self, estimate: Units, actual: Units, is_refund: bool) {
        let sum = if is_refund { &mut self.refunded } else { &mut self.corrected };
        *sum = combine(*sum, combine(actual, estimate, |a, b| a - b), |a, b| a + b);
        self.refunds += f64::from(is_refund);
    }

    pub fn unreported(&self) -> Units {
        std::array::from_fn(|unit| self.sent[unit] + self.refunded[unit] + self.corrected[unit])
    }

    /// The estimates of the others' calls in flight.
    pub fn in_flight(&self, unit: usize) -> f64 {
        self.groups.iter().map(|group| group.estimate[unit]).sum()
    }

    /// Moves this replica's calls into its totals. Returns whether there were any.
    pub fn report(&mut self, units: &[&str], outgoing: &mut Outgoing) -> bool {
        let mut add = |name, amounts: Units| {
            units.iter().zip(amounts).for_each(|(unit, amount)| outgoing.totals.add_in(name, unit, amount));
        };
        if outgoing.is_late {
            add("late", self.unreported());
        } else {
            [("sent", self.sent), ("refunded", self.refunded), ("corrected", self.corrected)]
                .into_iter()
                .for_each(|(name, amounts)| add(name, amounts));
            outgoing.totals.add("refunds", self.refunds);
        }
        let has_calls = [self.sent, self.refunded, self.corrected] != [Units::default(); 3];
        (self.sent, self.refunded, self.corrected, self.refunds) = Default::default();
        has_calls
    }

    /// What any replica has used since a checkpoint with `totals`: at about that time, and at an unknown earlier one.
    pub fn used_since(&self, totals: &Counts, units: &[&str], incoming: &Incoming) -> (Units, Units) {
        let added = incoming.totals.clone().minus(totals);
        let (all, late) =
            (combine(net_usage(&added, units), self.unreported(), |a, b| a + b), read(&added, "late", units));
        (combine(all, late, |a, b| a - b), late)
    }

    /// Charges what the others have added since the last view. Returns how many calls they sent.
    pub fn absorb(&mut self, units: &[&str], incoming: &Incoming, meters: &mut impl PeerMeters) -> f64 {
        let (added, now) = (&incoming.added, incoming.now);
        self.running = incoming.gauges.count("running");
        let Some(previous) = incoming.previous else {
            self.groups.clear();
            meters.adjust(net_usage(added, units), true, now);
            return net_usage(added, units)[0].max(0.0);
        };
        let sent = read(added, "sent", units);
        if sent[0] < 0.5 {
            // The totals go back if a failover loses some reports, and forward again as those are restated.
            meters.adjust(sent, false, now);
        } else {
            for (at, estimate) in spread(sent, previous, now) {
                self.groups.push_back(Group { at, number: meters.send(estimate, at), estimate });
            }
        }
        // A call is rejected or withdrawn at once. Otherwise the oldest calls are taken to end first.
        self.settle(added.get("refunds"), read(added, "refunded", units), true, meters, now);
        let ended = self.in_flight(0) - f64::from(self.running);
        self.settle(ended, read(added, "corrected", units), false, meters, now);
        meters.adjust(read(added, "late", units), true, now);
        self.groups.drain(..self.groups.len().saturating_sub(MAX_GROUPS));
        sent[0].max(0.0)
    }

    /// Ends `calls` calls, and divides `change` among them.
    fn settle(&mut self, calls: f64, change: Units, newest_first: bool, meters: &mut impl PeerMeters, now: Time) {
        let (mut left, mut unassigned) = (calls, change);
        while left > 1e-6
            && let Some(group) = if newest_first { self.groups.back_mut() } else { self.groups.front_mut() }
        {
            let ended = left.min(group.estimate[0]);
            let estimate = scale(group.estimate, ended / group.estimate[0]);
            let actual = combine(estimate, scale(change, ended / calls), |a, b| (a + b).max(0.0));
            meters.settle(Group { estimate, ..*group }, actual, now);
            unassigned = combine(unassigned, combine(actual, estimate, |a, b| a - b), |a, b| a - b);
            (group.estimate, left) = (combine(group.estimate, estimate, |a, b| a - b), left - ended);
            if group.estimate[0] < 1e-6 {
                let _ = if newest_first { self.groups.pop_back() } else { self.groups.pop_front() };
            }
        }
        meters.adjust(unassigned, false, now);
    }
}

fn read(counts: &Counts, name: &str, units: &[&str]) -> Units {
    std::array::from_fn(|index| units.get(index).map_or(0.0, |unit| counts.get_in(name, unit)))
}

fn net_usage(totals: &Counts, units: &[&str]) -> Units {
    let parts = ["sent", "refunded", "corrected", "late"].map(|name| read(totals, name, units));
    std::array::from_fn(|unit| parts.iter().map(|part| part[unit]).sum())
}
