//! The interface to the system that stores and schedules runs: SQLite, Postgres or Temporal.

use std::time::Duration;

use async_trait::async_trait;
use tidegate_engine::wall_time;
use tidegate_tasks::{
    Command, Error, Filter, Item, ItemFilter, Name, ProgressCursor, ProgressPage, Receipt, RunDetail, RunStore,
    RunView, RunWithResult, Schedule, ScheduleView, Start, Transition, Until,
};
use tokio::runtime::Handle;

use super::scheduler::Scheduler;
use super::sql::blocking;
use crate::runtime;

/// Runs `work` on `store`. A database's methods block, so they run on the blocking pool.
pub(super) async fn with_store<T: Send + 'static, F>(
    store: RunStore,
    work: impl FnOnce(RunStore) -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>> + Send + 'static,
{
    let is_blocking = matches!(store, RunStore::Sql(_));
    let work = work(store);
    if is_blocking { blocking(|| Handle::current().block_on(work)).await } else { work.await }
}

/// A store of runs, and the worker that executes them in this process.
#[async_trait]
pub trait TaskBackend: Send + Sync {
    /// Starts a run and returns once it is stored. Returns whether the run is new.
    async fn start(&self, start: Start) -> Result<bool, Error>;

    /// Waits until the run's state satisfies `until`.
    async fn watch(&self, id: Name, until: Until) -> Result<RunWithResult, Error>;

    /// The client that `command`, `list`, `show` and `inbox` use.
    fn run_store(&self) -> RunStore;

    /// Stores a command, or rejects it if the run's state does not allow it.
    async fn command(&self, id: Name, command: Command) -> Result<Receipt, Error> {
        with_store(self.run_store(), async move |store| store.command(&id, command).await).await
    }

    /// Lists runs, newest first.
    async fn list(&self, filter: Filter) -> Result<Vec<RunView>, Error> {
        with_store(self.run_store(), async move |store| store.list(filter).await).await
    }

    /// Returns the details of one run.
    async fn show(&self, id: Name) -> Result<RunDetail, Error> {
        with_store(self.run_store(), async move |store| store.show(&id).await).await
    }

    /// Lists inbox items, oldest first.
    async fn inbox(&self, filter: ItemFilter) -> Result<Vec<Item>, Error> {
        with_store(self.run_store(), async move |store| Ok(store.inbox(&filter).await?.items)).await
    }

    /// Waits for the run's next page of progress, or for its end. The page may be empty.
    async fn progress(&self, id: Name, cursor: ProgressCursor) -> Result<ProgressPage, Error> {
        let store = self.run_store();
        let page = async { runtime::spawn(async move { Ok(store.progress(&id, cursor).await) })?.await };
        page.await.unwrap_or_else(|error| Err(Error::Store(error.to_string())))
    }

    /// Starts the scheduled runs of this worker's tasks.
    fn scheduler(&self) -> &Scheduler;

    /// Stores a schedule, in place of any with the same name.
    async fn schedule(&self, schedule: Schedule) -> Result<(), Error> {
        let name = schedule.name.clone();
        with_store(self.run_store(), async move |store| store.put_schedule(schedule).await).await?;
        self.scheduler().reload(name);
        Ok(())
    }

    /// Deletes a schedule, and returns whether there was one.
    async fn unschedule(&self, name: Name) -> Result<bool, Error> {
        with_store(self.run_store(), async move |store| store.delete_schedule(&name).await).await
    }

    /// Lists schedules by name.
    async fn schedules(&self) -> Result<Vec<ScheduleView>, Error> {
        with_store(self.run_store(), async move |store| store.schedule_views(wall_time()).await).await
    }

    /// The current end of the log of state transitions. Pass it to `transitions` to get only later ones.
    fn position(&self) -> i64;

    /// Waits for transitions past `after`, and returns them with the new position.
    async fn transitions(&self, after: i64) -> Result<(Vec<Transition>, i64), Error>;

    /// Stops starting step attempts, and interrupts those that are still running after `grace`.
    fn close(&self, grace: Duration);

    /// Waits until the worker has closed.
    async fn closed(&self) -> Result<(), Error>;
}
