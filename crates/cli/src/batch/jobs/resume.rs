//! Takes up the jobs of an earlier run, and deals with those that cannot be collected.

use tidegate_wire::batch_api::BatchError;

use super::driver::{Driver, OpenJob};
use super::job::Job;
use super::say;
use super::store::Which;
use crate::batch::destination::Destination;
use crate::batch::failure::Failure;
use crate::text::counted;

fn say_forgotten(job: &Job, error: &BatchError) {
    let (name, requests) = (&job.name, counted(job.size.requests, "request"));
    say(format!("forgetting job {name}, so what is unanswered of its {requests} is paid for again: {error}"));
}

impl Driver<'_> {
    pub fn resume(&mut self, mut job: Job) -> anyhow::Result<()> {
        let may_forget = self.arguments.forget.iter().any(|name| job.is_called(name));
        match self.lane_for(&job.destination).or_else(|error| self.renamed_lane(&job).ok_or(error)) {
            Ok(lane) => {
                job.destination = self.lanes[lane].client.destination.clone();
                self.jobs.push(OpenJob { may_forget, ..OpenJob::new(job, lane) });
            }
            Err(error) if may_forget => {
                say_forgotten(&job, &error);
                self.store.release(&job.name)?;
                self.store.remove(&job.name)?;
            }
            Err(mut error) => {
                error.message += " in this run's configuration";
                self.set_aside(&job, &error)?;
            }
        }
        Ok(())
    }

    /// The lane of a provider that has the job's address and API key under another name.
    fn renamed_lane(&mut self, job: &Job) -> Option<usize> {
        let Destination { target, api } = &job.destination;
        let by_model = self.calls.engine.first_target(&api.endpoint(), &target.model).ok().map(|(target, _)| target);
        let in_use = self.lanes.iter().map(|lane| lane.client.destination.target.clone());
        in_use.chain(by_model).collect::<Vec<_>>().into_iter().find_map(|mut other| {
            other.model.clone_from(&target.model);
            let lane = self.lane_for(&Destination { target: other, api: api.clone() }).ok()?;
            (self.lanes[lane].client.account.identity() == job.account).then_some(lane)
        })
    }

    /// Keeps a job for a later run. The provider may have it, so its requests are not sent again.
    pub fn set_aside(&self, job: &Job, error: &BatchError) -> anyhow::Result<()> {
        let name = &job.name;
        say(format!(
            "job {name} cannot be collected: {error}. Run this again with the provider's name, address and API key \
             that created it, or add `--forget {name}` to pay for its requests again"
        ));
        let failure = Failure::new("job_unavailable", format!("job {name} cannot be collected: {error}"));
        self.fail(Which::InJob(name, 0), &failure)
    }

    /// Gives up on a job at the user's request. It may have run, so it is charged as if it had.
    pub async fn forget(&mut self, open: &mut OpenJob, error: &BatchError) -> anyhow::Result<()> {
        say_forgotten(&open.job, error);
        let mut bill = self.lanes[open.lane].client.account.new_bill(open.job.average_usage());
        bill.add_lost_answers(open.job.size.requests);
        self.settle(open, bill).await
    }
}
