//! What a task's code calls.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::pending;
use std::marker::PhantomData;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_tasks::{Foreman, Json, Kind, Name, Outcome, Request, Slot, Undo, checked_name};
use tokio::sync::oneshot;

use super::definitions::{Program, seconds};
use super::{Step, Task};
use crate::{Error, StepFailed};

pub(super) struct Stay {
    pub worker: Arc<dyn Foreman>,
    pub slot: Slot,
    pub run: Name,
    pub program: Arc<Program>,
    pub waits: RefCell<HashMap<Name, oneshot::Sender<Outcome>>>,
}

/// A run, as its code sees it. Each call needs a name that no other in the run has.
///
/// Calls run side by side if they are joined. Dropping one withdraws it, though an effect that has begun is seen out.
#[derive(Clone)]
pub struct Ctx(pub(super) Rc<Stay>);

/// A call that is made when it is awaited.
#[must_use = "it does nothing unless it is awaited"]
pub struct Pending<I, O> {
    ctx: Ctx,
    request: Result<Request, Error>,
    types: PhantomData<fn(I) -> O>,
}

impl Ctx {
    /// The run's id.
    pub fn id(&self) -> &str {
        &self.0.run
    }

    fn call<I, O>(&self, name: &str, kind: Result<Kind, Error>, input: &(impl Serialize + ?Sized)) -> Pending<I, O> {
        let request = || {
            let input = Json::of(input).map_err(|problem| Error::invalid("input", problem))?;
            Ok(Request { step: checked_name("name", name)?, kind: kind?, input, undo: None })
        };
        Pending { ctx: self.clone(), request: request(), types: PhantomData }
    }

    /// Runs `step`, or gives its recorded result. It fails with [`Error::StepFailed`].
    pub fn step<I: Serialize, O>(&self, name: &str, step: &Step<I, O>, input: &I) -> Pending<I, O> {
        self.call(name, self.0.program.knows(step).map(|()| Kind::Step(step.rules.clone())), input)
    }

    /// Runs `task` as a run of its own, whose id is this run's, a slash and `name`. It is cancelled if this run ends
    /// first, and fails with [`Error::StepFailed`].
    pub fn child<I: Serialize, O>(&self, name: &str, task: &Task<I, O>, input: &I) -> Pending<I, O> {
        let is_known = self.0.program.tasks.contains_key(&task.origin.task);
        let kind = is_known.then(|| Kind::Child(task.origin.clone().into()));
        self.call(name, kind.ok_or_else(|| Error::invalid("task", "has not been given to `TasksBuilder::task`")), input)
    }

    /// Waits, across restarts, and holds no memory if it is for long.
    pub fn sleep(&self, name: &str, time: Duration) -> Pending<(), ()> {
        self.call(name, Ok(Kind::Sleep { seconds: seconds(time) }), &())
    }

    /// Puts `question` in the inbox, and waits for a person's answer.
    pub fn ask<O>(&self, name: &str, question: &(impl Serialize + ?Sized)) -> Pending<(), O> {
        self.call(name, Ok(Kind::Question { within: None }), question)
    }

    /// The same, but it fails with [`Error::Unanswered`] once `time` has passed.
    pub fn ask_within<O>(&self, name: &str, question: &(impl Serialize + ?Sized), time: Duration) -> Pending<(), O> {
        self.call(name, Ok(Kind::Question { within: Some(seconds(time)) }), question)
    }
}

impl<I, O> Pending<I, O> {
    /// The step that takes this one back if the run fails or is cancelled. It gets the same input.
    pub fn undo<U>(self, undo: &Step<I, U>) -> Self {
        let undo = self.ctx.0.program.knows(undo).map(|()| Some(Undo(undo.rules.clone())));
        Pending { request: self.request.and_then(|request| Ok(Request { undo: undo?, ..request })), ..self }
    }
}

struct Waiting(Rc<Stay>, Name);

impl Drop for Waiting {
    fn drop(&mut self) {
        let Waiting(stay, step) = self;
        // A panic withdraws nothing, since the run goes on once its code is mended.
        if stay.waits.borrow_mut().remove(step).is_some() && !std::thread::panicking() {
            stay.worker.tell(stay.slot, |run, now| run.abandon(step, now));
        }
    }
}

impl<I, O: DeserializeOwned + 'static> IntoFuture for Pending<I, O> {
    type Output = Result<O, Error>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<O, Error>>>>;

    fn into_future(self) -> Self::IntoFuture {
        let (stay, request) = (self.ctx.0, self.request);
        Box::pin(async move {
            let request = request?;
            let step = request.step.clone();
            stay.worker.tell(stay.slot, |run, now| run.request(request, now)).transpose()?;
            let _waiting = Waiting(stay.clone(), step.clone());
            loop {
                let (resolve, outcome) = oneshot::channel();
                stay.waits.borrow_mut().insert(step.clone(), resolve);
                match outcome.await {
                    Ok(Outcome::Done(result)) => match result.read() {
                        Ok(result) => return Ok(result),
                        Err(error) => {
                            stay.worker.tell(stay.slot, |run, now| run.misfit(&step, &error.to_string(), now))
                        }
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
