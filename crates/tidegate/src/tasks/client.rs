//! The API for opening a store, starting and scheduling runs, and answering inbox items.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tidegate_engine::config::Webhook;
use tidegate_engine::wall_time;
use tidegate_tasks::{
    Answer, Choice, Command, Filter, Item, ItemFilter, Json, Receipt, RunOptions, RunView, Schedule, ScheduleView,
    Start, Transition, checked_run_id,
};
use tokio::signal::unix::{SignalKind, signal};

use super::backend::TaskBackend;
use super::definitions::Program;
use super::host::host;
use super::sql::SqlBackend;
use super::{Decision, Run, Step, Task, TasksError};
use crate::{Error, Hub, Scope, runtime};

/// A worker's settings. `None` selects the default.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub struct Options {
    pub data_dir: Option<PathBuf>,
    pub postgres: Option<String>,
    pub webhook: Option<String>,
    pub webhook_secret: Option<String>,
    pub concurrency: Option<usize>,
    pub grace: Option<Duration>,
    pub lease: Option<Duration>,
}

#[allow(missing_docs)]
impl Options {
    pub fn check_one_store(&self, uses_temporal: bool) -> Result<(), TasksError> {
        let problem = "runs are kept in one place, so give only one of `data_dir`, `postgres` and `temporal`";
        match (&self.data_dir, &self.postgres, uses_temporal) {
            (Some(_), Some(_), _) | (Some(_), _, true) => Err(TasksError::invalid("data_dir", problem)),
            (_, Some(_), true) => Err(TasksError::invalid("postgres", problem)),
            _ => Ok(()),
        }
    }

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

fn input_json(input: &impl Serialize) -> Result<Json, Error> {
    Json::of(input).map_err(|problem| Error::invalid("input", problem))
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

    /// Stores runs in the Postgres database at `url`, so that workers on several machines can share them.
    pub fn postgres(mut self, url: &str) -> Self {
        self.options.postgres = Some(url.into());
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
        let backend = SqlBackend::open(&options, program.tasks()).await?;
        host(Arc::new(backend.worker.clone()), program, runtime)?;
        Ok(Tasks::from_backend(Arc::new(backend), options.grace()))
    }

    #[doc(hidden)]
    pub fn into_parts(self) -> Result<(Options, Arc<Program>), Error> {
        self.setup_error.map_or(Ok((self.options, Arc::new(self.program))), |setup_error| Err(setup_error.into()))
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
        self.start_with(task.options.clone(), input, id).await
    }

    /// Like [`start`](Tasks::start), for a program that does not have the task's code. The input is not checked here.
    pub async fn start_by_name<O>(&self, task: &str, input: &impl Serialize, id: &str) -> Result<Run<O>, Error> {
        self.start_with(RunOptions::by_name(task)?, input, id).await
    }

    async fn start_with<O>(&self, options: RunOptions, input: &impl Serialize, id: &str) -> Result<Run<O>, Error> {
        let (run_options, input) = (Scope::current().apply_to(options), input_json(input)?);
        self.backend.start(Start { id: checked_run_id(id)?, run_options, input }).await?;
        Ok(self.run(id))
    }

    /// Starts a run of `task` at each time that `cron` matches in `zone`, such as `Europe/Paris` or `UTC`. The schedule
    /// is stored, in place of any with the same `name`, and any worker that has the task starts its runs.
    pub async fn schedule<I: Serialize, O>(
        &self,
        name: &str,
        task: &Task<I, O>,
        input: &I,
        cron: &str,
        zone: &str,
    ) -> Result<(), Error> {
        let run_options = Scope::current().apply_to(task.options.clone());
        Ok(self
            .backend
            .schedule(Schedule::new(name, run_options, input_json(input)?, cron, zone, wall_time())?)
            .await?)
    }

    /// Deletes a schedule, and returns whether there was one. Runs that it has started go on.
    pub async fn unschedule(&self, name: &str) -> Result<bool, Error> {
        Ok(self.backend.unschedule(name.into()).await?)
    }

    /// Lists schedules by name.
    pub async fn schedules(&self) -> Result<Vec<ScheduleView>, Error> {
        Ok(self.backend.schedules().await?)
    }

    /// Returns a handle to the run with this id, without checking that it exists.
    pub fn run<O>(&self, id: &str) -> Run<O> {
        Run::new(self.backend.clone(), id)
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
