//! Closes a job: decides what becomes of its unanswered requests, bills it and deletes its file.

use tidegate_engine::{BatchBill, wall_time};
use tidegate_policy::Class;
use tidegate_wire::batch_api::BatchError;

use super::driver::{Driver, OpenJob};
use super::job::{Job, Stage};
use super::pacing::backoff;
use super::say;
use super::store::Which;
use crate::batch::failure::Failure;
use crate::batch::ordinary::Selection;
use crate::text::counted;

/// The most jobs that a request is tried in, in one run of the command.
const MAX_TRIES: u32 = 4;
/// With the backoff between them, this many failures to create a job take about a quarter of an hour.
const MAX_CREATE_FAILURES: u32 = 13;
/// A rate limit passes within this many tries, which take two minutes. A refusal that lasts may be a full queue.
const MAX_THROTTLES: u32 = 9;
const MAX_DELETE_FAILURES: u32 = 4;

impl Driver<'_> {
    pub fn fail(&self, which: Which, failure: &Failure) -> anyhow::Result<()> {
        self.store.take(which, |taken| self.calls.output.write_failure(taken.id, &taken.custom_id, failure))
    }

    pub fn hand_over(&self, selection: Selection) {
        if selection.count > 0 {
            // If the loop of ordinary calls has stopped, the next run sends these.
            let _ = self.handoff.send(selection);
        }
    }

    pub fn send_as_ordinary(&self, which: Which) -> anyhow::Result<()> {
        let mut selection = Selection::new()?;
        self.store.take(which, |taken| selection.add(&taken.id))?;
        if selection.count > 0 {
            say(format!("sending {} at the full price", counted(selection.count, "ordinary call")));
        }
        self.hand_over(selection);
        Ok(())
    }

    /// Stops putting requests in jobs. They become ordinary calls if those are allowed, and otherwise fail.
    pub fn give_up(&self, which: Which, failure: &Failure) -> anyhow::Result<()> {
        if self.arguments.allows_ordinary_calls() && !self.arguments.cancel {
            return self.send_as_ordinary(which);
        }
        self.store.take(which, |taken| {
            self.calls.output.write_failure(taken.id, &taken.custom_id, taken.error.as_ref().unwrap_or(failure))
        })
    }

    /// Counts a try for each of a job's unanswered requests, and gives up on those that have had enough.
    pub fn count_try(&self, job: &Job, failure: &Failure) -> anyhow::Result<()> {
        self.store.count_try(&job.name)?;
        self.give_up(Which::InJob(&job.name, MAX_TRIES), failure)
    }

    /// Fails the requests that `errors` name. Returns whether there were any.
    fn fail_named(&self, job: &Job, errors: &[BatchError]) -> anyhow::Result<bool> {
        let failed_before = self.calls.output.tally().failed;
        for (position, error) in errors.iter().filter_map(|error| Some((error.position?, error))) {
            self.fail(Which::At(&job.name, position), &error.into())?;
        }
        Ok(self.calls.output.tally().failed > failed_before)
    }

    /// Handles a job that a budget or the provider refused, or that failed as a whole. `errors` is not empty.
    pub fn handle_refusal(&mut self, open: &OpenJob, errors: &[BatchError]) -> anyhow::Result<()> {
        let (job, now, BatchError { class, message, wait, lacks_room, .. }) = (&open.job, wall_time(), &errors[0]);
        let (requests, in_job, failure) = (job.size.requests, Which::InJob(&job.name, 0), Failure::from(&errors[0]));
        let running =
            self.jobs.iter().filter(|other| other.lane == open.lane && !matches!(other.job.stage, Stage::Settled));
        let largest_running = running.map(|other| other.job.size.requests).max();
        // Removing a bad request is progress, so it costs the others no try. A provider may name only one at a time.
        // Halving the job each time keeps all the uploads together within a few times the input's size.
        let has_removed = self.fail_named(job, errors)?;
        let pacing = &mut self.lanes[open.lane].pacing;
        let has_run = matches!(job.stage, Stage::Running { .. });
        if has_removed || matches!(class, Class::Budget | Class::TooLarge) && requests > 1 {
            pacing.too_large(requests);
            return Ok(());
        }
        say(format!("a job of {} for {} was refused: {message}", counted(requests, "request"), job.destination));
        match class {
            _ if errors.iter().any(|error| error.position.is_some()) => {
                let message = format!("its job was refused because of another request: {message}");
                self.count_try(job, &Failure::new("failed", message))?;
            }
            Class::Throttled | Class::Deadline if *lacks_room || has_run || pacing.failures >= MAX_THROTTLES => {
                pacing.queue_full(requests, largest_running, *wait, now);
            }
            Class::Throttled | Class::Deadline => pacing.failed(*wait, now),
            _ if class.is_retryable() && has_run => {
                pacing.failed(*wait, now);
                self.count_try(job, &failure)?;
            }
            _ if class.is_retryable() && pacing.failures + 1 < MAX_CREATE_FAILURES => pacing.failed(*wait, now),
            Class::TooLarge | Class::InvalidRequest | Class::ContextLength | Class::ContentFilter => {
                self.give_up(in_job, &failure)?;
            }
            // No other job for this destination would fare better.
            _ => {
                self.give_up(in_job, &failure)?;
                self.give_up(Which::WaitingIn(Some(open.lane)), &failure)?;
            }
        }
        Ok(())
    }

    /// Settles a job that the provider never had.
    pub async fn settle_unrun(&mut self, open: &mut OpenJob) -> anyhow::Result<()> {
        let bill = self.lanes[open.lane].client.account.new_bill(open.job.average_usage());
        self.settle(open, bill).await
    }

    pub async fn settle(&mut self, open: &mut OpenJob, bill: BatchBill) -> anyhow::Result<()> {
        self.calls.output.sync()?;
        let _uninterrupted = self.uninterrupted.lock().await;
        self.usd += bill.settle(&open.job.name).await.usd;
        open.job.stage = Stage::Settled;
        self.store.save(&open.job)
    }

    /// Releases a settled job's requests and deletes its file. Returns whether to try that again later.
    pub async fn clean_up(&mut self, open: &mut OpenJob) -> anyhow::Result<bool> {
        self.store.release(&open.job.name)?;
        if let Err(error) = self.lanes[open.lane].client.delete_file(&open.job).await {
            open.failures += 1;
            if error.class.is_retryable() && open.failures < MAX_DELETE_FAILURES {
                open.next_poll = wall_time() + backoff(open.failures, None);
                return Ok(true);
            }
            say(format!("the file of job {} is left at the provider until it expires: {error}", open.job.name));
        }
        self.store.remove(&open.job.name).map(|()| false)
    }
}
