//! Starts the runs of a batch and collects their outcomes. Rust's and Python's batches both supply it with items.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tidegate_tasks::{
    Attribution, BatchProgress, Command, Json, KeyCounter, Name, RunOptions, RunWithResult, Start, State, Until,
    batch_run_id, checked_name,
};
use tokio::task::JoinSet;

use super::TasksError;
use super::backend::TaskBackend;
use crate::{Error, runtime};

/// The settings of a batch.
#[derive(Clone)]
pub struct BatchOptions {
    /// Batches with the same id share their runs.
    pub id: String,
    /// The options of each item's run.
    pub run_options: RunOptions,
    /// Retries the items that failed in an earlier batch.
    pub retry_failed: bool,
    /// The item count, for the progress bar.
    pub total: Option<u64>,
    /// Shows a progress bar on standard error.
    pub shows_progress: bool,
}

/// An item whose run has ended or needs a person.
pub struct HaltedItem {
    /// The index that was given to `add`.
    pub index: u64,
    /// `None` if the item could not be encoded.
    pub id: Option<Name>,
    /// The state of the item's run.
    pub state: State,
    /// The run's result, or the reason why there is none.
    pub result: Result<Json, Error>,
}

/// The items of a batch that are in progress. Dropping it stops the waiting, but not the runs.
pub struct BatchDriver {
    backend: Arc<dyn TaskBackend>,
    options: BatchOptions,
    key_counter: KeyCounter,
    progress: Option<BatchProgress>,
    running: JoinSet<(u64, Option<Name>, ItemOutcome)>,
}

/// A flag that is `true` if the run had already halted (ended, or needed a person) before this batch, and the run.
type ItemOutcome = Result<(bool, RunWithResult), TasksError>;

async fn run_until_halted(backend: Arc<dyn TaskBackend>, start: Start, retry_failed: bool) -> ItemOutcome {
    let id = start.id.clone();
    if !backend.start(start).await? {
        let (existing, result) = backend.watch(id.clone(), Until::Now).await?;
        let has_failed = matches!(existing.state, State::Failed | State::Cancelled | State::NeedsPerson);
        let retried = retry_failed
            && has_failed
            && match backend.command(id.clone(), Command::Retry(Attribution::new("batch", None)?)).await {
                Err(TasksError::Conflict(_)) => false,
                sent => sent.map(|_| true)?,
            };
        if !retried && Until::Halted.is_met_by(existing.state) {
            return Ok((true, (existing, result)));
        }
    }
    Ok((false, backend.watch(id, Until::Halted).await?))
}

impl BatchDriver {
    /// Checks the options, and shows the progress bar.
    pub fn new(backend: Arc<dyn TaskBackend>, options: BatchOptions) -> Result<BatchDriver, Error> {
        checked_name("id", &options.id).and(options.run_options.check())?;
        let progress = options.shows_progress.then(|| BatchProgress::new(options.total));
        Ok(BatchDriver { backend, options, key_counter: KeyCounter::new()?, progress, running: JoinSet::new() })
    }

    /// Starts an item's run. `input` is the item as JSON, or an error message with which the item fails.
    pub fn add(&mut self, index: u64, input: Result<Json, String>) -> Result<(), Error> {
        let BatchOptions { id, run_options, retry_failed, .. } = self.options.clone();
        let start = match input {
            Ok(input) => Ok(Start { id: batch_run_id(&id, &input, &self.key_counter)?, run_options, input }),
            Err(problem) => Err(TasksError::invalid("item", problem)),
        };
        let (id, backend) = (start.as_ref().ok().map(|start| start.id.clone()), self.backend.clone());
        let outcome = async move { run_until_halted(backend, start?, retry_failed).await };
        self.running.spawn_on(async move { (index, id, outcome.await) }, &runtime::handle()?);
        Ok(())
    }

    /// The next item whose run ends or needs a person, or `None` if none is left. `Err` is a store failure.
    pub fn poll_next(&mut self, cx: &mut Context) -> Poll<Result<Option<HaltedItem>, Error>> {
        let Some(joined) = ready!(self.running.poll_join_next(cx)) else { return Poll::Ready(Ok(None)) };
        let (index, id, outcome) = joined.map_err(|error| Error::Engine(error.to_string()))?;
        let (was_already_done, state, result) = match outcome {
            Ok((was_already_done, run)) => (was_already_done, run.0.state, Error::result_of_run(run)),
            Err(error @ (TasksError::Invalid { .. } | TasksError::Conflict(_))) => {
                (true, State::Failed, Err(error.into()))
            }
            Err(error) => return Poll::Ready(Err(error.into())),
        };
        self.progress.iter_mut().for_each(|progress| progress.advance(state != State::Completed, was_already_done));
        Poll::Ready(Ok(Some(HaltedItem { index, id, state, result })))
    }
}
