//! `tidegate inbox`: lists the inbox items (runs that wait for a person), and records decisions on them.

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use tidegate_tasks::{Answer, Choice, Command, Item, ItemFilter, Json, Name, Reason, RunStore};

use super::send::{DecisionArgs, Plan, PlannedCommand, send};
use super::{Connect, StoreArgs};
use crate::text::{print, relative_time, sanitize, truncate};

#[derive(Args)]
pub struct Inbox {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    store_args: StoreArgs,
    /// Only the items of this task
    #[arg(long, global = true)]
    task: Option<Name>,
    /// Only the items with this reason: question, failed, in_doubt, undo_approval, undo_failed, parked or damaged
    #[arg(long, global = true)]
    reason: Option<Reason>,
    /// Only the items of runs whose id contains this
    #[arg(long, value_name = "TEXT", global = true)]
    search: Option<String>,
    #[arg(long, default_value_t = 100, global = true)]
    limit: u32,
    /// How many of the oldest items to skip
    #[arg(long, default_value_t = 0, global = true)]
    offset: u32,
}

#[derive(Args)]
struct ItemSelection {
    #[arg(required_unless_present = "all")]
    run: Option<String>,
    /// The step. Optional if the run has only one item
    step: Option<String>,
    /// Select every item that offers this choice and matches --task, --reason and --search
    #[arg(long, conflicts_with_all = ["run", "entry"])]
    all: bool,
    /// The number in the item's `entry` field. It keeps the decision from applying to a later item of the same step
    #[arg(long)]
    entry: Option<u64>,
    #[command(flatten)]
    decision: DecisionArgs,
}

#[derive(Subcommand)]
enum Action {
    /// List the open items, oldest first. This is the default
    List,
    /// Answer a question, even before it is asked, or give a step's result. For a step in doubt, use this only if the
    /// step took effect
    Answer {
        run: String,
        /// The step (optional if the run has one item), then a JSON value such as true, 12 or '"some text"'
        #[arg(value_name = "[STEP] VALUE", num_args = 1..=2, required = true, allow_negative_numbers = true)]
        words: Vec<String>,
        #[arg(long)]
        entry: Option<u64>,
        #[command(flatten)]
        decision: DecisionArgs,
    },
    /// Answer a question with true, or allow a step to be undone
    Approve(ItemSelection),
    /// Answer a question with false, or decline to undo a step
    Reject(ItemSelection),
    /// Run a step again. For a step in doubt, use this only if the step did not take effect
    Retry(ItemSelection),
    /// Give up on undoing a step, or let a parked run continue with its changed code
    Skip(ItemSelection),
    /// Undo the run's steps and mark the run as failed
    Abort(ItemSelection),
}

/// Parses an answer as JSON. Other text is taken as a string, but only if `item` is known and is not a yes/no question,
/// since the task's code could treat the string "no" as true.
fn parse_answer(item: Option<&Item>, text: &str) -> Result<Json> {
    let accepts_text = item.is_some_and(|item| !item.choices.contains(&Choice::Approve));
    match Json::parse(text.into()) {
        Ok(json) => Ok(json),
        Err(_) if accepts_text && !text.trim_start().starts_with(['{', '[', '"', '\'']) => {
            Json::of(text).map_err(anyhow::Error::msg)
        }
        Err(problem) => bail!("the value {problem}. Write true, false, a number, or text as '\"text\"'"),
    }
}

pub(super) fn indent(text: &str) -> String {
    text.lines().map(|line| format!("    {}\n", sanitize(line))).collect()
}

/// Formats an inbox item. Pass `false` for `with_traceback` if the same traceback has just been shown.
pub(super) fn format_item(item: &Item, with_traceback: bool) -> String {
    let deadline = item.deadline.map_or(String::new(), |deadline| format!(", deadline {}", relative_time(deadline)));
    let heading = [&*item.run, &item.step, &format!("[{}, {}{deadline}]", item.reason, relative_time(item.opened_at))]
        .map(sanitize);
    let value = item.value.as_ref().map(Json::as_str).or(item.excerpt.as_deref());
    let schema = item.schema.as_ref().filter(|schema| !schema.is_boolean()).and_then(|schema| Json::of(schema).ok());
    let lines = [
        Some(item.message.clone()),
        value.map(|value| truncate(value, 2000)),
        schema
            .filter(|schema| schema.as_str() != "{}")
            .map(|schema| format!("The answer has to fit {}", truncate(schema.as_str(), 2000))),
    ];
    let lines: String = lines.into_iter().flatten().map(|line| format!("  {}\n", sanitize(&line))).collect();
    let details: String =
        item.diff.iter().chain(item.traceback.iter().filter(|_| with_traceback)).map(|text| indent(text)).collect();
    let choices = item.choices.iter().map(ToString::to_string).collect::<Vec<_>>().join(" | ");
    format!("{}\n{lines}{details}  {choices}\n", heading.join("  "))
}

fn format_list(items: &[Item], total: u32) -> String {
    if items.is_empty() {
        return "Nothing needs a person.".into();
    }
    let is_new_traceback = |index: usize| index == 0 || items[index - 1].traceback != items[index].traceback;
    let formatted = items.iter().enumerate().map(|(index, item)| format_item(item, is_new_traceback(index)));
    let mut text = formatted.collect::<Vec<_>>().join("\n");
    text += "\nDecide with `tidegate inbox CHOICE RUN [STEP]`, or many at once with --all.";
    if total as usize > items.len() {
        text += &format!("\nThese are {} of {total} items; see --limit and --offset.", items.len());
    }
    text
}

impl ItemSelection {
    fn command(&self, choice: Choice, item: Option<&Item>, value: Option<Json>) -> Result<Command> {
        // Pin the decision to the item that was looked up, so that it cannot apply to a later item.
        let (step, entry) = match item {
            Some(item) => (Some(item.step.clone()), Some(item.entry)),
            None => (self.step.as_deref().map(Into::into), self.entry),
        };
        Ok(Command::Answer(Answer {
            in_time: false,
            step,
            entry,
            choice,
            value,
            attribution: self.decision.signature()?,
        }))
    }

    async fn plan_one(
        &self,
        store: &RunStore,
        run: &str,
        choice: Choice,
        value: Option<&str>,
    ) -> Result<PlannedCommand> {
        let detail = store.show(run).await?;
        let is_selected = |item: &&Item| {
            self.step.as_ref().is_none_or(|step| *step == *item.step)
                && self.entry.is_none_or(|entry| entry == item.entry)
        };
        let mut selected = detail.items.iter().filter(is_selected);
        // `None` unless exactly one item matches. The run then accepts or rejects the step and entry as given.
        let item = selected.next().filter(|_| selected.next().is_none());
        let warning =
            if choice == Choice::Abort { detail.on_cancel.clone() } else { item.and_then(|item| item.risk_of(choice)) };
        let value = value.map(|text| parse_answer(item, text)).transpose()?;
        Ok(PlannedCommand { run: run.into(), command: self.command(choice, item, value)?, warning })
    }

    /// Plans `choice` for every matching item. A step in doubt may already have taken effect, so it is retried only
    /// with an explicit `--reason in_doubt`.
    async fn plan_all(&self, store: &RunStore, filter: ItemFilter, choice: Choice) -> Result<Vec<PlannedCommand>> {
        let filter = ItemFilter { limit: Some(u32::MAX), offset: 0, ..filter };
        let mut plan: Vec<PlannedCommand> = Vec::new();
        for item in store.inbox(&filter).await?.items {
            let is_unsafe_retry = (item.reason, choice, filter.reason) == (Reason::InDoubt, Choice::Retry, None);
            let already_aborted = choice == Choice::Abort && plan.iter().any(|planned| planned.run == item.run);
            if item.choices.contains(&choice) && !is_unsafe_retry && !already_aborted {
                let warning =
                    if choice == Choice::Abort { store.show(&item.run).await?.on_cancel } else { item.risk_of(choice) };
                plan.push(PlannedCommand { command: self.command(choice, Some(&item), None)?, run: item.run, warning });
            }
        }
        Ok(plan)
    }
}

impl Inbox {
    pub async fn run(self, connect: Connect<'_>) -> Result<()> {
        let Inbox { action, store_args, task, reason, search, limit, offset } = self;
        let store = store_args.open(connect).await?;
        let filter = ItemFilter { task, reason, search, limit: Some(limit), offset };
        let (choice, selection, value) = match action.unwrap_or(Action::List) {
            Action::List => {
                let inbox = store.inbox(&filter).await?;
                return print(store_args.json, &inbox.items, |items| format_list(items, inbox.count));
            }
            Action::Answer { run, mut words, entry, decision } => {
                let value = words.pop();
                let selection = ItemSelection { run: Some(run), step: words.pop(), all: false, entry, decision };
                (Choice::Answer, selection, value)
            }
            Action::Approve(selection) => (Choice::Approve, selection, None),
            Action::Reject(selection) => (Choice::Reject, selection, None),
            Action::Retry(selection) => (Choice::Retry, selection, None),
            Action::Skip(selection) => (Choice::Skip, selection, None),
            Action::Abort(selection) => (Choice::Abort, selection, None),
        };
        let commands = match &selection.run {
            Some(run) => vec![selection.plan_one(&store, run, choice, value.as_deref()).await?],
            None => selection.plan_all(&store, filter, choice).await?,
        };
        send(&store, Plan { commands, is_bulk: selection.all }, &selection.decision, store_args.json).await
    }
}
