//! The calls that the provider's latest headers do not include yet.

use std::collections::VecDeque;

use crate::calibration::Calibration;
use crate::demand::Size;
use crate::{Demand, Time};

const MAX_ENTRIES: usize = 4096;
/// Calls sent within about this many seconds of each other may reach the provider in any order.
const REORDER_WINDOW_SECS: f64 = 0.1;

#[derive(Clone, Copy, Debug)]
pub(crate) struct UnconfirmedCall {
    pub number: u64,
    pub at: Time,
    pub demand: Demand,
    /// The call's actual size, once known.
    pub settled: Option<Size>,
    /// How many earlier calls may have reached the provider after this one.
    pub overtaken: f64,
}

impl UnconfirmedCall {
    pub fn likely_size(&self, calibration: &Calibration) -> Size {
        self.settled.unwrap_or_else(|| calibration.likely_size(&self.demand))
    }

    pub fn cautious_size(&self, calibration: &Calibration) -> Size {
        self.settled.unwrap_or_else(|| calibration.cautious_size(&self.demand))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct UnconfirmedCalls {
    entries: VecDeque<UnconfirmedCall>,
    /// The number of the latest call. Numbers start at 1.
    pub latest: u64,
    latest_at: Time,
    /// A count of the calls sent, which decays over `REORDER_WINDOW_SECS`.
    recently_sent: f64,
    /// Bit mask of the entries that are groups of other replicas' calls. Bit zero is the latest entry.
    groups: u64,
    /// Some calls sent up to this time are not in `entries`.
    complete_after: Time,
}

impl UnconfirmedCalls {
    pub fn record(&mut self, demand: Demand, in_flight: u32, now: Time) -> UnconfirmedCall {
        self.recently_sent *= (-now.since(self.latest_at) / REORDER_WINDOW_SECS).exp();
        self.latest += 1;
        let overtaken = self.recently_sent.min(f64::from(in_flight));
        let sent = UnconfirmedCall { number: self.latest, at: now, demand, settled: None, overtaken };
        self.recently_sent += 1.0;
        self.latest_at = self.latest_at.max(now);
        self.groups <<= 1;
        if self.entries.len() == MAX_ENTRIES {
            self.forget(1);
        }
        self.entries.push_back(sent);
        sent
    }

    /// Records a group of other replicas' calls, and returns its number.
    pub fn record_group(&mut self, size: Size, at: Time) -> u64 {
        let number = self.record(Demand::default(), 0, at).number;
        self.settle(number, size);
        self.recently_sent += (size.requests - 1.0).max(0.0);
        self.groups |= 1;
        number
    }

    /// Replaces a part of a group's `estimate` with its `actual` size.
    pub fn correct_group(&mut self, number: u64, estimate: &Size, actual: &Size) {
        let index = self.count_through(number).checked_sub(1);
        if let Some(size) = index.and_then(|index| self.entries[index].settled.as_mut()) {
            *size = size.combine(actual, |a, b| a + b).combine(estimate, |a, b| (a - b).max(0.0));
        }
    }

    /// The numbers of the latest groups, latest first.
    pub fn latest_groups(&self) -> impl Iterator<Item = u64> {
        (0..u64::from(u64::BITS)).filter(|bit| self.groups >> bit & 1 == 1).map(|bit| self.latest - bit)
    }

    /// Records that other replicas may have sent calls before `now` that are not listed.
    pub fn note_gap(&mut self, now: Time) {
        self.complete_after = now;
    }

    /// The number of the last call sent by `time`. `None` if some later calls are not listed.
    pub fn last_sent_by(&self, time: Time) -> Option<u64> {
        let later = self.entries.iter().rev().take_while(|sent| sent.at > time).count();
        (time >= self.complete_after).then_some(self.latest - later as u64)
    }

    fn forget(&mut self, count: usize) {
        let latest = self.entries.drain(..count).map(|sent| sent.at).max();
        self.complete_after = self.complete_after.max(latest.unwrap_or_default());
    }

    /// How many entries there are up to and including `number`.
    fn count_through(&self, number: u64) -> usize {
        self.entries.len().saturating_sub(self.latest.saturating_sub(number) as usize)
    }

    pub fn settle(&mut self, number: u64, size: Size) {
        if let Some(index) = self.count_through(number).checked_sub(1) {
            self.entries[index].settled = Some(size);
        }
    }

    /// The calls after `after`, up to and including `through`.
    pub fn between(&self, after: u64, through: u64) -> impl Iterator<Item = &UnconfirmedCall> {
        let start = self.count_through(after);
        self.entries.range(start..self.count_through(through).max(start))
    }

    pub fn forget_through(&mut self, number: u64) {
        self.forget(self.count_through(number));
    }

    pub fn forget_settled(&mut self) {
        self.forget(self.entries.iter().take_while(|sent| sent.settled.is_some()).count());
    }
}
