//! The SQLite task backend, for one machine.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tidegate_engine::config::Sources;
use tidegate_engine::wall_time;
use tidegate_tasks::sqlite::{Settings, SqliteClient, Worker};
use tidegate_tasks::{Error, Name, RunStore, RunWithResult, Start, Transition, Until, WorkerHandle};
use tokio::sync::watch;

use super::backend::TaskBackend;
use super::client::Options;
use super::notify;
use crate::{Hub, runtime};

/// Stores runs in SQLite.
pub struct SqliteBackend {
    /// Schedules the runs. The host (the Rust or Python runtime) executes their code when the worker tells it to.
    pub worker: Worker,
    client: Arc<SqliteClient>,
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

impl SqliteBackend {
    /// Opens the store, with a worker that executes the runs of `tasks`.
    pub async fn open(options: &Options, tasks: Vec<Name>) -> Result<SqliteBackend, Error> {
        let (webhook, concurrency) = (options.webhook()?, options.concurrency()?);
        let configured = options.data_dir.clone().or_else(|| Hub::global().state().settings().data_dir.clone());
        let resolved = Sources { data_dir: configured, ..Sources::default() }.read();
        let data_dir = resolved.map_err(|error| Error::invalid("data_dir", error))?.data_dir.unwrap_or_default();
        let settings =
            Settings { data_dir, tasks: tasks.clone(), concurrency, lease: options.lease()?, clock: wall_time };
        let (done_sender, notifier_done) = watch::channel(());
        let opening = blocking(move || {
            let worker = Worker::open(settings.clone())?;
            let client = SqliteClient::open(&settings.data_dir, wall_time)
                .and_then(|client| client.ok_or(Error::Store("the store has vanished".into())));
            let client = client.inspect_err(|_| worker.close(Duration::ZERO))?;
            Ok(SqliteBackend { worker, client: Arc::new(client), notifier_done })
        });
        let backend = opening.await?;
        if let Some((webhook, runtime)) = webhook.zip(runtime::handle().ok()) {
            runtime.spawn(notify::run(webhook, backend.client.clone(), backend.worker.clone(), tasks, done_sender));
        }
        Ok(backend)
    }
}

impl Drop for SqliteBackend {
    fn drop(&mut self) {
        self.worker.close(Duration::ZERO);
    }
}

#[async_trait]
impl TaskBackend for SqliteBackend {
    async fn start(&self, start: Start) -> Result<bool, Error> {
        self.worker.start(start).await
    }

    async fn watch(&self, id: Name, until: Until) -> Result<RunWithResult, Error> {
        self.worker.watch(id, until).await
    }

    fn run_store(&self) -> RunStore {
        RunStore::Sqlite(SqliteClient::clone(&self.client))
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
