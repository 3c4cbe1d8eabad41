//! Durable tasks. The package runs their code and their steps; everything that decides is here.

mod batch;
mod definitions;
mod port;
mod remote;
mod venue;
mod worker;

pub use batch::Roll;
pub use definitions::{Origin, Rules};
pub use port::Port;
use pyo3::PyErr;
pub use remote::{Conductor, Crew, open_remote};
use tidegate_tasks::Json;
pub use venue::{Command, Venue, new_run_id, open_tasks, result_of};
pub use worker::{Ending, Job, Worker};

fn raised(error: tidegate_tasks::Error) -> PyErr {
    crate::errors::exception(error.into())
}

fn json(field: &str, text: String) -> Result<Json, PyErr> {
    Json::parse(text).map_err(|problem| crate::errors::invalid(field, &problem))
}
