//! The task worker as Python sees it: Python executes its commands and reports the results.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tidegate::tasks::binding::{Attempt, Reservations};
use tidegate_tasks::{
    AnswerSchema, HostCommand, Json, Kind, Outcome, Request, Run, Slot, Undo, WorkerHandle, checked_name,
};

use super::{RunOptions, StepOptions, json, task_exception};
use crate::errors::invalid;
use crate::loop_waker::LoopWaker;
use crate::retry::RetryClass;
use crate::scope::Scope;

struct CommandWaker {
    loop_waker: LoopWaker,
    /// Skips the wake-up while the event loop is about to fetch commands anyway.
    muted: AtomicBool,
}

impl Wake for CommandWaker {
    fn wake(self: Arc<CommandWaker>) {
        if !self.muted.load(SeqCst) {
            self.loop_waker.send();
        }
    }
}

/// Methods that report to the worker return the commands that Python must execute next. A command is a tuple that
/// starts with its name.
#[pyclass(frozen, module = "tidegate._native")]
pub struct Worker {
    worker: Arc<dyn WorkerHandle>,
    command_waker: Arc<CommandWaker>,
    reservations: Mutex<Reservations>,
}

type HostCommands = PyResult<Vec<Py<PyAny>>>;

impl Worker {
    pub fn new(worker: Arc<dyn WorkerHandle>) -> std::io::Result<Worker> {
        let command_waker = Arc::new(CommandWaker { loop_waker: LoopWaker::new()?, muted: AtomicBool::new(false) });
        Ok(Worker { worker, command_waker, reservations: Mutex::default() })
    }

    fn command_to_py(&self, py: Python, command: HostCommand) -> PyResult<Py<PyAny>> {
        match command {
            HostCommand::Start { slot, run, task, input } => {
                ("start", slot, &*run, &*task, input.as_str()).into_py_any(py)
            }
            HostCommand::Resolve { slot, step, outcome } => {
                let (status, text) = match &outcome {
                    Outcome::Done(result) => ("done", result.as_str()),
                    Outcome::Failed(error) => ("failed", error.as_str()),
                    Outcome::Unanswered => ("unanswered", ""),
                };
                ("resolve", slot, &*step, status, text).into_py_any(py)
            }
            HostCommand::Probe { slot, probe } => ("probe", slot, probe).into_py_any(py),
            HostCommand::Drop { slot } => {
                self.reservations.lock().remove(&slot);
                ("drop", slot).into_py_any(py)
            }
            HostCommand::Execute { slot, job } => {
                let attempt = Attempt::begin(&job, slot, &mut self.reservations.lock());
                ("execute", slot, Job { job, attempt }).into_py_any(py)
            }
            HostCommand::Interrupt { slot, entry } => ("interrupt", slot, entry).into_py_any(py),
            HostCommand::Warn(text) => ("warn", text).into_py_any(py),
        }
    }

    fn apply_and_poll(
        &self,
        py: Python,
        change: impl FnOnce(&Arc<dyn WorkerHandle>) -> Result<(), tidegate_tasks::Error>,
    ) -> HostCommands {
        if self.worker.is_inherited() {
            return Ok(Vec::new());
        }
        self.command_waker.muted.store(true, SeqCst);
        let changed = change(&self.worker);
        self.command_waker.muted.store(false, SeqCst);
        let waker = Waker::from(self.command_waker.clone());
        changed.inspect_err(|_| waker.wake_by_ref()).map_err(task_exception)?;
        let mut commands = Vec::new();
        while let Poll::Ready(Some(more)) = self.worker.poll_commands(&mut Context::from_waker(&waker)) {
            commands.extend(more);
        }
        commands.into_iter().map(|command| self.command_to_py(py, command)).collect()
    }

    fn update_run(&self, py: Python, slot: Slot, update: impl FnOnce(&mut Run, tidegate_policy::Time)) -> HostCommands {
        self.apply_and_poll(py, |worker| {
            worker.update_run(slot, update);
            Ok(())
        })
    }

    fn request(
        &self,
        py: Python,
        slot: Slot,
        name: &str,
        kind: Kind,
        input: Json,
        undo: Option<&StepOptions>,
    ) -> HostCommands {
        let (step, undo) = (checked_name("name", name).map_err(task_exception)?, undo.map(|undo| Undo(undo.0.clone())));
        self.apply_and_poll(py, |worker| {
            worker.update_run(slot, |run, now| run.request(Request { step, kind, input, undo }, now)).unwrap_or(Ok(()))
        })
    }
}

#[pymethods]
impl Worker {
    /// A socket that is readable when commands are ready.
    fn fileno(&self) -> RawFd {
        self.command_waker.loop_waker.fileno()
    }

    fn take_commands(&self, py: Python) -> HostCommands {
        self.apply_and_poll(py, |_| {
            self.command_waker.loop_waker.clear();
            Ok(())
        })
    }

    fn step(
        &self,
        py: Python,
        slot: Slot,
        name: &str,
        options: &StepOptions,
        input: String,
        undo: Option<&StepOptions>,
    ) -> HostCommands {
        self.request(py, slot, name, Kind::Step(options.0.clone()), json("input", input)?, undo)
    }

    fn child(
        &self,
        py: Python,
        slot: Slot,
        name: &str,
        options: &RunOptions,
        input: String,
        undo: Option<&StepOptions>,
    ) -> HostCommands {
        self.request(py, slot, name, Kind::Child(options.0.clone().into()), json("input", input)?, undo)
    }

    fn sleep(&self, py: Python, slot: Slot, name: &str, seconds: f64) -> HostCommands {
        self.request(py, slot, name, Kind::Sleep { seconds }, Json::default(), None)
    }

    fn ask(
        &self,
        py: Python,
        slot: Slot,
        name: &str,
        question: String,
        within: Option<f64>,
        schema: &str,
    ) -> HostCommands {
        let answer = Some(AnswerSchema::new(
            serde_json::from_str(schema).map_err(|error| invalid("answer", &error.to_string()))?,
        ));
        self.request(py, slot, name, Kind::Question { within, answer }, json("question", question)?, None)
    }

    fn cancel_call(&self, py: Python, slot: Slot, name: &str) -> HostCommands {
        self.update_run(py, slot, |run, now| run.abandon(name, now))
    }

    fn finish(&self, py: Python, slot: Slot, result: String) -> HostCommands {
        match Json::parse(result) {
            Ok(result) => self.update_run(py, slot, |run, now| run.finish(Ok(result), now)),
            Err(problem) => self.park(py, slot, format!("its result {problem}"), None),
        }
    }

    fn fail(&self, py: Python, slot: Slot, error: String) -> HostCommands {
        self.update_run(py, slot, |run, now| run.finish(Err(error), now))
    }

    fn park(&self, py: Python, slot: Slot, message: String, traceback: Option<String>) -> HostCommands {
        self.update_run(py, slot, |run, now| run.park_for_bug(message, traceback, now))
    }

    fn reject_result(&self, py: Python, slot: Slot, name: &str, error: &str) -> HostCommands {
        self.update_run(py, slot, |run, now| run.report_undecodable(name, error, now))
    }

    fn report_idle(&self, py: Python, slot: Slot, probe: u64) -> HostCommands {
        self.apply_and_poll(py, |worker| {
            worker.report_blocked(slot, probe);
            Ok(())
        })
    }

    fn report_attempt(&self, py: Python, slot: Slot, job: &Job, report: &AttemptReport) -> HostCommands {
        self.apply_and_poll(py, |worker| {
            worker.report_attempt(slot, job.job.entry, job.attempt.add_usage_to(report.0.clone()));
            Ok(())
        })
    }

    /// Stops starting attempts, and interrupts those that are running.
    fn stop(&self) {
        self.worker.close(std::time::Duration::ZERO);
    }
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct Job {
    job: Box<tidegate_tasks::Job>,
    attempt: Attempt,
}

#[pymethods]
impl Job {
    #[getter]
    fn entry(&self) -> u64 {
        self.job.entry
    }

    #[getter]
    fn task(&self) -> &str {
        &self.job.run_options.task
    }

    #[getter]
    fn function(&self) -> &str {
        &self.job.function
    }

    #[getter]
    fn reconcile(&self) -> bool {
        self.job.reconcile
    }

    #[getter]
    fn input(&self) -> &str {
        self.job.input.as_str()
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

    fn scope(&self) -> Scope {
        Scope(self.attempt.scope())
    }
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct AttemptReport(tidegate_tasks::AttemptReport);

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
