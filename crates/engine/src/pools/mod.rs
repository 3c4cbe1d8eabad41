//! Finds the pool that a call draws on, and keeps the set of pools bounded.

mod gate;
mod places;
mod saver;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

pub(crate) use gate::{Gate, Lease, Turned};
use parking_lot::{Mutex, RwLock};
use saver::Saver;
use tidegate_policy::{Account, Blocker, CallId, Ceiling, Memory, Pool, Time};
use tidegate_store::{Store, StoreError};

use crate::route::Target;
use crate::{Clock, Observer};

/// Beyond this many pools, the longest idle are dropped. Their limits are learned again.
const MOST_POOLS: usize = 10_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activity {
    pub waiting: usize,
    pub in_flight: usize,
    pub queued_bytes: usize,
    /// What the longest queue waits for.
    pub blocker: Option<Blocker>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum PoolId {
    Configured { provider: usize, group: usize },
    Learned { provider: usize, account: Account },
}

/// What all gates have in common.
struct Commons {
    clock: Clock,
    observer: Arc<dyn Observer>,
    saver: Option<Saver>,
    queued_bytes: AtomicUsize,
    max_queue_bytes: usize,
}

pub(crate) struct Pools {
    gates: RwLock<HashMap<PoolId, Arc<Gate>>>,
    /// Pools from before the restart that no call has asked for yet.
    remembered: Mutex<HashMap<String, Memory>>,
    next_call: AtomicU64,
    commons: Arc<Commons>,
}

impl Pools {
    pub fn new(
        mut store: Option<Store>,
        max_queue_bytes: usize,
        clock: Clock,
        observer: Arc<dyn Observer>,
    ) -> Result<Pools, StoreError> {
        let remembered = store.as_mut().map(|store| store.load_pools(clock.now())).transpose()?.unwrap_or_default();
        let saver = store.map(|store| Saver::start(store, clock, observer.clone()));
        Ok(Pools {
            gates: RwLock::default(),
            remembered: Mutex::new(remembered),
            next_call: AtomicU64::new(0),
            commons: Arc::new(Commons { clock, observer, saver, queued_bytes: AtomicUsize::new(0), max_queue_bytes }),
        })
    }

    pub fn new_call(&self) -> CallId {
        CallId(self.next_call.fetch_add(1, Ordering::Relaxed))
    }

    pub fn gate(&self, target: &Target) -> Arc<Gate> {
        let (provider, account) = (target.provider_index, target.account);
        let group = target.provider.limits.iter().position(|group| group.covers(&target.model));
        let id = group.map_or(PoolId::Learned { provider, account }, |group| PoolId::Configured { provider, group });
        if let Some(gate) = self.gates.read().get(&id) {
            return gate.clone();
        }
        let mut gates = self.gates.write();
        if gates.len() >= MOST_POOLS && gates.len().is_multiple_of(MOST_POOLS / 4) {
            evict(&mut gates);
        }
        let open = || {
            let (key, ceiling) = match group.map(|group| &target.provider.limits[group]) {
                Some(group) => (format!("{} {}", target.provider.name, group.name()), &group.ceiling),
                None => (
                    format!("{} {:016x} {:016x}", target.provider.base, account.credential, account.model),
                    &Ceiling::default(),
                ),
            };
            let memory = self.remembered.lock().remove(&key).unwrap_or_default();
            Gate::new(
                key,
                Pool::new(ceiling, target.provider.metering, memory, self.commons.clock.now()),
                self.commons.clone(),
            )
        };
        gates.entry(id).or_insert_with(open).clone()
    }

    pub fn activity(&self) -> Activity {
        let mut total =
            Activity { queued_bytes: self.commons.queued_bytes.load(Ordering::Relaxed), ..Activity::default() };
        let mut longest = 0;
        for one in self.gates.read().values().map(|gate| gate.activity()) {
            total.waiting += one.waiting;
            total.in_flight += one.in_flight;
            if one.waiting > longest {
                (longest, total.blocker) = (one.waiting, one.blocker);
            }
        }
        total
    }

    pub fn close(&self) {
        if let Some(saver) = &self.commons.saver {
            saver.stop();
        }
    }
}

impl Drop for Pools {
    fn drop(&mut self) {
        self.close();
    }
}

/// Drops the idler half of the learned pools that no call is using.
fn evict(gates: &mut HashMap<PoolId, Arc<Gate>>) {
    let unused = gates.iter().filter(|(id, gate)| matches!(id, PoolId::Learned { .. }) && Arc::strong_count(gate) == 1);
    let mut unused: Vec<(Time, PoolId)> = unused.map(|(id, gate)| (gate.last_used(), *id)).collect();
    unused.sort_unstable_by_key(|(last_used, _)| *last_used);
    for (_, id) in unused.iter().take(gates.len() / 2) {
        gates.remove(id);
    }
}
