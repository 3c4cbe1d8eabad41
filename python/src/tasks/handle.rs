//! A callback that is scheduled on the event loop for task code, like `asyncio.Handle`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use pyo3::exceptions::{PyKeyboardInterrupt, PySystemExit};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit, intern};

#[pyclass(frozen, module = "tidegate._native")]
pub struct Handle {
    /// The `contextvars.Context`, and the callback followed by its arguments. Both are released after use.
    call: Mutex<Option<(Py<PyAny>, Py<PyTuple>)>>,
    is_cancelled: AtomicBool,
}

impl Handle {
    pub fn new(context: Py<PyAny>, call: Py<PyTuple>) -> Handle {
        Handle { call: Mutex::new(Some((context, call))), is_cancelled: AtomicBool::new(false) }
    }

    /// Runs the callback, unless it was cancelled. As in asyncio, its exception goes to the loop's handler.
    pub fn run(&self, code_loop: &Bound<PyAny>) -> PyResult<()> {
        let (py, call) = (code_loop.py(), self.call.lock().take());
        let Some((context, call)) = call else { return Ok(()) };
        match context.bind(py).call_method1(intern!(py, "run"), call.bind(py)) {
            Err(error)
                if !error.is_instance_of::<PySystemExit>(py) && !error.is_instance_of::<PyKeyboardInterrupt>(py) =>
            {
                code_loop.call_method1("report_callback_error", (error.into_value(py),)).map(drop)
            }
            ran => ran.map(drop),
        }
    }
}

#[pymethods]
impl Handle {
    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        match self.call.try_lock().as_deref() {
            Some(Some((context, call))) => visit.call(context).and(visit.call(call)),
            _ => Ok(()),
        }
    }

    fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
        let call = self.call.lock().take();
        drop(call);
    }

    fn cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }
}
