//! The Rust side of the package's Temporal workflow and activities.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tidegate::tasks::binding::TemporalBackend;
use tidegate_tasks::temporal;
use tokio::sync::Notify;

use super::backend::parse_options;
use super::{TaskBackend, TemporalApi, Worker, task_exception};
use crate::pending::Pending;
use crate::settings::Fields;

#[pyfunction]
pub fn open_temporal(
    fields: &Bound<PyDict>,
    tasks: Vec<String>,
    api: &TemporalApi,
    address: &str,
) -> PyResult<(TaskBackend, Worker, TemporalWorker)> {
    let options = parse_options(&Fields(fields))?;
    let backend =
        TemporalBackend::new(&options, tasks.into_iter().map(Into::into).collect(), api.bridge.clone(), address)
            .map_err(task_exception)?;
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

    fn heartbeat_secs(&self) -> f64 {
        self.0.settings.heartbeat_interval().as_secs_f64()
    }

    fn run_turn(&self, input: String) -> Pending {
        let worker = self.0.clone();
        Pending::on_tokio(async move { Ok(worker.turn(&input).await?) })
    }

    /// Runs an activity. Yields `(result, failure)`: one is JSON text and the other is `None`. `was_claimed` means that
    /// an earlier worker may have begun the activity.
    fn run_activity(&self, input: String, task_token: Vec<u8>, was_claimed: bool) -> (Pending, Cancel) {
        let delivery = temporal::Delivery { task_token, was_claimed };
        let (worker, cancel) = (self.0.clone(), Arc::new(Notify::new()));
        let cancelled = cancel.clone();
        let work = async move {
            Ok(match worker.perform(&input, delivery, cancelled.notified()).await {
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

    fn mark_stopped(&self, failure: Option<String>) {
        self.0.end(failure);
    }
}

/// Decides what one Temporal workflow does next. It has a mutex because the SDK may call it from any thread.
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
    fn new(run: &str, input: String) -> WorkflowDriver {
        WorkflowDriver(Mutex::new(temporal::WorkflowDriver::new(run, input)))
    }

    fn on_signal(&self, payload: String) {
        self.0.lock().signalled(payload);
    }

    fn on_cancel(&self) {
        self.0.lock().cancelled();
    }

    fn on_timer(&self) {
        self.0.lock().timer_fired();
    }

    fn on_activity_end(&self, id: &str, report: Option<String>) {
        self.0.lock().activity_ended(id, report);
    }

    /// The workflow's next action, as JSON.
    fn next_action(&self, should_continue_as_new: bool) -> PyResult<String> {
        serde_json::to_string(&self.0.lock().next(should_continue_as_new)).map_err(|error| task_exception(error.into()))
    }

    fn on_turn_end(&self, result: String) -> PyResult<()> {
        self.0.lock().turn_completed(result).map_err(|error| task_exception(error.into()))
    }
}
