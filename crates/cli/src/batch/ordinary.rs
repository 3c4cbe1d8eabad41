//! Sends requests as ordinary calls. Each is a durable task, so that an interrupted batch can resume.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use tidegate::Error;
use tidegate::tasks::{Decision, Filter, State, Task, Tasks};
use tidegate_engine::Engine;
use tidegate_tasks::KeyCounter;

use super::call::{self, ErrorReplies};
use super::failure::Failure;
use super::input::{Input, Request};
use super::output::{Output, Response};
use crate::signals::StopSignals;

/// The ids of the requests to send.
pub struct Selection {
    ids: KeyCounter,
    pub count: u64,
}

impl Selection {
    pub fn new() -> anyhow::Result<Selection> {
        Ok(Selection { ids: KeyCounter::new()?, count: 0 })
    }

    pub fn add(&mut self, id: &str) -> anyhow::Result<()> {
        self.ids.add(id)?;
        self.count += 1;
        Ok(())
    }
}

/// A run's id is `batch_req/DIGEST`, and its request's id is `batch_req_DIGEST`.
fn request_id(run_id: &str) -> String {
    run_id.replace('/', "_")
}

pub struct OrdinaryCalls<'a> {
    pub engine: &'a Arc<Engine>,
    pub input: &'a Input,
    pub output: &'a Output,
    pub state_dir: &'a Path,
    pub concurrency: NonZeroUsize,
}

impl OrdinaryCalls<'_> {
    pub fn has_store(&self) -> bool {
        self.state_dir.join("tasks.db").exists()
    }

    /// The ids of requests whose calls were answered, but whose answers a kill kept out of the output.
    pub async fn unwritten_answers(&self, done: &KeyCounter) -> anyhow::Result<KeyCounter> {
        let ids = KeyCounter::new()?;
        if !self.has_store() {
            return Ok(ids);
        }
        let tasks = Tasks::builder().data_dir(self.state_dir).open().await?;
        let mut filter = Filter { state: Some(State::Completed), limit: Some(1000), ..Filter::default() };
        loop {
            let page = tasks.list(filter.clone()).await?;
            let Some(last) = page.last() else { break };
            filter.after = Some(last.id.clone());
            for id in page.iter().map(|run| request_id(&run.id)) {
                if !done.contains(&id)? {
                    ids.add(&id)?;
                }
            }
        }
        tasks.close().await?;
        Ok(ids)
    }

    /// Cancels unfinished runs whose request was removed from the input or edited, so that the old request is not sent.
    async fn cancel_stale_runs(&self, pending: &Selection) -> anyhow::Result<()> {
        let tasks = Tasks::builder().data_dir(self.state_dir).open().await?;
        for state in [State::Running, State::Sleeping] {
            for run in tasks.list(Filter { state: Some(state), limit: Some(u32::MAX), ..Filter::default() }).await? {
                if !pending.ids.contains(&request_id(&run.id))? {
                    let decision = Decision::by("its batch").why("no longer in the input");
                    tasks.run::<Response>(&run.id).cancel(decision).await?;
                }
            }
        }
        Ok(tasks.close().await?)
    }

    async fn send_all(
        &self,
        pending: &Selection,
        tasks: &Tasks,
        task: &Task<Request, Response>,
        errors: &ErrorReplies,
    ) -> anyhow::Result<()> {
        let requests = self.input.requests()?.filter_map(|(_, request)| request.ok());
        let requests = requests.filter(|request| pending.ids.contains(&request.id()).unwrap_or(false));
        let batch = tasks.map(task, requests).id("batch_req").total(pending.count);
        let (mut batch, mut handled) = (batch.concurrency(self.concurrency).retry_failed(), 0);
        while let Some(finished) = batch.next().await? {
            handled += 1;
            let (id, custom_id) = (finished.item.id(), &finished.item.custom_id);
            let last_error = errors.take(&id);
            let message = match finished.result {
                Ok(response) => {
                    self.output.write_response(id, custom_id, response)?;
                    continue;
                }
                Err(_) if finished.state == State::NeedsPerson => {
                    let state_dir = self.state_dir.display();
                    format!("the provider may have acted on it; see `tidegate inbox --data-dir {state_dir}`")
                }
                Err(Error::RunFailed(failure)) => failure.message,
                Err(error) => error.to_string(),
            };
            let mut failure = Failure::new(&finished.state.to_string(), message);
            if let Some(Failure { code, response, .. }) = last_error.filter(|_| finished.state == State::Failed) {
                (failure.code, failure.response) = (code, response);
            }
            self.output.write_failure(id, custom_id, &failure)?;
        }
        ensure!(handled == pending.count, "the input has changed meanwhile; run this again");
        Ok(())
    }

    /// Returns `true` if all of `pending` were sent, and `false` if a signal stopped that.
    pub async fn send(&self, pending: &Selection, stop: &mut StopSignals) -> anyhow::Result<bool> {
        self.cancel_stale_runs(pending).await?;
        let builder = Tasks::builder().data_dir(self.state_dir).concurrency(self.concurrency.get());
        let errors = ErrorReplies::default();
        let (builder, task) = call::register(builder, self.engine, &errors);
        let tasks = builder.open().await?;
        let sent = tokio::select! {
            biased;
            () = stop.requested() => Ok(false),
            sent = self.send_all(pending, &tasks, &task, &errors) => sent.map(|()| true),
        };
        if let Ok(false) = sent {
            eprintln!("tidegate: finishing the calls that have begun; signal again to stop at once");
        }
        let closed = tokio::select! { closed = tasks.close() => closed, () = stop.requested() => Ok(()) };
        let is_complete = sent?;
        closed?;
        Ok(is_complete)
    }
}
