//! Queue positions saved for rejected calls that the client is expected to retry.

use std::collections::{BTreeMap, VecDeque};

use crate::Time;

/// How long a position is saved: longer than any retry wait that SDKs obey.
const RETENTION_SECS: f64 = 180.0;
const MAX_POSITIONS: usize = 100_000;

/// Saved positions, keyed by a hash of the call's account and body.
#[derive(Default)]
pub(crate) struct SavedPositions {
    /// Maps the hash and the time at which the call first arrived to the position's expiry time.
    positions: BTreeMap<(u64, Time), Time>,
    /// The same positions with their expiry times, oldest first.
    expiries: VecDeque<(Time, u64, Time)>,
}

impl SavedPositions {
    pub fn keep(&mut self, fingerprint: u64, since: Time, now: Time) {
        self.prune(now);
        self.positions.insert((fingerprint, since), now + RETENTION_SECS);
        self.expiries.push_back((now + RETENTION_SECS, fingerprint, since));
    }

    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    /// Drops expired positions, and the oldest ones beyond `MAX_POSITIONS`.
    pub fn prune(&mut self, now: Time) {
        while let Some(&(expiry, fingerprint, since)) = self.expiries.front()
            && (expiry <= now || self.expiries.len() > MAX_POSITIONS)
        {
            self.expiries.pop_front();
            // Skip a position that was claimed and saved again, since it expires later.
            if self.positions.get(&(fingerprint, since)) == Some(&expiry) {
                self.remove(fingerprint, since);
            }
        }
    }

    /// Removes a saved position, and returns when its call first arrived.
    pub fn claim(&mut self, fingerprint: u64) -> Option<Time> {
        let same_call = (fingerprint, Time(0.0))..=(fingerprint, Time(f64::INFINITY));
        let ((_, since), _) = self.positions.extract_if(same_call, |_, _| true).next()?;
        Some(since)
    }

    pub fn remove(&mut self, fingerprint: u64, since: Time) {
        self.positions.remove(&(fingerprint, since));
    }
}
