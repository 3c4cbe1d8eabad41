//! Queue positions saved for rejected calls that the client is expected to retry.

use std::collections::{BTreeMap, VecDeque};

use crate::Time;

/// How long a position is saved: longer than any retry wait that SDKs obey.
const RETENTION_SECS: f64 = 180.0;
const MAX_POSITIONS: usize = 100_000;

/// Saved positions, keyed by a hash of the call's account and body.
#[derive(Default)]
pub(crate) struct SavedPositions {
    positions: BTreeMap<(u64, Time), Time>,
    /// The same positions with their expiry times, oldest first.
    expiries: VecDeque<(Time, u64, Time)>,
}

impl SavedPositions {
    pub fn keep(&mut self, fingerprint: u64, since: Time, now: Time) {
        self.prune_and_has_any(now);
        self.positions.insert((fingerprint, since), now + RETENTION_SECS);
        self.expiries.push_back((now + RETENTION_SECS, fingerprint, since));
    }

    pub fn prune_and_has_any(&mut self, now: Time) -> bool {
        while self.expiries.len() > MAX_POSITIONS
            || self.expiries.front().is_some_and(|(expiries, ..)| *expiries <= now)
        {
            // Skip a position that was claimed and saved again, since it expires later.
            if let Some((expiries, fingerprint, since)) = self.expiries.pop_front()
                && self.positions.get(&(fingerprint, since)) == Some(&expiries)
            {
                self.remove(fingerprint, since);
            }
        }
        !self.positions.is_empty()
    }

    /// Removes a saved position, and returns when its call first arrived.
    pub fn claim(&mut self, fingerprint: u64) -> Option<Time> {
        let (&(found, since), _) = self.positions.range((fingerprint, Time(0.0))..).next()?;
        (found == fingerprint).then(|| self.remove(fingerprint, since))?;
        Some(since)
    }

    pub fn remove(&mut self, fingerprint: u64, since: Time) {
        self.positions.remove(&(fingerprint, since));
    }
}
