//! The venue of many machines. An adapter connects it to one of Temporal's SDKs.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tidegate_engine::{Courier, Network, wall_time};
use tidegate_tasks::remote::{Announce, Crew, Office, Port, Settings};
use tidegate_tasks::{
    Command, Ended, Error, Filter, Foreman, Item, ItemFilter, Name, Receipt, RunDetail, RunView, Start, Transition,
    Until,
};

use super::announcer::announce;
use super::client::Options;
use super::venue::Venue;

/// Runs on Temporal. Its futures need Tokio.
pub struct Remote(
    /// Its orders are for the host, and its turns and activities for the adapter.
    pub Arc<Crew>,
);

impl Remote {
    /// Its worker takes up the runs of `tasks`.
    pub fn new(options: &Options, tasks: Vec<Name>, port: Arc<dyn Port>, address: &str) -> Result<Remote, Error> {
        if options.data_dir.is_some() {
            return Err(Error::invalid("data_dir", "runs are kept either there or in Temporal; give one of the two"));
        }
        let announce = options.webhook()?.map(|webhook| -> Announce {
            let courier = Arc::new(Courier::new(webhook, Arc::new(Network::from_env())));
            Arc::new(move |item| {
                let courier = courier.clone();
                Box::pin(async move { announce(&courier, &item).await })
            })
        });
        let settings = Settings { tasks, concurrency: options.concurrency()?, lease: options.lease()?, announce };
        Ok(Remote(Arc::new(Crew::new(Office::new(port, address, wall_time), settings))))
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.0.close(Duration::ZERO);
    }
}

#[async_trait]
impl Venue for Remote {
    async fn start(&self, start: Start) -> Result<bool, Error> {
        self.0.office.start(start).await
    }

    async fn watch(&self, id: Name, until: Until) -> Result<Ended, Error> {
        self.0.office.watch(&id, until).await
    }

    async fn command(&self, id: Name, command: Command) -> Result<Receipt, Error> {
        self.0.office.command(&id, command).await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<RunView>, Error> {
        self.0.office.list(filter).await
    }

    async fn show(&self, id: Name) -> Result<RunDetail, Error> {
        self.0.office.show(&id).await
    }

    async fn inbox(&self, filter: ItemFilter) -> Result<Vec<Item>, Error> {
        Ok(self.0.office.inbox(&filter).await?.items)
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
