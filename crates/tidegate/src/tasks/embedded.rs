//! The venue of one machine.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tidegate_engine::config::Sources;
use tidegate_engine::wall_time;
use tidegate_tasks::embedded::{Desk, Settings, Worker};
use tidegate_tasks::{
    Command, Ended, Error, Filter, Foreman, Item, ItemFilter, Name, Receipt, RunDetail, RunView, Start, Transition,
    Until,
};
use tokio::sync::watch;

use super::announcer;
use super::client::Options;
use super::venue::Venue;
use crate::{Hub, runtime};

/// Runs in SQLite.
pub struct Embedded {
    /// Its orders are for the host.
    pub worker: Worker,
    desk: Arc<Desk>,
    /// Its sender is dropped when the webhook has been told all that it can be.
    announcing: watch::Receiver<()>,
}

/// Off the caller's thread, whichever executor it is on.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let runtime = runtime::handle().map_err(|error| Error::Store(error.to_string()))?;
    runtime.spawn_blocking(work).await.unwrap_or_else(|error| Err(Error::Store(error.to_string())))
}

impl Embedded {
    /// Its worker takes up the runs of `tasks`.
    pub async fn open(options: &Options, tasks: Vec<Name>) -> Result<Embedded, Error> {
        let (webhook, concurrency) = (options.webhook()?, options.concurrency()?);
        let configured = options.data_dir.clone().or_else(|| Hub::global().site().settings().data_dir.clone());
        let found = Sources { data_dir: configured, ..Sources::default() }.read();
        let data_dir = found.map_err(|error| Error::invalid("data_dir", error))?.data_dir.unwrap_or_default();
        let settings =
            Settings { data_dir, tasks: tasks.clone(), concurrency, lease: options.lease()?, clock: wall_time };
        let (announced, announcing) = watch::channel(());
        let opening = blocking(move || {
            let worker = Worker::open(settings.clone())?;
            let desk = Desk::open(&settings.data_dir, wall_time)
                .and_then(|desk| desk.ok_or(Error::Store("the store has vanished".into())));
            let desk = desk.inspect_err(|_| worker.close(Duration::ZERO))?;
            Ok(Embedded { worker, desk: Arc::new(desk), announcing })
        });
        let venue = opening.await?;
        if let Some((webhook, runtime)) = webhook.zip(runtime::handle().ok()) {
            runtime.spawn(announcer::run(webhook, venue.desk.clone(), venue.worker.clone(), tasks, announced));
        }
        Ok(venue)
    }

    async fn at_desk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Desk) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let desk = self.desk.clone();
        blocking(move || work(&desk)).await
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.worker.close(Duration::ZERO);
    }
}

#[async_trait]
impl Venue for Embedded {
    async fn start(&self, start: Start) -> Result<bool, Error> {
        self.worker.start(start).await
    }

    async fn watch(&self, id: Name, until: Until) -> Result<Ended, Error> {
        self.worker.watch(id, until).await
    }

    async fn command(&self, id: Name, command: Command) -> Result<Receipt, Error> {
        self.at_desk(move |desk| desk.command(&id, command)).await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<RunView>, Error> {
        self.at_desk(move |desk| desk.list(&filter)).await
    }

    async fn show(&self, id: Name) -> Result<RunDetail, Error> {
        self.at_desk(move |desk| desk.show(&id)).await
    }

    async fn inbox(&self, filter: ItemFilter) -> Result<Vec<Item>, Error> {
        self.at_desk(move |desk| Ok(desk.inbox(&filter)?.items)).await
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
        let ended = self.worker.closed().await;
        if !self.worker.is_inherited() {
            let _ = self.announcing.clone().changed().await;
        }
        ended
    }
}
