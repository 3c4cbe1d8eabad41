//! The hooks that Python calls around `fork`.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use pyo3::prelude::*;
use tidegate::binding::{self, ForkGuard};

use crate::log;

thread_local! {
    static FORK_GUARD: RefCell<Option<ForkGuard>> = const { RefCell::new(None) };
}

static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

/// How many forks separate this process from the original. It detects a fork more cheaply than the process id does.
pub fn fork_depth() -> u32 {
    FORK_DEPTH.load(Relaxed)
}

#[pyfunction]
pub fn before_fork(py: Python) {
    // This may wait for another thread's fork, which needs the GIL to finish.
    py.detach(|| FORK_GUARD.set(Some(binding::before_fork())));
}

#[pyfunction]
pub fn after_fork(in_child: bool) {
    FORK_DEPTH.fetch_add(in_child.into(), Relaxed);
    if let Some(guard) = FORK_GUARD.take().filter(|_| in_child) {
        guard.in_child();
        log::clear_buffer();
    }
}
