//! Tracks which other replicas are alive, and the last batch of log entries applied from each.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Replica, Time};

/// A replica that writes nothing for this long is considered dead. Live replicas write every second.
const HEARTBEAT_TIMEOUT_SECS: f64 = 5.0;
/// How long a dead replica's batch number is kept, in case it was only cut off and resends a batch.
const DEAD_PEER_RETENTION_SECS: f64 = 3600.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Peer {
    batch: u64,
    #[serde(rename = "heard")]
    last_seen: Time,
    alive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchStatus {
    /// The batch was already applied.
    Duplicate,
    /// `stranger` means that the replica was not known to be alive, `gap` that batches before this one were lost, and
    /// `unknown_past` that the replica is unknown here although this is not its first batch.
    New { stranger: bool, gap: bool, unknown_past: bool },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Peers(BTreeMap<Replica, Peer>);

impl Peers {
    /// Records a batch from `replica`. Batch numbers start at 1.
    pub fn record_batch(&mut self, replica: Replica, batch: u64, at: Time) -> BatchStatus {
        let known = self.0.get(&replica).copied();
        if known.is_some_and(|peer| batch <= peer.batch) {
            return BatchStatus::Duplicate;
        }
        self.0.insert(replica, Peer { batch, last_seen: at, alive: true });
        BatchStatus::New {
            stranger: known.is_none_or(|peer| !peer.alive),
            gap: known.is_some_and(|peer| batch > peer.batch + 1),
            unknown_past: known.is_none() && batch > 1,
        }
    }

    /// Merges the batch numbers from a snapshot that was just applied.
    pub fn absorb(&mut self, other: &Peers, me: Replica) {
        for (replica, theirs) in other.0.iter().filter(|(replica, _)| **replica != me) {
            let ours = self.0.entry(*replica).or_insert(*theirs);
            if theirs.batch > ours.batch {
                *ours = *theirs;
            }
        }
    }

    pub fn alive(&self) -> impl Iterator<Item = Replica> {
        self.0.iter().filter(|(_, peer)| peer.alive).map(|(replica, _)| *replica)
    }

    pub fn all_heard_since(&self, time: Time) -> bool {
        self.0.values().all(|peer| !peer.alive || peer.last_seen > time)
    }

    pub fn mark_departed(&mut self, replica: Replica) {
        self.0.entry(replica).and_modify(|peer| peer.alive = false);
    }

    /// Marks replicas that missed their heartbeats as dead, and returns them. Silence before `listening_since`, when
    /// this replica began reading the log, does not count.
    pub fn take_dead(&mut self, listening_since: Time, now: Time) -> Vec<Replica> {
        self.0.retain(|_, peer| peer.alive || now - peer.last_seen < DEAD_PEER_RETENTION_SECS);
        let mut dead = Vec::new();
        for (replica, peer) in &mut self.0 {
            if peer.alive && now - peer.last_seen.max(listening_since) > HEARTBEAT_TIMEOUT_SECS {
                *peer = Peer { alive: false, last_seen: now, ..*peer };
                dead.push(*replica);
            }
        }
        dead
    }
}
