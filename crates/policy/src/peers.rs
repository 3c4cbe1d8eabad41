//! Which other replicas are alive, and how much of each one's journal has been taken in.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Replica, Time};

/// Seconds of silence after which a replica is taken for dead. The living write every second.
const SILENCE: f64 = 5.0;
/// Seconds for which a dead replica's count is kept, in case it was only cut off and writes a batch again.
const MOURNING: f64 = 3600.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Peer {
    batch: u64,
    heard: Time,
    alive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchStatus {
    /// This batch has been taken in before.
    Again,
    /// `stranger`: it was not known to be alive. `gap`: batches before this one were lost.
    /// `unknown_past`: it has written before, and nothing is known of that.
    New { stranger: bool, gap: bool, unknown_past: bool },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Peers(BTreeMap<Replica, Peer>);

impl Peers {
    /// Notes a replica's batch number `batch`, counted from 1.
    pub fn hear(&mut self, replica: Replica, batch: u64, at: Time) -> BatchStatus {
        let known = self.0.get(&replica).copied();
        if known.is_some_and(|peer| batch <= peer.batch) {
            return BatchStatus::Again;
        }
        self.0.insert(replica, Peer { batch, heard: at, alive: true });
        BatchStatus::New {
            stranger: known.is_none_or(|peer| !peer.alive),
            gap: known.is_some_and(|peer| batch > peer.batch + 1),
            unknown_past: known.is_none() && batch > 1,
        }
    }

    /// Notes the batches that a snapshot, just taken in, includes.
    pub fn absorb(&mut self, other: &Peers, me: Replica) {
        for (replica, theirs) in other.0.iter().filter(|(replica, _)| **replica != me) {
            let own = self.0.entry(*replica).or_insert(*theirs);
            *own = if theirs.batch > own.batch { *theirs } else { *own };
        }
    }

    pub fn alive(&self) -> impl Iterator<Item = Replica> {
        self.0.iter().filter(|(_, peer)| peer.alive).map(|(replica, _)| *replica)
    }

    pub fn all_heard_since(&self, time: Time) -> bool {
        self.0.values().all(|peer| !peer.alive || peer.heard > time)
    }

    pub fn said_goodbye(&mut self, replica: Replica) {
        self.0.entry(replica).and_modify(|peer| peer.alive = false);
    }

    /// Those who have newly fallen silent. Only the time since `listening` counts.
    pub fn take_dead(&mut self, listening: Time, now: Time) -> Vec<Replica> {
        self.0.retain(|_, peer| peer.alive || now - peer.heard < MOURNING);
        let silent = self.0.iter_mut().filter(|(_, peer)| peer.alive && now - peer.heard.max(listening) > SILENCE);
        let bury = |(replica, peer): (&Replica, &mut Peer)| {
            (peer.alive, peer.heard) = (false, now);
            *replica
        };
        silent.map(bury).collect()
    }
}
