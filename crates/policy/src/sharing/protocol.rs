//! What a replica sends to the store for one row, and what it gets back.

use serde::{Deserialize, Serialize};

use super::{Counts, Index};
use crate::Time;

/// A row keeps this many of its latest events.
pub const MAX_EVENTS: u64 = 16;

/// Orders the values of a row. A row keeps the value with the greatest stamp.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Stamp(pub f64, pub f64);

impl Stamp {
    pub(crate) const MAX: Stamp = Stamp(1e15, 0.0);

    pub(crate) fn at(time: Time) -> Stamp {
        Stamp(time.0, 0.0)
    }

    pub(crate) fn max(self, other: Stamp) -> Stamp {
        if other > self { other } else { self }
    }
}

/// One replica's contribution to a row. It replaces the earlier one, so a lost or repeated report does no harm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Part {
    pub id: String,
    /// A part is ignored unless this is greater than the stored one's.
    pub sequence: f64,
    /// What has been used so far. It stays in the sums for good.
    #[serde(skip_serializing_if = "Counts::is_empty")]
    pub totals: Counts,
    /// What is in use now.
    #[serde(skip_serializing_if = "Counts::is_empty")]
    pub gauges: Counts,
    /// Replaces `gauges` when the part expires.
    #[serde(skip_serializing_if = "Counts::is_empty")]
    pub if_lost: Counts,
    /// The position of the replica's first waiting call. Lower goes first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<f64>,
    pub expires: Time,
    /// For how many seconds after it expires the part is remembered, so that its totals are not counted twice.
    pub keep: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    #[serde(skip)]
    pub key: String,
    /// The index that lists the row, if any.
    #[serde(skip)]
    pub index: Option<Index>,
    /// The id of this replica's part. Empty if it only reads.
    pub author: String,
    pub now: Time,
    /// The row's epoch as last seen, or zero. If the row has another, it was lost meanwhile, and nothing is written.
    pub epoch: u32,
    /// The row's version as last seen. A row with an earlier one has lost writes, as in a failover or a restart from an
    /// old dump. It is then deleted, so that the replicas restore it from what they know.
    pub version: u64,
    /// After a write, the row is kept for this many seconds.
    pub keep: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Part>,
    /// A new value for the row, with the stamp `stamp`.
    #[serde(skip)]
    pub value: Option<Vec<u8>>,
    pub stamp: Stamp,
    /// The row's value is returned if its stamp is greater than this.
    pub after: Stamp,
    #[serde(skip)]
    pub events: Vec<Vec<u8>>,
    /// How many events the row had when it was last seen.
    pub seen: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct View {
    /// A random number given to the row when it is created. Zero if there is no such row.
    pub epoch: u32,
    /// Counts the row's writes.
    pub version: u64,
    /// The store's clock.
    pub now: Time,
    pub totals: Counts,
    pub gauges: Counts,
    /// How many parts have a lower rank than the author's.
    pub position: u32,
    pub stamp: Stamp,
    #[serde(skip)]
    pub value: Option<Vec<u8>>,
    /// The others' events since `seen`. Empty if there were more than `MAX_EVENTS`, unless `seen` is zero.
    #[serde(skip)]
    pub events: Vec<Vec<u8>>,
    pub event_count: u64,
}

impl Report {
    pub fn writes(&self) -> bool {
        !self.parts.is_empty() || self.value.is_some() || !self.events.is_empty()
    }
}
