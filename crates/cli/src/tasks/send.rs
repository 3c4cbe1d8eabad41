//! Sends commands to one or more runs. Asks for confirmation first if a command could repeat or undo a side effect.

use std::io::IsTerminal;

use anyhow::ensure;
use clap::Args;
use futures_util::{StreamExt, stream};
use tidegate_tasks::{Attribution, Command, Name, Receipt, RunStore};

use crate::text::{print, sanitize};

const MAX_COMMANDS_IN_FLIGHT: usize = 32;
const MAX_WARNINGS_SHOWN: usize = 10;

#[derive(Args)]
pub(super) struct DecisionArgs {
    /// Who made the decision, for the audit trail [default: the current user]
    #[arg(long, value_name = "NAME")]
    by: Option<String>,
    /// The reason, for the audit trail
    #[arg(long, value_name = "TEXT")]
    why: Option<String>,
    /// Do not ask for confirmation before repeating a side effect or undoing steps
    #[arg(long, short)]
    yes: bool,
}

impl DecisionArgs {
    pub fn signature(&self) -> anyhow::Result<Attribution> {
        let user = || std::env::var("USER").ok().filter(|user| !user.is_empty());
        let by = self.by.clone().or_else(user);
        let by = by.unwrap_or_else(|| format!("user {}", rustix::process::getuid().as_raw()));
        Ok(Attribution::new(&by, self.why.clone())?)
    }
}

pub(super) struct PlannedCommand {
    pub run: Name,
    pub command: Command,
    /// Describes what the command may repeat or undo.
    pub warning: Option<String>,
}

pub(super) struct Plan {
    pub commands: Vec<PlannedCommand>,
    /// Whether the runs were selected with `--all`, and not by id.
    pub is_bulk: bool,
}

/// Prints the plan's warnings, and asks for confirmation on a terminal. Without a terminal, commands for runs given by
/// id are sent, but `--all` needs `--yes`, because a script cannot review which runs match.
fn confirm(Plan { commands, is_bulk }: &Plan, args: &DecisionArgs) -> anyhow::Result<()> {
    let warnings: Vec<_> = commands.iter().filter_map(|each| Some((&each.run, each.warning.as_ref()?))).collect();
    for (run, warning) in warnings.iter().take(MAX_WARNINGS_SHOWN) {
        eprintln!("{}: {}", sanitize(run), sanitize(&warning.replace('\n', " ")));
    }
    if warnings.len() > MAX_WARNINGS_SHOWN {
        eprintln!("There are {} more like these.", warnings.len() - MAX_WARNINGS_SHOWN);
    }
    if warnings.is_empty() || args.yes {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        ensure!(!is_bulk, "nothing was done; add --yes to go ahead");
        return Ok(());
    }
    eprint!("Go ahead? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "nothing was done");
    Ok(())
}

fn describe(Receipt { run, state, early, waiting_for_worker, .. }: &Receipt) -> String {
    sanitize(&match (early, waiting_for_worker) {
        (true, _) => format!("{run} has not asked that yet. The answer is kept until it does."),
        (_, true) => format!("Recorded. {run} is waiting for a worker."),
        _ => format!("Recorded. {run} is now `{state}`."),
    })
}

/// Confirms and sends the planned commands. If one run refuses its command, the other commands are still sent.
pub(super) async fn send(store: &RunStore, plan: Plan, args: &DecisionArgs, as_json: bool) -> anyhow::Result<()> {
    confirm(&plan, args)?;
    if let ([PlannedCommand { run, command, .. }], false) = (&plan.commands[..], plan.is_bulk) {
        return print(as_json, &store.command(run, command.clone()).await?, describe);
    }
    let (count, mut receipts) = (plan.commands.len(), Vec::new());
    let send_one = async |PlannedCommand { run, command, .. }| (store.command(&run, command).await, run);
    let mut results = stream::iter(plan.commands).map(send_one).buffered(MAX_COMMANDS_IN_FLIGHT);
    while let Some((sent, run)) = results.next().await {
        match sent {
            Ok(receipt) => receipts.push(receipt),
            Err(error) => eprintln!("{}", sanitize(&format!("{run}: {error}"))),
        }
    }
    print(as_json, &receipts, |receipts| match receipts.is_empty() {
        true => "Nothing was changed.".into(),
        false => receipts.iter().map(describe).collect::<Vec<_>>().join("\n"),
    })?;
    ensure!(receipts.len() == count, "{} of {count} were refused", count - receipts.len());
    Ok(())
}
