//! [`Ctx`], through which a task's code runs steps, sleeps, asks questions and waits for events.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::pending;
use std::marker::PhantomData;
use std::panic::Location;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tidegate_tasks::{AnswerSchema, Json, Kind, Name, Outcome, Request, Slot, Undo, WorkerHandle, checked_name};
use tokio::sync::oneshot;

use super::definitions::{Program, TaskOutcome, seconds};
use super::panics::Bug;
use super::{Step, Task};
use crate::{Error, StepFailed};

/// One pass through a run's code, from its start until the run is unloaded from memory.
pub(super) struct Execution {
    pub worker: Arc<dyn WorkerHandle>,
    pub slot: Slot,
    pub run: Name,
    pub program: Arc<Program>,
    waiters: RefCell<HashMap<Name, oneshot::Sender<Outcome>>>,
    /// How many waits there have been for each event.
    event_waits: RefCell<HashMap<Name, u32>>,
    /// How many calls have failed or been cancelled. Either can make the code skip awaiting a call that it has built.
    failed_or_cancelled: Cell<u64>,
    /// The source location of a call that was dropped without being awaited.
    unawaited: Cell<Option<&'static Location<'static>>>,
}

impl Execution {
    pub fn new(worker: Arc<dyn WorkerHandle>, slot: Slot, run: Name, program: Arc<Program>) -> Execution {
        let (waiters, event_waits, failed_or_cancelled, unawaited) = Default::default();
        Execution { worker, slot, run, program, waiters, event_waits, failed_or_cancelled, unawaited }
    }

    pub fn resolve(&self, step: &str, outcome: Outcome) {
        self.failed_or_cancelled.update(|count| count + u64::from(!matches!(outcome, Outcome::Done(_))));
        let sender = self.waiters.borrow_mut().remove(step);
        drop(sender.map(|sender| sender.send(outcome)));
    }

    fn check_awaited(&self) -> Result<(), String> {
        self.unawaited.take().map_or(Ok(()), |location| Err(format!("the call at {location} is never awaited")))
    }

    fn park(&self, Bug { message, traceback }: Bug) {
        self.worker.update_run(self.slot, |run, now| run.park_for_bug(message, traceback, now));
    }

    pub fn finish(&self, end: TaskOutcome) {
        let checked = if matches!(end, Ok(Ok(_))) { self.check_awaited() } else { Ok(()) };
        match checked.map_err(Bug::from).and(end) {
            Ok(result) => drop(self.worker.update_run(self.slot, |run, now| run.finish(result, now))),
            Err(bug) => self.park(bug),
        }
    }
}

/// A schema of the JSON types that `O` deserializes from. Serde reveals only the outermost type, so errors inside a
/// value are found when the task's code reads it.
fn schema_of<O: DeserializeOwned>() -> AnswerSchema {
    let samples = [
        ("boolean", "true"),
        ("integer", "1"),
        ("number", "0.5"),
        ("string", "\"\""),
        ("array", "[]"),
        ("object", "{}"),
        ("null", "null"),
    ];
    let is_wrong_type =
        |sample| serde_json::from_str::<O>(sample).is_err_and(|error| error.to_string().starts_with("invalid type"));
    let kinds: Vec<&str> =
        samples.into_iter().filter(|(_, sample)| !is_wrong_type(sample)).map(|(kind, _)| kind).collect();
    AnswerSchema::new(match kinds[..] {
        [kind] => json!({"type": kind}),
        _ if kinds.is_empty() || kinds.len() == samples.len() => json!({}),
        _ => json!({"type": kinds}),
    })
}

/// A task's handle to its own run. Each call needs a name that is unique within the run.
///
/// Calls awaited together run concurrently. Dropping a call cancels it, but a started side effect runs to its end.
#[derive(Clone)]
pub struct Ctx(pub(super) Rc<Execution>);

/// A step, child run, sleep, question or wait for an event from [`Ctx`]. It starts when it is awaited.
#[must_use = "it does nothing unless it is awaited"]
pub struct Pending<I, O> {
    guard: UnawaitedGuard,
    request: Result<Request, Error>,
    types: PhantomData<fn(I) -> O>,
}

/// Reports a call that is dropped without being awaited as a bug, unless another call failed or was cancelled.
struct UnawaitedGuard {
    execution: Rc<Execution>,
    location: Option<&'static Location<'static>>,
    failed_or_cancelled: u64,
}

impl Drop for UnawaitedGuard {
    fn drop(&mut self) {
        if self.location.is_some() && self.failed_or_cancelled == self.execution.failed_or_cancelled.get() {
            self.execution.unawaited.set(self.location);
        }
    }
}

impl Ctx {
    /// The run's id.
    pub fn id(&self) -> &str {
        &self.0.run
    }

    #[track_caller]
    fn call<I, O>(&self, name: &str, kind: Result<Kind, Error>, input: &(impl Serialize + ?Sized)) -> Pending<I, O> {
        let request = || {
            let input = Json::of(input).map_err(|problem| Error::invalid("input", problem))?;
            Ok(Request { step: checked_name("name", name)?, kind: kind?, input, undo: None })
        };
        let (location, failed_or_cancelled) = (Some(Location::caller()), self.0.failed_or_cancelled.get());
        let guard = UnawaitedGuard { execution: self.0.clone(), location, failed_or_cancelled };
        Pending { guard, request: request(), types: PhantomData }
    }

    /// Runs `step`, or returns its recorded result on replay. A failure is an [`Error::StepFailed`].
    #[track_caller]
    pub fn step<I: Serialize, O>(&self, name: &str, step: &Step<I, O>, input: &I) -> Pending<I, O> {
        self.call(name, self.0.program.check_registered(step).map(|()| Kind::Step(step.options.clone())), input)
    }

    /// Runs `task` as a child run with the id `<this run's id>/<name>`. The child is cancelled if this run ends first.
    /// A failure is an [`Error::StepFailed`].
    #[track_caller]
    pub fn child<I: Serialize, O>(&self, name: &str, task: &Task<I, O>, input: &I) -> Pending<I, O> {
        let is_registered = self.0.program.tasks.contains_key(&task.options.task);
        let kind = is_registered.then(|| Kind::Child(task.options.clone().into()));
        self.call(name, kind.ok_or_else(|| Error::invalid("task", "has not been given to `TasksBuilder::task`")), input)
    }

    /// Sleeps durably, across restarts. During a long sleep, the run is unloaded from memory.
    #[track_caller]
    pub fn sleep(&self, name: &str, time: Duration) -> Pending<(), ()> {
        self.call(name, Ok(Kind::Sleep { seconds: seconds(time) }), &())
    }

    /// Puts `question` in the inbox and waits for a person's answer, which must have the type `O`.
    #[track_caller]
    pub fn ask<O: DeserializeOwned>(&self, name: &str, question: &(impl Serialize + ?Sized)) -> Pending<(), O> {
        self.call(name, Ok(Kind::Question { within: None, answer: Some(schema_of::<O>()) }), question)
    }

    /// Like [`ask`](Ctx::ask), but fails with [`Error::Unanswered`] once `time` has passed.
    #[track_caller]
    pub fn ask_within<O: DeserializeOwned>(
        &self,
        name: &str,
        question: &(impl Serialize + ?Sized),
        time: Duration,
    ) -> Pending<(), O> {
        self.call(name, Ok(Kind::Question { within: Some(seconds(time)), answer: Some(schema_of::<O>()) }), question)
    }

    /// Waits for the next event called `name`, which a program sends with [`Run::send`](super::Run::send). Unlike other
    /// calls, it can use the same name again: the waits are recorded as `name#1`, `name#2` and so on.
    #[track_caller]
    pub fn event<O: DeserializeOwned>(&self, name: &str) -> Pending<(), O> {
        self.wait_for_event(name, None)
    }

    /// Like [`event`](Ctx::event), but fails with [`Error::Unanswered`] once `time` has passed.
    #[track_caller]
    pub fn event_within<O: DeserializeOwned>(&self, name: &str, time: Duration) -> Pending<(), O> {
        self.wait_for_event(name, Some(seconds(time)))
    }

    #[track_caller]
    fn wait_for_event<O>(&self, name: &str, within: Option<f64>) -> Pending<(), O> {
        let count = *self.0.event_waits.borrow_mut().entry(name.into()).and_modify(|count| *count += 1).or_insert(1);
        let kind = checked_name("name", name).map(|name| Kind::Event { name, within });
        self.call(&format!("{name}#{count}"), kind.map_err(Error::from), &())
    }
}

impl<I, O> Pending<I, O> {
    /// Sets the step that undoes this call if the run fails or is cancelled. `undo` receives the same input.
    pub fn undo<U>(self, undo: &Step<I, U>) -> Self {
        let undo = self.guard.execution.program.check_registered(undo).map(|()| Some(Undo(undo.options.clone())));
        Pending { request: self.request.and_then(|request| Ok(Request { undo: undo?, ..request })), ..self }
    }
}

struct CancelOnDrop(Rc<Execution>, Name);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        let CancelOnDrop(execution, step) = self;
        // A panic does not cancel the call, since the run resumes once its code is fixed.
        if execution.waiters.borrow_mut().remove(step).is_some() && !std::thread::panicking() {
            execution.failed_or_cancelled.update(|count| count + 1);
            execution.worker.update_run(execution.slot, |run, now| run.abandon(step, now));
        }
    }
}

impl<I, O: DeserializeOwned + 'static> IntoFuture for Pending<I, O> {
    type Output = Result<O, Error>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<O, Error>>>>;

    fn into_future(mut self) -> Self::IntoFuture {
        let (execution, location, request) = (self.guard.execution.clone(), self.guard.location.take(), self.request);
        Box::pin(async move {
            let send = || -> Result<Name, Error> {
                let request = request?;
                let step = request.step.clone();
                execution.worker.update_run(execution.slot, |run, now| run.request(request, now)).transpose()?;
                Ok(step)
            };
            let with_location =
                |error| format!("{error}{}", location.map_or(String::new(), |location| format!(" ({location})")));
            let step = match execution.check_awaited().and_then(|()| send().map_err(with_location)) {
                Ok(step) => step,
                // Park the run. If the error were returned, `?` in the task would fail the run and undo its steps.
                Err(message) => {
                    execution.park(message.into());
                    pending().await
                }
            };
            let _cancel_on_drop = CancelOnDrop(execution.clone(), step.clone());
            loop {
                let (sender, outcome) = oneshot::channel();
                execution.waiters.borrow_mut().insert(step.clone(), sender);
                match outcome.await {
                    Ok(Outcome::Done(result)) => match result.read() {
                        Ok(result) => return Ok(result),
                        Err(error) => execution.worker.update_run(execution.slot, |run, now| {
                            run.report_undecodable(&step, &error.to_string(), now)
                        }),
                    },
                    Ok(Outcome::Failed(message)) => {
                        return Err(Error::StepFailed(StepFailed { step: Some(step), message }));
                    }
                    Ok(Outcome::Unanswered) => return Err(Error::Unanswered(step)),
                    Err(_) => pending().await,
                };
            }
        })
    }
}
