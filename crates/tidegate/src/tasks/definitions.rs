//! Steps and tasks: named functions with JSON input and output.

use std::backtrace::BacktraceStatus;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_tasks::{
    AttemptOutcome, AttemptReport, AttemptSpec, Effect, Emitter, Json, Name, RunOptions, StepOptions,
};

use super::panics::{self, Bug};
use super::{Ctx, TasksError};
use crate::hub::FOREVER;
use crate::retry_class::FinalMarker;
use crate::{Error, Need, RetryPolicy};

type StepFn = Arc<dyn Fn(&AttemptSpec, Emitter) -> Pin<Box<dyn Future<Output = AttemptReport> + Send>> + Send + Sync>;
type TaskFn = Arc<dyn Fn(Ctx, Json) -> Pin<Box<dyn Future<Output = TaskOutcome>>> + Send + Sync>;

/// What a task's code returned. The inner `Err` fails the run. The outer is a bug, which parks it with nothing undone.
pub(super) type TaskOutcome = Result<Result<Json, String>, Bug>;

pub(super) fn seconds(duration: Duration) -> f64 {
    duration.min(FOREVER).as_secs_f64()
}

/// Information about the current attempt, passed to a step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepInfo {
    /// Derived from the run's id and the step's name, so it is the same for every attempt in any process.
    pub idempotency_key: String,
    /// The attempt number, starting at 1 and continuing across restarts.
    pub attempt: u32,
    /// The run's id.
    pub run: Name,
    /// The step's name in the run.
    pub name: Name,
    /// In an undo: the idempotency key of the step being undone.
    pub undone_key: Option<String>,
    /// In an undo: the result of the step being undone. `None` if it is unknown whether that step took effect.
    pub undone_result: Option<Json>,
    emitter: Emitter,
}

impl StepInfo {
    /// Adds a value, such as a token or a percentage, to the run's progress. It does not wait for the store. Any
    /// process can follow the values with [`Run::events`](super::Run::events). Fails if the value is not JSON of at
    /// most 256 KB.
    pub fn emit(&self, value: &(impl Serialize + ?Sized)) -> Result<(), Error> {
        Ok(self.emitter.emit(Json::of(value).map_err(|problem| Error::invalid("value", problem))?)?)
    }
}

/// Whether a step took effect, as found by its [`Step::reconcile`] function. One that cannot tell returns an error.
#[derive(Clone, Debug)]
pub enum Finding<O> {
    /// The step took effect, with this result.
    Happened(O),
    /// The step did not take effect, and can run again.
    NotHappened,
}

/// A function that a task runs through [`Ctx::step`]. Cloning it is cheap.
pub struct Step<I, O> {
    pub(super) options: Arc<StepOptions>,
    /// The step's function, and its `reconcile` function if it has one.
    functions: (StepFn, Option<StepFn>),
    types: PhantomData<fn(I) -> O>,
}

impl<I, O> Clone for Step<I, O> {
    fn clone(&self) -> Self {
        Step { options: self.options.clone(), functions: self.functions.clone(), types: PhantomData }
    }
}

fn report_result<O: Serialize + DeserializeOwned>(result: &O) -> AttemptReport {
    result_json(result)
        .map_or_else(|error| AttemptReport::from_bug(error, None), |json| AttemptOutcome::Done(json).into())
}

/// Serializes a result and checks that it reads back (NaN does not), since otherwise every replay would fail.
fn result_json<O: Serialize + DeserializeOwned>(result: &O) -> Result<Json, String> {
    let json = Json::of(result).map_err(|problem| format!("its result {problem}"))?;
    json.read::<O>().map(|_| json.clone()).map_err(|error| format!("its result cannot be read back from JSON: {error}"))
}

fn error_chain_text(error: &anyhow::Error) -> String {
    error.chain().filter(|cause| !cause.is::<FinalMarker>()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

fn report_error(error: anyhow::Error) -> AttemptReport {
    let (text, backtrace) = (error_chain_text(&error), error.backtrace());
    let traceback = (backtrace.status() == BacktraceStatus::Captured).then(|| backtrace.to_string());
    let outcome = match error.chain().find_map(|cause| cause.downcast_ref()) {
        Some(Error::StepFailed(failure)) => AttemptOutcome::Refused(failure.message.clone()),
        _ => Error::from(error).retry_class().into_outcome(text),
    };
    AttemptReport { traceback, ..outcome.into() }
}

fn erase_types<
    I: DeserializeOwned,
    T: 'static,
    E: Into<anyhow::Error>,
    F: Future<Output = Result<T, E>> + Send + 'static,
>(
    function: impl Fn(StepInfo, I) -> F + Send + Sync + 'static,
    report: fn(T) -> AttemptReport,
) -> StepFn {
    Arc::new(move |job, emitter| {
        let info = StepInfo {
            idempotency_key: job.idempotency_key.clone(),
            attempt: job.attempt,
            run: job.run.clone(),
            name: job.step.clone(),
            undone_key: job.undone.as_ref().map(|undone| undone.idempotency_key.clone()),
            undone_result: job.undone.as_ref().and_then(|undone| undone.result.clone()),
            emitter,
        };
        let started = job.input.read().map(|input| function(info, input));
        Box::pin(async move {
            match started {
                Ok(work) => work.await.map_or_else(|error| report_error(error.into()), report),
                Err(error) => {
                    AttemptOutcome::NotStarted(format!("its input does not have the function's type: {error}")).into()
                }
            }
        })
    })
}

impl<I: DeserializeOwned, O: Serialize + DeserializeOwned + 'static> Step<I, O> {
    /// Defines a step. `name` identifies the function, and must not change while any run uses it.
    ///
    /// A step returns [`Error::step_failed`] to report that it definitely had no effect. Any other error leaves an
    /// `AtMostOnce` step in doubt: it may or may not have taken effect.
    pub fn new<E: Into<anyhow::Error>, F: Future<Output = Result<O, E>> + Send + 'static>(
        name: &str,
        effect: Effect,
        function: impl Fn(StepInfo, I) -> F + Send + Sync + 'static,
    ) -> Step<I, O> {
        let function = erase_types(function, |result| report_result(&result));
        let options = Arc::new(StepOptions::new(name.into(), effect));
        Step { options, functions: (function, None), types: PhantomData }
    }

    fn with(mut self, change: impl FnOnce(&mut StepOptions)) -> Self {
        change(Arc::make_mut(&mut self.options));
        self
    }

    /// Sets a function that finds out whether the step took effect, for when an attempt leaves that in doubt.
    pub fn reconcile<E: Into<anyhow::Error>, F: Future<Output = Result<Finding<O>, E>> + Send + 'static>(
        mut self,
        function: impl Fn(StepInfo, I) -> F + Send + Sync + 'static,
    ) -> Self {
        // Turn errors into text, or a `StepFailed` from `function` would be taken to mean that the step had no effect.
        let function = move |info, input| {
            let work = function(info, input);
            async { work.await.map_err(|error| anyhow::anyhow!(error_chain_text(&error.into()))) }
        };
        self.functions.1 = Some(erase_types(function, |finding| match finding {
            Finding::Happened(result) => report_result(&result),
            Finding::NotHappened => AttemptOutcome::Refused(String::new()).into(),
        }));
        self.with(|options| options.reconciles = true)
    }

    /// Overrides the default retry policy.
    pub fn retry(self, policy: RetryPolicy) -> Self {
        self.with(|options| options.retry = policy)
    }

    /// Sets a time limit for each attempt. There is none by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|options| options.timeout = Some(seconds(timeout)))
    }

    /// Sets how long the called API remembers an idempotency key. Defaults to 24 hours.
    pub fn key_ttl(self, ttl: Duration) -> Self {
        self.with(|options| options.key_ttl = Some(seconds(ttl)))
    }

    /// When retries run out, returns the error to the task's code instead of asking a person.
    pub fn fail_without_asking(self) -> Self {
        self.with(|options| options.raises = true)
    }

    /// Sets whether undoing this step needs a person's approval. By default, only `AtMostOnce` steps need it.
    pub fn approve_undo(self, needed: bool) -> Self {
        self.with(|options| options.approve_undo = Some(needed))
    }
}

/// Async code whose steps are recorded. Its future need not be `Send`. Cloning it is cheap.
///
/// After a restart or a long wait, the code is replayed from the start with the recorded step results. It must
/// therefore await only [`Ctx`] calls, and leave clocks, randomness and all I/O to steps.
pub struct Task<I, O> {
    pub(super) options: RunOptions,
    code: TaskFn,
    types: PhantomData<fn(I) -> O>,
}

impl<I, O> Clone for Task<I, O> {
    fn clone(&self) -> Self {
        Task { options: self.options.clone(), code: self.code.clone(), types: PhantomData }
    }
}

impl<I: DeserializeOwned + 'static, O: Serialize + DeserializeOwned> Task<I, O> {
    /// Defines a task. An error from `code` undoes the run's steps and fails the run. A panic or a misuse of [`Ctx`]
    /// parks the run: it is paused, with nothing undone, until the code is fixed.
    pub fn new<E: Into<anyhow::Error>>(
        name: &str,
        code: impl AsyncFn(Ctx, I) -> Result<O, E> + Send + Sync + 'static,
    ) -> Self {
        let code = Arc::new(code);
        let code: TaskFn = Arc::new(move |ctx, input| {
            let code = code.clone();
            Box::pin(async move {
                let input =
                    input.read().map_err(|error| format!("its input does not have the task's type: {error}"))?;
                Ok(match panics::catch("its code", code(ctx, input)).await? {
                    Ok(result) => Ok(result_json(&result)?),
                    Err(error) => Err(error_chain_text(&error.into())),
                })
            })
        });
        Task { options: RunOptions { task: name.into(), ..RunOptions::default() }, code, types: PhantomData }
    }

    /// Reserves capacity for each run. A run's first model call waits until all of `need` is available, and its later
    /// calls to that model go ahead of other work.
    pub fn reserve(mut self, need: Need) -> Self {
        self.options.need = Some(tidegate_tasks::Need { calls: need.calls, tokens: need.tokens });
        self
    }

    /// Sets how long a person has to answer each of the task's inbox items. There is no limit by default.
    pub fn answer_within(mut self, time: Duration) -> Self {
        self.options.answer_within = Some(seconds(time));
        self
    }
}

/// The tasks and steps that a worker can run.
#[derive(Default)]
pub struct Program {
    pub(super) tasks: HashMap<Name, (TaskFn, RunOptions)>,
    steps: HashMap<Name, (StepFn, Option<StepFn>)>,
}

/// Fails if `name` is already registered for a different function.
fn check_unique<F: ?Sized>(name: &str, previous: Option<&Arc<F>>, function: &Arc<F>) -> Result<(), TasksError> {
    match previous.is_none_or(|previous| Arc::ptr_eq(previous, function)) {
        true => Ok(()),
        false => Err(TasksError::invalid("name", format!("two functions are named {name:?}"))),
    }
}

impl Program {
    pub(super) fn add_task<I, O>(&mut self, task: &Task<I, O>) -> Result<(), TasksError> {
        task.options.check()?;
        let previous = self.tasks.insert(task.options.task.clone(), (task.code.clone(), task.options.clone()));
        check_unique(&task.options.task, previous.as_ref().map(|(code, _)| code), &task.code)
    }

    pub(super) fn add_step<I, O>(&mut self, step: &Step<I, O>) -> Result<(), TasksError> {
        step.options.check()?;
        let previous = self.steps.insert(step.options.function.clone(), step.functions.clone());
        check_unique(&step.options.function, previous.as_ref().map(|(function, _)| function), &step.functions.0)
    }

    pub(super) fn check_registered<I, O>(&self, step: &Step<I, O>) -> Result<(), Error> {
        let name = &step.options.function;
        match self.steps.get(name) {
            Some((function, _)) if Arc::ptr_eq(function, &step.functions.0) => Ok(step.options.check()?),
            _ => Err(Error::invalid("step", format!("{name:?} has not been given to `TasksBuilder::step`"))),
        }
    }

    /// The names of the registered tasks.
    pub fn tasks(&self) -> Vec<Name> {
        self.tasks.keys().cloned().collect()
    }

    /// Runs one attempt at a step, or at its `reconcile` function.
    pub async fn execute(&self, job: &AttemptSpec, emitter: Emitter) -> AttemptReport {
        let functions = self.steps.get(&job.function);
        match functions.and_then(|(step, reconcile)| if job.reconcile { reconcile.as_ref() } else { Some(step) }) {
            Some(function) => panics::catch("it", async { function(job, emitter).await })
                .await
                .unwrap_or_else(|bug| AttemptReport::from_bug(bug.message, bug.traceback)),
            None => {
                AttemptOutcome::NotStarted(format!("this worker has no such function for {:?}", job.function)).into()
            }
        }
    }
}
