//! One attempt at a step, and the report of how it ended.

use pyo3::prelude::*;
use tidegate::tasks::binding::Attempt;
use tidegate_tasks::{Emitter, Json, Slot};

use super::{json, task_exception};
use crate::retry::RetryClass;
use crate::scope::Scope;

#[pyclass(frozen, module = "tidegate._native")]
pub struct Job {
    pub(super) slot: Slot,
    pub(super) job: Box<tidegate_tasks::AttemptSpec>,
    pub(super) attempt: Attempt,
    pub(super) emitter: Emitter,
}

#[pymethods]
impl Job {
    /// Returns `(task name, step function's name, whether to call its reconcile function instead, input, scope)`.
    fn call(&self) -> (&str, &str, bool, &str, Scope) {
        let job = &self.job;
        (&job.run_options.task, &job.function, job.reconcile, job.input.as_str(), Scope(self.attempt.scope()))
    }

    fn emit(&self, value: String) -> PyResult<()> {
        self.emitter.emit(json("value", value)?).map_err(task_exception)
    }

    #[getter]
    fn undone_function(&self) -> Option<&str> {
        self.job.undone.as_ref()?.function.as_deref()
    }

    /// The fields of `StepInfo`, in order. `undone_result` is JSON text.
    fn info(&self) -> (&str, u32, &str, &str, Option<&str>, Option<&str>) {
        let (job, undone) = (&self.job, self.job.undone.as_ref());
        let result = undone.and_then(|undone| undone.result.as_ref()).map(Json::as_str);
        (&job.idempotency_key, job.attempt, &job.run, &job.step, undone.map(|undone| &*undone.idempotency_key), result)
    }
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct AttemptReport(pub(super) tidegate_tasks::AttemptReport);

#[pymethods]
impl AttemptReport {
    #[staticmethod]
    fn done(result: String) -> AttemptReport {
        let invalid_result = |problem| tidegate_tasks::AttemptReport::from_bug(format!("its result {problem}"), None);
        AttemptReport(
            Json::parse(result)
                .map_or_else(invalid_result, |result| tidegate_tasks::AttemptOutcome::Done(result).into()),
        )
    }

    #[staticmethod]
    fn no_effect(error: String, traceback: Option<String>) -> AttemptReport {
        AttemptReport(tidegate_tasks::AttemptReport {
            traceback,
            ..tidegate_tasks::AttemptOutcome::Refused(error).into()
        })
    }

    #[staticmethod]
    fn not_started(error: String) -> AttemptReport {
        AttemptReport(tidegate_tasks::AttemptOutcome::NotStarted(error).into())
    }

    #[staticmethod]
    fn failed(error: String, retry_class: &RetryClass, is_bug: bool, traceback: Option<String>) -> AttemptReport {
        AttemptReport(tidegate_tasks::AttemptReport { is_bug, traceback, ..retry_class.0.into_outcome(error).into() })
    }

    #[staticmethod]
    fn interrupted(lingering: bool) -> AttemptReport {
        AttemptReport(tidegate_tasks::AttemptOutcome::Interrupted { lingering }.into())
    }
}
