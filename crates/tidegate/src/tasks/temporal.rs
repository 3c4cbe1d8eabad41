//! The Temporal task backend, for many machines. An adapter connects it to a Temporal SDK.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tidegate_engine::{Network, WebhookClient, wall_time};
use tidegate_tasks::temporal::{NotifyFn, Settings, TemporalApi, TemporalClient, TemporalWorker};
use tidegate_tasks::{Error, Name, RunStore, RunWithResult, Start, Transition, Until, WorkerHandle};

use super::backend::TaskBackend;
use super::client::Options;
use super::notify::send_notification;
use super::scheduler::Scheduler;

/// Stores runs in Temporal. Its futures need Tokio.
pub struct TemporalBackend(
    /// The worker. It gets Temporal's activities from the SDK adapter, and tells Rust or Python which code to run.
    pub Arc<TemporalWorker>,
    Scheduler,
);

impl TemporalBackend {
    /// Creates a backend with a worker that executes the runs of `tasks`.
    pub fn new(
        options: &Options,
        tasks: Vec<Name>,
        api: Arc<dyn TemporalApi>,
        address: &str,
    ) -> Result<TemporalBackend, Error> {
        options.check_one_store(true)?;
        let notify = options.webhook()?.map(|webhook| -> NotifyFn {
            let webhook_client = Arc::new(WebhookClient::new(webhook, Arc::new(Network::from_env())));
            Arc::new(move |item| {
                let webhook_client = webhook_client.clone();
                Box::pin(async move { send_notification(&webhook_client, &item).await })
            })
        });
        let settings = Settings { tasks, concurrency: options.concurrency()?, lease: options.lease()?, notify };
        let worker = Arc::new(TemporalWorker::new(TemporalClient::new(api, address, wall_time), settings));
        let (store, tasks) = (RunStore::Temporal(worker.client.clone()), worker.settings.tasks.clone());
        let scheduler = Scheduler::start(store, tasks, worker.closing());
        Ok(TemporalBackend(worker, scheduler))
    }
}

impl Drop for TemporalBackend {
    fn drop(&mut self) {
        self.0.close(Duration::ZERO);
    }
}

#[async_trait]
impl TaskBackend for TemporalBackend {
    async fn start(&self, start: Start) -> Result<bool, Error> {
        self.0.client.start(start).await
    }

    async fn watch(&self, id: Name, until: Until) -> Result<RunWithResult, Error> {
        self.0.client.watch(&id, until).await
    }

    fn run_store(&self) -> RunStore {
        RunStore::Temporal(self.0.client.clone())
    }

    fn scheduler(&self) -> &Scheduler {
        &self.1
    }

    fn position(&self) -> i64 {
        self.0.position()
    }

    async fn transitions(&self, after: i64) -> Result<(Vec<Transition>, i64), Error> {
        self.0.transitions(after).await
    }

    fn close(&self, grace: Duration) {
        self.0.close(grace);
    }

    async fn closed(&self) -> Result<(), Error> {
        self.0.closed().await
    }
}
