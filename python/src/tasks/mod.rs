//! Durable tasks. Python runs the task code and the steps; Rust makes all the decisions.

mod backend;
mod batch;
mod definitions;
mod temporal;
mod temporal_api;
mod worker;

pub use backend::{Command, TaskBackend, new_run_id, open_sqlite, result_of};
pub use batch::BatchProgress;
pub use definitions::{RunOptions, StepOptions};
use pyo3::PyErr;
pub use temporal::{TemporalWorker, WorkflowDriver, open_temporal};
pub use temporal_api::TemporalApi;
use tidegate_tasks::Json;
pub use worker::{AttemptReport, Job, Worker};

fn task_exception(error: tidegate_tasks::Error) -> PyErr {
    crate::errors::to_exception(error.into())
}

fn json(field: &str, text: String) -> Result<Json, PyErr> {
    Json::parse(text).map_err(|problem| crate::errors::invalid(field, &problem))
}
