//! The API for starting runs, waiting for their results and answering their inbox items.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_engine::config::Webhook;
use tidegate_tasks::{
    Answer, Attribution, Choice, Command, Filter, Item, ItemFilter, Json, Name, Receipt, RunDetail, RunView,
    RunWithResult, Start, State, Transition, Until, checked_run_id,
};
use tokio::signal::unix::{SignalKind, signal};

use super::backend::TaskBackend;
use super::definitions::Program;
use super::host::host;
use super::sqlite::SqliteBackend;
use super::{Step, Task, TasksError};
use crate::{Error, Hub, RunFailed, Scope, runtime};

/// A worker's settings. `None` selects the default.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub struct Options {
    pub data_dir: Option<PathBuf>,
    pub webhook: Option<String>,
    pub webhook_secret: Option<String>,
    pub concurrency: Option<usize>,
    pub grace: Option<Duration>,
    pub lease: Option<Duration>,
}

#[allow(missing_docs)]
impl Options {
    pub fn webhook(&self) -> Result<Option<Webhook>, TasksError> {
        let webhook = self.webhook.as_ref().map(|url| Webhook::new(url, self.webhook_secret.as_deref()));
        match webhook.transpose().map_err(|problem| TasksError::invalid("webhook", problem))? {
            None if self.webhook_secret.is_some() => Err(TasksError::invalid("webhook_secret", "needs `webhook`")),
            webhook => Ok(webhook.or_else(|| Hub::global().state().settings().webhook.clone())),
        }
    }

    pub fn concurrency(&self) -> Result<usize, TasksError> {
        match self.concurrency.unwrap_or(500) {
            0 => Err(TasksError::invalid("concurrency", "must be above zero")),
            count => Ok(count),
        }
    }

    pub fn grace(&self) -> Duration {
        self.grace.unwrap_or(Duration::from_secs(10)).min(crate::hub::FOREVER)
    }

    pub fn lease(&self) -> Result<Duration, TasksError> {
        match self.lease.unwrap_or(Duration::from_secs(30)) {
            lease if lease.as_secs() >= 1 => Ok(lease),
            _ => Err(TasksError::invalid("lease", "must be at least a second")),
        }
    }
}

/// Generates a random id, for a run that needs no deduplication.
pub fn new_run_id(task: &str) -> String {
    format!("{task}-{:032x}", fastrand::u128(..))
}

/// Configures [`Tasks`].
#[derive(Default)]
pub struct TasksBuilder {
    options: Options,
    program: Program,
    setup_error: Option<TasksError>,
}

impl TasksBuilder {
    /// Registers a task. This process executes its runs, whichever process started them.
    pub fn task<I, O>(mut self, task: &Task<I, O>) -> Self {
        self.setup_error = self.setup_error.or(self.program.add_task(task).err());
        self
    }

    /// Registers a step. Register undo steps too: a worker may have to undo a run without running the task's code.
    pub fn step<I, O>(mut self, step: &Step<I, O>) -> Self {
        self.setup_error = self.setup_error.or(self.program.add_step(step).err());
        self
    }

    /// Sets the directory that stores runs. Defaults to the configured directory, or else the gateway's default.
    pub fn data_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.options.data_dir = Some(path.into());
        self
    }

    /// Sets the webhook that is notified of each new inbox item. Defaults to the configured one.
    pub fn webhook(mut self, url: &str, secret: Option<&str>) -> Self {
        (self.options.webhook, self.options.webhook_secret) = (Some(url.into()), secret.map(Into::into));
        self
    }

    /// Limits how many runs this process works on at once. Defaults to 500.
    pub fn concurrency(mut self, runs: usize) -> Self {
        self.options.concurrency = Some(runs);
        self
    }

    /// Sets how long running steps get to finish on shutdown. Defaults to 10 s.
    pub fn grace(mut self, time: Duration) -> Self {
        self.options.grace = Some(time);
        self
    }

    /// Sets how long another process may be unresponsive before this one takes over its runs. Defaults to 30 s.
    pub fn lease(mut self, time: Duration) -> Self {
        self.options.lease = Some(time);
        self
    }

    /// Opens the store and resumes unfinished runs. Steps run on the current Tokio runtime.
    pub async fn open(self) -> Result<Tasks, Error> {
        let (options, program) = self.into_parts()?;
        let runtime = tokio::runtime::Handle::try_current().map_err(|error| Error::Engine(error.to_string()))?;
        let backend = SqliteBackend::open(&options, program.tasks()).await?;
        host(Arc::new(backend.worker.clone()), program, runtime)?;
        Ok(Tasks::from_backend(Arc::new(backend), options.grace()))
    }

    #[doc(hidden)]
    pub fn into_parts(self) -> Result<(Options, Arc<Program>), Error> {
        self.setup_error.map_or(Ok((self.options, Arc::new(self.program))), |setup_error| Err(setup_error.into()))
    }
}

/// Who made a decision about an inbox item or a run, and why. It is recorded in the audit trail.
#[derive(Clone, Debug)]
pub struct Decision {
    by: String,
    why: Option<String>,
}

impl Decision {
    /// Names the person who decided.
    pub fn by(name: &str) -> Decision {
        Decision { by: name.into(), why: None }
    }

    /// Adds the reason for the decision.
    pub fn why(self, why: &str) -> Decision {
        Decision { why: Some(why.into()), ..self }
    }

    fn attribution(self) -> Result<Attribution, TasksError> {
        Attribution::new(&self.by, self.why)
    }
}

/// A store of runs, and the worker that executes them in this process. Cloning it is cheap.
#[derive(Clone)]
pub struct Tasks {
    pub(super) backend: Arc<dyn TaskBackend>,
    grace: Duration,
}

impl Tasks {
    /// Starts configuring a worker.
    pub fn builder() -> TasksBuilder {
        TasksBuilder::default()
    }

    #[doc(hidden)]
    pub fn from_backend(backend: Arc<dyn TaskBackend>, grace: Duration) -> Tasks {
        Tasks { backend, grace }
    }

    /// Starts a run and returns once it is stored. Reusing an `id` attaches to the existing run, or fails if the input
    /// differs. The run's model calls use the agent and profile of the current [`Scope`].
    pub async fn start<I: Serialize, O>(&self, task: &Task<I, O>, input: &I, id: &str) -> Result<Run<O>, Error> {
        task.options.check()?;
        let input = Json::of(input).map_err(|problem| Error::invalid("input", problem))?;
        let id = checked_run_id(id)?;
        let run_options = Scope::current().apply_to(task.options.clone());
        self.backend.start(Start { id: id.clone(), run_options, input }).await?;
        Ok(self.run(&id))
    }

    /// Returns a handle to the run with this id, without checking that it exists.
    pub fn run<O>(&self, id: &str) -> Run<O> {
        Run { tasks: self.clone(), id: id.into(), result: PhantomData }
    }

    /// Lists runs, newest first.
    pub async fn list(&self, filter: Filter) -> Result<Vec<RunView>, Error> {
        Ok(self.backend.list(filter).await?)
    }

    /// Lists open inbox items (questions and failures that wait for a person), oldest first.
    pub async fn inbox(&self, limit: u32) -> Result<Vec<Item>, Error> {
        Ok(self.backend.inbox(ItemFilter { limit: Some(limit), ..ItemFilter::default() }).await?)
    }

    /// Applies `choice` to an inbox item that is still open. For [`Choice::Answer`], use [`Run::answer`] instead.
    pub async fn decide(&self, item: &Item, choice: Choice, decision: Decision) -> Result<Receipt, Error> {
        let (step, entry, attribution) = (Some(item.step.clone()), Some(item.entry), decision.attribution()?);
        let answer = Answer { in_time: false, step, entry, choice, value: None, attribution };
        Ok(self.backend.command(item.run.clone(), Command::Answer(answer)).await?)
    }

    /// Subscribes to the state changes of all runs, from this point on.
    pub fn transitions(&self) -> Transitions {
        Transitions { backend: self.backend.clone(), position: self.backend.position(), ready: VecDeque::new() }
    }

    /// Runs the worker until it is closed, its store fails permanently, or the process gets `SIGTERM` or Ctrl-C.
    ///
    /// On a signal, running steps get their grace period to finish; a second signal cuts it short. The signal handlers
    /// stay installed, so these signals will not end the process: exit once this returns.
    pub async fn serve(&self) -> Result<(), Error> {
        let tasks = self.clone();
        let _signals = runtime::spawn(async move {
            let listen = |kind| signal(kind).map_err(|error| Error::Engine(error.to_string()));
            let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
            for grace in [tasks.grace, Duration::ZERO] {
                tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
                tasks.backend.close(grace);
            }
            Ok(())
        })?;
        Ok(self.backend.closed().await?)
    }

    /// Shuts the worker down. Running steps get their grace period, and unfinished runs are left to the next worker.
    pub async fn close(&self) -> Result<(), Error> {
        self.backend.close(self.grace);
        Ok(self.backend.closed().await?)
    }
}

/// See [`Tasks::transitions`].
pub struct Transitions {
    backend: Arc<dyn TaskBackend>,
    position: i64,
    ready: VecDeque<Transition>,
}

impl Transitions {
    /// Waits for the next state change.
    pub async fn next(&mut self) -> Result<Transition, Error> {
        loop {
            if let Some(transition) = self.ready.pop_front() {
                return Ok(transition);
            }
            let (page, position) = self.backend.transitions(self.position).await?;
            (self.ready, self.position) = (page.into(), position);
        }
    }
}

/// A handle to a run. Dropping it does not stop the run.
pub struct Run<O> {
    tasks: Tasks,
    id: Name,
    result: PhantomData<fn() -> O>,
}

impl Error {
    /// A run's result, or why it has none.
    #[doc(hidden)]
    pub fn result_of_run((view, result): RunWithResult) -> Result<Json, Error> {
        let RunView { id, state, error, .. } = view;
        match result {
            Some(result) => Ok(result),
            None if state == State::Completed => {
                Err(TasksError::Conflict(format!("the run {id:?} completed, and has been pruned")).into())
            }
            None => Err(Error::RunFailed(RunFailed { id, state, message: error.unwrap_or_default() })),
        }
    }
}

impl<O> Run<O> {
    /// The run's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Waits for the run to end and returns its result, or [`Error::RunFailed`] if it failed or was cancelled. Unlike
    /// [`wait`](Run::wait), it keeps waiting while the run needs a person.
    pub async fn result(&self) -> Result<O, Error>
    where
        O: DeserializeOwned,
    {
        let ended = self.tasks.backend.watch(self.id.clone(), Until::Ended).await?;
        Error::result_of_run(ended)?.read().map_err(|error| Error::invalid("result", error))
    }

    /// Waits until the run has ended or needs a person.
    pub async fn wait(&self) -> Result<State, Error> {
        Ok(self.tasks.backend.watch(self.id.clone(), Until::Halted).await?.0.state)
    }

    /// The run's current state.
    pub async fn state(&self) -> Result<State, Error> {
        Ok(self.tasks.backend.watch(self.id.clone(), Until::Now).await?.0.state)
    }

    /// The run's details, including its steps and inbox items.
    pub async fn show(&self) -> Result<RunDetail, Error> {
        Ok(self.tasks.backend.show(self.id.clone()).await?)
    }

    async fn command(&self, command: Command) -> Result<Receipt, Error> {
        Ok(self.tasks.backend.command(self.id.clone(), command).await?)
    }

    /// Answers the question named `step`, even before it is asked. Also supplies the result of a step that has failed
    /// or is in doubt (it may or may not have taken effect).
    pub async fn answer(&self, step: &str, value: &impl Serialize, decision: Decision) -> Result<Receipt, Error> {
        let value = Some(Json::of(value).map_err(|problem| Error::invalid("value", problem))?);
        let (step, attribution) = (Some(step.into()), decision.attribution()?);
        let answer = Answer { in_time: false, step, entry: None, choice: Choice::Answer, value, attribution };
        self.command(Command::Answer(answer)).await
    }

    /// Cancels the run and undoes its steps.
    pub async fn cancel(&self, decision: Decision) -> Result<Receipt, Error> {
        self.command(Command::Cancel(decision.attribution()?)).await
    }

    /// Retries the run's failed steps, or the run itself if it has failed and nothing was undone.
    pub async fn retry(&self, decision: Decision) -> Result<Receipt, Error> {
        self.command(Command::Retry(decision.attribution()?)).await
    }
}
