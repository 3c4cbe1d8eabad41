//! Keeps SQLite out of a `fork`.
//!
//! A child would inherit SQLite's belief that it holds the parent's file locks, and could lose writes to that.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use parking_lot::Mutex;
use rusqlite::Connection;

/// Empty after a fork, until it is next needed.
pub(crate) type Slot = Arc<Mutex<Option<Connection>>>;

/// The standard lock, because `parking_lot`'s may hand itself to a waiter that the child does not have.
static WORK: RwLock<()> = RwLock::new(());
static FILES: Mutex<Vec<Weak<Mutex<Option<Connection>>>>> = Mutex::new(Vec::new());

/// No work is done on SQLite until this is dropped.
pub struct SqlitePause(#[expect(dead_code, reason = "it is only held")] RwLockWriteGuard<'static, ()>);

pub(crate) fn hold_off() -> RwLockReadGuard<'static, ()> {
    WORK.read().unwrap_or_else(PoisonError::into_inner)
}

/// A private temporary database is not `shared`. It takes no locks, and closing it would lose it.
pub(crate) fn slot(connection: Connection, shared: bool) -> Slot {
    let (slot, mut files) = (Arc::new(Mutex::new(Some(connection))), FILES.lock());
    files.retain(|file| file.strong_count() > 0);
    files.extend(shared.then(|| Arc::downgrade(&slot)));
    slot
}

/// Waits for all work on SQLite to end, and closes every shared file.
pub fn close_for_fork() -> SqlitePause {
    let closed = SqlitePause(WORK.write().unwrap_or_else(PoisonError::into_inner));
    FILES.lock().iter().filter_map(Weak::upgrade).for_each(|slot| *slot.lock() = None);
    closed
}
