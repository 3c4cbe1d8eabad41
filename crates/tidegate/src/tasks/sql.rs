//! The task backend for SQLite and Postgres.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tidegate_engine::config::Sources;
use tidegate_engine::wall_time;
use tidegate_tasks::sql::{Location, PostgresUrl, Settings, SqlClient, Worker};
use tidegate_tasks::{Error, Name, RunStore, RunWithResult, Start, Transition, Until, WorkerHandle};
use tokio::sync::watch;

use super::backend::TaskBackend;
use super::client::Options;
use super::notify;
use super::scheduler::Scheduler;
use crate::{Hub, runtime};

/// Stores runs in SQLite or Postgres.
pub struct SqlBackend {
    /// Schedules the runs. The host (the Rust or Python runtime) executes their code when the worker tells it to.
    pub worker: Worker,
    client: Arc<SqlClient>,
    scheduler: Scheduler,
    /// The sender is dropped when webhook delivery has stopped.
    notifier_done: watch::Receiver<()>,
}

/// Runs `work` on the engine runtime's blocking pool, so the caller can use any executor.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let runtime = runtime::handle().map_err(|error| Error::Store(error.to_string()))?;
    runtime.spawn_blocking(work).await.unwrap_or_else(|error| Err(Error::Store(error.to_string())))
}

fn location(options: &Options) -> Result<Location, Error> {
    if let Some(url) = &options.postgres {
        return PostgresUrl::parse(url).map(Location::Postgres);
    }
    let configured = options.data_dir.clone().or_else(|| Hub::global().state().settings().data_dir.clone());
    let resolved = Sources { data_dir: configured, ..Sources::default() }.read();
    Ok(Location::Sqlite(resolved.map_err(|error| Error::invalid("data_dir", error))?.data_dir.unwrap_or_default()))
}

impl SqlBackend {
    /// Opens the store, with a worker that executes the runs of `tasks`.
    pub async fn open(options: &Options, tasks: Vec<Name>) -> Result<SqlBackend, Error> {
        let (webhook, concurrency) = (options.webhook()?, options.concurrency()?);
        options.check_one_store(false)?;
        let settings = Settings {
            location: location(options)?,
            tasks: tasks.clone(),
            concurrency,
            lease: options.lease()?,
            clock: wall_time,
        };
        let (done_sender, notifier_done) = watch::channel(());
        let opening = blocking(move || {
            let (client, worker) = (SqlClient::open(&settings.location, wall_time)?, Worker::open(settings.clone())?);
            let closing = worker.clone();
            let scheduler =
                Scheduler::start(RunStore::Sql(client.clone()), settings.tasks, async move { closing.closed().await });
            Ok(SqlBackend { worker, client: Arc::new(client), scheduler, notifier_done })
        });
        let backend = opening.await?;
        if let Some((webhook, runtime)) = webhook.zip(runtime::handle().ok()) {
            runtime.spawn(notify::run(webhook, backend.client.clone(), backend.worker.clone(), tasks, done_sender));
        }
        Ok(backend)
    }
}

impl Drop for SqlBackend {
    fn drop(&mut self) {
        self.worker.close(Duration::ZERO);
    }
}

#[async_trait]
impl TaskBackend for SqlBackend {
    async fn start(&self, start: Start) -> Result<bool, Error> {
        self.worker.start(start).await
    }

    async fn watch(&self, id: Name, until: Until) -> Result<RunWithResult, Error> {
        self.worker.watch(id, until).await
    }

    fn run_store(&self) -> RunStore {
        RunStore::Sql(SqlClient::clone(&self.client))
    }

    fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    fn position(&self) -> i64 {
        self.worker.position()
    }

    async fn transitions(&self, after: i64) -> Result<(Vec<Transition>, i64), Error> {
        self.worker.transitions(after).await
    }

    fn close(&self, grace: Duration) {
        self.worker.close(grace);
    }

    async fn closed(&self) -> Result<(), Error> {
        let result = self.worker.closed().await;
        if !self.worker.is_inherited() {
            let _ = self.notifier_done.clone().changed().await;
        }
        result
    }
}
