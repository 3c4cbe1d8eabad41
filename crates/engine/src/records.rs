//! Records that expire, with somewhere to keep them while the shared store is out of reach.

use std::sync::{Arc, OnceLock};

use tidegate_store::{Sqlite, Store, WallClock};

use crate::fleet::Fleet;

pub(crate) struct Records {
    shared: Option<Arc<dyn Store>>,
    spare: OnceLock<Option<Arc<dyn Store>>>,
    wall: WallClock,
    fleet: Arc<Fleet>,
}

impl Records {
    pub fn new(shared: Option<Arc<dyn Store>>, wall: WallClock, fleet: Arc<Fleet>) -> Arc<Records> {
        Arc::new(Records { shared, spare: OnceLock::new(), wall, fleet })
    }

    /// The shared store, unless it is known to be out of reach.
    pub fn shared(&self) -> Option<&dyn Store> {
        self.shared.as_deref().filter(|_| self.fleet.health().store_reachable)
    }

    /// This process's own store, made when it is first needed.
    pub fn spare(&self) -> Option<&dyn Store> {
        self.spare.get_or_init(|| Some(Arc::new(Sqlite::open(None, self.wall.clone()).ok()?))).as_deref()
    }

    pub fn spare_if_used(&self) -> Option<&dyn Store> {
        self.spare.get()?.as_deref()
    }

    /// The stores to write to, in the order in which to try them.
    pub fn in_order(&self) -> impl Iterator<Item = &dyn Store> {
        self.shared().into_iter().chain(std::iter::once_with(|| self.spare()).flatten())
    }
}
