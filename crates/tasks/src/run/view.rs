//! A run's steps, as people are shown them.

use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

use super::{Call, Run, Stage};
use crate::{Effect, Json, Kind, Name, Outcome, Reason};

/// A step, a sleep, a question, a child or an undo.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepView {
    /// Its name in the run.
    pub step: Name,
    /// `step`, `sleep`, `question`, `child` or `undo`.
    pub kind: String,
    /// The step's function, or the child's task.
    pub function: Option<Name>,
    /// What running it twice would do.
    pub effect: Option<Effect>,
    /// `waiting`, `running`, `in_doubt`, `needs_person`, `completed`, `failed`, `unanswered` or `withdrawn`.
    pub status: String,
    /// How often it was started.
    pub attempts: u32,
    /// When it goes on by itself.
    pub due: Option<Time>,
    /// Its result.
    pub result: Option<Json>,
    /// Its latest error.
    pub error: Option<String>,
    /// What its model calls cost, in US dollars.
    pub cost: Option<f64>,
}

impl Call {
    fn view(&self) -> StepView {
        let (kind, function) = match &self.kind {
            Kind::Step(rules) => (if self.undoes.is_some() { "undo" } else { "step" }, Some(rules.function.clone())),
            Kind::Child(origin) => ("child", Some(origin.task.clone())),
            Kind::Sleep { .. } => ("sleep", None),
            Kind::Question { .. } => ("question", None),
        };
        let (mut result, mut error) = (None, self.last_setback.as_ref().map(|(_, error)| error.clone()));
        let (status, due) = match &self.stage {
            Stage::Due(due) => ("waiting", Some(*due).filter(|due| *due != Time::default())),
            Stage::Doubted(due) => ("in_doubt", Some(*due)),
            Stage::Asking { reason: Reason::InDoubt, deadline, .. } => ("in_doubt", *deadline),
            Stage::Working { reconciling: true, .. } => ("in_doubt", None),
            Stage::Working { .. } | Stage::Awaiting { .. } => ("running", None),
            Stage::Asking { deadline, .. } => ("needs_person", *deadline),
            Stage::Withdrawn => ("withdrawn", None),
            Stage::Over(Outcome::Unanswered) => ("unanswered", None),
            Stage::Over(Outcome::Failed(last)) => {
                error = Some(last.clone());
                ("failed", None)
            }
            Stage::Over(Outcome::Done(value)) => {
                result = Some(value.clone());
                ("completed", None)
            }
        };
        StepView {
            step: self.name.clone(),
            kind: kind.into(),
            function,
            effect: self.rules().map(|rules| rules.effect),
            status: status.into(),
            attempts: self.attempts,
            due,
            result,
            error,
            cost: self.cost,
        }
    }
}

impl Run {
    /// Of a run that has been loaded and not resumed.
    pub fn steps(&self) -> Vec<StepView> {
        self.calls.iter().map(Call::view).collect()
    }

    pub fn early_answers(&self) -> usize {
        self.early_answers.len()
    }

    pub fn input(&self) -> &Json {
        &self.input
    }
}
