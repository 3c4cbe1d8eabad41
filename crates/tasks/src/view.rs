//! Views of runs for people and programs, and the filters that select them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

use crate::{ClosedItem, Error, Item, Json, Name, Outcome, Reason, Run, RunOptions, State, StepView};

pub(crate) const DEFAULT_PAGE_SIZE: u32 = 100;

/// A run to create, unless its id is already taken.
pub struct Start {
    pub id: Name,
    pub run_options: RunOptions,
    pub input: Json,
}

impl Start {
    /// Fails unless the existing run has the same task, parent and input. `digest` is the hash of that run's input.
    pub(crate) fn check_matches(&self, view: &RunView, digest: &str) -> Result<(), Error> {
        let parent = self.run_options.parent.as_ref().map(|parent| &parent.run);
        let difference = match view {
            view if view.task != self.run_options.task => format!("is of the task {}", view.task),
            view if parent.is_some() && view.parent.as_ref() != parent => "is not this run's child".into(),
            _ if digest != self.input.digest() => "has another input".into(),
            _ => return Ok(()),
        };
        Err(Error::Conflict(format!("there is a run {:?} already, which {difference}", self.id)))
    }
}

/// A run, with its result if it has completed.
pub type RunWithResult = (RunView, Option<Json>);

/// A run in a listing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunView {
    /// Its id.
    pub id: Name,
    /// Its task.
    pub task: Name,
    /// Its state.
    pub state: State,
    /// The run that started it.
    pub parent: Option<Name>,
    /// When it was started.
    pub created_at: Time,
    /// When something last happened in it.
    pub updated_at: Time,
    /// Why it failed or was cancelled.
    pub error: Option<String>,
    /// The run's journal has been deleted, leaving only its id and its state.
    pub pruned: bool,
    /// The run is ready to execute, but no worker has claimed it.
    #[serde(default)]
    pub waiting_for_worker: bool,
}

impl RunView {
    pub(crate) fn new(id: &Name, run_options: &RunOptions, created_at: Time) -> RunView {
        RunView {
            id: id.clone(),
            task: run_options.task.clone(),
            state: State::Running,
            parent: run_options.parent.as_ref().map(|parent| parent.run.clone()),
            created_at,
            updated_at: created_at,
            error: None,
            pruned: false,
            waiting_for_worker: false,
        }
    }
}

impl Run {
    pub(crate) fn view(&self, created_at: Time, updated_at: Time) -> RunView {
        let new = RunView::new(self.id(), self.run_options(), created_at);
        RunView { state: self.state(), updated_at, error: self.error(), ..new }
    }

    pub(crate) fn error(&self) -> Option<String> {
        if let Some(Outcome::Failed(error)) = self.outcome() { Some(error) } else { None }
    }
}

/// All that is known of a run.
#[derive(Clone, Debug, Serialize)]
pub struct RunDetail {
    /// The fields that a listing shows.
    #[serde(flatten)]
    pub run: RunView,
    /// Its input.
    pub input: Json,
    /// What it returned.
    pub result: Option<Json>,
    /// Its steps, in the order in which they began.
    pub steps: Vec<StepView>,
    /// Its open inbox items.
    pub items: Vec<Item>,
    /// How its earlier items were closed.
    pub closed_items: Vec<ClosedItem>,
    /// How many events of each name no wait has taken.
    pub queued_events: BTreeMap<Name, usize>,
    /// Why it is being stopped. Set only until it has ended.
    pub stopping: Option<String>,
    /// A description, for people, of which steps cancelling or aborting would undo. Missing if the run has ended or is
    /// already being stopped.
    pub on_cancel: Option<String>,
    /// Why it cannot be retried. Missing if it can.
    pub retry_refusal: Option<String>,
}

impl RunDetail {
    /// `run` is missing if its journal has been pruned or is damaged.
    pub(crate) fn new(view: RunView, run: Option<&Run>, items: Vec<Item>) -> RunDetail {
        let result = if let Some(Outcome::Done(result)) = run.and_then(Run::outcome) { Some(result) } else { None };
        let (input, steps) = run.map(|run| (run.input().clone(), run.steps())).unwrap_or_default();
        let (on_cancel, retry_refusal) = match run {
            _ if view.state.is_final() && run.is_none_or(|run| !run.state().is_final()) => {
                (None, Some("it cannot go on from its journal".into()))
            }
            Some(run) => (run.cancel_preview(), run.check_retry(false).err().map(|refusal| refusal.to_string())),
            None => (Some("Nothing is undone, because its journal cannot be read.".into()), None),
        };
        let closed_items = run.map(Run::closed_items).unwrap_or_default();
        let (stopping, queued_events) = (run.and_then(Run::stopping), run.map(Run::queued_events).unwrap_or_default());
        RunDetail {
            run: view,
            input,
            result,
            steps,
            items,
            closed_items,
            queued_events,
            stopping,
            on_cancel,
            retry_refusal,
        }
    }
}

/// Which runs to list. The newest come first.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Only those in this state.
    pub state: Option<State>,
    /// Only those of this task.
    pub task: Option<Name>,
    /// Only those whose id contains this.
    pub search: Option<String>,
    /// Only the children of this run.
    pub parent: Option<Name>,
    /// For paging: the id of the last run on the previous page.
    pub after: Option<Name>,
    /// 100 unless set.
    pub limit: Option<u32>,
}

/// Which items to list. The oldest come first.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ItemFilter {
    pub task: Option<Name>,
    pub reason: Option<Reason>,
    /// Only those whose run's id contains this.
    pub search: Option<String>,
    /// 100 unless set.
    pub limit: Option<u32>,
    #[serde(default)]
    pub offset: u32,
}

#[derive(Debug, Default, Serialize)]
pub struct Inbox {
    pub items: Vec<Item>,
    /// The number of matching items on all pages.
    pub count: u32,
}

/// A run has entered a state.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Transition {
    /// The run's id.
    pub run: Name,
    /// Its task.
    pub task: Name,
    /// The state.
    pub state: State,
    /// When the run entered the state.
    pub at: Time,
}

/// Confirms that a command has been stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    /// The run's id.
    pub run: Name,
    /// Its state now.
    pub state: State,
    /// The command answers a question that has not been asked yet. The answer is kept until the run asks.
    pub early: bool,
    /// The run already had an event with this name and id, so nothing was done.
    pub duplicate: bool,
    /// The run cannot continue until a worker claims it.
    pub waiting_for_worker: bool,
}

/// How long to wait for a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    Now,
    /// Until it has ended or needs a person.
    Halted,
    Ended,
}

impl Until {
    pub fn is_met_by(self, state: State) -> bool {
        self == Until::Now || state.is_final() || (self == Until::Halted && state == State::NeedsPerson)
    }
}
