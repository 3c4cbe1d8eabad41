//! `Runner` executes one run's asyncio callbacks, and links its code to the worker. Python's `Execution` subclasses it.
//!
//! The code gets the next call's outcome only when it has no callback left, so races end the same way on replay.

use std::collections::VecDeque;

use parking_lot::{Mutex, MutexGuard};
use pyo3::exceptions::asyncio::CancelledError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};
use tidegate_policy::Time;
use tidegate_tasks::{AnswerSchema, Json, Kind, Name, Outcome, Request, Run, Slot, Undo, checked_name};

use super::unawaited::{Site, Unawaited};
use super::{Handle, RunOptions, StepOptions, Worker, json, task_exception};
use crate::errors::invalid;

/// How many callbacks one run may execute before it yields to the program's loop.
const MAX_CALLBACKS: usize = 1000;

#[derive(Default)]
struct RunnerState {
    callbacks: VecDeque<Py<Handle>>,
    outcomes: VecDeque<(Name, Outcome)>,
    /// Set when the worker has asked to be told once the code is idle. The report carries this number back.
    probe_token: Option<u64>,
    is_scheduled: bool,
    /// The code is being stopped, so nothing more that it does is recorded.
    is_dropped: bool,
}

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub struct Runner {
    #[pyo3(get)]
    host: Py<PyAny>,
    code_loop: Py<PyAny>,
    worker: Py<Worker>,
    slot: Slot,
    /// The futures of the calls in progress, by name.
    #[pyo3(get)]
    waiters: Py<PyDict>,
    /// The pending asyncio timers that have not been turned into durable sleeps.
    #[pyo3(get)]
    timers: Py<PyDict>,
    /// The names of the calls started since the last outcome was delivered.
    #[pyo3(get)]
    pub(super) new_call_names: Py<PyList>,
    unawaited: Mutex<Unawaited>,
    state: Mutex<RunnerState>,
}

impl Runner {
    pub(super) fn resolve(slf: &Bound<Runner>, name: Name, outcome: Outcome) -> PyResult<()> {
        slf.get().state.lock().outcomes.push_back((name, outcome));
        Runner::wake(slf)
    }

    pub(super) fn probe(slf: &Bound<Runner>, probe: u64) -> PyResult<()> {
        slf.get().state.lock().probe_token = Some(probe);
        Runner::wake(slf)
    }

    pub(super) fn unawaited(&self) -> MutexGuard<'_, Unawaited> {
        self.unawaited.lock()
    }

    /// Does the first of these that is due: run a callback, start timers, deliver an outcome, or tell the worker that
    /// the code is idle. Returns `false` if none is.
    fn advance(slf: &Bound<Runner>) -> PyResult<bool> {
        let (py, this) = (slf.py(), slf.get());
        let callback = this.state.lock().callbacks.pop_front();
        if let Some(callback) = callback {
            return callback.get().run(this.code_loop.bind(py)).map(|()| true);
        }
        if !this.timers.bind(py).is_empty() && slf.call_method0(intern!(py, "start_timers"))?.is_truthy()? {
            return Ok(true);
        }
        let outcome = this.state.lock().outcomes.pop_front();
        if let Some((name, outcome)) = outcome {
            return Runner::deliver(slf, &name, &outcome).map(|()| true);
        }
        let probe = this.state.lock().probe_token.take();
        match probe {
            Some(probe) if !this.stop_if_shutting_down(py)? => {
                this.worker.get().report(this.host.bind(py), |worker| worker.report_blocked(this.slot, probe))?;
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    fn deliver(slf: &Bound<Runner>, name: &str, outcome: &Outcome) -> PyResult<()> {
        let (py, this) = (slf.py(), slf.get());
        this.new_call_names.bind(py).del_slice(0, usize::MAX)?;
        let waiter = this.waiters.bind(py).call_method1(intern!(py, "pop"), (name, py.None()))?;
        if waiter.is_none() || waiter.call_method0(intern!(py, "done"))?.is_truthy()? {
            return Ok(());
        }
        let delivered = match outcome {
            Outcome::Done(result) => waiter.call_method1(intern!(py, "set_result"), (result.as_str(),)),
            Outcome::Failed(error) => slf.call_method1("deliver_failure", (waiter, name, error.as_str())),
            Outcome::Unanswered => slf.call_method1("deliver_failure", (waiter, name, py.None())),
        };
        delivered.map(drop)
    }

    fn stop_if_shutting_down(&self, py: Python) -> PyResult<bool> {
        self.worker.get().stop_if_shutting_down(self.host.bind(py))
    }

    /// Updates the run, unless its code is being stopped: what the code then does in a `finally` is not recorded.
    fn update_run<T>(&self, py: Python, update: impl FnOnce(&mut Run, Time) -> T) -> PyResult<Option<T>> {
        let mut value = None;
        if !self.is_dropped() && !self.stop_if_shutting_down(py)? {
            self.worker.get().report(self.host.bind(py), |worker| value = worker.update_run(self.slot, update))?;
        }
        Ok(value)
    }

    fn request(&self, py: Python, name: &str, kind: Kind, input: Json, undo: Option<&StepOptions>) -> PyResult<()> {
        let (step, undo) = (checked_name("name", name).map_err(task_exception)?, undo.map(|undo| Undo(undo.0.clone())));
        let requested = self.update_run(py, |run, now| run.request(Request { step, kind, input, undo }, now))?;
        requested.unwrap_or(Ok(())).map_err(task_exception)
    }
}

#[pymethods]
impl Runner {
    #[new]
    fn new(host: Bound<PyAny>, slot: Slot) -> PyResult<Runner> {
        let py = host.py();
        Ok(Runner {
            code_loop: host.getattr(intern!(py, "code_loop"))?.unbind(),
            worker: host.getattr(intern!(py, "worker"))?.extract()?,
            host: host.unbind(),
            slot,
            waiters: PyDict::new(py).unbind(),
            timers: PyDict::new(py).unbind(),
            new_call_names: PyList::empty(py).unbind(),
            unawaited: Mutex::default(),
            state: Mutex::default(),
        })
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        let fields = [&self.host, &self.code_loop, self.waiters.as_any(), self.timers.as_any()];
        fields.into_iter().try_for_each(|field| visit.call(field))?;
        self.state.try_lock().map_or(Ok(()), |state| state.callbacks.iter().try_for_each(|handle| visit.call(handle)))
    }

    /// Queues `call`, which is a callback followed by its arguments.
    fn add_callback(slf: &Bound<Runner>, context: Py<PyAny>, call: Py<PyTuple>) -> PyResult<Py<Handle>> {
        let handle = Py::new(slf.py(), Handle::new(context, call))?;
        slf.get().state.lock().callbacks.push_back(handle.clone_ref(slf.py()));
        Runner::wake(slf).map(|()| handle)
    }

    /// Asks the loop to call `run`.
    fn wake(slf: &Bound<Runner>) -> PyResult<()> {
        let was_scheduled = std::mem::replace(&mut slf.get().state.lock().is_scheduled, true);
        if !was_scheduled {
            slf.get().code_loop.call_method1(slf.py(), intern!(slf.py(), "schedule"), (slf,))?;
        }
        Ok(())
    }

    /// Runs the code until it is idle, or until it has done `MAX_CALLBACKS` pieces of work.
    fn run(slf: &Bound<Runner>) -> PyResult<()> {
        let idle_or_error = (0..MAX_CALLBACKS).map(|_| Runner::advance(slf)).find(|ran| !matches!(ran, Ok(true)));
        slf.get().state.lock().is_scheduled = false;
        let is_idle = matches!(idle_or_error, Some(Ok(false)));
        if !is_idle {
            Runner::wake(slf)?;
        }
        idle_or_error.transpose().map(drop)
    }

    #[getter]
    fn is_dropped(&self) -> bool {
        self.state.lock().is_dropped
    }

    fn mark_dropped(&self) {
        self.state.lock().is_dropped = true;
    }

    /// Returns the future that receives the outcome of the call named `name`.
    pub(super) fn new_waiter<'py>(&self, name: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = name.py();
        if self.is_dropped() {
            return Err(CancelledError::new_err(()));
        }
        let waiter = self.code_loop.bind(py).call_method0(intern!(py, "create_future"))?;
        self.waiters.bind(py).set_item(name, &waiter).map(|()| waiter)
    }

    fn record_dropped_coroutine(&self, site: Site) {
        let mut unawaited = self.unawaited();
        if !unawaited.is_after_failure {
            unawaited.record_dropped(site);
        }
    }

    fn find_unawaited(&self, py: Python, has_ended: bool) -> Option<Site> {
        self.unawaited().find(has_ended).map(|site| site.clone_ref(py))
    }

    fn forget_unawaited(&self) {
        // Dropping a Python object can run code, so it happens after the lock is released.
        let _forgotten = self.unawaited().reset_after_failure();
    }

    fn step(
        &self,
        py: Python,
        name: &str,
        options: &StepOptions,
        input: String,
        undo: Option<&StepOptions>,
    ) -> PyResult<()> {
        self.request(py, name, Kind::Step(options.0.clone()), json("input", input)?, undo)
    }

    fn child(
        &self,
        py: Python,
        name: &str,
        options: &RunOptions,
        input: String,
        undo: Option<&StepOptions>,
    ) -> PyResult<()> {
        self.request(py, name, Kind::Child(options.0.clone().into()), json("input", input)?, undo)
    }

    fn sleep(&self, py: Python, name: &str, seconds: f64) -> PyResult<()> {
        self.request(py, name, Kind::Sleep { seconds }, Json::default(), None)
    }

    fn ask(&self, py: Python, name: &str, question: String, within: Option<f64>, schema: &str) -> PyResult<()> {
        let schema = serde_json::from_str(schema).map_err(|error| invalid("answer", &error.to_string()))?;
        let kind = Kind::Question { within, answer: Some(AnswerSchema::new(schema)) };
        self.request(py, name, kind, json("question", question)?, None)
    }

    fn event(&self, py: Python, name: &str, event: &str, within: Option<f64>) -> PyResult<()> {
        let event = checked_name("name", event).map_err(task_exception)?;
        self.request(py, name, Kind::Event { name: event, within }, Json::default(), None)
    }

    fn cancel_call(&self, py: Python, name: &str) -> PyResult<()> {
        self.update_run(py, |run, now| run.abandon(name, now)).map(drop)
    }

    fn finish(&self, py: Python, result: String) -> PyResult<()> {
        match Json::parse(result) {
            Ok(result) => self.update_run(py, |run, now| run.finish(Ok(result), now)).map(drop),
            Err(problem) => self.park(py, format!("its result {problem}"), None),
        }
    }

    fn fail(&self, py: Python, error: String) -> PyResult<()> {
        self.update_run(py, |run, now| run.finish(Err(error), now)).map(drop)
    }

    fn park(&self, py: Python, message: String, traceback: Option<String>) -> PyResult<()> {
        self.update_run(py, |run, now| run.park_for_bug(message, traceback, now)).map(drop)
    }

    fn reject_result(&self, py: Python, name: &str, error: &str) -> PyResult<()> {
        self.update_run(py, |run, now| run.report_undecodable(name, error, now)).map(drop)
    }
}
