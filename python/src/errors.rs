//! Converts Rust errors to the package's Python exceptions.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use tidegate::Error;
use tidegate::tasks::TasksError;

use crate::reply::{PyReply, header_dict};

pub fn invalid(field: &str, problem: &str) -> PyErr {
    new_exception("InvalidInputError", format!("`{field}`: {problem}"), |fields| fields.set_item("field", field))
}

fn new_exception(class: &str, message: String, set_fields: impl FnOnce(&Bound<PyDict>) -> PyResult<()>) -> PyErr {
    Python::attach(|py| {
        let fields = PyDict::new(py);
        set_fields(&fields)?;
        Ok(PyErr::from_value(py.import("tidegate._errors")?.getattr(class)?.call((message,), Some(&fields))?))
    })
    .unwrap_or_else(|error| error)
}

pub fn to_exception(error: Error) -> PyErr {
    let class = match &error {
        Error::InvalidInput(input) => return invalid(&input.field, &input.problem),
        Error::Transport(_) => "BackendTransportError",
        Error::RateLimit(_) => "BackendRateLimitError",
        Error::QuotaExhausted(_) => "QuotaExhaustedError",
        Error::CircuitOpen(_) => "CircuitOpenError",
        Error::Guard(_) => "GuardError",
        Error::Budget(_) => "BudgetError",
        Error::StreamBroken(_) => "StreamBrokenError",
        Error::RunFailed(failure) => {
            return new_exception("RunFailed", error.to_string(), |fields| {
                fields.set_item("id", &*failure.id)?;
                fields.set_item("state", failure.state.to_string())
            });
        }
        Error::Tasks(TasksError::NoSuchRun(_)) => "NoSuchRunError",
        Error::Tasks(TasksError::Conflict(_)) => "ConflictError",
        Error::Tasks(TasksError::Store(_) | TasksError::Damaged(_)) => "StoreError",
        _ => "TidegateError",
    };
    new_exception(class, error.to_string(), |fields| {
        let (py, Some(transport)) = (fields.py(), error.transport()) else { return Ok(()) };
        fields.set_item("kind", transport.class.name())?;
        fields.set_item("status", transport.status.as_u16())?;
        fields.set_item("headers", header_dict(py, &transport.headers)?)?;
        fields.set_item("body", PyBytes::new(py, &transport.body))?;
        fields.set_item("attempts", transport.attempts)?;
        if let Some(wait) = error.retry_after() {
            fields.set_item("retry_after", wait.as_secs_f64())?;
        }
        if let Error::StreamBroken(broken) = &error {
            fields.set_item("partial", PyReply(broken.partial.clone()))?;
            fields.set_item("final", error.is_final())?;
        }
        Ok(())
    })
}
