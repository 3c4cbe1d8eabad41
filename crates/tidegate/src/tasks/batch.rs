//! Runs one task for each of any number of items, in bounded memory.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_tasks::{Json, Name, State};

use super::backend::TaskBackend;
use super::batch_driver::{BatchDriver, BatchOptions, HaltedItem};
use super::{Task, Tasks};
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
    options: BatchOptions,
    items: std::iter::Fuse<std::iter::Enumerate<Items>>,
    concurrency: usize,
    driver: Option<BatchDriver>,
    in_progress: HashMap<u64, Items::Item>,
    result: std::marker::PhantomData<fn() -> O>,
}

impl Tasks {
    /// Runs `task` for each item, reading items only as needed. Run ids derive from item content, so a repeated batch
    /// runs only the unfinished items. Model calls use the `batch` profile, unless the scope sets another.
    pub fn map<Items: IntoIterator, O>(&self, task: &Task<Items::Item, O>, items: Items) -> Batch<Items::IntoIter, O> {
        let (items, mut run_options) = (items.into_iter(), Scope::current().apply_to(task.options.clone()));
        run_options.profile.get_or_insert("batch".into());
        let (lower, upper) = items.size_hint();
        let (id, total) = (run_options.task.to_string(), (upper == Some(lower)).then_some(lower as u64));
        Batch {
            backend: self.backend.clone(),
            options: BatchOptions { id, run_options, retry_failed: false, total, shows_progress: true },
            items: items.enumerate().fuse(),
            concurrency: 500,
            driver: None,
            in_progress: HashMap::new(),
            result: Default::default(),
        }
    }
}

impl<Items: Iterator<Item: Serialize>, O: DeserializeOwned> Batch<Items, O> {
    /// Sets the batch id. Batches with the same id share their runs. Defaults to the task's name.
    pub fn id(self, id: &str) -> Self {
        Batch { options: BatchOptions { id: id.into(), ..self.options }, ..self }
    }

    /// Limits how many items are in progress at once. Defaults to 500.
    pub fn concurrency(self, items: std::num::NonZeroUsize) -> Self {
        Batch { concurrency: items.get(), ..self }
    }

    /// Retries items that failed or were cancelled in an earlier batch, unless their steps have been undone or a step
    /// is in doubt (it may or may not have taken effect).
    pub fn retry_failed(self) -> Self {
        Batch { options: BatchOptions { retry_failed: true, ..self.options }, ..self }
    }

    /// Sets the item count, if the iterator does not report it. The progress bar uses it to estimate the time left.
    pub fn total(self, items: u64) -> Self {
        Batch { options: BatchOptions { total: Some(items), ..self.options }, ..self }
    }

    /// Hides the progress bar.
    pub fn quiet(self) -> Self {
        Batch { options: BatchOptions { shows_progress: false, ..self.options }, ..self }
    }

    /// Waits for the next item to finish. `Err` means that the store failed; an item's own error is in its `result`.
    pub async fn next(&mut self) -> Result<Option<Finished<Items::Item, O>>, Error> {
        let driver = match &mut self.driver {
            Some(driver) => driver,
            none => none.insert(BatchDriver::new(self.backend.clone(), self.options.clone())?),
        };
        while self.in_progress.len() < self.concurrency
            && let Some((index, item)) = self.items.next()
        {
            driver.add(index as u64, Json::of(&item))?;
            self.in_progress.insert(index as u64, item);
        }
        let Some(HaltedItem { index, id, state, result }) = poll_fn(|cx| driver.poll_next(cx)).await? else {
            self.driver = None;
            return Ok(None);
        };
        let result = result.and_then(|result| result.read().map_err(|error| Error::invalid("result", error)));
        Ok(self.in_progress.remove(&index).map(|item| Finished { index, item, id, state, result }))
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
