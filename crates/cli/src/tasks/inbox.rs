//! `tidegate inbox`: lists and decides the items that need a person.

use anyhow::bail;
use clap::{Args, Subcommand};
use tidegate_tasks::{Answer, Choice, Command, Item, ItemFilter, Json, Name, Reason, RunStore};

use super::send::{DecisionArgs, Planned};
use super::{Connect, StoreArgs};
use crate::text::{clipped, relative, sanitize};

#[derive(Args)]
pub struct Inbox {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    place: StoreArgs,
    /// Only the items of this task
    #[arg(long, global = true)]
    task: Option<Name>,
    /// Only these items: question, failed, in_doubt, undo_approval, undo_failed, parked or damaged
    #[arg(long, global = true)]
    reason: Option<Reason>,
    /// Only the items of runs whose id contains this
    #[arg(long, value_name = "TEXT", global = true)]
    search: Option<String>,
    #[arg(long, default_value_t = 100, global = true)]
    limit: u32,
    /// How many of the oldest items to leave out
    #[arg(long, default_value_t = 0, global = true)]
    offset: u32,
}

#[derive(Args)]
struct ItemSelection {
    #[arg(required_unless_present = "all")]
    run: Option<String>,
    /// It can be left out if the run has one item
    step: Option<String>,
    /// Every item that takes this choice and matches --task, --reason and --search
    #[arg(long, conflicts_with_all = ["run", "entry"])]
    all: bool,
    /// The item's `entry`, so that a later item of the same step is not answered by mistake
    #[arg(long)]
    entry: Option<u64>,
    #[command(flatten)]
    signed: DecisionArgs,
}

#[derive(Subcommand)]
enum Action {
    /// List the open items, oldest first. This is the default
    List,
    /// Answer a question, even before it is asked, or give a step's result. For a step in doubt: it took effect
    Answer {
        run: String,
        /// The step, which can be left out if the run has one item, and then JSON such as true, 12 or '"some text"'
        #[arg(value_name = "[STEP] VALUE", num_args = 1..=2, required = true, allow_negative_numbers = true)]
        words: Vec<String>,
        #[arg(long)]
        entry: Option<u64>,
        #[command(flatten)]
        signed: DecisionArgs,
    },
    /// Answer a question with true, or let an undo run
    Approve(ItemSelection),
    /// Answer a question with false, or leave a step as it is
    Reject(ItemSelection),
    /// Run a step again. For a step in doubt: it did not take effect
    Retry(ItemSelection),
    /// Give up an undo, or let a parked run go on with its new code
    Skip(ItemSelection),
    /// Undo the run's steps and fail it
    Abort(ItemSelection),
}

/// Parses an answer as JSON. A bare word is taken as a string, unless the question also accepts true and false, because
/// a program would treat the string "no" as true.
fn value_for(item: Option<&Item>, text: &str) -> anyhow::Result<Json> {
    let takes_text = item.is_some_and(|item| !item.choices.contains(&Choice::Approve));
    match Json::parse(text.into()) {
        Ok(json) => Ok(json),
        Err(_) if takes_text && !text.trim_start().starts_with(['{', '[', '"', '\'']) => {
            Json::of(text).map_err(anyhow::Error::msg)
        }
        Err(problem) => bail!("the value {problem}. Write true, false, a number, or text as '\"text\"'"),
    }
}

pub(super) fn indented(text: &str) -> String {
    text.lines().map(|line| format!("    {}\n", sanitize(line))).collect()
}

/// Formats an inbox item. Pass `false` for `with_traceback` if the same traceback has just been shown.
pub(super) fn item(item: &Item, with_traceback: bool) -> String {
    let deadline = item.deadline.map_or(String::new(), |deadline| format!(", deadline {}", relative(deadline)));
    let head =
        [&*item.run, &item.step, &format!("[{}, {}{deadline}]", item.reason, relative(item.opened_at))].map(sanitize);
    let value = item.value.as_ref().map(Json::as_str).or(item.excerpt.as_deref());
    let schema = item.schema.as_ref().filter(|schema| !schema.is_boolean()).and_then(|schema| Json::of(schema).ok());
    let lines = [
        Some(item.message.clone()),
        value.map(|value| clipped(value, 2000)),
        schema.map(|schema| format!("The answer has to fit {}", clipped(schema.as_str(), 2000))),
    ];
    let lines: String = lines.into_iter().flatten().map(|line| format!("  {}\n", sanitize(&line))).collect();
    let details: String =
        item.diff.iter().chain(item.traceback.iter().filter(|_| with_traceback)).map(|text| indented(text)).collect();
    let choices = item.choices.iter().map(ToString::to_string).collect::<Vec<_>>().join(" | ");
    format!("{}\n{lines}{details}  {choices}\n", head.join("  "))
}

fn listing(items: &[Item], count: u32) -> String {
    if items.is_empty() {
        return "Nothing needs a person.".into();
    }
    let more = match count as usize > items.len() {
        true => format!("\nThese are {} of {count} items; see --limit and --offset.", items.len()),
        false => String::new(),
    };
    let is_new = |index: usize| index == 0 || items[index - 1].traceback != items[index].traceback;
    let shown: Vec<String> = items.iter().enumerate().map(|(index, open)| item(open, is_new(index))).collect();
    format!("{}\nDecide with `tidegate inbox CHOICE RUN [STEP]`, or many at once with --all.{more}", shown.join("\n"))
}

impl ItemSelection {
    fn command(&self, choice: Choice, item: Option<&Item>, value: Option<Json>) -> anyhow::Result<Command> {
        // Pin the decision to the item that was looked up, so that it cannot apply to a later one.
        let (step, entry) = match item {
            Some(item) => (Some(item.step.clone()), Some(item.entry)),
            None => (self.step.as_deref().map(Into::into), self.entry),
        };
        Ok(Command::Answer(Answer { in_time: false, step, entry, choice, value, signature: self.signed.signature()? }))
    }

    async fn plan_one(
        &self,
        store: &RunStore,
        run: &str,
        choice: Choice,
        value: Option<&str>,
    ) -> anyhow::Result<Planned> {
        let detail = store.show(run).await?;
        let is_selected = |item: &&Item| {
            self.step.as_ref().is_none_or(|step| *step == *item.step)
                && self.entry.is_none_or(|entry| entry == item.entry)
        };
        let mut selected = detail.items.iter().filter(is_selected);
        let item = selected.next().filter(|_| selected.next().is_none());
        let warning =
            if choice == Choice::Abort { detail.on_cancel.clone() } else { item.and_then(|item| item.risk_of(choice)) };
        let value = value.map(|text| value_for(item, text)).transpose()?;
        Ok(Planned { run: run.into(), command: self.command(choice, item, value)?, warning })
    }

    /// Plans `choice` for every matching item. Steps in doubt are retried only with an explicit `--reason in_doubt`.
    async fn plan_all(&self, store: &RunStore, filter: ItemFilter, choice: Choice) -> anyhow::Result<Vec<Planned>> {
        let filter = ItemFilter { limit: Some(u32::MAX), offset: 0, ..filter };
        let mut plan: Vec<Planned> = Vec::new();
        for item in store.inbox(&filter).await?.items {
            let is_doubt = (item.reason, choice, filter.reason) == (Reason::InDoubt, Choice::Retry, None);
            let is_aborted = choice == Choice::Abort && plan.iter().any(|planned| planned.run == item.run);
            if item.choices.contains(&choice) && !is_doubt && !is_aborted {
                let warning =
                    if choice == Choice::Abort { store.show(&item.run).await?.on_cancel } else { item.risk_of(choice) };
                plan.push(Planned { command: self.command(choice, Some(&item), None)?, run: item.run, warning });
            }
        }
        Ok(plan)
    }
}

impl Inbox {
    pub async fn run(self, connect: Connect<'_>) -> anyhow::Result<()> {
        let Inbox { action, place, task, reason, search, limit, offset } = self;
        let (store, filter) =
            (place.open(connect).await?, ItemFilter { task, reason, search, limit: Some(limit), offset });
        let (choice, selection, value) = match action.unwrap_or(Action::List) {
            Action::List => {
                let inbox = store.inbox(&filter).await?;
                return place.print(&inbox.items, |items| listing(items, inbox.count));
            }
            Action::Answer { run, mut words, entry, signed } => {
                let value = words.pop();
                (Choice::Answer, ItemSelection { run: Some(run), step: words.pop(), all: false, entry, signed }, value)
            }
            Action::Approve(selection) => (Choice::Approve, selection, None),
            Action::Reject(selection) => (Choice::Reject, selection, None),
            Action::Retry(selection) => (Choice::Retry, selection, None),
            Action::Skip(selection) => (Choice::Skip, selection, None),
            Action::Abort(selection) => (Choice::Abort, selection, None),
        };
        let plan = match &selection.run {
            Some(run) => vec![selection.plan_one(&store, run, choice, value.as_deref()).await?],
            None => selection.plan_all(&store, filter, choice).await?,
        };
        place.send(&store, plan, &selection.signed, selection.all).await
    }
}
