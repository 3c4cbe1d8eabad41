//! The Rust side of the package's Temporal workflow and activities.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tidegate::tasks::binding::TemporalBackend;
use tidegate_tasks::temporal;
use tokio::sync::Notify;

use super::backend::options;
use super::{TaskBackend, TemporalApi, Worker, raised};
use crate::pending::Pending;
use crate::settings::Fields;

#[pyfunction]
pub fn open_remote(
    fields: &Bound<PyDict>,
    tasks: Vec<String>,
    port: &TemporalApi,
    address: &str,
) -> PyResult<(TaskBackend, Worker, TemporalWorker)> {
    let options = options(&Fields(fields))?;
    let backend =
        TemporalBackend::new(&options, tasks.into_iter().map(Into::into).collect(), port.bridge.clone(), address)
            .map_err(raised)?;
    let worker = backend.0.clone();
    Ok((
        TaskBackend::new(Arc::new(backend), options.grace(), true),
        Worker::new(worker.clone())?,
        TemporalWorker(worker),
    ))
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct TemporalWorker(Arc<temporal::TemporalWorker>);

#[pyclass(frozen, module = "tidegate._native")]
pub struct Cancel(Arc<Notify>);

#[pymethods]
impl Cancel {
    fn __call__(&self) {
        self.0.notify_one();
    }
}

#[pymethods]
impl TemporalWorker {
    fn task_queues(&self) -> Vec<String> {
        self.0.settings.tasks.iter().map(|task| temporal::task_queue(task)).collect()
    }

    fn concurrency(&self) -> usize {
        self.0.settings.concurrency
    }

    fn beat(&self) -> f64 {
        self.0.settings.beat().as_secs_f64()
    }

    fn turn(&self, news: String) -> Pending {
        let worker = self.0.clone();
        Pending::on_tokio(async move { Ok(worker.turn(&news).await?) })
    }

    /// Runs an activity. Yields `(result, failure)` as JSON, one of which is `None`.
    fn perform(&self, assignment: String, task_token: Vec<u8>, was_claimed: bool) -> (Pending, Cancel) {
        let delivery = temporal::Delivery { task_token, was_claimed };
        let (worker, cancel) = (self.0.clone(), Arc::new(Notify::new()));
        let cancelled = cancel.clone();
        let work = async move {
            Ok(match worker.perform(&assignment, delivery, cancelled.notified()).await {
                Ok(result) => (Some(result), None),
                Err(failure) => (None, serde_json::to_string(&failure).ok()),
            })
        };
        (Pending::on_tokio(work), Cancel(cancel))
    }

    fn until_closing(&self) -> Pending {
        let worker = self.0.clone();
        Pending::on_tokio(async move {
            worker.until_closing().await;
            Ok(())
        })
    }

    fn end(&self, failure: Option<String>) {
        self.0.end(failure);
    }
}

/// Needs a mutex because the SDK may run a workflow on any of its threads.
#[pyclass(frozen, module = "tidegate._native")]
pub struct WorkflowDriver(Mutex<temporal::WorkflowDriver>);

#[pymethods]
impl WorkflowDriver {
    #[classattr]
    const WORKFLOW: &str = temporal::WORKFLOW;
    #[classattr]
    const TURN: &str = temporal::TURN;
    #[classattr]
    const PERFORM: &str = temporal::PERFORM;
    #[classattr]
    const SIGNAL: &str = temporal::SIGNAL;
    #[classattr]
    const MEMO: &str = temporal::MEMO;
    #[classattr]
    const TURN_TIMEOUT: std::time::Duration = temporal::TURN_TIMEOUT;
    #[classattr]
    const ACTIVITY_TIMEOUT: std::time::Duration = temporal::ACTIVITY_TIMEOUT;
    #[classattr]
    const MAX_BACKOFF: std::time::Duration = temporal::MAX_BACKOFF;

    #[new]
    fn new(run: &str, opening: String) -> WorkflowDriver {
        WorkflowDriver(Mutex::new(temporal::WorkflowDriver::new(run, opening)))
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

    /// The workflow's next action, as JSON.
    fn next(&self, is_long: bool) -> PyResult<String> {
        serde_json::to_string(&self.0.lock().next(is_long)).map_err(|error| raised(error.into()))
    }

    fn turned(&self, result: String) -> PyResult<()> {
        self.0.lock().turned(result).map_err(|error| raised(error.into()))
    }
}
