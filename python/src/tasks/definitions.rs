//! The settings of steps and tasks.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tidegate_tasks::Need;

use super::task_exception;
use crate::errors::invalid;
use crate::settings::Fields;

#[pyclass(frozen, module = "tidegate._native")]
pub struct StepOptions(pub Arc<tidegate_tasks::StepOptions>);

#[pymethods]
impl StepOptions {
    #[new]
    fn new(fields: &Bound<PyDict>) -> PyResult<StepOptions> {
        let fields = Fields(fields);
        let effect = fields.text("effect")?.and_then(|effect| effect.parse().ok());
        let options = tidegate_tasks::StepOptions {
            function: fields.text("name")?.unwrap_or_default().into(),
            effect: effect.ok_or_else(|| invalid("effect", r#"must be "none", "idempotent" or "at_most_once""#))?,
            retry: fields.retry()?.unwrap_or_default(),
            timeout: fields.seconds("timeout")?,
            key_ttl: fields.seconds("key_ttl")?,
            reconciles: fields.get("reconcile", "a function")?.unwrap_or_default(),
            raises: match fields.text("on_failure")?.as_deref() {
                Some("ask") => false,
                Some("raise") => true,
                _ => return Err(invalid("on_failure", r#"must be "ask" or "raise""#)),
            },
            approve_undo: fields.get("approve_undo", "True or False")?,
        };
        options.check().map_err(task_exception)?;
        Ok(StepOptions(options.into()))
    }
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct RunOptions(pub tidegate_tasks::RunOptions);

#[pymethods]
impl RunOptions {
    #[new]
    fn new(fields: &Bound<PyDict>) -> PyResult<RunOptions> {
        let fields = Fields(fields);
        let need = Need { calls: fields.count("calls")?, tokens: fields.count("tokens")? };
        let options = tidegate_tasks::RunOptions {
            task: fields.text("name")?.unwrap_or_default().into(),
            need: (need != Need::default()).then_some(need),
            answer_within: fields.seconds("answer_within")?,
            ..Default::default()
        };
        options.check().map_err(task_exception)?;
        Ok(RunOptions(options))
    }

    #[staticmethod]
    fn by_name(task: &str) -> PyResult<RunOptions> {
        tidegate_tasks::RunOptions::by_name(task).map(RunOptions).map_err(task_exception)
    }

    /// Returns a copy with the scope's agent and profile. `profile` is the fallback if the scope has none.
    fn with_scope(&self, scope: &crate::scope::Scope, profile: Option<&str>) -> RunOptions {
        let mut options = scope.0.apply_to(self.0.clone());
        options.profile = options.profile.or(profile.map(Into::into));
        RunOptions(options)
    }
}
