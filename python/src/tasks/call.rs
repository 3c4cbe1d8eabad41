//! The coroutine that a `Context` method such as `ctx.step` returns. If the task's code uses it as a value without
//! `await`, the run is parked: stopped until the code is fixed.

use parking_lot::Mutex;
use pyo3::exceptions::asyncio::CancelledError;
use pyo3::exceptions::{PyRuntimeError, PyStopIteration};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::Runner;
use crate::errors::invalid;

const ALREADY_AWAITED: &str = "cannot reuse already awaited coroutine";

enum State {
    /// Holds the function that sends the call to the worker and returns the codec for its result.
    New(Py<PyAny>),
    /// `__await__` has been called. The next `__next__` starts the call.
    Awaited(Py<PyAny>),
    Waiting {
        outcome: Py<PyAny>,
        codec: Py<PyAny>,
    },
    Done,
}

/// What resuming a call leads to.
enum Progress {
    /// Holds the future for asyncio to wait for.
    Waiting(Py<PyAny>),
    Finished(Py<PyAny>),
}

#[pyclass(frozen, weakref, module = "tidegate._native")]
pub struct ContextCall {
    runner: Py<Runner>,
    /// The fields of Python's `CallSite`.
    #[pyo3(get)]
    site: Py<PyTuple>,
    name: Py<PyAny>,
    /// Identifies the call to `Unawaited`.
    id: u64,
    state: Mutex<State>,
    /// Whether `Unawaited::is_after_failure` was set when this call started. If so, its success clears that flag.
    follows_failure: Mutex<bool>,
}

impl ContextCall {
    /// Leaves `Done` in its place, and counts a new call as started.
    fn take_state(&self) -> State {
        let state = std::mem::replace(&mut *self.state.lock(), State::Done);
        if let State::New(_) = state {
            self.runner.get().unawaited().mark_started(self.id);
        }
        state
    }

    fn start(&self, py: Python, request: &Py<PyAny>) -> PyResult<Progress> {
        static EXC_INFO: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let runner = self.runner.bind(py);
        let is_handling_error = !EXC_INFO.import(py, "sys", "exc_info")?.call0()?.get_item(1)?.is_none();
        if is_handling_error || runner.get().unawaited().has_dropped() {
            runner.call_method0("park_if_mistaken")?;
        }
        let name = self.name.bind(py).cast::<PyString>();
        let name = name.map_err(|_| invalid("name", "must be a string, and comes first"))?;
        runner.get().new_call_names.bind(py).append(name)?;
        *self.follows_failure.lock() = runner.get().unawaited().is_after_failure;
        self.wait(py, request.call0(py)?)
    }

    fn wait(&self, py: Python, codec: Py<PyAny>) -> PyResult<Progress> {
        let outcome = self.runner.get().new_waiter(self.name.bind(py))?.unbind();
        // An asyncio task only waits for a future that has this flag, which `Future.__await__` normally sets.
        outcome.setattr(py, intern!(py, "_asyncio_future_blocking"), true)?;
        *self.state.lock() = State::Waiting { outcome: outcome.clone_ref(py), codec };
        Ok(Progress::Waiting(outcome))
    }

    /// Decodes the result. If it has the wrong type, rejects it and waits for a replacement.
    fn finish(&self, py: Python, outcome: &Py<PyAny>, codec: Py<PyAny>) -> PyResult<Progress> {
        let (runner, text) = (self.runner.bind(py), outcome.call_method0(py, intern!(py, "result"))?);
        match codec.call_method1(py, intern!(py, "decode"), (intern!(py, "result"), text)) {
            Ok(value) => {
                runner.get().unawaited().is_after_failure &= !*self.follows_failure.lock();
                Ok(Progress::Finished(value))
            }
            Err(error) => {
                runner.call_method1("on_undecodable", (&self.name, error.into_value(py)))?;
                self.wait(py, codec)
            }
        }
    }

    /// Passes an error to `Execution.on_call_error`, which may raise another in its place.
    fn handle_error(&self, py: Python, error: PyErr) -> PyErr {
        let handled = self.runner.call_method1(py, "on_call_error", (&self.site, error.value(py)));
        handled.err().unwrap_or(error)
    }

    /// Parks the run, because its code used this call as a value without `await`.
    fn park<T>(&self, py: Python) -> PyResult<T> {
        self.runner.call_method1(py, "park_at", (&self.site, " is used without `await`"))?;
        Err(CancelledError::new_err(()))
    }
}

impl Drop for ContextCall {
    fn drop(&mut self) {
        if let State::New(_) = self.state.get_mut() {
            self.runner.get().unawaited().mark_dropped(self.id);
        }
    }
}

#[pymethods]
impl ContextCall {
    /// `caller` is the frame that called the `Context` method.
    #[new]
    fn new(
        runner: Bound<Runner>,
        method: Py<PyString>,
        name: Py<PyAny>,
        caller: Bound<PyAny>,
        request: Py<PyAny>,
    ) -> PyResult<ContextCall> {
        let py = runner.py();
        let (code, line) = (caller.getattr(intern!(py, "f_code"))?, caller.getattr(intern!(py, "f_lineno"))?);
        let site = (method, &name, code, line).into_pyobject(py)?.unbind();
        if let Some(site) = super::unawaited::find_in_locals(caller)? {
            runner.get().unawaited().record_dropped(site);
        }
        let id = runner.get().unawaited().add(site.clone_ref(py));
        let (state, follows_failure) = (Mutex::new(State::New(request)), Mutex::default());
        Ok(ContextCall { runner: runner.unbind(), site, name, id, state, follows_failure })
    }

    #[getter]
    fn has_started(&self) -> bool {
        !matches!(*self.state.lock(), State::New(_))
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.runner)?;
        match self.state.try_lock().as_deref() {
            Some(State::New(request) | State::Awaited(request)) => visit.call(request),
            Some(State::Waiting { outcome, .. }) => visit.call(outcome),
            _ => Ok(()),
        }
    }

    fn __await__(slf: Bound<ContextCall>) -> PyResult<Bound<ContextCall>> {
        let (state, is_new) = match slf.get().take_state() {
            State::New(request) => (State::Awaited(request), true),
            state => (state, false),
        };
        *slf.get().state.lock() = state;
        if is_new { Ok(slf) } else { Err(PyRuntimeError::new_err(ALREADY_AWAITED)) }
    }

    fn __next__(&self, py: Python) -> PyResult<Py<PyAny>> {
        let next = match self.take_state() {
            State::New(request) | State::Awaited(request) => self.start(py, &request),
            State::Waiting { outcome, codec } => self.finish(py, &outcome, codec),
            State::Done => Err(PyRuntimeError::new_err(ALREADY_AWAITED)),
        };
        match next {
            Ok(Progress::Waiting(outcome)) => Ok(outcome),
            Ok(Progress::Finished(value)) => Err(PyStopIteration::new_err((value,))),
            // A validator can raise it, and `await` would take it for the result. Python's coroutines convert it too.
            Err(error) if error.is_instance_of::<PyStopIteration>(py) => {
                let converted = PyRuntimeError::new_err("coroutine raised StopIteration");
                converted.set_cause(py, Some(error));
                Err(converted)
            }
            Err(error) => Err(self.handle_error(py, error)),
        }
    }

    fn send(&self, py: Python, _value: Py<PyAny>) -> PyResult<Py<PyAny>> {
        self.__next__(py)
    }

    #[pyo3(signature = (error, value = None, _traceback = None))]
    fn throw(&self, error: Bound<PyAny>, value: Option<Bound<PyAny>>, _traceback: Option<Py<PyAny>>) -> PyResult<()> {
        let (py, error) = (error.py(), PyErr::from_value(value.unwrap_or(error)));
        Err(if let State::Waiting { .. } = self.take_state() { self.handle_error(py, error) } else { error })
    }

    fn close(&self) {
        self.take_state();
    }

    /// A stable hash: `asyncio.as_completed` starts calls in set order, which must be the same on replay.
    fn __hash__(&self, py: Python) -> PyResult<u64> {
        py.import("zlib")?.call_method1("crc32", (self.name.bind(py).str()?.to_string_lossy().as_bytes(),))?.extract()
    }

    /// `yield from call.__await__()` is the one proper way to iterate over a call.
    fn __iter__(slf: Bound<ContextCall>) -> PyResult<Bound<ContextCall>> {
        let is_awaited = matches!(*slf.get().state.lock(), State::Awaited(_));
        if is_awaited { Ok(slf) } else { slf.get().park(slf.py()) }
    }

    fn __bool__(&self, py: Python) -> PyResult<bool> {
        self.park(py)
    }

    fn __str__(&self, py: Python) -> PyResult<String> {
        self.park(py)
    }

    fn __format__(&self, py: Python, _format: &str) -> PyResult<String> {
        self.park(py)
    }

    fn __getitem__(&self, py: Python, _key: Py<PyAny>) -> PyResult<()> {
        self.park(py)
    }

    fn __len__(&self, py: Python) -> PyResult<usize> {
        self.park(py)
    }
}
