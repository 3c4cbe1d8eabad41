//! The task worker as Python sees it. It passes each of the worker's commands to Python's `Host`.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tidegate::binding::fork_count;
use tidegate::tasks::binding::{Attempt, Reservations};
use tidegate_tasks::{Emitter, HostCommand, Slot, WorkerHandle};

use super::{AttemptReport, Job, RunOptions, Runner};
use crate::loop_waker::LoopWaker;

struct CommandWaker {
    loop_waker: LoopWaker,
    /// Skips the wake-up while the event loop is about to fetch commands anyway.
    is_muted: AtomicBool,
}

impl Wake for CommandWaker {
    fn wake(self: Arc<CommandWaker>) {
        if !self.is_muted.load(SeqCst) {
            self.loop_waker.send();
        }
    }
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct Worker {
    worker: Arc<dyn WorkerHandle>,
    command_waker: Arc<CommandWaker>,
    reservations: Mutex<Reservations>,
    /// Detects a forked child more cheaply than the process id does.
    fork_count: u64,
}

fn find_runner<'py>(host: &Bound<'py, PyAny>, slot: Slot) -> PyResult<Option<Bound<'py, Runner>>> {
    let executions = host.getattr(intern!(host.py(), "executions"))?.cast_into::<PyDict>()?;
    executions.get_item(slot)?.map(|runner| Ok(runner.cast_into()?)).transpose()
}

impl Worker {
    pub fn new(worker: Arc<dyn WorkerHandle>) -> std::io::Result<Worker> {
        let command_waker = Arc::new(CommandWaker { loop_waker: LoopWaker::new()?, is_muted: AtomicBool::new(false) });
        Ok(Worker { worker, command_waker, reservations: Mutex::default(), fork_count: fork_count() })
    }

    fn execute(&self, host: &Bound<PyAny>, command: HostCommand) -> PyResult<()> {
        let py = host.py();
        match command {
            HostCommand::Start { slot, run, task, input, needs_options } => {
                if needs_options {
                    let task = host.getattr("program")?.call_method1("find_task", (&*task,))?;
                    let options = task.getattr("_run_options")?.cast_into::<RunOptions>()?;
                    self.worker.update_run(slot, |run, now| run.adopt_options(&options.get().0, now));
                }
                host.call_method1(intern!(py, "start_run"), (slot, &*run, &*task, input.as_str())).map(drop)
            }
            HostCommand::Resolve { slot, step, outcome } => {
                find_runner(host, slot)?.map_or(Ok(()), |runner| Runner::resolve(&runner, step, outcome))
            }
            HostCommand::Probe { slot, probe } => match find_runner(host, slot)? {
                Some(runner) => Runner::probe(&runner, probe),
                None => self.report(host, |worker| worker.report_blocked(slot, probe)),
            },
            HostCommand::Drop { slot } => {
                self.reservations.lock().remove(&slot);
                host.call_method1(intern!(py, "drop_run"), (slot,)).map(drop)
            }
            HostCommand::Execute { slot, job } => {
                let attempt = Attempt::begin(&job, slot, &mut self.reservations.lock());
                let emitter = Emitter::new(self.worker.clone(), slot, &job);
                host.call_method1(
                    intern!(py, "start_attempt"),
                    ((slot, job.entry), Job { slot, job, attempt, emitter }),
                )
                .map(drop)
            }
            HostCommand::Interrupt { slot, entry } => {
                host.call_method1(intern!(py, "interrupt_attempt"), ((slot, entry),)).map(drop)
            }
            HostCommand::Warn(text) => host.call_method1(intern!(py, "warn"), (text,)).map(drop),
        }
    }

    /// Returns whether the host is shutting down, as when `asyncio.run` ends and cancels all tasks. If so, stops the
    /// worker, so that no run is recorded as failed by those cancellations.
    pub(super) fn stop_if_shutting_down(&self, host: &Bound<PyAny>) -> PyResult<bool> {
        let shutdown = host.getattr(intern!(host.py(), "shutdown"))?;
        let is_shutting_down = shutdown.call_method0(intern!(host.py(), "done"))?.is_truthy()?;
        if is_shutting_down {
            self.stop();
        }
        Ok(is_shutting_down)
    }

    /// Runs `tell` on the worker, then executes the commands that are ready. Does nothing in a forked child.
    pub(super) fn report(&self, host: &Bound<PyAny>, tell: impl FnOnce(&Arc<dyn WorkerHandle>)) -> PyResult<()> {
        if self.fork_count != fork_count() {
            return Ok(());
        }
        self.command_waker.is_muted.store(true, SeqCst);
        tell(&self.worker);
        self.command_waker.is_muted.store(false, SeqCst);
        let (waker, mut commands) = (Waker::from(self.command_waker.clone()), Vec::new());
        while let Poll::Ready(Some(more)) = self.worker.poll_commands(&mut Context::from_waker(&waker)) {
            commands.extend(more);
        }
        commands.into_iter().try_for_each(|command| self.execute(host, command))
    }
}

#[pymethods]
impl Worker {
    /// A socket that is readable when commands are ready.
    fn fileno(&self) -> RawFd {
        self.command_waker.loop_waker.fileno()
    }

    fn execute_commands(&self, host: &Bound<PyAny>) -> PyResult<()> {
        self.report(host, |_| self.command_waker.loop_waker.clear())
    }

    fn report_attempt(&self, host: &Bound<PyAny>, job: &Job, report: &AttemptReport) -> PyResult<()> {
        self.stop_if_shutting_down(host)?;
        self.report(host, |worker| {
            worker.report_attempt(job.slot, job.job.entry, job.attempt.add_usage_to(report.0.clone()));
        })
    }

    /// Stops starting attempts, and interrupts those that are running.
    fn stop(&self) {
        self.worker.close(std::time::Duration::ZERO);
    }
}
