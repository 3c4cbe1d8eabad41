//! Carries out a worker's orders: tasks on a thread of their own, since they need not be `Send`, and steps on the
//! program's runtime.

use std::collections::HashMap;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_tasks::{Ending, Foreman, Job, Json, Name, Order, Outcome, Pace, Slot};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{LocalSet, spawn_local, unconstrained, yield_now};

use super::Ctx;
use super::attempt::{Attempt, Reservations};
use super::ctx::Stay;
use super::definitions::{CodeEnd, Program};
use crate::Error;

/// How often code is polled before it counts as waiting. Combinators yield now and then by themselves.
const POLLS_TO_SETTLE: u32 = 16;

enum Message {
    Resolve(Name, Outcome),
    Probe(u64),
}

type Interrupts = Arc<Mutex<HashMap<(Slot, u64), oneshot::Sender<()>>>>;

struct Host {
    worker: Arc<dyn Foreman>,
    program: Arc<Program>,
    runtime: Handle,
    codes: HashMap<Slot, mpsc::UnboundedSender<Message>>,
    interrupts: Interrupts,
    reservations: Reservations,
    /// Of its waits for steps.
    pace: Pace,
}

/// Runs until the worker has closed. Steps are spawned on `runtime`.
pub fn host(worker: Arc<dyn Foreman>, program: Arc<Program>, runtime: Handle) -> Result<(), Error> {
    let thread = std::thread::Builder::new().name("tidegate-tasks".into()).spawn(move || {
        let (codes, interrupts, reservations, pace) = Default::default();
        let mut host = Host { worker, program, runtime: runtime.clone(), codes, interrupts, reservations, pace };
        runtime.block_on(LocalSet::new().run_until(async {
            while let Some(orders) = poll_fn(|cx| host.poll_orders(cx)).await {
                host.pace.end_wait();
                orders.into_iter().for_each(|order| host.carry_out(order));
            }
        }));
    });
    thread.map(drop).map_err(|error| Error::Engine(format!("cannot start the tasks' thread: {error}")))
}

impl Host {
    fn poll_orders(&self, cx: &mut Context) -> Poll<Option<Vec<Order>>> {
        loop {
            match self.worker.poll_orders(cx) {
                Poll::Pending if self.pace.stays_awake() => std::thread::yield_now(),
                orders => return orders,
            }
        }
    }

    fn carry_out(&mut self, order: Order) {
        let send = |slot, message| self.codes.get(&slot).map(|code| code.send(message));
        match order {
            Order::Start { slot, run, task, input } => {
                let (worker, program, (sender, messages)) =
                    (self.worker.clone(), self.program.clone(), mpsc::unbounded_channel());
                self.codes.insert(slot, sender);
                spawn_local(run_code(
                    Rc::new(Stay { worker, slot, run, program, waits: Default::default() }),
                    task,
                    input,
                    messages,
                ));
            }
            Order::Resolve { slot, step, outcome } => drop(send(slot, Message::Resolve(step, outcome))),
            Order::Probe { slot, probe } => drop(send(slot, Message::Probe(probe))),
            Order::Drop { slot } => drop((self.codes.remove(&slot), self.reservations.remove(&slot))),
            Order::Execute { slot, job } => self.execute(slot, job),
            Order::Interrupt { slot, entry } => drop(self.interrupts.lock().remove(&(slot, entry))),
            Order::Warn(text) => tracing::warn!("{text}"),
        }
    }

    fn execute(&mut self, slot: Slot, job: Box<Job>) {
        let ((interrupt, interrupted), program) = (oneshot::channel::<()>(), self.program.clone());
        self.interrupts.lock().insert((slot, job.entry), interrupt);
        let attempt = Attempt::begin(&job, slot, &mut self.reservations);
        if !self.codes.contains_key(&slot) {
            self.reservations.remove(&slot);
        }
        let (worker, interrupts) = (self.worker.clone(), self.interrupts.clone());
        let running = Running { worker, interrupts, slot, entry: job.entry, attempt, ending: None };
        if self.codes.len() == 1 {
            self.pace.begin_wait();
        }
        self.runtime.spawn(async move {
            let mut running = running;
            let work = running.attempt.scope().run(program.execute(&job));
            running.ending = Some(
                tokio::select! { biased; ending = work => ending, _ = interrupted => Ending::Cut { lingering: false } },
            );
        });
    }
}

/// Reports its attempt however that ends.
struct Running {
    worker: Arc<dyn Foreman>,
    interrupts: Interrupts,
    slot: Slot,
    entry: u64,
    attempt: Attempt,
    ending: Option<Ending>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.interrupts.lock().remove(&(self.slot, self.entry));
        let ending = self.ending.take().unwrap_or_else(|| {
            if std::thread::panicking() {
                return Ending::Failed { error: "it panicked".into(), retryable: false, wait: None };
            }
            // The runtime is shutting down.
            self.worker.close(Duration::ZERO);
            Ending::Cut { lingering: false }
        });
        self.worker.ended(self.slot, self.entry, self.attempt.report(ending));
    }
}

async fn run_code(stay: Rc<Stay>, task: Name, input: Json, mut messages: mpsc::UnboundedReceiver<Message>) {
    let (worker, slot) = (&stay.worker, stay.slot);
    let Some(start) = stay.program.tasks.get(&task) else {
        return worker
            .tell(slot, |run, now| run.stall(format!("this worker has no task {task:?}"), now))
            .unwrap_or_default();
    };
    let mut code = CatchUnwind(Some(Box::pin(unconstrained(start(Ctx(stay.clone()), input)))));
    let (mut probe, mut polls) = (None, 0);
    // The code is polled after each message, so it gets its outcomes one at a time and in order.
    loop {
        tokio::select! {
            biased;
            end = &mut code => drop(worker.tell(slot, |run, now| match end {
                CodeEnd::Finished(result) => run.finish(result, now),
                CodeEnd::Stalled(why) => run.stall(why, now),
            })),
            message = messages.recv() => match message {
                Some(Message::Resolve(step, outcome)) => {
                    let resolve = stay.waits.borrow_mut().remove(&step);
                    drop(resolve.map(|resolve| resolve.send(outcome)));
                }
                Some(Message::Probe(value)) => (probe, polls) = (Some(value), 0),
                None => return,
            },
            () = yield_now(), if probe.is_some() => {
                polls += 1;
                probe.take_if(|_| polls >= POLLS_TO_SETTLE).into_iter().for_each(|probe| worker.settle(slot, probe));
            }
        }
    }
}

/// The code, which parks its run if it panics. Once it has ended it is pending for good.
struct CatchUnwind(Option<Pin<Box<dyn Future<Output = CodeEnd>>>>);

impl Future for CatchUnwind {
    type Output = CodeEnd;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<CodeEnd> {
        let Some(code) = &mut self.0 else { return Poll::Pending };
        let polled = catch_unwind(AssertUnwindSafe(|| code.as_mut().poll(cx)));
        let end = ready!(polled.unwrap_or_else(|_| CodeEnd::Stalled("its code panicked".into()).into()));
        self.0 = None;
        end.into()
    }
}
