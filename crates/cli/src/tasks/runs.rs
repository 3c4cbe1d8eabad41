//! `tidegate tasks`: lists, shows, retries, cancels and prunes runs.

use clap::{Args, Subcommand};
use tidegate_tasks::{Command, Filter, Name, RunDetail, RunStore, RunView, State, StepView};

use super::inbox::{format_item, indent};
use super::programs::ProgramAction;
use super::send::{DecisionArgs, Plan, PlannedCommand, send};
use super::{Connect, StoreArgs};
use crate::text::{print, relative_time, sanitize, table, truncate};

#[derive(Args)]
pub struct Runs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    store_args: StoreArgs,
}

#[derive(Args)]
struct RunFilterArgs {
    /// Only runs in this state: running, sleeping, needs_person, compensating, completed, failed or cancelled
    #[arg(long)]
    state: Option<State>,
    #[arg(long)]
    task: Option<Name>,
    /// Only runs whose id contains this
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Only the children of this run
    #[arg(long, value_name = "RUN")]
    parent: Option<Name>,
}

#[derive(Args)]
struct RunSelection {
    #[arg(value_name = "RUN", required_unless_present = "all", conflicts_with_all = ["state", "task", "search", "parent"])]
    runs: Vec<Name>,
    /// Select every run that matches the other options and that the command applies to
    #[arg(long, conflicts_with = "runs")]
    all: bool,
    #[command(flatten)]
    matching: RunFilterArgs,
    #[command(flatten)]
    decision: DecisionArgs,
}

#[derive(Subcommand)]
enum Action {
    /// List runs, newest first
    List {
        #[command(flatten)]
        matching: RunFilterArgs,
        #[arg(long, default_value_t = 100)]
        limit: u32,
        /// The last run of the previous page
        #[arg(long, value_name = "RUN")]
        after: Option<String>,
    },
    /// Show a run with its steps and inbox items
    Show { run: String },
    /// Retry a run's failed steps, or the run itself if it has failed and nothing was undone
    Retry(RunSelection),
    /// Stop a run, and undo the steps that can be undone
    Cancel(RunSelection),
    #[command(flatten)]
    Program(ProgramAction),
    /// Delete the journals and results of runs that have ended. Their ids are kept, so they cannot run again
    Prune {
        /// Only runs that ended at least this long ago, such as 30d or 12h
        #[arg(long, value_name = "AGE", default_value = "30d", value_parser = parse_age)]
        older_than: f64,
        #[command(flatten)]
        decision: DecisionArgs,
    },
}

/// Parses an age into seconds. A bare number other than zero is rejected: it could mean days or seconds, and pruning
/// cannot be undone.
fn parse_age(text: &str) -> Result<f64, &'static str> {
    let has_unit = text.parse::<f64>().ok().is_none_or(|number| number == 0.0);
    tidegate_wire::seconds_in(text).filter(|_| has_unit).ok_or("expected a duration with its unit, such as 30d or 12h")
}

impl RunFilterArgs {
    fn filter(&self, limit: u32) -> Filter {
        let (task, search, parent) = (self.task.clone(), self.search.clone(), self.parent.clone());
        Filter { state: self.state, task, search, parent, after: None, limit: Some(limit) }
    }
}

impl RunSelection {
    async fn send(&self, store: &RunStore, command: Command, as_json: bool) -> anyhow::Result<()> {
        let (is_cancel, mut runs) = (matches!(command, Command::Cancel(_)), self.runs.clone());
        if self.all {
            // Cancelled runs are retried only with an explicit `--state cancelled`.
            let states: &[State] = match is_cancel {
                true => &[State::Running, State::Sleeping, State::NeedsPerson],
                false => &[State::NeedsPerson, State::Failed],
            };
            for state in self.matching.state.as_ref().map_or(states, std::slice::from_ref) {
                let found = store.list(Filter { state: Some(*state), ..self.matching.filter(u32::MAX) }).await?;
                runs.extend(found.into_iter().map(|run| run.id));
            }
        }
        let mut commands = Vec::new();
        for run in runs {
            let RunDetail { on_cancel, retry_refusal, .. } = store.show(&run).await?;
            let is_applicable = if is_cancel { on_cancel.is_some() } else { retry_refusal.is_none() };
            if is_applicable || !self.all {
                let warning = on_cancel.filter(|_| is_cancel);
                commands.push(PlannedCommand { run, command: command.clone(), warning });
            }
        }
        send(store, Plan { commands, is_bulk: self.all }, &self.decision, as_json).await
    }
}

fn format_state(run: &RunView) -> String {
    let waiting = if run.waiting_for_worker { ", waiting for a worker" } else { "" };
    format!("{}{waiting}", run.state)
}

fn format_list(runs: &[RunView], limit: u32) -> String {
    if runs.is_empty() {
        return "No runs.".into();
    }
    let row = |run: &RunView| {
        let note = if run.pruned { "pruned".into() } else { truncate(run.error.as_deref().unwrap_or_default(), 80) };
        [run.id.to_string(), run.task.to_string(), format_state(run), relative_time(run.updated_at), note]
    };
    let more = if runs.len() == limit as usize { "There may be more; see --limit and --after." } else { "" };
    table(["RUN", "TASK", "STATE", "UPDATED", ""], runs.iter().map(row)) + more
}

fn step_row(step: &StepView) -> [String; 5] {
    let status = step.due.map_or(step.status.clone(), |due| format!("{}, due {}", step.status, relative_time(due)));
    let outcome = step.result.as_ref().map(|result| result.as_str()).or(step.error.as_deref()).unwrap_or_default();
    let kind = step.function.as_ref().map_or(step.kind.clone(), |function| format!("{} {function}", step.kind));
    let attempts = if step.attempts == 0 { String::new() } else { step.attempts.to_string() };
    [step.step.to_string(), kind, status, attempts, truncate(outcome, 80)]
}

fn format_detail(RunDetail { run, input, result, steps, items, stopping, .. }: &RunDetail) -> String {
    let cost = steps.iter().filter_map(|step| step.cost).reduce(|sum, cost| sum + cost);
    let fields = [
        ("run", Some(run.id.to_string())),
        ("task", Some(run.task.to_string())),
        ("parent", run.parent.as_ref().map(ToString::to_string)),
        ("state", Some(format!("{}{}", format_state(run), if run.pruned { ", and pruned" } else { "" }))),
        ("stopping", stopping.clone()),
        ("started", Some(relative_time(run.created_at))),
        ("cost", cost.map(|cost| format!("${cost:.4}"))),
        ("input", (!run.pruned).then(|| truncate(input.as_str(), 300))),
        ("result", result.as_ref().map(|result| truncate(result.as_str(), 300))),
        ("error", run.error.clone()),
    ];
    let format_field = |(name, value): (&str, Option<String>)| Some(format!("{name:9}{}\n", sanitize(&value?)));
    let mut sections: Vec<String> = vec![fields.into_iter().filter_map(format_field).collect()];
    if !steps.is_empty() {
        sections.push(table(["STEP", "KIND", "STATUS", "ATTEMPTS", ""], steps.iter().map(step_row)));
    }
    let traceback = |step: &StepView| Some(format!("{}\n{}", sanitize(&step.step), indent(step.traceback.as_ref()?)));
    sections.extend(steps.iter().filter(|step| step.status == "failed").filter_map(traceback));
    sections.extend(items.iter().map(|item| format_item(item, true)));
    sections.join("\n")
}

impl Runs {
    pub async fn run(self, connect: Connect<'_>) -> anyhow::Result<()> {
        let store = self.store_args.open(connect).await?;
        let as_json = self.store_args.json;
        match self.action {
            Action::List { matching, limit, after } => {
                let filter = Filter { after: after.map(Into::into), ..matching.filter(limit) };
                print(as_json, &store.list(filter).await?, |runs| format_list(runs, limit))
            }
            Action::Show { run } => print(as_json, &store.show(&run).await?, format_detail),
            Action::Retry(runs) => runs.send(&store, Command::Retry(runs.decision.signature()?), as_json).await,
            Action::Cancel(runs) => runs.send(&store, Command::Cancel(runs.decision.signature()?), as_json).await,
            Action::Program(action) => action.run(&store, as_json).await,
            Action::Prune { older_than, decision } => {
                let RunStore::Sql(client) = store else {
                    anyhow::bail!("Temporal deletes runs itself, after its namespace's retention")
                };
                let count = client.prune(older_than, &decision.signature()?)?;
                print(as_json, &serde_json::json!({"pruned": count}), |_| format!("Pruned {count} of the runs."))
            }
        }
    }
}
