//! Durable tasks. Python runs the task code and the steps; Rust makes all the decisions.

mod backend;
mod batch;
mod call;
mod definitions;
mod handle;
mod job;
mod runner;
mod temporal;
mod temporal_api;
mod unawaited;
mod worker;

pub use backend::{Command, TaskBackend, new_run_id, open_sql};
pub use batch::BatchDriver;
pub use call::ContextCall;
pub use definitions::{RunOptions, StepOptions};
pub use handle::Handle;
pub use job::{AttemptReport, Job};
use pyo3::PyErr;
pub use runner::Runner;
pub use temporal::{TemporalWorker, WorkflowDriver, open_temporal};
pub use temporal_api::TemporalApi;
use tidegate_tasks::Json;
pub use worker::Worker;

fn task_exception(error: tidegate_tasks::Error) -> PyErr {
    crate::errors::to_exception(error.into())
}

fn json(field: &str, text: String) -> Result<Json, PyErr> {
    Json::parse(text).map_err(|problem| crate::errors::invalid(field, &problem))
}
