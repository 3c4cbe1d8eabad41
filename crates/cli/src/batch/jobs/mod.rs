//! `--via batch-api`: sends requests as jobs at the providers' batch APIs.
//!
//! One loop, in `driver`, does all the work. `submit` creates jobs, `recover` finds those whose creation is in doubt,
//! and `collect` reads their results. Requests that need ordinary calls are handed to a second loop, in this module.

mod client;
mod collect;
mod deadline;
mod driver;
mod files;
mod job;
mod pacing;
mod recover;
mod resume;
mod settle;
mod store;
mod submit;

use std::time::Duration;

pub use deadline::DeadlineText;
use driver::Driver;
pub use store::JobStore;
use tidegate_tasks::KeyCounter;
use tokio::sync::{Mutex, mpsc};

use super::Arguments;
use super::ordinary::OrdinaryCalls;
use super::validate::Counts;
use crate::signals::StopSignals;
use crate::text::{counted, sanitize};

/// After a signal, how long a job that is being created or settled gets to finish that.
const STOP_GRACE: Duration = Duration::from_secs(10);

fn say(text: impl AsRef<str>) {
    eprintln!("tidegate: {}", sanitize(text.as_ref()));
}

/// Sends what is not `done`. The `bool` is `false` if a signal stopped the batch.
pub async fn run(arguments: &Arguments, calls: &OrdinaryCalls<'_>, done: KeyCounter) -> anyhow::Result<(Counts, bool)> {
    let store = JobStore::open(calls.state_dir)?;
    let result = run_with(&store, arguments, calls, done).await;
    let open = store.jobs()?.into_iter().filter(job::Job::may_be_at_provider);
    if let open @ 1.. = open.count() {
        let open = counted(open as u64, "job");
        say(format!("{open} left at the provider; run this command again to resume, or add --cancel to cancel"));
    }
    store.close(calls.state_dir)?;
    result
}

async fn run_with(
    store: &JobStore,
    arguments: &Arguments,
    calls: &OrdinaryCalls<'_>,
    done: KeyCounter,
) -> anyhow::Result<(Counts, bool)> {
    let ((handoff, mut selections), uninterrupted) = (mpsc::unbounded_channel(), Mutex::new(()));
    let driver = Driver::load(arguments, calls, store, done, handoff, &uninterrupted).await?;
    let (counts, mut stop_jobs, mut stop_calls) = (driver.counts, StopSignals::catch()?, StopSignals::catch()?);
    let jobs = async {
        let stopped = async {
            stop_jobs.requested().await;
            let finished = tokio::time::timeout(STOP_GRACE, uninterrupted.lock());
            tokio::select! { _ = finished => (), () = stop_jobs.requested() => () }
        };
        tokio::select! { biased; () = stopped => Ok(false), result = driver.run() => result.map(|()| true) }
    };
    let ordinary = async {
        while let Some(selection) = selections.recv().await {
            if !calls.send(&selection, &mut stop_calls).await? {
                return anyhow::Ok(false);
            }
        }
        Ok(true)
    };
    // If one loop fails, the other goes on, so that nothing that was paid for is dropped.
    let (jobs, ordinary) = tokio::join!(jobs, ordinary);
    Ok((counts, jobs? & ordinary?))
}
