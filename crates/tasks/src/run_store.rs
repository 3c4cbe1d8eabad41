//! One interface for inspecting runs and sending them commands, in a database or on Temporal.

use std::io::Write;
use std::time::Duration;

use tidegate_policy::Time;
use tokio::sync::broadcast;
use tokio::time::{Instant, sleep, timeout};

use crate::chain::Head;
use crate::error::OUTAGE_TIMEOUT;
use crate::sql::SqlClient;
use crate::temporal::TemporalClient;
use crate::{
    AuditReport, Command, Error, Filter, Inbox, ItemFilter, Name, ProgressCursor, ProgressPage, Receipt, RunDetail,
    RunView, Schedule, ScheduleView, Start,
};

/// A reader with nothing new gets an empty page after this long, so that it can keep its own connection open.
const MAX_PROGRESS_WAIT: Duration = Duration::from_secs(10);
/// The pause between reads of a run's progress grows from the first of these to the second while nothing is new.
const SQLITE_PAUSES: [Duration; 2] = [Duration::from_millis(15), Duration::from_millis(200)];
const TEMPORAL_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];
/// Postgres announces progress, so it is polled only in case a notice is lost.
const POSTGRES_PAUSES: [Duration; 2] = [Duration::from_secs(1); 2];

/// With a database, every method but `progress` blocks, although it is `async`.
#[derive(Clone)]
pub enum RunStore {
    Sql(SqlClient),
    Temporal(TemporalClient),
}

async fn until_changed(changes: &mut Option<broadcast::Receiver<Name>>, run: &Name) {
    match changes {
        Some(changes) => while changes.recv().await.is_ok_and(|changed| changed != *run) {},
        None => std::future::pending().await,
    }
}

impl RunStore {
    /// Creates a run for any worker to claim. Returns whether it is new.
    pub async fn start(&self, start: Start) -> Result<bool, Error> {
        match self {
            RunStore::Sql(client) => client.start(&start),
            RunStore::Temporal(client) => client.start(start).await,
        }
    }

    async fn read_progress(&self, run: Name, cursor: ProgressCursor) -> Result<ProgressPage, Error> {
        match self.clone() {
            RunStore::Sql(client) => {
                let read = tokio::task::spawn_blocking(move || client.progress(&run, cursor)).await;
                read.map_err(|error| Error::Store(error.to_string()))?
            }
            RunStore::Temporal(client) => client.progress(&run, cursor).await,
        }
    }

    /// Waits for the run's next page of progress, or for its end. The page may be empty. Needs Tokio.
    pub async fn progress(&self, run: &Name, mut cursor: ProgressCursor) -> Result<ProgressPage, Error> {
        let mut changes = if let RunStore::Sql(client) = self { client.subscribe() } else { None };
        let [mut pause, max_pause] = match self {
            RunStore::Sql(_) if changes.is_some() => POSTGRES_PAUSES,
            RunStore::Sql(_) => SQLITE_PAUSES,
            RunStore::Temporal(_) => TEMPORAL_PAUSES,
        };
        let began = Instant::now();
        loop {
            match self.read_progress(run.clone(), cursor).await {
                Ok(page) if page.values.is_empty() && page.ended.is_none() && began.elapsed() < MAX_PROGRESS_WAIT => {
                    cursor = page.next;
                    let _ = timeout(pause, until_changed(&mut changes, run)).await;
                }
                Err(Error::Store(_)) if began.elapsed() < OUTAGE_TIMEOUT => sleep(max_pause).await,
                page => return page,
            }
            pause = pause.mul_f64(1.25).min(max_pause);
        }
    }

    /// All schedules, or the one with this name, each with the time for which it last started a run.
    pub async fn schedules(&self, name: Option<&Name>) -> Result<Vec<(Schedule, Option<Time>)>, Error> {
        match self {
            RunStore::Sql(client) => client.schedules(name),
            RunStore::Temporal(client) => client.schedules(name).await,
        }
    }

    pub async fn schedule_views(&self, now: Time) -> Result<Vec<ScheduleView>, Error> {
        let mut schedules = self.schedules(None).await?;
        schedules.sort_by(|(left, _), (right, _)| left.name.cmp(&right.name));
        Ok(schedules.into_iter().map(|(schedule, fired)| schedule.view(fired, now)).collect())
    }

    /// Stores a schedule, in place of any with the same name.
    pub async fn put_schedule(&self, mut schedule: Schedule) -> Result<(), Error> {
        if let Some((old, _)) = self.schedules(Some(&schedule.name)).await?.pop() {
            schedule = schedule.replacing(&old);
            if schedule == old {
                return Ok(());
            }
        }
        match self {
            RunStore::Sql(client) => client.put_schedule(&schedule),
            RunStore::Temporal(client) => client.put_schedule(&schedule).await,
        }
    }

    /// Returns whether there was such a schedule.
    pub async fn delete_schedule(&self, name: &Name) -> Result<bool, Error> {
        match self {
            RunStore::Sql(client) => client.delete_schedule(name),
            RunStore::Temporal(client) => client.delete_schedule(name).await,
        }
    }

    /// Starts the schedule's run if one is due. The schedule is read again, since it may have been changed or deleted.
    /// Returns it as `schedules` now would.
    pub async fn start_scheduled_run(&self, name: &Name, now: Time) -> Result<Option<(Schedule, Option<Time>)>, Error> {
        let Some((schedule, fired)) = self.schedules(Some(name)).await?.pop() else { return Ok(None) };
        let Some((start, time)) = schedule.due_run(fired, now) else { return Ok(Some((schedule, fired))) };
        match self.start(start).await {
            // Another worker has started this run with the schedule's previous input.
            Ok(_) | Err(Error::Conflict(_)) => {}
            Err(error) => return Err(error),
        }
        match self {
            RunStore::Sql(client) => client.mark_fired(name, time)?,
            RunStore::Temporal(client) => client.mark_fired(name, time).await?,
        }
        Ok(Some((schedule, Some(time))))
    }

    pub async fn list(&self, filter: Filter) -> Result<Vec<RunView>, Error> {
        match self {
            RunStore::Sql(client) => client.list(&filter),
            RunStore::Temporal(client) => client.list(filter).await,
        }
    }

    pub async fn show(&self, run: &str) -> Result<RunDetail, Error> {
        match self {
            RunStore::Sql(client) => client.show(run),
            RunStore::Temporal(client) => client.show(&run.into()).await,
        }
    }

    pub async fn inbox(&self, filter: &ItemFilter) -> Result<Inbox, Error> {
        match self {
            RunStore::Sql(client) => client.inbox(filter),
            RunStore::Temporal(client) => client.inbox(filter).await,
        }
    }

    pub async fn command(&self, run: &str, command: Command) -> Result<Receipt, Error> {
        match self {
            RunStore::Sql(client) => client.command(run, command),
            RunStore::Temporal(client) => client.command(&run.into(), command).await,
        }
    }

    pub async fn export(&self, run: Option<&str>, output: &mut dyn Write) -> Result<(), Error> {
        match self {
            RunStore::Sql(client) => client.export(run, output),
            RunStore::Temporal(client) => client.export(run, output).await,
        }
    }

    pub async fn verify(&self, exported: &[(Name, Head)], report: &mut AuditReport) -> Result<(), Error> {
        match self {
            RunStore::Sql(client) => client.verify(exported, report),
            RunStore::Temporal(client) => client.verify(exported, report).await,
        }
    }
}
