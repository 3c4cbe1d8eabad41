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
}

impl UnconfirmedCalls {
    pub fn record(&mut self, demand: Demand, in_flight: u32, now: Time) -> UnconfirmedCall {
        self.recently_sent *= (-now.since(self.latest_at) / REORDER_WINDOW_SECS).exp();
        self.latest += 1;
        let overtaken = self.recently_sent.min(f64::from(in_flight));
        let sent = UnconfirmedCall { number: self.latest, at: now, demand, settled: None, overtaken };
        self.recently_sent += 1.0;
        self.latest_at = now;
        if self.entries.len() == MAX_ENTRIES {
            self.entries.pop_front();
        }
        self.entries.push_back(sent);
        sent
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
        self.entries.drain(..self.count_through(number));
    }

    pub fn forget_settled(&mut self) {
        while self.entries.pop_front_if(|sent| sent.settled.is_some()).is_some() {}
    }
}
