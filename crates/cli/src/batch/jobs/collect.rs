//! Follows a job at the provider, cancels it if need be, and writes its results to the output.

use tidegate_engine::{BatchBill, wall_time};
use tidegate_policy::Class;
use tidegate_tasks::Json;
use tidegate_wire::batch_api::{BatchError, JobState, JobStatus, Outcome, ResultLine};

use super::client::Client;
use super::driver::{Driver, OpenJob};
use super::job::Job;
use super::say;
use super::store::Which;
use crate::batch::failure::Failure;
use crate::batch::output::Response;
use crate::text::counted;

/// How often results that are incomplete or unreadable are downloaded.
const MAX_DOWNLOADS: u32 = 4;

impl Driver<'_> {
    pub async fn follow(&mut self, open: &mut OpenJob, id: &str) -> anyhow::Result<()> {
        let client = self.lanes[open.lane].client.clone();
        let status = client.status(id).await?;
        open.succeeded = status.succeeded;
        if !matches!(status.state, JobState::Validating | JobState::Failed) {
            self.note_accepted(open);
        }
        if !matches!(status.state, JobState::Validating | JobState::Running) {
            return self.collect(&client, open, &status).await;
        }
        let is_unwanted = self.is_cancelling || open.job.is_cancelled || !self.store.has_pending_in(&open.job.name)?;
        if is_unwanted && !open.has_sent_cancel {
            open.job.is_cancelled = true;
            self.store.save(&open.job)?;
            match client.cancel(id).await {
                Ok(()) => say(format!("cancelling job {}", open.job.name)),
                Err(error) if error.class.is_retryable() => return Err(error.into()),
                // The job may have ended meanwhile, or be cancelling already.
                Err(error) => say(format!("cannot cancel job {}: {error}", open.job.name)),
            }
            (open.has_sent_cancel, open.since) = (true, wall_time());
        }
        Ok(())
    }

    /// Can be repeated after a kill or a broken download: an answer that is in the output is not written again.
    async fn collect(&mut self, client: &Client, open: &mut OpenJob, status: &JobStatus) -> anyhow::Result<()> {
        let (job, mut bill) = (&open.job, client.account.new_bill(open.job.average_usage()));
        let (mut read, mut unreadable) = (0, 0);
        for path in &status.results {
            let mut lines = client.download(path).await?;
            while let Some(line) = lines.next().await? {
                match client.protocol().read_result(&line) {
                    Some(result) => {
                        self.write_result(job, result, &mut bill)?;
                        read += 1;
                    }
                    None => unreadable += 1,
                }
                tokio::task::coop::consume_budget().await;
            }
        }
        let is_short = read < status.succeeded && (status.state == JobState::Completed || !status.results.is_empty());
        if is_short || unreadable > 0 {
            // The missing answers are paid for, so their requests are sent again only as a last resort. If most are
            // missing, a new job may fare no better, and the user decides.
            let has_tries_left = open.failures + 1 < MAX_DOWNLOADS;
            if has_tries_left || 2 * read < status.succeeded.max(1) {
                let class = if has_tries_left { Class::ServerError } else { Class::InvalidRequest };
                return Err(BatchError::new(class, "its results are incomplete or unreadable").into());
            }
            let missing = counted(status.succeeded.saturating_sub(read).max(unreadable), "result");
            say(format!("job {} still lacks {missing}; a request with no result is tried again", job.name));
        }
        bill.add_lost_answers(status.succeeded.saturating_sub(read));
        let ending = match status.state {
            JobState::Expired => "expired",
            JobState::Cancelled => "was cancelled",
            JobState::Failed => "failed",
            _ => "ended",
        };
        say(format!("job {} {ending}, with {} of {} answered", job.name, bill.calls().min(read), job.size.requests));
        self.lanes[open.lane].pacing.job_ended(bill.calls() > 0);
        match status.state {
            JobState::Failed if !status.errors.is_empty() => self.handle_refusal(open, &status.errors)?,
            JobState::Cancelled if job.is_cancelled || self.arguments.via.is_none() => {}
            // Whoever cancelled it did not want its requests to be paid for, least of all at the full price.
            JobState::Cancelled => self.fail(
                Which::InJob(&job.name, 0),
                &Failure::new("cancelled", "its job was cancelled at the provider"),
            )?,
            _ => self.count_try(job, &Failure::new("failed", format!("its job {ending} with no result for it")))?,
        }
        self.settle(open, bill).await
    }

    fn write_result(&self, job: &Job, result: ResultLine, bill: &mut BatchBill) -> anyhow::Result<()> {
        let Some(id) = job.request_id_of(&result.key) else { return Ok(()) };
        let (request_id, body) = match result.outcome {
            Outcome::Answer { request_id, body } => (request_id, body.get()),
            Outcome::NotRun => return Ok(()),
            Outcome::Error(error) if error.class.is_retryable() => return self.store.note_error(&id, &(&error).into()),
            Outcome::Error(error) => return self.fail(Which::One(&id), &(&error).into()),
        };
        bill.add_answer(body.as_bytes());
        if self.done.add(&id)? > 1 {
            return Ok(());
        }
        let mut response = match Json::parse(body.into()) {
            Ok(body) => Some(Response { status_code: 200, request_id, body }),
            Err(problem) => {
                return self.fail(Which::One(&id), &Failure::new("failed", format!("the answer {problem}")));
            }
        };
        let output = self.calls.output;
        self.store.take(Which::One(&id), |taken| {
            response.take().map_or(Ok(()), |response| output.write_response(taken.id, &taken.custom_id, response))
        })?;
        if let Some(response) = response
            && let Some(custom_id) = self.store.submitted_custom_id(&id)?
        {
            output.write_removed(id, &custom_id, response)?;
        }
        Ok(())
    }
}
