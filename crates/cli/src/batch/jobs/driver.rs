//! The loop that creates, follows and cancels a batch's jobs.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use anyhow::ensure;
use tidegate_engine::wall_time;
use tidegate_policy::Time;
use tidegate_tasks::KeyCounter;
use tidegate_wire::Scan;
use tidegate_wire::batch_api::{BatchApi, BatchError};
use tokio::sync::{Mutex, mpsc};

use super::client::Client;
use super::deadline::{Deadline, Workload};
use super::job::{Job, Stage};
use super::pacing::{Pacing, backoff, poll_interval};
use super::say;
use super::store::{Batchable, JobStore, Which};
use crate::batch::Arguments;
use crate::batch::destination::{Destination, Placement, needs_ordinary_call};
use crate::batch::input::Request;
use crate::batch::ordinary::{OrdinaryCalls, Selection};
use crate::batch::validate::{BadInput, BadLine, Counts, validate};
use crate::text::{counted, relative_time};

const PROGRESS_INTERVAL_SECS: f64 = 15.0;
/// `--forget` also applies to a job whose polls have failed this many times in a row.
const FAILURES_TO_FORGET: u32 = 5;
/// The wall clock goes on while a laptop sleeps and a timer does not, so no sleep is long.
const MAX_SLEEP_SECS: f64 = 30.0;

/// The requests and jobs for one destination.
pub struct Lane {
    pub client: Rc<Client>,
    pub pacing: Pacing,
}

/// A job, with what only this run knows of it.
pub struct OpenJob {
    pub job: Job,
    pub lane: usize,
    /// When the job was created, cancelled or first seen by this run.
    pub since: Time,
    pub next_poll: Time,
    pub is_accepted: bool,
    pub has_sent_cancel: bool,
    /// The requests that the provider has answered so far.
    pub succeeded: u64,
    /// Polls that have failed in a row.
    pub failures: u32,
    /// Jobs that look like this one in a listing, and have proved to be others.
    pub ruled_out: HashSet<String>,
    /// A job that looks like this one, and has not proved to be it yet.
    pub likely_id: Option<String>,
    /// The request to create the job got no reply at all.
    pub was_cut_off: bool,
    /// `--forget` names the job, and the provider has not shown it in this run.
    pub may_forget: bool,
}

impl OpenJob {
    pub fn new(job: Job, lane: usize) -> OpenJob {
        let (is_accepted, has_sent_cancel, succeeded, failures, ruled_out, likely_id) = Default::default();
        let (since, next_poll) = (wall_time(), wall_time());
        let (was_cut_off, may_forget) = (false, false);
        OpenJob {
            job,
            lane,
            was_cut_off,
            may_forget,
            since,
            next_poll,
            is_accepted,
            has_sent_cancel,
            succeeded,
            failures,
            ruled_out,
            likely_id,
        }
    }
}

pub struct Driver<'a> {
    pub arguments: &'a Arguments,
    pub calls: &'a OrdinaryCalls<'a>,
    pub store: &'a JobStore,
    /// The ids of the requests whose answers have been written.
    pub done: KeyCounter,
    pub counts: Counts,
    pub lanes: Vec<Lane>,
    lane_numbers: HashMap<Destination, usize>,
    pub jobs: Vec<OpenJob>,
    pub handoff: mpsc::UnboundedSender<Selection>,
    /// Held during a step that a signal should not cut short.
    pub uninterrupted: &'a Mutex<()>,
    deadline: Option<Deadline>,
    /// Set by `--cancel`, or once the deadline is near.
    pub is_cancelling: bool,
    /// The cost of the jobs that this run has settled.
    pub usd: f64,
    last_progress: (Time, String),
}

impl<'a> Driver<'a> {
    /// Validates the input, and reads what earlier runs have left. Sends nothing.
    pub async fn load(
        arguments: &'a Arguments,
        calls: &'a OrdinaryCalls<'a>,
        store: &'a JobStore,
        done: KeyCounter,
        handoff: mpsc::UnboundedSender<Selection>,
        uninterrupted: &'a Mutex<()>,
    ) -> anyhow::Result<Driver<'a>> {
        let (earlier, now) = (store.deadline()?, wall_time());
        let deadline = arguments.deadline.filter(|_| !arguments.cancel).map(|text| Deadline::new(text, earlier, now));
        let (counts, lanes, lane_numbers, jobs, usd) = Default::default();
        let mut driver = Driver {
            arguments,
            calls,
            store,
            done: KeyCounter::new()?,
            counts,
            lanes,
            lane_numbers,
            jobs,
            handoff,
            uninterrupted,
            deadline,
            is_cancelling: arguments.cancel,
            usd,
            last_progress: (now, String::new()),
        };
        let (unwritten, mut already_paid) = (calls.unwritten_answers(&done).await?, Selection::new()?);
        let add =
            |request: &Request, id: String, scan: &Scan| match unwritten.contains(&id)? && !store.is_submitted(&id)? {
                true => already_paid.add(&id).map(Ok),
                false => driver.add_pending(request, &id, scan),
            };
        let counts = match store.together(|| validate(calls.input, &done, add)) {
            Err(error) if arguments.cancel => {
                let BadInput { counts, .. } = error.downcast()?;
                say("cancelling, though the input has bad lines; `--check` lists them");
                counts
            }
            counts => counts?,
        };
        (driver.counts, driver.done) = (counts, done);
        let (jobs, input) = (store.jobs()?, calls.input.path.display());
        // An empty file is more likely a failed export than a wish to drop every request.
        ensure!(
            counts.total > 0 || arguments.cancel || !jobs.iter().any(Job::may_be_at_provider),
            "{input} has no requests, but this batch has open jobs; restore the input, or add --cancel to cancel them"
        );
        for name in &arguments.forget {
            ensure!(jobs.iter().any(|job| job.is_called(name)), "this batch has no job called {name}");
        }
        calls.output.clear_failures()?;
        driver.hand_over(already_paid);
        jobs.into_iter().try_for_each(|job| driver.resume(job))?;
        deadline.map_or(Ok(()), |deadline| store.set_deadline(&deadline))?;
        Ok(driver)
    }

    pub fn lane_for(&mut self, destination: &Destination) -> Result<usize, BatchError> {
        if !self.lane_numbers.contains_key(destination) {
            let client = Rc::new(Client::new(self.calls.engine, destination.clone())?);
            self.lane_numbers.insert(destination.clone(), self.lanes.len());
            self.lanes.push(Lane { client, pacing: Pacing::default() });
        }
        Ok(self.lane_numbers[destination])
    }

    fn add_pending(&mut self, request: &Request, id: &str, scan: &Scan) -> anyhow::Result<Result<(), BadLine>> {
        let placement = (self.arguments.via.is_some() && !self.arguments.cancel)
            .then(|| Placement::of(self.calls.engine, request, scan));
        let batchable = match placement {
            Some(Err(bad_line)) => return Ok(Err(bad_line)),
            Some(Ok(Placement { api: Err(reason), .. })) if !self.arguments.allows_ordinary_calls() => {
                return Ok(Err(needs_ordinary_call(&reason)));
            }
            Some(Ok(Placement { target, api: Ok(api) })) => {
                let destination = Destination { target, api };
                let (lane, body) = (self.lane_for(&destination)?, destination.body_of(request, scan));
                let client = &self.lanes[lane].client;
                let (weight, hold) = (client.protocol().weight(&body), client.account.hold_for(&scan.demand));
                Some(Batchable { lane, body, weight, hold })
            }
            _ => None,
        };
        self.store.add_pending(id, &request.custom_id, batchable).map(Ok)
    }

    /// When the jobs have to be cancelled to meet the deadline, given what is unanswered now.
    fn cutoff(&self) -> anyhow::Result<Option<Time>> {
        let Some(deadline) = self.deadline.filter(|_| !self.is_cancelling) else { return Ok(None) };
        let workloads = self.store.pending_by_lane()?.into_iter().map(|(lane, size)| {
            let client = &self.lanes[lane].client;
            // Gemini may return nothing for a cancelled job.
            let keeps_answers = !matches!(client.destination.api, BatchApi::Gemini(_));
            let jobs = self.jobs.iter().filter(|open| open.lane == lane && keeps_answers);
            let requests = size.requests.saturating_sub(jobs.map(|open| open.succeeded).sum()) as f64;
            let tokens = |tokens: u64| tokens as f64 * requests / size.requests as f64;
            let (input_tokens, output_tokens) = (tokens(size.input_tokens), tokens(size.output_tokens));
            Workload { requests, input_tokens, output_tokens, limits: client.account.rate_limits() }
        });
        Ok(Some(deadline.cutoff(&workloads.collect::<Vec<_>>(), self.calls.concurrency.get())))
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        if let Some((deadline, cutoff)) = self.deadline.zip(self.cutoff()?).filter(|(_, cutoff)| *cutoff > wall_time())
        {
            let margin = jiff::SignedDuration::from_secs(deadline.at.since(cutoff).round() as i64);
            let deadline = relative_time(deadline.at);
            say(format!(
                "the deadline is {deadline}; jobs still running {margin:#} before it give way to ordinary calls"
            ));
        } else if self.arguments.via.is_none() && !self.is_cancelling && !self.jobs.is_empty() {
            say("waiting for the jobs of an earlier run; add `--via batch-api --deadline 0` to cancel them instead");
        }
        loop {
            self.poll_due_jobs().await?;
            let cutoff = self.cutoff()?;
            if cutoff.is_some_and(|cutoff| cutoff <= wall_time()) {
                say("the deadline is near, so running jobs are cancelled and no more are created");
                for open in self.jobs.iter().filter(|open| matches!(open.job.stage, Stage::Creating(_))) {
                    say(format!("job {} may exist, so its requests wait until that is known", open.job.name));
                }
                self.is_cancelling = true;
                self.jobs.iter_mut().for_each(|open| open.next_poll = Time::default());
            }
            if !self.arguments.cancel {
                self.send_as_ordinary(if self.is_cancelling { Which::Waiting } else { Which::WaitingIn(None) })?;
            }
            let next_submission = self.submit_next_job().await?;
            let Some(next) = self.jobs.iter().map(|open| open.next_poll).chain(next_submission).min() else { break };
            self.show_progress();
            let pause = cutoff.map_or(next, |cutoff| cutoff.min(next)).since(wall_time()).min(MAX_SLEEP_SECS);
            tokio::time::sleep(Duration::from_secs_f64(pause)).await;
        }
        if self.usd > 0.0 {
            say(format!("the jobs that this run collected cost ${:.4}", self.usd));
        }
        Ok(())
    }

    async fn poll_due_jobs(&mut self) -> anyhow::Result<()> {
        for _ in 0..self.jobs.len() {
            let mut open = self.jobs.remove(0);
            if open.next_poll > wall_time() || self.poll(&mut open).await? {
                self.jobs.push(open);
            }
        }
        Ok(())
    }

    /// Takes a job one step further. Returns whether there is more to do for it in this run.
    async fn poll(&mut self, open: &mut OpenJob) -> anyhow::Result<bool> {
        let stepped = match open.job.stage.clone() {
            Stage::Settled => return self.clean_up(open).await,
            Stage::Preparing => self.settle_unrun(open).await,
            Stage::Creating(intent) => self.recover(open, &intent).await,
            Stage::Running { id } => self.follow(open, &id).await,
        };
        let (now, mut stepped) = (wall_time(), stepped.map_err(anyhow::Error::downcast::<BatchError>));
        match &stepped {
            Err(Ok(error))
                if open.may_forget && (!error.class.is_retryable() || open.failures >= FAILURES_TO_FORGET) =>
            {
                self.forget(open, error).await?;
                stepped = Ok(());
            }
            Ok(()) if std::mem::take(&mut open.may_forget) => {
                say(format!("job {} is not lost, so --forget does not apply; --cancel stops a job", open.job.name));
            }
            _ => {}
        }
        match stepped {
            Ok(()) if matches!(open.job.stage, Stage::Settled) => {
                open.failures = 0;
                return self.clean_up(open).await;
            }
            Ok(()) => (open.failures, open.next_poll) = (0, now + poll_interval(now.since(open.since))),
            Err(Ok(error)) if error.class.is_retryable() => {
                open.failures += 1;
                open.next_poll = now + backoff(open.failures, error.wait);
                say(format!("job {}: {error}; trying again {}", open.job.name, relative_time(open.next_poll + 1.0)));
            }
            Err(Ok(error)) => return self.set_aside(&open.job, &error).map(|()| false),
            Err(Err(local_error)) => return Err(local_error),
        }
        Ok(true)
    }

    fn show_progress(&mut self) {
        let (tally, now) = (self.calls.output.tally(), wall_time());
        let sum = |count: fn(&OpenJob) -> u64| self.jobs.iter().map(count).sum::<u64>();
        let text = format!(
            "{} of {} answered, {} failed; {} with {}, of which the provider has answered {}",
            self.counts.already_done + tally.answered,
            self.counts.total,
            tally.failed,
            counted(self.jobs.len() as u64, "job"),
            counted(sum(|open| open.job.size.requests), "request"),
            sum(|open| open.succeeded),
        );
        if now.since(self.last_progress.0) >= PROGRESS_INTERVAL_SECS && text != self.last_progress.1 {
            say(&text);
            self.last_progress = (now, text);
        }
    }
}
