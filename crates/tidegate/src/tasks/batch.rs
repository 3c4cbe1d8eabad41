//! Runs one task for each of any number of items, in bounded memory.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_tasks::{
    Command, Json, KeyCounter, Name, Progress, RunOptions, RunWithResult, Signature, Start, State, Until, batch_run_id,
};
use tokio::task::JoinSet;

use super::backend::TaskBackend;
use super::client::result_of;
use super::{Task, Tasks, TasksError};
use crate::{Error, Scope};

/// An item whose run has ended or needs a person.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished<I, O> {
    /// The item's position in the input.
    pub index: u64,
    /// The item.
    pub item: I,
    /// The id of the item's run, or `None` if no run could be started.
    pub id: Option<Name>,
    /// `Completed`, `Failed`, `Cancelled` or `NeedsPerson`.
    pub state: State,
    /// The run's result, or the reason why there is none.
    pub result: Result<O, Error>,
}

/// The outcome of a whole batch.
#[derive(Debug)]
#[non_exhaustive]
pub struct Summary<I, O> {
    /// How many items have completed.
    pub completed: u64,
    /// The items that did not complete.
    pub failed: Vec<Finished<I, O>>,
}

/// See [`Tasks::map`].
#[must_use = "it does nothing until `next` or `run` is called"]
pub struct Batch<Items: Iterator, O> {
    backend: Arc<dyn TaskBackend>,
    options: RunOptions,
    items: std::iter::Fuse<Items>,
    name: String,
    concurrency: usize,
    retry_failed: bool,
    total: Option<u64>,
    shows_progress: bool,
    progress: Option<Progress>,
    key_counter: Option<KeyCounter>,
    next_index: u64,
    in_progress: std::collections::HashMap<u64, (Items::Item, Option<Name>)>,
    running: JoinSet<(u64, ItemOutcome)>,
    result: std::marker::PhantomData<fn() -> O>,
}

impl Tasks {
    /// Runs `task` for each item, reading items only as the concurrency limit allows. Run ids derive from item content,
    /// so repeating a batch runs only the unfinished items. Model calls use the `batch` profile, unless the scope sets
    /// another.
    pub fn map<Items: IntoIterator, O>(&self, task: &Task<Items::Item, O>, items: Items) -> Batch<Items::IntoIter, O> {
        let (items, mut options) = (items.into_iter(), Scope::current().apply_to(task.options.clone()));
        options.profile.get_or_insert("batch".into());
        let (lower, upper) = items.size_hint();
        Batch {
            backend: self.backend.clone(),
            name: options.task.to_string(),
            options,
            items: items.fuse(),
            concurrency: 500,
            retry_failed: false,
            total: (upper == Some(lower)).then_some(lower as u64),
            shows_progress: true,
            progress: None,
            key_counter: None,
            next_index: 0,
            in_progress: Default::default(),
            running: JoinSet::new(),
            result: Default::default(),
        }
    }
}

/// Whether the run had ended or needed a person before this batch started, and the run's outcome.
type ItemOutcome = Result<(bool, RunWithResult), TasksError>;

async fn run_until_halted(backend: Arc<dyn TaskBackend>, start: Start, retry_failed: bool) -> ItemOutcome {
    let id = start.id.clone();
    if !backend.start(start).await? {
        let existing = backend.watch(id.clone(), Until::Now).await?;
        let has_failed = matches!(existing.0.state, State::Failed | State::Cancelled | State::NeedsPerson);
        let retried = retry_failed
            && has_failed
            && match backend.command(id.clone(), Command::Retry(Signature::new("batch", None)?)).await {
                Err(TasksError::Conflict(_)) => false,
                sent => sent.map(|_| true)?,
            };
        if !retried && Until::Halted.is_met_by(existing.0.state) {
            return Ok((true, existing));
        }
    }
    Ok((false, backend.watch(id, Until::Halted).await?))
}

impl<Items: Iterator<Item: Serialize>, O: DeserializeOwned> Batch<Items, O> {
    /// Sets the batch id. Batches with the same id share their runs. Defaults to the task's name.
    pub fn id(self, id: &str) -> Self {
        Batch { name: id.into(), ..self }
    }

    /// Limits how many items are in progress at once. Defaults to 500.
    pub fn concurrency(self, items: std::num::NonZeroUsize) -> Self {
        Batch { concurrency: items.get(), ..self }
    }

    /// Retries items that failed or were cancelled in an earlier batch, unless their steps have been undone or a step
    /// is in doubt (it may or may not have taken effect).
    pub fn retry_failed(self) -> Self {
        Batch { retry_failed: true, ..self }
    }

    /// Sets the item count, if the iterator does not report it. The progress bar uses it to estimate the time left.
    pub fn total(self, items: u64) -> Self {
        Batch { total: Some(items), ..self }
    }

    /// Hides the progress bar.
    pub fn quiet(self) -> Self {
        Batch { shows_progress: false, ..self }
    }

    fn start_items(&mut self) -> Result<(), Error> {
        self.options.check()?;
        let key_counter = match &mut self.key_counter {
            Some(key_counter) => key_counter,
            none => none.insert(KeyCounter::new()?),
        };
        while self.running.len() < self.concurrency
            && let Some(item) = self.items.next()
        {
            let start = match Json::of(&item) {
                Ok(input) => Ok(Start {
                    id: batch_run_id(&self.name, &input, key_counter)?,
                    run_options: self.options.clone(),
                    input,
                }),
                Err(problem) => Err(TasksError::invalid("item", problem)),
            };
            let (index, backend, retry_failed) = (self.next_index, self.backend.clone(), self.retry_failed);
            self.in_progress.insert(index, (item, start.as_ref().ok().map(|start| start.id.clone())));
            self.running
                .spawn(async move { (index, async { run_until_halted(backend, start?, retry_failed).await }.await) });
            self.next_index += 1;
        }
        Ok(())
    }

    /// Waits for the next item to finish. `Err` means that the store failed; an item's own error is in its `result`.
    pub async fn next(&mut self) -> Result<Option<Finished<Items::Item, O>>, Error> {
        if self.shows_progress && self.next_index == 0 {
            self.progress = Some(Progress::new(self.total));
        }
        self.start_items()?;
        let Some(joined) = self.running.join_next().await else {
            self.progress = None;
            return Ok(None);
        };
        let (index, ended) = joined.map_err(|error| Error::Engine(error.to_string()))?;
        let (was_already_done, state, result) = match ended {
            Ok((was_already_done, ended)) => (was_already_done, ended.0.state, result_of(ended)),
            Err(error @ (TasksError::Invalid { .. } | TasksError::Conflict(_))) => {
                (true, State::Failed, Err(error.into()))
            }
            Err(error) => return Err(error.into()),
        };
        self.progress.iter_mut().for_each(|progress| progress.advance(state != State::Completed, was_already_done));
        Ok(self.in_progress.remove(&index).map(|(item, id)| Finished { index, item, id, state, result }))
    }

    /// Processes all items. The summary keeps only those that did not complete.
    pub async fn run(mut self) -> Result<Summary<Items::Item, O>, Error> {
        let mut summary = Summary { completed: 0, failed: Vec::new() };
        while let Some(finished) = self.next().await? {
            match finished.state {
                State::Completed => summary.completed += 1,
                _ => summary.failed.push(finished),
            }
        }
        Ok(summary)
    }
}
