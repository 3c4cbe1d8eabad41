//! Starts the runs of cron schedules. Every worker does so for its own tasks, and run ids keep them from doubling.

use std::collections::HashMap;
use std::time::Duration;

use tidegate_engine::wall_time;
use tidegate_policy::Time;
use tidegate_tasks::{Error, Name, RunStore, Schedule};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

use super::backend::with_store;
use crate::runtime;

/// How soon a schedule that another process has stored is noticed.
const RELOAD_INTERVAL: Duration = Duration::from_secs(10);

/// A handle to the background task that starts scheduled runs.
pub struct Scheduler(mpsc::UnboundedSender<Name>);

impl Scheduler {
    /// Starts the runs of `tasks` until `closed` completes.
    pub(super) fn start(store: RunStore, tasks: Vec<Name>, closed: impl Future + Send + 'static) -> Scheduler {
        let (sender, changed) = mpsc::unbounded_channel();
        if let Some(runtime) = runtime::handle().ok().filter(|_| !tasks.is_empty()) {
            let timetable = Timetable { store, tasks, due: HashMap::new() };
            runtime.spawn(async {
                tokio::select! { _ = closed => {}, () = timetable.run(changed) => {} }
            });
        }
        Scheduler(sender)
    }

    /// Reads a schedule that this process has just stored.
    pub(super) fn reload(&self, name: Name) {
        let _ = self.0.send(name);
    }
}

struct Timetable {
    store: RunStore,
    tasks: Vec<Name>,
    /// When each schedule next needs a run.
    due: HashMap<Name, Time>,
}

impl Timetable {
    /// Reads all schedules, or the named one.
    async fn load(&mut self, name: Option<Name>) -> Result<(), Error> {
        let schedules = with_store(self.store.clone(), async move |store| store.schedules(name.as_ref()).await).await?;
        self.note_due_times(&schedules);
        Ok(())
    }

    /// Each schedule comes with the time for which it last started a run.
    fn note_due_times(&mut self, schedules: &[(Schedule, Option<Time>)]) {
        let now = wall_time();
        for (schedule, fired) in schedules.iter().filter(|(each, _)| self.tasks.contains(&each.run_options.task)) {
            let due = schedule.due_run(*fired, now).map(|(_, time)| time).or_else(|| schedule.next_after(now));
            self.due.extend(due.map(|due| (schedule.name.clone(), due)));
        }
    }

    async fn start_due_runs(&mut self) -> Result<(), Error> {
        let now = wall_time();
        for (name, _) in self.due.extract_if(|_, due| *due <= now).collect::<Vec<_>>() {
            let start = async move |store: RunStore| store.start_scheduled_run(&name, now).await;
            let schedule = with_store(self.store.clone(), start).await?;
            self.note_due_times(schedule.as_slice());
        }
        Ok(())
    }

    /// After an error, the next reload finds the runs that are still due.
    async fn run(mut self, mut changed: mpsc::UnboundedReceiver<Name>) {
        let (mut next_reload, mut changed_name, mut was_failing) = (Instant::now(), None, false);
        loop {
            let result = async {
                if Instant::now() >= next_reload {
                    next_reload = Instant::now() + RELOAD_INTERVAL;
                    self.load(None).await?;
                }
                if changed_name.is_some() {
                    self.load(changed_name.take()).await?;
                }
                self.start_due_runs().await
            };
            let result = result.await;
            if let (Err(error), false) = (&result, std::mem::replace(&mut was_failing, result.is_err())) {
                tracing::warn!("scheduled runs cannot start, because the store fails: {error}");
            }
            let until_due = self.due.values().min().map(|due| Duration::from_secs_f64(due.since(wall_time())));
            match timeout(until_due.unwrap_or(Duration::MAX).min(next_reload - Instant::now()), changed.recv()).await {
                Ok(None) => return,
                received => changed_name = received.ok().flatten(),
            }
        }
    }
}
