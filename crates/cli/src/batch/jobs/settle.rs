//! Closes a job: decides what becomes of its unanswered requests, bills it and deletes its file.

use tidegate_engine::{BatchBill, wall_time};
use tidegate_policy::Class;
use tidegate_wire::batch_api::BatchError;

use super::driver::{Driver, OpenJob};
use super::job::{Job, Stage};
use super::pacing::backoff;
use super::say;
use super::store::Which;
use crate::batch::ordinary::Selection;
use crate::text::counted;

/// The most jobs that a request is tried in, in one run of the command.
const MAX_TRIES: u32 = 4;
/// With the backoff between them, this many failures to create a job take about a quarter of an hour.
const MAX_CREATE_FAILURES: u32 = 13;
const MAX_DELETE_FAILURES: u32 = 4;

impl Driver<'_> {
    pub fn fail(&self, which: Which, code: &str, message: &str) -> anyhow::Result<()> {
        self.store.take(which, |taken| self.calls.output.write_failure(taken.id, &taken.custom_id, code, message))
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
    pub fn give_up(&self, which: Which, code: &str, message: &str) -> anyhow::Result<()> {
        if self.arguments.allows_ordinary_calls() && !self.arguments.cancel {
            return self.send_as_ordinary(which);
        }
        self.store.take(which, |taken| {
            self.calls.output.write_failure(taken.id, &taken.custom_id, code, taken.error.as_deref().unwrap_or(message))
        })
    }

    /// Counts a try for each of a job's unanswered requests, and gives up on those that have had enough.
    pub fn count_try(&self, job: &Job, message: &str) -> anyhow::Result<()> {
        self.store.count_try(&job.name)?;
        self.give_up(Which::InJob(&job.name, MAX_TRIES), "failed", message)
    }

    /// Handles a job that a budget or the provider refused, or that failed as a whole. `errors` is not empty.
    pub fn handle_refusal(&mut self, open: &OpenJob, errors: &[BatchError]) -> anyhow::Result<()> {
        let (job, now, BatchError { class, message, wait, .. }) = (&open.job, wall_time(), &errors[0]);
        let (requests, in_job) = (job.size.requests, Which::InJob(&job.name, 0));
        let running =
            self.jobs.iter().filter(|other| other.lane == open.lane && !matches!(other.job.stage, Stage::Settled));
        let largest_running = running.map(|other| other.job.size.requests).max();
        let pacing = &mut self.lanes[open.lane].pacing;
        let has_run = matches!(job.stage, Stage::Running { .. });
        if matches!(class, Class::Budget | Class::TooLarge) && requests > 1 {
            pacing.too_large(requests);
            return Ok(());
        }
        say(format!("a job of {} for {} was refused: {message}", counted(requests, "request"), job.destination));
        match class {
            _ if errors.iter().any(|error| error.position.is_some()) => {
                for (position, error) in errors.iter().filter_map(|error| Some((error.position?, error))) {
                    self.fail(Which::At(&job.name, position), "failed", &error.message)?;
                }
                self.count_try(job, &format!("its job was refused because of another request: {message}"))?;
            }
            // A `Deadline` means that other work holds what is left of a budget.
            Class::Throttled | Class::Deadline => pacing.queue_full(requests, largest_running, *wait, now),
            _ if class.is_retryable() && has_run => {
                pacing.failed(*wait, now);
                self.count_try(job, message)?;
            }
            _ if class.is_retryable() && pacing.failures + 1 < MAX_CREATE_FAILURES => pacing.failed(*wait, now),
            Class::TooLarge | Class::InvalidRequest | Class::ContextLength | Class::ContentFilter => {
                self.give_up(in_job, "failed", message)?;
            }
            // No other job for this destination would fare better.
            _ => {
                self.give_up(in_job, "failed", message)?;
                self.give_up(Which::WaitingIn(Some(open.lane)), "failed", message)?;
            }
        }
        Ok(())
    }

    /// Keeps a job for a later run. The provider may have it, so its requests are not sent again.
    pub fn set_aside(&self, job: &Job, error: &BatchError) -> anyhow::Result<()> {
        let name = &job.name;
        let message = format!(
            "job {name} cannot be collected: {error}. Run this again with the address and API key that created it, or \
             add `--forget {name}` to pay for its requests again"
        );
        say(&message);
        self.fail(Which::InJob(name, 0), "job_unavailable", &message)
    }

    /// Gives up on a job at the user's request. It may have run, so it is charged as if it had.
    pub async fn forget(&mut self, open: &mut OpenJob) -> anyhow::Result<()> {
        let mut bill = self.lanes[open.lane].client.account.new_bill(open.job.average_usage());
        bill.add_lost_answers(open.job.size.requests);
        self.settle(open, bill).await
    }

    /// Settles a job that the provider never had.
    pub async fn settle_unrun(&mut self, open: &mut OpenJob) -> anyhow::Result<()> {
        let bill = self.lanes[open.lane].client.account.new_bill(open.job.average_usage());
        self.settle(open, bill).await
    }

    pub async fn settle(&mut self, open: &mut OpenJob, bill: BatchBill) -> anyhow::Result<()> {
        self.calls.output.sync()?;
        let _uninterrupted = self.uninterrupted.lock().await;
        bill.charge_budgets(&open.job.name).await;
        // Only the ledger's entry would count twice if this were repeated, so nothing comes between it and the save.
        self.usd += bill.record().await.usd;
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
