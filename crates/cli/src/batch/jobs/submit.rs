//! Creates jobs from the waiting requests.

use std::hash::{BuildHasher, RandomState};

use tidegate_engine::{Refusal, wall_time};
use tidegate_policy::{Class, Time};
use tidegate_wire::batch_api::{BatchError, JobState};

use super::client::{CreateError, json_body, refused};
use super::driver::{Driver, OpenJob};
use super::files::Spool;
use super::job::{Intent, Job, Size, Stage};
use super::say;
use crate::text::counted;

impl Driver<'_> {
    /// Creates one job if a lane is ready for it. Returns when to call this again, if any requests still wait.
    pub async fn submit_next_job(&mut self) -> anyhow::Result<Option<Time>> {
        let mut waiting = Vec::new();
        for lane in (0..self.lanes.len()).filter(|_| !self.is_cancelling) {
            // Until the provider has accepted the last job, it is not known how large the next can be.
            let is_undecided = |open: &OpenJob| {
                open.lane == lane && !open.is_accepted && matches!(open.job.stage, Stage::Running { .. })
            };
            if !self.jobs.iter().any(is_undecided) && self.store.has_waiting(lane)? {
                waiting.push((self.lanes[lane].pacing.not_before, lane));
            }
        }
        let Some((not_before, lane)) = waiting.into_iter().min() else { return Ok(None) };
        if not_before <= wall_time() {
            self.submit(lane).await?;
        }
        Ok(Some(not_before))
    }

    async fn submit(&mut self, lane: usize) -> anyhow::Result<()> {
        let client = &self.lanes[lane].client;
        let mut job = Job {
            name: format!("tidegate-{:016x}", RandomState::new().hash_one(std::process::id())),
            destination: client.destination.clone(),
            account: client.account.identity(),
            size: Size::default(),
            stage: Stage::Preparing,
            may_have_file: false,
            file: None,
            is_cancelled: false,
        };
        self.store.fill(&mut job, lane, self.lanes[lane].pacing.max_requests, client.protocol().limits())?;
        let mut open = OpenJob::new(job, lane);
        if let Err(error) = self.create(&mut open).await {
            let errors = [error.downcast::<BatchError>()?];
            self.handle_refusal(&open, &errors)?;
            self.settle_unrun(&mut open).await?;
        }
        open.since = wall_time();
        self.jobs.push(open);
        Ok(())
    }

    /// A `BatchError` means that the provider has not created the job.
    async fn create(&mut self, open: &mut OpenJob) -> anyhow::Result<()> {
        let (client, job) = (self.lanes[open.lane].client.clone(), &mut open.job);
        client.account.open_job(&job.name, job.max_cost()).await.map_err(|refusal| self.over_budget(refusal))?;
        let spool = Spool::write(job, self.store, self.calls.state_dir)?;
        let mut newest = None;
        if let Some(path) = client.protocol().files_path() {
            job.may_have_file = true;
            self.store.save(job)?;
            job.file = Some(client.upload(&path, &job.name, &spool).await?);
        } else {
            // A job with inline requests has no label, so it is looked for among the jobs that come after this one.
            newest = client.list(None).await?.0.into_iter().next().and_then(|job| Some((job.id, job.created?)));
        }
        let body = match job.file.as_ref().and_then(|file| client.protocol().create_body(&job.name, file)) {
            Some(json) => json_body(&json),
            None => spool.whole()?,
        };
        let _uninterrupted = self.uninterrupted.lock().await;
        job.stage = Stage::Creating(Intent { newest });
        self.store.save(job)?;
        match client.create(body).await {
            Ok(status) => {
                self.start_following(open, status.id, "created")?;
                if status.state == JobState::Running {
                    self.note_accepted(open);
                }
            }
            Err(CreateError { error, may_exist: true }) => {
                say(format!("job {} may or may not have been created, so it is being looked for: {error}", job.name));
                open.was_cut_off = error.reply.is_none();
                self.lanes[open.lane].pacing.failed(error.wait, wall_time());
            }
            Err(CreateError { error, .. }) => return Err(error.into()),
        }
        Ok(())
    }

    /// A `Deadline` means that other work holds what is left of a budget, and may not use it all.
    fn over_budget(&self, refusal: Refusal) -> BatchError {
        let mut error = BatchError { lacks_room: refusal.class == Class::Deadline, ..refused(refusal) };
        if error.lacks_room && self.jobs.iter().any(|open| open.job.may_be_at_provider()) {
            error.message = "the budget has no room for it while this batch's other jobs hold their worst case".into();
            error.wait = None;
        }
        error
    }

    /// Stores the id that the provider has for a job. `how` says how we came by it.
    pub fn start_following(&self, open: &mut OpenJob, id: String, how: &str) -> anyhow::Result<()> {
        let (requests, job) = (counted(open.job.size.requests, "request"), &mut open.job);
        let text = format!("job {} {how} as {id}, with {requests} for {}", job.name, job.destination);
        job.stage = Stage::Running { id };
        self.store.save(job)?;
        say(text);
        Ok(())
    }

    pub fn note_accepted(&mut self, open: &mut OpenJob) {
        if !std::mem::replace(&mut open.is_accepted, true) {
            self.lanes[open.lane].pacing.accepted(open.job.size.requests);
        }
    }
}
