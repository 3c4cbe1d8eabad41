//! The `tidegate tasks` commands that do what a program would: start runs, send events, follow progress and manage
//! schedules.

use anyhow::ensure;
use clap::Subcommand;
use serde_json::json;
use tidegate::tasks::binding::new_run_id;
use tidegate_engine::wall_time;
use tidegate_tasks::{Command, Json, Name, ProgressCursor, RunOptions, RunStore, ScheduleView, Start, checked_run_id};

use crate::text::{print, relative_time, sanitize, table};

#[derive(Subcommand)]
pub(super) enum ProgramAction {
    /// Start a run of a task, for a worker that has the task's code
    Start {
        task: String,
        /// The run's input, as JSON
        #[arg(value_parser = parse_json, default_value = "null", allow_negative_numbers = true)]
        input: Json,
        /// The run's id. Using it again starts nothing [default: a random one]
        #[arg(long)]
        id: Option<String>,
    },
    /// Send a run an event
    Send {
        run: String,
        event: String,
        /// The event's value, as JSON
        #[arg(value_parser = parse_json, default_value = "null", allow_negative_numbers = true)]
        value: Json,
        /// The event's id. Using it again sends nothing
        #[arg(long)]
        id: Option<String>,
    },
    /// Print the values that a run's steps emit, until the run ends
    Events {
        run: Name,
        /// Skip the values up to this number
        #[arg(long, value_name = "NUMBER", default_value_t = 0)]
        after: u64,
    },
    /// List schedules
    Schedules,
    /// Delete a schedule. Runs that it has started go on
    Unschedule { name: Name },
}

fn parse_json(text: &str) -> Result<Json, String> {
    Json::parse(text.into()).map_err(|problem| format!("it {problem}. Text needs quotes, as in '\"yes\"'"))
}

fn format_schedules(schedules: &[ScheduleView]) -> String {
    let row = |ScheduleView { name, task, cron, zone, last_run, next_at, .. }: &ScheduleView| {
        let (next, last) = (next_at.map(relative_time).unwrap_or_default(), last_run.as_deref().unwrap_or_default());
        [name.to_string(), task.to_string(), cron.clone(), zone.clone(), next, last.into()]
    };
    match schedules.is_empty() {
        true => "No schedules.".into(),
        false => table(["SCHEDULE", "TASK", "CRON", "ZONE", "NEXT", "LAST RUN"], schedules.iter().map(row)),
    }
}

async fn print_progress(store: &RunStore, run: &Name, after: u64, as_json: bool) -> anyhow::Result<()> {
    let mut cursor = Some(ProgressCursor::after(after));
    while let Some(from) = cursor {
        let page = store.progress(run, from).await?;
        for progress in &page.values {
            let line = match as_json {
                true => serde_json::to_string(progress)?,
                false => sanitize(&format!("{} {} {}", progress.number, progress.step, progress.value.as_str())),
            };
            print(false, &(), |()| line)?;
        }
        cursor = page.next_cursor();
    }
    Ok(())
}

impl ProgramAction {
    pub async fn run(self, store: &RunStore, as_json: bool) -> anyhow::Result<()> {
        match self {
            ProgramAction::Start { task, input, id } => {
                let id = checked_run_id(&id.unwrap_or_else(|| new_run_id(&task)))?;
                let is_new =
                    store.start(Start { id: id.clone(), run_options: RunOptions::by_name(&task)?, input }).await?;
                let said = if is_new { format!("Started {id}.") } else { format!("{id} was started before.") };
                print(as_json, &json!({"run": id, "new": is_new}), |_| sanitize(&said))
            }
            ProgramAction::Send { run, event, value, id } => {
                let receipt = store.command(&run, Command::send(&event, value, id.as_deref(), wall_time())?).await?;
                let said = if receipt.duplicate { "The run has had this event already." } else { "Sent." };
                print(as_json, &receipt, |_| said.into())
            }
            ProgramAction::Events { run, after } => print_progress(store, &run, after, as_json).await,
            ProgramAction::Schedules => {
                print(as_json, &store.schedule_views(wall_time()).await?, |schedules| format_schedules(schedules))
            }
            ProgramAction::Unschedule { name } => {
                ensure!(store.delete_schedule(&name).await?, "there is no schedule {name:?}");
                print(as_json, &json!({"deleted": name}), |_| "Deleted.".into())
            }
        }
    }
}
