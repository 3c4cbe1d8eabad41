//! The native module of the Python package: PyO3 wrappers around the `tidegate` crate. Start with
//! `python/tidegate/_native.pyi`, which lists its API, and `pending.rs`, through which Python waits for Rust futures.
//!
//! Tidegate's threads never call Python, so they never hold the GIL and are safe during interpreter shutdown.

mod backend;
mod errors;
mod fork;
mod gateway;
mod json;
mod log;
mod loop_waker;
mod pending;
mod process;
mod reply;
mod retry;
mod scope;
mod service;
mod settings;
mod tasks;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::backend::{Backend, Call, Reservation};
    #[pymodule_export]
    use crate::fork::{after_fork, before_fork};
    #[pymodule_export]
    use crate::gateway::{Gateway, open_gateway};
    #[pymodule_export]
    use crate::json::plain_json;
    #[pymodule_export]
    use crate::log::log_lines;
    #[pymodule_export]
    use crate::pending::{Pending, ReadyQueue};
    #[pymodule_export]
    use crate::process::{close, configure, gateway_url, main};
    #[pymodule_export]
    use crate::retry::{NodeRetries, Policy, RetryClass};
    #[pymodule_export]
    use crate::scope::Scope;
    #[pymodule_export]
    use crate::service::{Service, ToolRun};
    #[pymodule_export]
    use crate::settings::seconds;
    #[pymodule_export]
    use crate::tasks::{
        AttemptReport, BatchDriver, Command, ContextCall, Handle, Job, RunOptions, Runner, StepOptions, TaskBackend,
        TemporalApi, TemporalWorker, Worker, WorkflowDriver, new_run_id, open_sql, open_temporal,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
