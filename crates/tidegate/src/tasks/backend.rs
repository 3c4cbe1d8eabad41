//! Where runs are kept and scheduled.

use std::time::Duration;

use async_trait::async_trait;
use tidegate_tasks::{
    Command, Ended, Error, Filter, Item, ItemFilter, Name, Receipt, RunDetail, RunView, Start, Transition, Until,
};

/// A store of runs, with this process's worker on it.
#[async_trait]
pub trait TaskBackend: Send + Sync {
    /// Ends once the run is stored. Says whether it is new.
    async fn start(&self, start: Start) -> Result<bool, Error>;

    /// Waits for a run to get so far.
    async fn watch(&self, id: Name, until: Until) -> Result<Ended, Error>;

    /// Refuses a command that the run cannot take, and otherwise stores it.
    async fn command(&self, id: Name, command: Command) -> Result<Receipt, Error>;

    /// The newest runs first.
    async fn list(&self, filter: Filter) -> Result<Vec<RunView>, Error>;

    /// One run.
    async fn show(&self, id: Name) -> Result<RunDetail, Error>;

    /// The oldest items first.
    async fn inbox(&self, filter: ItemFilter) -> Result<Vec<Item>, Error>;

    /// Where the transitions from now on begin.
    fn position(&self) -> i64;

    /// The next transitions, and the position after them.
    async fn transitions(&self, after: i64) -> Result<(Vec<Transition>, i64), Error>;

    /// Starts no more attempts, and interrupts those that outlast `grace`.
    fn close(&self, grace: Duration);

    /// Ends when the worker has.
    async fn closed(&self) -> Result<(), Error>;
}
