//! What a host, which runs the code and the steps, has to do with the worker that it serves.

use std::task::{Context, Poll};
use std::time::Duration;

use tidegate_policy::Time;

use crate::{Action, AttemptReport, Job, Json, Name, Outcome, Run};

/// How long an interrupted attempt gets to end in.
pub(crate) const UNWINDING: Duration = Duration::from_secs(2);

/// One stay of a run in memory. Its code is started at most once in that.
pub type Slot = u64;

/// The host takes them in order.
#[derive(Debug)]
pub enum HostCommand {
    Start {
        slot: Slot,
        run: Name,
        task: Name,
        input: Json,
    },
    Resolve {
        slot: Slot,
        step: Name,
        outcome: Outcome,
    },
    /// Let the code go as far as it can, and then settle.
    Probe {
        slot: Slot,
        probe: u64,
    },
    Drop {
        slot: Slot,
    },
    Execute {
        slot: Slot,
        job: Box<Job>,
    },
    Interrupt {
        slot: Slot,
        entry: u64,
    },
    /// For the program's log.
    Warn(String),
}

impl HostCommand {
    pub(crate) fn of(action: Action, slot: Slot, run: &Run) -> Option<HostCommand> {
        Some(match action {
            Action::Sync => return None,
            Action::Start(input) => {
                HostCommand::Start { slot, run: run.id().clone(), task: run.origin().task.clone(), input }
            }
            Action::Resolve(step, outcome) => HostCommand::Resolve { slot, step, outcome },
            Action::Drop => HostCommand::Drop { slot },
            Action::Execute(job) => HostCommand::Execute { slot, job },
            Action::Interrupt(entry) => HostCommand::Interrupt { slot, entry },
        })
    }

    /// A program that waits for a run would otherwise just go quiet. `flag` tells the command where the run is.
    pub(crate) fn about(item: &crate::Item, flag: &str) -> Option<HostCommand> {
        (item.reason != crate::Reason::Question).then(|| {
            let details: String = item.traceback.iter().chain(&item.diff).map(|text| format!("\n{text}")).collect();
            HostCommand::Warn(format!("{}; see `tidegate inbox {flag}`{details}", item.headline()))
        })
    }
}

/// A worker, as its host sees it.
pub trait WorkerHandle: Send + Sync {
    /// All orders so far. `None` says that there will be no more.
    fn poll_orders(&self, cx: &mut Context) -> Poll<Option<Vec<HostCommand>>>;

    /// Does nothing if the run has left.
    fn with_run(&self, slot: Slot, change: &mut dyn FnMut(&mut Run, Time));

    fn settle(&self, slot: Slot, probe: u64);

    fn ended(&self, slot: Slot, entry: u64, report: AttemptReport);

    /// Lets attempts go on for `grace`, interrupts the rest, and leaves all runs to other workers.
    fn close(&self, grace: Duration);

    /// A forked child has none of its threads, and must leave it alone.
    fn is_inherited(&self) -> bool;
}

impl dyn WorkerHandle {
    /// Tells a run what its code has done. `None` says that the run has left.
    pub fn tell<T>(&self, slot: Slot, tell: impl FnOnce(&mut Run, Time) -> T) -> Option<T> {
        let (mut tell, mut value) = (Some(tell), None);
        self.with_run(slot, &mut |run, now| value = tell.take().map(|tell| tell(run, now)));
        value
    }
}
