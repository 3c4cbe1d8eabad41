//! Views of a run's steps and closed items.

use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

use super::{Call, Closing, Run, Stage};
use crate::{Effect, Entry, Event, Json, Kind, Name, Outcome, Reason};

/// A step, a sleep, a question, a wait for an event, a child or an undo.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepView {
    /// Its name in the run.
    pub step: Name,
    /// `step`, `sleep`, `question`, `event`, `child` or `undo`.
    pub kind: String,
    /// The step's function, or the child's task.
    pub function: Option<Name>,
    /// What running it twice would do.
    pub effect: Option<Effect>,
    /// `waiting`, `running`, `interrupted` (its worker has died), `in_doubt`, `needs_person`, `completed`, `failed`,
    /// `unanswered` or `withdrawn`.
    pub status: String,
    /// How many times it was started.
    pub attempts: u32,
    /// When its retry, its deadline or the end of its sleep is due.
    pub due: Option<Time>,
    /// Its result.
    pub result: Option<Json>,
    /// Its latest error.
    pub error: Option<String>,
    /// Where the latest error was raised.
    pub traceback: Option<String>,
    /// What its model calls cost, in US dollars.
    pub cost: Option<f64>,
}

/// An item that has left the inbox.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ClosedItem {
    /// The item's `entry`.
    pub entry: u64,
    /// A person's choice, or `cancelled`, `unanswered`, `resumed`, `replaced` or `withdrawn`.
    pub how: String,
    /// Who decided.
    pub by: Option<Name>,
    /// Their reason.
    pub why: Option<String>,
    /// When it was closed.
    pub at: Time,
}

impl ClosedItem {
    pub(super) fn new(opened: u64, closed_by: &Entry, closing: Option<&Closing>) -> ClosedItem {
        let (how, attribution) = match (&closed_by.event, closing.and_then(|closing| closing.attribution.as_ref())) {
            (Event::Answered { choice, attribution, .. }, _) => (choice.to_string(), Some(attribution)),
            (Event::Unanswered { .. }, _) => ("unanswered".into(), None),
            (Event::Unparked, _) => ("resumed".into(), None),
            (Event::Parked(_) | Event::Asked { .. }, _) => ("replaced".into(), None),
            (_, Some(attribution)) => ("cancelled".into(), Some(attribution)),
            (_, None) => ("withdrawn".into(), None),
        };
        let (by, why) = (attribution.map(|it| it.by.clone()), attribution.and_then(|it| it.why.clone()));
        ClosedItem { entry: opened, how, by, why, at: closed_by.at }
    }
}

impl Call {
    fn view(&self) -> StepView {
        let kind = match self.kind {
            Kind::Step(_) if self.undoes.is_some() => "undo",
            Kind::Step(_) => "step",
            Kind::Child(_) => "child",
            Kind::Sleep { .. } => "sleep",
            Kind::Question { .. } => "question",
            Kind::Event { .. } => "event",
        };
        let (mut result, mut error) = (None, self.last_failure.as_ref().map(|(_, error)| error.clone()));
        let (status, due) = match &self.stage {
            Stage::Due(due) => ("waiting", Some(*due).filter(|due| *due != Time::default())),
            Stage::Doubted(due) => ("in_doubt", Some(*due)),
            Stage::Asking { reason: Reason::InDoubt, deadline, .. } => ("in_doubt", *deadline),
            Stage::Attempting { reconciling: true, .. } => ("in_doubt", None),
            Stage::Attempting { .. } | Stage::AwaitingChild { .. } => ("running", None),
            Stage::Asking { deadline, .. } => ("needs_person", *deadline),
            Stage::AwaitingEvent { deadline } => ("waiting", *deadline),
            Stage::Withdrawn => ("withdrawn", None),
            Stage::Finished(Outcome::Unanswered) => ("unanswered", None),
            Stage::Finished(Outcome::Failed(last)) => {
                error = Some(last.clone());
                ("failed", None)
            }
            Stage::Finished(Outcome::Done(value)) => {
                result = Some(value.clone());
                ("completed", None)
            }
        };
        StepView {
            step: self.name.clone(),
            kind: kind.into(),
            function: self.kind.function().cloned(),
            effect: self.options().map(|options| options.effect),
            status: status.into(),
            attempts: self.attempts,
            due,
            result,
            error,
            traceback: self.traceback.clone(),
            cost: self.cost,
        }
    }
}

impl Run {
    /// Call it only on a run that has been loaded and not resumed, since results are freed once the code has them.
    pub fn steps(&self) -> Vec<StepView> {
        self.calls.iter().map(Call::view).collect()
    }

    pub fn closed_items(&self) -> Vec<ClosedItem> {
        self.closed_items.clone()
    }

    pub fn early_answer_count(&self) -> usize {
        self.early_answers.len()
    }

    pub fn input(&self) -> &Json {
        &self.input
    }
}
