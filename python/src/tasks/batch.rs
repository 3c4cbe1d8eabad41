//! The batch driver as Python sees it.

use std::sync::Arc;
use std::task::{Poll, ready};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tidegate::tasks::binding::{self, BatchOptions};
use tidegate_tasks::Json;

use super::{RunOptions, TaskBackend};
use crate::errors::to_exception;
use crate::pending::Pending;

/// Holds `None` once it is closed.
#[pyclass(frozen, module = "tidegate._native")]
pub struct BatchDriver(Arc<Mutex<Option<binding::BatchDriver>>>);

#[pymethods]
impl BatchDriver {
    #[new]
    fn new(
        backend: &TaskBackend,
        options: &RunOptions,
        id: String,
        retry_failed: bool,
        total: Option<u64>,
        shows_progress: bool,
    ) -> PyResult<BatchDriver> {
        let options = BatchOptions { id, run_options: options.0.clone(), retry_failed, total, shows_progress };
        let driver = binding::BatchDriver::new(backend.backend.clone(), options).map_err(to_exception)?;
        Ok(BatchDriver(Arc::new(Mutex::new(Some(driver)))))
    }

    fn add(&self, index: u64, input: String) -> PyResult<()> {
        let added = self.0.lock().as_mut().map_or(Ok(()), |driver| driver.add(index, Json::parse(input)));
        added.map_err(to_exception)
    }

    /// Yields `(index, run id, state, result or exception)` for the next item whose run has ended or needs a person.
    /// Yields `None` if no item is in progress, or if none is ready and `should_wait` is false.
    fn next(&self, should_wait: bool) -> Pending {
        let driver = self.0.clone();
        Pending::from_poll_fn(move |py, cx| {
            let polled = driver.lock().as_mut().map_or(Poll::Ready(Ok(None)), |driver| driver.poll_next(cx));
            let item = if polled.is_pending() && !should_wait { None } else { ready!(polled).map_err(to_exception)? };
            let Some(item) = item else { return Poll::Ready(Ok(py.None())) };
            let result = match item.result {
                Ok(result) => result.as_str().into_py_any(py)?,
                Err(error) => to_exception(error).into_value(py).into_any(),
            };
            Poll::Ready((item.index, item.id.as_deref(), item.state.to_string(), result).into_py_any(py))
        })
    }

    fn close(&self) {
        self.0.lock().take();
    }
}
