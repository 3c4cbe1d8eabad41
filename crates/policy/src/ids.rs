//! The identifiers of replicas, calls, pools, accounts and circuits.

use serde::{Deserialize, Serialize};

/// Identifies a circuit breaker. It is a hash of a provider's address and a model, or a tool service's ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CircuitId(pub u64);

/// Identifies a process. It gets a new ID each time it starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Replica(pub u32);

impl Replica {
    pub fn call(self, number: u32) -> CallId {
        CallId(u64::from(self.0) << 32 | u64::from(number))
    }
}

/// Identifies a call across all its attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId(u64);

impl CallId {
    pub fn replica(self) -> Replica {
        Replica((self.0 >> 32) as u32)
    }
}

/// Hashes of a call's API key and model. The provider keeps its counters per such pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Account {
    pub credential: u64,
    pub model: u64,
}

/// A hash of the fields that identify a quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PoolId(pub u64);
