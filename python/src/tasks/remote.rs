//! What the package's workflow and activities call.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tidegate::tasks::binding::Remote;
use tidegate_tasks::remote;
use tokio::sync::Notify;

use super::venue::options;
use super::{Port, Venue, Worker, raised};
use crate::pending::Pending;
use crate::settings::Fields;

#[pyfunction]
pub fn open_remote(
    fields: &Bound<PyDict>,
    tasks: Vec<String>,
    port: &Port,
    address: &str,
) -> PyResult<(Venue, Worker, Crew)> {
    let options = options(&Fields(fields))?;
    let venue = Remote::new(&options, tasks.into_iter().map(Into::into).collect(), port.bridge.clone(), address)
        .map_err(raised)?;
    let crew = venue.0.clone();
    Ok((Venue::new(Arc::new(venue), options.grace(), true), Worker::new(crew.clone())?, Crew(crew)))
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct Crew(Arc<remote::Crew>);

#[pyclass(frozen, module = "tidegate._native")]
pub struct Cancel(Arc<Notify>);

#[pymethods]
impl Cancel {
    fn __call__(&self) {
        self.0.notify_one();
    }
}

#[pymethods]
impl Crew {
    fn task_queues(&self) -> Vec<String> {
        self.0.settings.tasks.iter().map(|task| remote::task_queue(task)).collect()
    }

    fn concurrency(&self) -> usize {
        self.0.settings.concurrency
    }

    fn beat(&self) -> f64 {
        self.0.settings.beat().as_secs_f64()
    }

    fn turn(&self, news: String) -> Pending {
        let crew = self.0.clone();
        Pending::on_tokio(async move { Ok(crew.turn(&news).await?) })
    }

    /// Its value is the result and the failure as JSON, of which one is `None`.
    fn perform(&self, assignment: String, task_token: Vec<u8>, was_claimed: bool) -> (Pending, Cancel) {
        let delivery = remote::Delivery { task_token, was_claimed };
        let (crew, cancel) = (self.0.clone(), Arc::new(Notify::new()));
        let cancelled = cancel.clone();
        let work = async move {
            Ok(match crew.perform(&assignment, delivery, cancelled.notified()).await {
                Ok(result) => (Some(result), None),
                Err(failure) => (None, serde_json::to_string(&failure).ok()),
            })
        };
        (Pending::on_tokio(work), Cancel(cancel))
    }

    fn until_closing(&self) -> Pending {
        let crew = self.0.clone();
        Pending::on_tokio(async move {
            crew.until_closing().await;
            Ok(())
        })
    }

    fn end(&self, failure: Option<String>) {
        self.0.end(failure);
    }
}

/// The SDK runs a workflow on any of its threads.
#[pyclass(frozen, module = "tidegate._native")]
pub struct Conductor(Mutex<remote::Conductor>);

#[pymethods]
impl Conductor {
    #[classattr]
    const WORKFLOW: &str = remote::WORKFLOW;
    #[classattr]
    const TURN: &str = remote::TURN;
    #[classattr]
    const PERFORM: &str = remote::PERFORM;
    #[classattr]
    const SIGNAL: &str = remote::SIGNAL;
    #[classattr]
    const MEMO: &str = remote::MEMO;
    #[classattr]
    const LONGEST_TURN: std::time::Duration = remote::LONGEST_TURN;
    #[classattr]
    const LONGEST_ACTIVITY: std::time::Duration = remote::LONGEST_ACTIVITY;
    #[classattr]
    const LONGEST_BACKOFF: std::time::Duration = remote::LONGEST_BACKOFF;

    #[new]
    fn new(run: &str, opening: String) -> Conductor {
        Conductor(Mutex::new(remote::Conductor::new(run, opening)))
    }

    fn signalled(&self, mail: String) {
        self.0.lock().signalled(mail);
    }

    fn cancelled(&self) {
        self.0.lock().cancelled();
    }

    fn timer_fired(&self) {
        self.0.lock().timer_fired();
    }

    fn ended(&self, id: &str, report: Option<String>) {
        self.0.lock().ended(id, report);
    }

    /// As JSON.
    fn next(&self, is_long: bool) -> PyResult<String> {
        serde_json::to_string(&self.0.lock().next(is_long)).map_err(|error| raised(error.into()))
    }

    fn turned(&self, result: String) -> PyResult<()> {
        self.0.lock().turned(result).map_err(|error| raised(error.into()))
    }
}
