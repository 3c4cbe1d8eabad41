//! Finds out whether the provider created a job whose id never arrived, after a kill, a lost reply or a server error.
//!
//! The account may have other people's jobs in it. None is taken for ours, and so none is cancelled, without proof.

use tidegate_engine::wall_time;
use tidegate_policy::Class;
use tidegate_wire::batch_api::{BatchError, JobState, JobStatus};

use super::client::{self, Client, unexpected_reply};
use super::driver::{Driver, OpenJob};
use super::job::{Intent, Job, Stage};
use super::say;
use crate::batch::failure::Failure;

/// A provider's listing may be this many seconds out of order.
const ORDER_SLACK_SECS: f64 = 60.0;

/// The jobs in the account that could be ours.
async fn candidates(client: &Client, job: &Job, intent: &Intent) -> client::Result<Vec<JobStatus>> {
    let (mut found, mut cursor) = (Vec::new(), None);
    loop {
        let (page, next) = client.list(cursor.as_deref()).await?;
        for listed in page {
            if let Some((newest_id, newest_time)) = &intent.newest {
                let lead = listed.created.map_or(0.0, |created| created - *newest_time);
                if lead < -ORDER_SLACK_SECS {
                    return Ok(found);
                } else if lead < 0.0 || listed.id == *newest_id {
                    continue;
                }
            }
            match &listed.label {
                Some(label) if *label == job.name || Some(label) == job.file.as_ref() => return Ok(vec![listed]),
                None if job.file.is_none() && listed.requests == job.size.requests => found.push(listed),
                _ => {}
            }
        }
        match next {
            None => return Ok(found),
            next if next == cursor => return Err(unexpected_reply()),
            next => cursor = next,
        }
    }
}

/// Whether a candidate is our job. `None` if that cannot be known until it has ended.
async fn is_ours(client: &Client, job: &Job, candidate: &JobStatus) -> client::Result<Option<bool>> {
    if candidate.label.is_some() {
        return Ok(Some(true));
    }
    let Some(path) = candidate.results.first().filter(|_| candidate.state != JobState::Running) else {
        return Ok(None);
    };
    let line = client.download(path).await?.next().await?.unwrap_or_default();
    let result = client.protocol().read_result(&line).ok_or_else(unexpected_reply)?;
    Ok(Some(job.request_id_of(&result.key).is_some()))
}

impl Driver<'_> {
    pub async fn recover(&mut self, open: &mut OpenJob, intent: &Intent) -> anyhow::Result<()> {
        let client = self.lanes[open.lane].client.clone();
        let has_waited = wall_time().since(open.since) >= self.arguments.lost_job_wait;
        let mut undecided = None;
        for candidate in candidates(&client, &open.job, intent).await? {
            let is_followed =
                |other: &OpenJob| matches!(&other.job.stage, Stage::Running { id } if *id == candidate.id);
            if open.ruled_out.contains(&candidate.id) || self.jobs.iter().any(is_followed) {
                continue;
            }
            match is_ours(&client, &open.job, &candidate).await? {
                Some(true) => return self.start_following(open, candidate.id, "found"),
                Some(false) => _ = open.ruled_out.insert(candidate.id),
                None => undecided = Some(candidate.id),
            }
        }
        if let Some(id) = undecided {
            if open.likely_id.replace(id.clone()).is_none() {
                let name = &open.job.name;
                say(format!(
                    "job {name} is probably {id}; only its results can prove that, so it is left to run to its end"
                ));
            }
        } else if open.job.account != client.account.identity() {
            // A listing made with another key proves nothing.
            let message = "it may have been created with another address or API key than this run has";
            return Err(BatchError::new(Class::Auth, message).into());
        } else if has_waited {
            say(format!("job {} was not created", open.job.name));
            // A server that refuses a large request before it has all of it may just close the connection.
            let pacing = &mut self.lanes[open.lane].pacing;
            if open.was_cut_off {
                pacing.too_large(open.job.size.requests);
            }
            pacing.job_ended(false);
            self.count_try(&open.job, &Failure::new("failed", "the provider failed to create a job"))?;
            self.settle_unrun(open).await?;
        }
        Ok(())
    }
}
