//! The hooks that Python calls around `fork`.

use std::cell::RefCell;

use pyo3::prelude::*;
use tidegate::binding::{self, ForkGuard};

use crate::log;

thread_local! {
    static FORK_GUARD: RefCell<Option<ForkGuard>> = const { RefCell::new(None) };
}

#[pyfunction]
pub fn before_fork(py: Python) {
    // This may wait for another thread's fork, which needs the GIL to finish.
    py.detach(|| FORK_GUARD.set(Some(binding::before_fork())));
}

#[pyfunction]
pub fn after_fork(in_child: bool) {
    if let Some(guard) = FORK_GUARD.take().filter(|_| in_child) {
        guard.in_child();
        log::clear_buffer();
    }
}
