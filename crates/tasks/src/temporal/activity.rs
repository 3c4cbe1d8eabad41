//! The body of every activity but the turn: an attempt at a step, or a follow-up such as a message or a webhook call.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, sleep_until, timeout};

use super::TemporalWorker;
use super::blob_store::{BlobStore, MAX_CONCURRENT_REQUESTS, PAGE_BYTES};
use super::messages::{ActivityInput, ActivityWork, BlobRef, to_json};
use super::progress::PROGRESS;
use crate::host::INTERRUPT_TIMEOUT;
use crate::{AttemptOutcome, AttemptReport, AttemptSpec, Emitted, Error, HostCommand, Item, Name, RunMessage};

const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize)]
pub struct Failure {
    pub kind: &'static str,
    pub message: String,
    /// Temporal must not retry it.
    pub is_final: bool,
    /// The attempt's report, for the workflow.
    pub details: Option<String>,
}

/// Temporal's metadata for an activity that it delivers to this worker.
pub struct Delivery {
    pub task_token: Vec<u8>,
    /// The activity has heartbeat details, so an earlier worker may have begun it.
    pub was_claimed: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure { kind: "Errand", message: error.to_string(), is_final: false, details: None }
    }
}

impl TemporalWorker {
    /// Runs an activity. The adapter must send heartbeats with details meanwhile, and complete `cancelled` if Temporal
    /// cancels the activity.
    pub async fn perform(
        &self,
        payload: &str,
        delivery: Delivery,
        cancelled: impl Future<Output = ()> + Send,
    ) -> Result<String, Failure> {
        let ActivityInput { run, work } = serde_json::from_str(payload).map_err(Error::from)?;
        let mut blobs = self.client.server.blobs(&run);
        let mut stop = pin!(async {
            let mut closing = self.closing.subscribe();
            let grace_over = async {
                let deadline = closing.wait_for(Option::is_some).await.ok().and_then(|deadline| *deadline);
                sleep_until(deadline?).await;
                Some(())
            };
            tokio::select! { () = cancelled => {}, _ = grace_over => {} }
        });
        let needs_claim = matches!(work, ActivityWork::ClaimedStep { .. });
        let (ActivityWork::Step { job, input } | ActivityWork::ClaimedStep { job, input }) = work else {
            let done = tokio::select! {
                done = self.run_follow_up(&run, work, &mut blobs) => done,
                () = stop => Err(Error::Closed("it was stopped")),
            };
            return Ok(done.map(|()| "null".into())?);
        };
        let report = if delivery.was_claimed {
            AttemptOutcome::Interrupted { lingering: true }.into()
        } else {
            let prepare = async {
                let job = load_job(&job, &input, &mut blobs).await?;
                Ok::<_, Error>((!needs_claim || self.claim(&delivery).await).then_some(job))
            };
            match tokio::select! { biased; job = prepare => job?, () = &mut stop => None } {
                Some(job) => {
                    let (sender, emitted) = mpsc::unbounded_channel();
                    let (report, emitted) =
                        tokio::join!(self.attempt(job, sender, stop), blobs.store_progress(emitted));
                    AttemptReport { emitted, ..report }
                }
                None => AttemptOutcome::NotStarted("its worker was closed".into()).into(),
            }
        };
        let report = AttemptReport { closing: !delivery.was_claimed && self.closing.borrow().is_some(), ..report };
        let packed = to_json(&loop {
            // Keep trying to store a step's result for as long as the activity is alive.
            match blobs.pack(&report, PAGE_BYTES).await {
                Err(Error::Store(_)) if self.closing.borrow().is_none() => sleep(RETRY_DELAY).await,
                packed => break packed?,
            }
        });
        let (kind, message, is_final) = match report.outcome {
            AttemptOutcome::Done(_) => return Ok(packed),
            AttemptOutcome::Refused(error) => ("StepFailed", error, true),
            AttemptOutcome::Failed { error, retryable, .. } => ("Error", error, !retryable),
            AttemptOutcome::NotStarted(error) => ("NotStarted", error, false),
            AttemptOutcome::Postponed { error, .. } => ("Postponed", error, false),
            AttemptOutcome::Interrupted { .. } => ("Interrupted", "it was interrupted".into(), false),
        };
        let message = crate::run::truncate_error(message);
        Err(Failure { kind, message, is_final: is_final || needs_claim, details: Some(packed) })
    }

    /// Claims the activity with a heartbeat. Returns whether it still belongs to this worker.
    async fn claim(&self, delivery: &Delivery) -> bool {
        loop {
            match self.client.server.request(self.client.api().heartbeat(delivery.task_token.clone())).await {
                Ok(still_owned) => return still_owned,
                Err(_) => sleep(RETRY_DELAY).await,
            }
        }
    }

    async fn attempt(
        &self,
        job: AttemptSpec,
        progress: mpsc::UnboundedSender<Emitted>,
        stop: impl Future<Output = ()>,
    ) -> AttemptReport {
        let ((sender, mut report), entry, timeout_secs) = (oneshot::channel(), job.entry, job.timeout);
        let slot = self.with_cache(|cache| {
            let slot = cache.new_slot();
            cache.attempts.insert(slot, sender);
            cache.progress.insert(slot, progress.downgrade());
            cache
                .commands
                .push(HostCommand::Execute { slot, job: Box::new(AttemptSpec { may_change_worker: true, ..job }) });
            slot
        });
        // Enforce the timeout here, since the run's cancellation would arrive only with the next heartbeat.
        let time_up = async {
            match timeout_secs {
                Some(seconds) => sleep(Duration::from_secs_f64(seconds)).await,
                None => pending().await,
            }
        };
        let interrupt = InterruptOnDrop { worker: self, slot, entry };
        tokio::select! {
            Ok(report) = &mut report => return report,
            () = stop => {}
            () = time_up => {}
        }
        drop(interrupt);
        match timeout(INTERRUPT_TIMEOUT, report).await {
            Ok(Ok(report)) => report,
            _ => AttemptOutcome::Interrupted { lingering: true }.into(),
        }
    }

    async fn run_follow_up(&self, run: &Name, work: ActivityWork, blobs: &mut BlobStore) -> Result<(), Error> {
        match (work, &self.settings.notify) {
            (ActivityWork::SendMessages(messages), _) => {
                let messages: Vec<RunMessage> = blobs.unpack(&messages).await?;
                let (starts, rest): (Vec<_>, Vec<_>) =
                    messages.into_iter().partition(|message| matches!(message, RunMessage::Start { .. }));
                for messages in [starts, rest] {
                    let sends: Vec<_> = messages.into_iter().map(|message| self.client.send(message)).collect();
                    stream::iter(sends).buffered(MAX_CONCURRENT_REQUESTS).try_collect::<()>().await?;
                }
            }
            (ActivityWork::CallWebhook(items), Some(notify)) => {
                for item in blobs.unpack::<Vec<Item>>(&items).await? {
                    notify(item).await.map_err(|cause| Error::Store(format!("the webhook failed: {cause}")))?;
                }
            }
            (ActivityWork::CallWebhook(_), None) => return Err(Error::Closed("this worker has no webhook")),
            (ActivityWork::Release(pages), _) => {
                let pages: Vec<String> = blobs.unpack(&pages).await?;
                blobs.release(&pages).await?;
                if pages.iter().any(|page| page == PROGRESS) {
                    blobs.release_progress().await?;
                }
                blobs.release(&blobs.new_pages).await?;
            }
            (ActivityWork::Move, _) => self.client.offer(run).await?,
            (ActivityWork::Step { .. } | ActivityWork::ClaimedStep { .. }, _) => {}
        }
        Ok(())
    }
}

/// Interrupts the attempt if it is still running, no matter how its activity has ended.
struct InterruptOnDrop<'a> {
    worker: &'a TemporalWorker,
    slot: crate::Slot,
    entry: u64,
}

impl Drop for InterruptOnDrop<'_> {
    fn drop(&mut self) {
        let (slot, entry) = (self.slot, self.entry);
        self.worker.with_cache(|cache| {
            cache.commands.extend(cache.attempts.contains_key(&slot).then_some(HostCommand::Interrupt { slot, entry }))
        });
    }
}

/// Loads a job. Store errors are retried, since a failure here would put the step in doubt although it never started.
async fn load_job(job: &BlobRef, input: &BlobRef, blobs: &mut BlobStore) -> Result<AttemptSpec, Error> {
    loop {
        match async { Ok(AttemptSpec { input: blobs.unpack(input).await?, ..blobs.unpack(job).await? }) }.await {
            Err(Error::Store(_)) => sleep(RETRY_DELAY).await,
            fetched => return fetched,
        }
    }
}
