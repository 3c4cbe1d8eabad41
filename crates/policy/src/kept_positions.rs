//! The places in the queue that are kept for calls that were sent away and will be back.

use std::collections::{BTreeMap, VecDeque};

use crate::Time;

/// Seconds for which a place is kept: longer than any wait that SDKs obey.
const KEPT: f64 = 180.0;
const MOST: usize = 100_000;

/// A call is known again by a hash of its account and body.
#[derive(Default)]
pub(crate) struct KeptPositions {
    places: BTreeMap<(u64, Time), Time>,
    /// The same, with when each lapses, oldest first.
    lapses: VecDeque<(Time, u64, Time)>,
}

impl KeptPositions {
    pub fn keep(&mut self, fingerprint: u64, since: Time, now: Time) {
        self.any(now);
        self.places.insert((fingerprint, since), now + KEPT);
        self.lapses.push_back((now + KEPT, fingerprint, since));
    }

    pub fn any(&mut self, now: Time) -> bool {
        while self.lapses.len() > MOST || self.lapses.front().is_some_and(|(lapses, ..)| *lapses <= now) {
            // A place that was claimed and then kept again lapses later.
            if let Some((lapses, fingerprint, since)) = self.lapses.pop_front()
                && self.places.get(&(fingerprint, since)) == Some(&lapses)
            {
                self.remove(fingerprint, since);
            }
        }
        !self.places.is_empty()
    }

    /// When the returning call first asked.
    pub fn claim(&mut self, fingerprint: u64) -> Option<Time> {
        let (&(found, since), _) = self.places.range((fingerprint, Time(0.0))..).next()?;
        (found == fingerprint).then(|| self.remove(fingerprint, since))?;
        Some(since)
    }

    pub fn remove(&mut self, fingerprint: u64, since: Time) {
        self.places.remove(&(fingerprint, since));
    }
}
