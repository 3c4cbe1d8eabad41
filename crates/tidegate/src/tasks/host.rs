//! The Rust host: runs a task's code and its steps when the worker says so. Task code runs on a dedicated thread, since
//! it need not be `Send`. Steps run on the program's runtime.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_tasks::{
    AttemptOutcome, AttemptReport, AttemptSpec, Emitter, HostCommand, Json, Name, Outcome, Slot, SpinWait, WorkerHandle,
};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{LocalSet, spawn_local, unconstrained};

use super::Ctx;
use super::attempt::{Attempt, Reservations};
use super::ctx::Execution;
use super::definitions::Program;
use crate::Error;

enum Message {
    Resolve(Name, Outcome),
    /// Asks for a report, with this number, as soon as the code can go no further.
    ReportWhenBlocked(u64),
}

/// The running attempts, by their run's slot and their journal entry number. Dropping a sender interrupts the attempt.
type Interrupts = Arc<Mutex<HashMap<(Slot, u64), oneshot::Sender<()>>>>;

struct Host {
    worker: Arc<dyn WorkerHandle>,
    program: Arc<Program>,
    runtime: Handle,
    run_senders: HashMap<Slot, mpsc::UnboundedSender<Message>>,
    interrupts: Interrupts,
    reservations: Reservations,
    /// Spins briefly while waiting for a step, to avoid the cost of a thread wake-up.
    spin_wait: SpinWait,
}

/// Starts the host thread, which runs until the worker has closed. Steps are spawned on `runtime`.
pub fn host(worker: Arc<dyn WorkerHandle>, program: Arc<Program>, runtime: Handle) -> Result<(), Error> {
    let thread = std::thread::Builder::new().name("tidegate-tasks".into()).spawn(move || {
        let (run_senders, interrupts, reservations, spin_wait) = Default::default();
        let mut host =
            Host { worker, program, runtime: runtime.clone(), run_senders, interrupts, reservations, spin_wait };
        runtime.block_on(LocalSet::new().run_until(async {
            while let Some(commands) = poll_fn(|cx| host.poll_commands(cx)).await {
                host.spin_wait.end_wait();
                commands.into_iter().for_each(|command| host.handle_command(command));
            }
        }));
    });
    thread.map(drop).map_err(|error| Error::Engine(format!("cannot start the tasks' thread: {error}")))
}

impl Host {
    fn poll_commands(&self, cx: &mut Context) -> Poll<Option<Vec<HostCommand>>> {
        loop {
            match self.worker.poll_commands(cx) {
                Poll::Pending if self.spin_wait.should_spin() => std::thread::yield_now(),
                commands => return commands,
            }
        }
    }

    fn handle_command(&mut self, command: HostCommand) {
        let send = |slot, message| self.run_senders.get(&slot).map(|sender| sender.send(message));
        match command {
            HostCommand::Start { slot, run, task, input, needs_options } => {
                if let Some((_, options)) = self.program.tasks.get(&task).filter(|_| needs_options) {
                    self.worker.update_run(slot, |run, now| run.adopt_options(options, now));
                }
                let (worker, program, (sender, messages)) =
                    (self.worker.clone(), self.program.clone(), mpsc::unbounded_channel());
                self.run_senders.insert(slot, sender);
                spawn_local(run_code(Rc::new(Execution::new(worker, slot, run, program)), task, input, messages));
            }
            HostCommand::Resolve { slot, step, outcome } => drop(send(slot, Message::Resolve(step, outcome))),
            HostCommand::Probe { slot, probe } => drop(send(slot, Message::ReportWhenBlocked(probe))),
            HostCommand::Drop { slot } => drop((self.run_senders.remove(&slot), self.reservations.remove(&slot))),
            HostCommand::Execute { slot, job } => self.execute(slot, job),
            HostCommand::Interrupt { slot, entry } => drop(self.interrupts.lock().remove(&(slot, entry))),
            HostCommand::Warn(text) => tracing::warn!("{text}"),
        }
    }

    fn execute(&mut self, slot: Slot, job: Box<AttemptSpec>) {
        let ((interrupt, interrupted), program) = (oneshot::channel::<()>(), self.program.clone());
        self.interrupts.lock().insert((slot, job.entry), interrupt);
        let attempt = Attempt::begin(&job, slot, &mut self.reservations);
        if !self.run_senders.contains_key(&slot) {
            self.reservations.remove(&slot);
        }
        let (worker, interrupts) = (self.worker.clone(), self.interrupts.clone());
        let guard = AttemptGuard { worker, interrupts, slot, entry: job.entry, attempt, report: None };
        if self.run_senders.len() == 1 {
            self.spin_wait.begin_wait();
        }
        self.runtime.spawn(async move {
            let mut guard = guard;
            let work = guard.attempt.scope().run(program.execute(&job, Emitter::new(guard.worker.clone(), slot, &job)));
            guard.report = Some(tokio::select! {
                biased;
                report = work => report,
                _ = interrupted => AttemptOutcome::Interrupted { lingering: false }.into(),
            });
        });
    }
}

/// Reports the attempt's outcome on drop, however it ended.
struct AttemptGuard {
    worker: Arc<dyn WorkerHandle>,
    interrupts: Interrupts,
    slot: Slot,
    entry: u64,
    attempt: Attempt,
    report: Option<AttemptReport>,
}

impl Drop for AttemptGuard {
    fn drop(&mut self) {
        self.interrupts.lock().remove(&(self.slot, self.entry));
        let report = self.report.take().unwrap_or_else(|| {
            // There is no report only if the runtime dropped the attempt because it is shutting down.
            self.worker.close(Duration::ZERO);
            AttemptOutcome::Interrupted { lingering: false }.into()
        });
        self.worker.report_attempt(self.slot, self.entry, self.attempt.add_usage_to(report));
    }
}

/// A waker that records that the task's code needs polling, and forwards the wake-up.
struct FlagWaker {
    was_woken: AtomicBool,
    outer: Waker,
}

impl Wake for FlagWaker {
    fn wake(self: Arc<FlagWaker>) {
        self.was_woken.store(true, SeqCst);
        self.outer.wake_by_ref();
    }
}

/// Drives a run's code, delivering the next message only when the code is idle. The journal's order of outcomes
/// therefore decides every race, which makes replay deterministic.
async fn run_code(execution: Rc<Execution>, task: Name, input: Json, mut messages: mpsc::UnboundedReceiver<Message>) {
    let mut code = pin!(unconstrained(async {
        let end = match execution.program.tasks.get(&task) {
            Some((task_fn, _)) => task_fn(Ctx(execution.clone()), input).await,
            None => Err(format!("this worker has no task {task:?}").into()),
        };
        execution.finish(end);
        std::future::pending::<()>().await;
    }));
    let outer = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let flag = Arc::new(FlagWaker { was_woken: AtomicBool::new(true), outer });
    let waker = Waker::from(flag.clone());
    poll_fn(|cx| {
        while !messages.is_closed() {
            if flag.was_woken.swap(false, SeqCst) {
                let _ = code.as_mut().poll(&mut Context::from_waker(&waker));
            }
            if flag.was_woken.load(SeqCst) {
                return Poll::Pending;
            }
            match std::task::ready!(messages.poll_recv(cx)) {
                Some(Message::Resolve(step, outcome)) => execution.resolve(&step, outcome),
                Some(Message::ReportWhenBlocked(probe)) => execution.worker.report_blocked(execution.slot, probe),
                None => break,
            }
        }
        Poll::Ready(())
    })
    .await
}
