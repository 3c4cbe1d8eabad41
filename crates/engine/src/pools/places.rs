//! The places in the queue that are kept for calls that were sent away and will be back.

use std::collections::{BTreeSet, VecDeque};

use tidegate_policy::Time;

/// Seconds for which a place is kept: longer than any wait that SDKs obey.
const KEPT: f64 = 180.0;
const MOST: usize = 100_000;

/// A call is known again by a hash of its account and body.
#[derive(Default)]
pub(super) struct Places {
    places: BTreeSet<(u64, Time)>,
    /// The same, with when each lapses, oldest first.
    lapses: VecDeque<(Time, u64, Time)>,
}

impl Places {
    pub fn keep(&mut self, fingerprint: u64, since: Time, now: Time) {
        self.places.insert((fingerprint, since));
        self.lapses.push_back((now + KEPT, fingerprint, since));
    }

    pub fn any(&mut self, now: Time) -> bool {
        while self.lapses.len() > MOST || self.lapses.front().is_some_and(|(lapses, ..)| *lapses <= now) {
            if let Some((_, fingerprint, since)) = self.lapses.pop_front() {
                self.places.remove(&(fingerprint, since));
            }
        }
        !self.places.is_empty()
    }

    /// When the returning call first asked.
    pub fn claim(&mut self, fingerprint: u64) -> Option<Time> {
        let place = *self.places.range((fingerprint, Time(0.0))..).next().filter(|place| place.0 == fingerprint)?;
        self.places.remove(&place);
        Some(place.1)
    }
}
