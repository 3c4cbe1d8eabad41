//! What replicas write to the shared log, and its snapshot.

use serde::{Deserialize, Serialize};
use tidegate_policy::{Entry, Peers, Snapshot, Time};

use crate::codec::FORMAT;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum BatchKind {
    /// An ordinary batch. With no entries, it is a heartbeat.
    Plain,
    /// The entries list all current calls of the replica that wrote the batch.
    Announcing,
    /// Like `Announcing`, and asks the other replicas to announce their calls too.
    Hello,
    /// The last batch of a replica that is shutting down.
    Goodbye,
}

#[derive(Serialize, Deserialize)]
pub(super) struct LogBatch {
    pub at: Time,
    #[serde(rename = "note")]
    pub kind: BatchKind,
    pub entries: Vec<Entry>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct StoredSnapshot {
    pub at: Time,
    #[serde(rename = "books")]
    pub limiter_state: Snapshot,
    /// For each replica, the number of its last batch that the snapshot includes.
    pub peers: Peers,
}

impl LogBatch {
    /// Encodes fields by position to save space, since a batch is written every few calls.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![FORMAT];
        rmp_serde::encode::write(&mut bytes, self).expect("plain data written to memory");
        bytes
    }
}
