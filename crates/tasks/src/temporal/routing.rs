//! Passes a run from worker to worker until one has code that matches its journal.
//!
//! Temporal gives a workflow task to whichever worker is polling, so the run has to be offered repeatedly.

use std::collections::HashSet;

use super::{TemporalClient, TemporalWorker, task_queue};
use crate::{Error, Name};

/// With this many offers per worker, the chance of missing any given worker is at most about 1 in 3,000.
const TRIES_PER_WORKER: usize = 8;
const MAX_TRIES: usize = 400;
/// A poll lasts a minute, so a worker that has not begun one for this many seconds is gone.
const POLLER_TIMEOUT_SECS: f64 = 75.0;

impl TemporalWorker {
    /// Whether a run that this worker declines is worth offering again. `declined_by` lists the workers that did so
    /// before.
    pub(super) async fn has_untried_worker(&self, task: &str, declined_by: &[u64]) -> bool {
        let client = &self.client;
        // If listing the pollers fails, assume that there are none. The run is parked, and a person can retry it.
        let polls = client.server.request(client.api().pollers(&task_queue(task))).await.unwrap_or_default();
        let workers = polls.iter().filter(|polled| (client.clock)().0 - **polled < POLLER_TIMEOUT_SECS).count();
        let tried: HashSet<&u64> = declined_by.iter().chain([&self.id]).collect();
        tried.len() < workers && declined_by.len() < (TRIES_PER_WORKER * workers).min(MAX_TRIES)
    }
}

impl TemporalClient {
    /// Triggers a turn of the run, which any worker may take.
    pub(super) async fn offer(&self, id: &Name) -> Result<(), Error> {
        self.server.request(self.api().reset_sticky_queue(id)).await?;
        self.signal(id, &self.new_mail(id, None).await?).await.map(drop)
    }
}
