//! Durable tasks. Python runs the task code and the steps; Rust makes all the decisions.

mod backend;
mod batch;
mod definitions;
mod temporal;
mod temporal_api;
mod worker;

pub use backend::{Command, TaskBackend, new_run_id, open_tasks, result_of};
pub use batch::BatchProgress;
pub use definitions::{RunOptions, StepOptions};
use pyo3::PyErr;
pub use temporal::{TemporalWorker, WorkflowDriver, open_remote};
pub use temporal_api::TemporalApi;
use tidegate_tasks::Json;
pub use worker::{AttemptReport, Job, Worker};

fn raised(error: tidegate_tasks::Error) -> PyErr {
    crate::errors::exception(error.into())
}

fn json(field: &str, text: String) -> Result<Json, PyErr> {
    Json::parse(text).map_err(|problem| crate::errors::invalid(field, &problem))
}
