//! What the owner of a row's state fills in for a report, and what it is given of the store's view.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Counts, Report, Stamp};
use crate::{Time, decode, encode};

/// How often the owner of a reservation reads it.
const RESERVATION_POLL_SECS: f64 = 0.25;

/// The owner of a row's state fills this in to make a report.
pub(crate) struct Outgoing<'a> {
    pub totals: &'a mut Counts,
    pub peer_totals: &'a Counts,
    /// The stamp of the row's value, as last seen.
    pub stored: Stamp,
    /// The time up to which this replica knows of the others' calls.
    pub as_of: Time,
    pub is_stale: bool,
    /// The others may hear of this replica's latest calls long after they were sent.
    pub is_late: bool,
    pub(super) is_alone: bool,
    /// The row has not been used lately, and is renewed only for the gauges that this replica still has in it.
    pub is_idle: bool,
    pub now: Time,
    pub gauges: Counts,
    pub if_lost: Counts,
    pub rank: Option<f64>,
    pub wants_lease: bool,
    /// When to renew again, if that is sooner than usual.
    pub poll_at: Option<Time>,
    pub report: Report,
    pub(super) changed: Stamp,
}

impl Outgoing<'_> {
    pub fn publish(&mut self, stamp: Stamp, value: &impl Serialize) {
        (self.report.stamp, self.report.value) = (stamp, Some(encode(value)));
    }

    /// Keeps the row for `seconds` more than usual.
    pub fn keep_for(&mut self, seconds: f64) {
        self.report.keep += seconds.max(0.0);
    }

    /// Describes a task's reservation, which its owner follows closely so that it frees what the task has used.
    pub fn describe_reservation(&mut self, is_owner: bool, running: u32) {
        self.gauges.add("running", running);
        self.gauges.add("owners", u8::from(is_owner));
        self.poll_at = self.poll_at.or((is_owner && !self.is_alone).then_some(self.now + RESERVATION_POLL_SECS));
    }

    /// For a row whose value is whatever a replica set last: publishes ours, or asks for a later one.
    pub fn publish_if_changed<T: Serialize>(&mut self, value: impl FnOnce() -> T) {
        self.report.after = self.changed.max(self.stored);
        if self.changed > self.stored {
            self.publish(self.changed, &value());
        }
    }
}

/// A view, with this replica's own part taken out.
pub(crate) struct Incoming<'a> {
    /// The sums over all replicas, this one included.
    pub totals: &'a Counts,
    /// What the others have added to the totals since the last view.
    pub added: Counts,
    /// The sums over the others.
    pub gauges: Counts,
    pub position: u32,
    pub stamp: Stamp,
    /// When the last view was taken. `None` if that is too long ago to say when `added` was used.
    pub previous: Option<Time>,
    pub now: Time,
    pub(super) value: Option<&'a [u8]>,
    pub(super) events: &'a [Vec<u8>],
}

impl Incoming<'_> {
    /// The row's value, if it was asked for. One that only a later release can read is ignored.
    pub fn value<T: DeserializeOwned>(&self) -> Option<T> {
        decode(self.value?).ok()
    }

    pub fn has_value(&self) -> bool {
        self.value.is_some()
    }

    pub fn events<T: DeserializeOwned>(&self) -> impl Iterator<Item = T> {
        self.events.iter().filter_map(|event| decode(event).ok())
    }
}
