//! The interface between a worker, which owns runs, and its host, which executes task code and steps.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tidegate_policy::Time;

use crate::{Action, AttemptReport, AttemptSpec, Emitted, Error, Json, Name, Outcome, Run};

/// How long an interrupted attempt gets to stop.
pub(crate) const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(2);

/// Identifies a run while it is in memory. A reloaded run gets a new slot, so its code starts at most once per slot.
pub type Slot = u64;

/// A command from the worker. The host must execute commands in order.
#[derive(Debug)]
pub enum HostCommand {
    Start {
        slot: Slot,
        run: Name,
        task: Name,
        input: Json,
        /// The host must call [`Run::adopt_options`] first.
        needs_options: bool,
    },
    Resolve {
        slot: Slot,
        step: Name,
        outcome: Outcome,
    },
    /// Run the task's code until it blocks, then pass `probe` back to [`WorkerHandle::report_blocked`].
    Probe {
        slot: Slot,
        probe: u64,
    },
    Drop {
        slot: Slot,
    },
    Execute {
        slot: Slot,
        job: Box<AttemptSpec>,
    },
    Interrupt {
        slot: Slot,
        entry: u64,
    },
    /// A warning for the application's log.
    Warn(String),
}

impl HostCommand {
    pub(crate) fn from_action(action: Action, slot: Slot, run: &Run) -> Option<HostCommand> {
        Some(match action {
            Action::Sync => return None,
            Action::Start(input) => {
                let (task, needs_options) = (run.run_options().task.clone(), run.run_options().by_name);
                HostCommand::Start { slot, run: run.id().clone(), task, input, needs_options }
            }
            Action::Resolve(step, outcome) => HostCommand::Resolve { slot, step, outcome },
            Action::Drop => HostCommand::Drop { slot },
            Action::Execute(job) => HostCommand::Execute { slot, job },
            Action::Interrupt(entry) => HostCommand::Interrupt { slot, entry },
        })
    }

    /// A log warning for an inbox item other than a question. Without it, an application that waits for the run would
    /// hang silently. `flag` is the command-line option that selects the run's store.
    pub(crate) fn warning_for(item: &crate::Item, flag: &str) -> Option<HostCommand> {
        (item.reason != crate::Reason::Question).then(|| {
            let details: String = item.traceback.iter().chain(&item.diff).map(|text| format!("\n{text}")).collect();
            HostCommand::Warn(format!("{}; see `tidegate inbox {flag}`{details}", item.headline()))
        })
    }
}

/// A worker, as its host sees it.
pub trait WorkerHandle: Send + Sync {
    /// Takes all pending commands. `None` means that there will be no more.
    fn poll_commands(&self, cx: &mut Context) -> Poll<Option<Vec<HostCommand>>>;

    /// Applies `change` to the run. Does nothing if the run has been unloaded.
    fn with_run(&self, slot: Slot, change: &mut dyn FnMut(&mut Run, Time));

    /// Replies to a [`HostCommand::Probe`]: the task's code is blocked. `probe` is the value from that command.
    fn report_blocked(&self, slot: Slot, probe: u64);

    /// Adds to the progress of the run that an attempt belongs to. Does not block.
    fn emit(&self, slot: Slot, emitted: Emitted);
    /// Reports how an attempt ended. `entry` is its [`AttemptSpec::entry`].
    fn report_attempt(&self, slot: Slot, entry: u64, report: AttemptReport);

    /// Lets attempts continue for `grace`, interrupts the rest, and releases all runs to other workers.
    fn close(&self, grace: Duration);

    /// Whether this process is a forked child. It has none of the worker's threads, and must not use the worker.
    fn is_inherited(&self) -> bool;
}

impl dyn WorkerHandle {
    /// Like `with_run`, but returns the closure's result, or `None` if the run has been unloaded.
    pub fn update_run<T>(&self, slot: Slot, update: impl FnOnce(&mut Run, Time) -> T) -> Option<T> {
        let (mut update, mut value) = (Some(update), None);
        self.with_run(slot, &mut |run, now| value = update.take().map(|update| update(run, now)));
        value
    }
}

/// Adds one attempt's values to its run's progress.
#[derive(Clone)]
pub struct Emitter {
    worker: Arc<dyn WorkerHandle>,
    slot: Slot,
    step: Name,
    attempt: u32,
}

impl Emitter {
    pub fn new(worker: Arc<dyn WorkerHandle>, slot: Slot, job: &AttemptSpec) -> Emitter {
        Emitter { worker, slot, step: job.step.clone(), attempt: job.attempt }
    }

    pub fn emit(&self, value: Json) -> Result<(), Error> {
        let emitted = Emitted::new(self.step.clone(), self.attempt, value)?;
        if !self.worker.is_inherited() {
            self.worker.emit(self.slot, emitted);
        }
        Ok(())
    }
}

impl std::fmt::Debug for Emitter {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Emitter").finish_non_exhaustive()
    }
}
