//! Stores a run's progress in numbered pages, outside its history, which a stream of tokens would soon fill.
//!
//! Only one writer can create each page, so attempts on several workers agree on the numbers of their values.

use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;

use super::TemporalClient;
use super::blob_store::{BlobStore, PAGE_WORKFLOW};
use super::messages::to_json;
use crate::progress::batches;
use crate::{Emitted, Error, Name, ProgressCursor, ProgressPage};

/// Among a run's blob pages, this name stands for all of its progress.
pub(super) const PROGRESS: &str = "progress";
/// The least time between two writes by one attempt.
const WRITE_INTERVAL: Duration = Duration::from_millis(250);
const BATCHES_PER_PAGE: u64 = 50;

/// The number of a batch's last value, and the batch.
type StoredBatch = (u64, Vec<Emitted>);

fn page_name(index: u64) -> String {
    format!("{PROGRESS}-{index}")
}

impl BlobStore {
    async fn read_batch(&self, index: u64) -> Result<Option<StoredBatch>, Error> {
        let json = self.server.get(&self.id(&page_name(index))).await?;
        Ok(json.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// Finds the first batch that is missing or has a value numbered over `after`. Returns its index, and how many
    /// values come before it.
    async fn find_batch(&self, after: u64) -> Result<(u64, u64), Error> {
        let (mut low, mut high, mut values_before) = (0, None, 0);
        while high != Some(low) {
            let index = high.map_or(2 * low, |high: u64| low.midpoint(high));
            match self.read_batch(index).await? {
                Some((through, _)) if through <= after => (low, values_before) = (index + 1, through),
                _ => high = Some(index),
            }
        }
        Ok((low, values_before))
    }

    /// `end` is what `find_batch` last gave for the end of the progress, if it is known.
    async fn append_batch(&self, batch: &[Emitted], end: &mut Option<(u64, u64)>) -> Result<(), Error> {
        loop {
            let (index, before) = if let Some(end) = end.take() { end } else { self.find_batch(u64::MAX).await? };
            let through = before + batch.len() as u64;
            let id = self.id(&page_name(index));
            if self.server.put(id, PAGE_WORKFLOW, "Progress", to_json(&(through, batch))).await? {
                *end = Some((index + 1, through));
                return Ok(());
            }
        }
    }

    /// Stores an attempt's values until the attempt ends, and returns whether there were any. Values that Temporal
    /// does not accept are dropped, so that they cannot hold up the step's result.
    pub async fn store_progress(&self, mut emitted: UnboundedReceiver<Emitted>) -> bool {
        let (mut end, mut values, mut has_emitted) = (None, Vec::new(), false);
        while !values.is_empty() || emitted.recv_many(&mut values, usize::MAX).await > 0 {
            has_emitted = true;
            for batch in batches(&values).collect::<Vec<_>>() {
                if self.append_batch(batch, &mut end).await.is_err() {
                    break;
                }
            }
            values.clear();
            let collect = async { while emitted.recv_many(&mut values, usize::MAX).await > 0 {} };
            let _ = tokio::time::timeout(WRITE_INTERVAL, collect).await;
        }
        has_emitted
    }

    pub async fn release_progress(&self) -> Result<(), Error> {
        let (count, _) = self.find_batch(u64::MAX).await?;
        self.release(&(0..count).map(page_name).collect::<Vec<_>>()).await
    }
}

impl TemporalClient {
    pub(crate) async fn progress(&self, run: &Name, cursor: ProgressCursor) -> Result<ProgressPage, Error> {
        // Read the state first: once the run has ended, all of its progress is stored.
        let (state, blobs) = (self.describe(run).await?.1.state, self.server.blobs(run));
        let first = if let Some(index) = cursor.batch { index } else { blobs.find_batch(cursor.after).await?.0 };
        let mut page = ProgressPage::new(ProgressCursor { batch: Some(first), ..cursor });
        for index in first..first + BATCHES_PER_PAGE {
            let Some((through, batch)) = blobs.read_batch(index).await? else {
                page.ended = state.is_final().then_some(state);
                break;
            };
            page.add_batch(batch, through);
            page.next.batch = Some(index + 1);
        }
        Ok(page)
    }
}
