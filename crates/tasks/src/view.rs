//! Runs, as people and programs are shown them.

use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

use crate::{Item, Json, Name, State, StepView};

/// A run in a listing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunView {
    /// Its id.
    pub id: Name,
    /// Its task.
    pub task: Name,
    /// Where it stands.
    pub state: State,
    /// The run that started it.
    pub parent: Option<Name>,
    /// When it was started.
    pub created_at: Time,
    /// When something last happened in it.
    pub updated_at: Time,
    /// Why it failed or was cancelled.
    pub error: Option<String>,
    /// Only its id and its state are remembered.
    pub pruned: bool,
}

/// All that is known of a run.
#[derive(Clone, Debug, Serialize)]
pub struct RunDetail {
    /// What a listing has.
    #[serde(flatten)]
    pub run: RunView,
    /// What it was started with.
    pub input: Json,
    /// What it returned.
    pub result: Option<Json>,
    /// In the order in which they began.
    pub steps: Vec<StepView>,
    /// What it needs a person for.
    pub items: Vec<Item>,
}

/// Which runs to list. The newest come first.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Only those in this state.
    pub state: Option<State>,
    /// Only those of this task.
    pub task: Option<Name>,
    /// Only those that come after this run: the last of the previous page.
    pub after: Option<Name>,
    /// 100 unless set.
    pub limit: Option<u32>,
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
    /// When.
    pub at: Time,
}

/// A command has been stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    /// The run's id.
    pub run: Name,
    /// Its state now.
    pub state: State,
    /// It is an answer to a question that has not been asked yet, and is kept until it is.
    pub early: bool,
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
