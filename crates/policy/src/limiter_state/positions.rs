//! The methods of `LimiterState` that save a rejected call's queue position for the client's retry.

use serde::{Deserialize, Serialize};

use super::LimiterState;
use crate::sharing::{Incoming, Urgency};
use crate::{RowId, Time};

#[derive(Serialize, Deserialize)]
enum PositionEvent {
    Saved { since: Time, at: Time },
    Claimed { since: Time },
}

impl LimiterState {
    /// The call first arrived at `since`.
    pub fn save_position(&mut self, fingerprint: u64, since: Time, now: Time) {
        self.saved_positions.keep(fingerprint, since, now);
        if let Some(links) = self.shared_links() {
            links.add_event(
                &RowId::Positions(fingerprint),
                &PositionEvent::Saved { since, at: now },
                Urgency::Now,
                now,
            );
            links.touch(&RowId::Fleet, Urgency::Soon, now);
        }
    }

    /// Drops expired queue positions, and returns whether any are still saved here.
    pub fn prune_saved_positions(&mut self, now: Time) -> bool {
        self.saved_positions.prune(now);
        !self.saved_positions.is_empty()
    }

    /// Claims a retried call's saved queue position. Returns when the call first arrived.
    pub fn claim_position(&mut self, fingerprint: u64, now: Time) -> Option<Time> {
        let since = self.saved_positions.claim(fingerprint)?;
        if let Some(links) = self.shared_links() {
            links.add_event(&RowId::Positions(fingerprint), &PositionEvent::Claimed { since }, Urgency::Now, now);
        }
        Some(since)
    }

    pub(super) fn absorb_positions(&mut self, fingerprint: u64, incoming: &Incoming) {
        for event in incoming.events() {
            match event {
                PositionEvent::Saved { since, at } => self.saved_positions.keep(fingerprint, since, at),
                PositionEvent::Claimed { since } => self.saved_positions.remove(fingerprint, since),
            }
        }
    }
}
