//! Admission and retries for tool calls. Python runs the tool itself.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tidegate::{Effect, binding};

use crate::errors::to_exception;
use crate::pending::Pending;
use crate::retry::RetryClass;
use crate::scope::Scope;
use crate::settings::Fields;

#[pyclass(frozen, module = "tidegate._native")]
pub struct Service(tidegate::Service);

#[pymethods]
impl Service {
    #[new]
    fn new(fields: &Bound<PyDict>) -> PyResult<Service> {
        let fields = Fields(fields);
        let builder = tidegate::Service::builder(&fields.text("name")?.unwrap_or_default())
            .rpm(fields.count::<u32>("rpm")?)
            .rpd(fields.count::<u32>("rpd")?)
            .burst(fields.duration("burst")?)
            .concurrency(fields.count::<u32>("concurrency")?)
            .failures(fields.count::<u32>("failures")?)
            .cooldown(fields.duration("cooldown")?)
            .retry(fields.retry()?)
            .max_wait(fields.duration("max_wait")?);
        builder.build().map(Service).map_err(to_exception)
    }

    fn begin(&self, effect: &str, key: Option<String>, scope: &Scope) -> Pending {
        let effect = match effect {
            "none" => Effect::None,
            "idempotent" => key.map_or(Effect::Idempotent, Effect::Keyed),
            _ => Effect::AtMostOnce,
        };
        let admission = self.0.clone().begin(effect, scope.0.clone());
        Pending::from_future(async { Ok(ToolRun::new(admission.await?)) })
    }
}

#[pyclass(module = "tidegate._native")]
pub struct ToolRun {
    run: Option<binding::ToolRun>,
    #[pyo3(get)]
    idempotency_key: String,
}

impl ToolRun {
    fn new(run: binding::ToolRun) -> ToolRun {
        ToolRun { idempotency_key: run.attempt().idempotency_key, run: Some(run) }
    }
}

#[pymethods]
impl ToolRun {
    fn succeeded(&mut self) {
        if let Some(run) = self.run.take() {
            run.succeeded();
        }
    }

    fn failed(&mut self, retry_class: &RetryClass) -> PyResult<Pending> {
        let run = self.run.take().ok_or_else(|| PyRuntimeError::new_err("this turn is over"))?;
        let next_attempt = run.failed(retry_class.0);
        Ok(Pending::from_future(async { Ok(next_attempt.await?.map(ToolRun::new)) }))
    }

    fn close(&mut self) {
        self.run = None;
    }
}
