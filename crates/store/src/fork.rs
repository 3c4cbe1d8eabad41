//! Closes SQLite connections before a `fork`.
//!
//! In a child process, SQLite would assume that it holds the parent's file locks, and could lose writes.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use parking_lot::Mutex;
use rusqlite::Connection;

/// Holds a connection. It is empty after a fork, until the next use reopens it.
pub(crate) type Slot = Arc<Mutex<Option<Connection>>>;

/// Uses the standard library's lock, because `parking_lot`'s may pass ownership to a waiting thread that does not exist
/// in the child.
static FORK_LOCK: RwLock<()> = RwLock::new(());
static SHARED_CONNECTIONS: Mutex<Vec<Weak<Mutex<Option<Connection>>>>> = Mutex::new(Vec::new());

/// Blocks all SQLite work until it is dropped.
pub struct SqlitePause(#[expect(dead_code, reason = "it is only held")] RwLockWriteGuard<'static, ()>);

pub(crate) fn block_forks() -> RwLockReadGuard<'static, ()> {
    FORK_LOCK.read().unwrap_or_else(PoisonError::into_inner)
}

/// Wraps a connection. If its file is `shared` with other processes, registers it to be closed before a fork. A
/// temporary database is not: it takes no locks, and closing it would lose its data.
pub(crate) fn slot(connection: Connection, shared: bool) -> Slot {
    let (slot, mut slots) = (Arc::new(Mutex::new(Some(connection))), SHARED_CONNECTIONS.lock());
    slots.retain(|weak| weak.strong_count() > 0);
    slots.extend(shared.then(|| Arc::downgrade(&slot)));
    slot
}

/// Waits for all work on SQLite to end, and closes every shared file.
pub fn close_for_fork() -> SqlitePause {
    let pause = SqlitePause(FORK_LOCK.write().unwrap_or_else(PoisonError::into_inner));
    SHARED_CONNECTIONS.lock().iter().filter_map(Weak::upgrade).for_each(|slot| *slot.lock() = None);
    pause
}
