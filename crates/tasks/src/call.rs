//! What a task's code asks for, the attempts that follow, and what comes of them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidegate_policy::RetryPolicy;

use crate::json::present;
use crate::{AnswerSchema, Error, Json, Name};

const LONGEST_NAME: usize = 200;
/// A child's id is its parent's and its step's name.
pub(crate) const LONGEST_RUN_ID: usize = 900;
const DAY: f64 = 86_400.0;

fn checked(field: &'static str, name: &str, longest: usize) -> Result<Name, Error> {
    if name.is_empty() || name.len() > longest || name.contains(char::is_control) || name.trim() != name {
        let rule = format!("must have 1 to {longest} bytes, with no control character and no space at either end");
        return Err(Error::invalid(field, rule));
    }
    Ok(name.into())
}

pub fn checked_name(field: &'static str, name: &str) -> Result<Name, Error> {
    checked(field, name, LONGEST_NAME)
}

pub fn checked_run_id(id: &str) -> Result<Name, Error> {
    checked("id", id, LONGEST_RUN_ID)
}

/// What running a step twice would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// Nothing but cost time or money.
    None,
    /// Nothing, because it passes its idempotency key on.
    Idempotent,
    /// Harm.
    AtMostOnce,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// How a step's function is run. Times are in seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepOptions {
    pub function: Name,
    pub effect: Effect,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retry: RetryPolicy,
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout: Option<f64>,
    /// How long the other side remembers an idempotency key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key_ttl: Option<f64>,
    /// It has a function that finds out whether it took effect.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reconciles: bool,
    /// When its retries are spent it fails in the task's code, and no person is asked.
    #[serde(default, skip_serializing_if = "is_default")]
    pub raises: bool,
    /// Whether undoing it needs a person's approval. Unless set, it does if the step is `AtMostOnce`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub approve_undo: Option<bool>,
}

impl StepOptions {
    pub fn new(function: Name, effect: Effect) -> StepOptions {
        let retry = RetryPolicy::default();
        StepOptions {
            function,
            effect,
            retry,
            timeout: None,
            key_ttl: None,
            reconciles: false,
            raises: false,
            approve_undo: None,
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        checked_name("name", &self.function)?;
        self.retry
            .validate()
            .map_err(|setting| Error::invalid(setting.field, format!("must be {}", setting.must_be)))?;
        let faults = [
            (self.timeout == Some(0.0), "timeout", "must be above zero"),
            (self.key_ttl == Some(0.0), "key_ttl", "must be above zero"),
            (self.key_ttl.is_some() && self.effect != Effect::Idempotent, "key_ttl", "is for an idempotent step"),
            (self.reconciles && self.effect == Effect::None, "reconcile", "is for a step that has an effect"),
        ];
        faults
            .into_iter()
            .find(|fault| fault.0)
            .map_or(Ok(()), |(_, field, problem)| Err(Error::invalid(field, problem)))
    }

    pub(crate) fn key_lasts(&self) -> f64 {
        self.key_ttl.unwrap_or(DAY)
    }
}

/// The step that takes back a step or a child task. It gets the same input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Undo(pub Arc<StepOptions>);

/// What a task will ask of its first model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Need {
    pub calls: Option<u64>,
    pub tokens: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parent {
    pub run: Name,
    pub step: Name,
}

/// What a run is started with, apart from its id and its input.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunOptions {
    pub task: Name,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<Parent>,
    /// This and the next two are for its model calls.
    #[serde(default, skip_serializing_if = "is_default")]
    pub agent: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub profile: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub need: Option<Need>,
    /// Seconds that a person has for each of its items.
    #[serde(default, skip_serializing_if = "is_default")]
    pub answer_within: Option<f64>,
}

impl RunOptions {
    pub fn check(&self) -> Result<(), Error> {
        checked_name("name", &self.task)?;
        let Need { calls, tokens } = self.need.unwrap_or_default();
        let zeros = [
            ("calls", calls == Some(0)),
            ("tokens", tokens == Some(0)),
            ("answer_within", self.answer_within == Some(0.0)),
        ];
        zeros
            .into_iter()
            .find(|zero| zero.1)
            .map_or(Ok(()), |(field, _)| Err(Error::invalid(field, "must be above zero")))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Step(Arc<StepOptions>),
    Sleep {
        seconds: f64,
    },
    Question {
        within: Option<f64>,
        /// Without one, any JSON will do.
        #[serde(default, skip_serializing_if = "is_default")]
        answer: Option<AnswerSchema>,
    },
    Child(Box<RunOptions>),
}

impl Kind {
    pub(crate) fn has_effect(&self) -> bool {
        match self {
            Kind::Step(rules) => rules.effect != Effect::None,
            Kind::Child(_) => true,
            Kind::Sleep { .. } | Kind::Question { .. } => false,
        }
    }

    pub(crate) fn answer_schema(&self) -> Option<&AnswerSchema> {
        if let Kind::Question { answer, .. } = self { answer.as_ref() } else { None }
    }

    /// The step's function, or the child's task.
    pub(crate) fn function(&self) -> Option<&Name> {
        match self {
            Kind::Step(rules) => Some(&rules.function),
            Kind::Child(origin) => Some(&origin.task),
            Kind::Sleep { .. } | Kind::Question { .. } => None,
        }
    }

    /// Two calls that are described alike, and have the same input, are the same call.
    pub(crate) fn describe(&self) -> String {
        match self {
            Kind::Step(rules) => format!("the function {}", rules.function),
            Kind::Child(origin) => format!("the task {}", origin.task),
            Kind::Sleep { .. } => "a sleep".into(),
            Kind::Question { .. } => "a question".into(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub step: Name,
    pub kind: Kind,
    pub input: Json,
    pub undo: Option<Undo>,
}

/// What the code gets for a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done(Json),
    Failed(String),
    /// A question's deadline has passed.
    Unanswered,
}

/// The step that an undo takes back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Undone {
    pub idempotency_key: String,
    /// Its function, or the child's task.
    #[serde(default)]
    pub function: Option<Name>,
    /// Missing if it is not known whether the step took effect.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub result: Option<Json>,
}

/// One attempt at a step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub run: Name,
    pub origin: Arc<RunOptions>,
    pub step: Name,
    /// The entry that records its intent.
    pub entry: u64,
    pub function: Name,
    pub effect: Effect,
    /// The step's `reconcile` function is to be run, not the step.
    pub reconcile: bool,
    pub attempt: u32,
    pub idempotency_key: String,
    pub input: Json,
    pub undone: Option<Undone>,
    /// The task's need, until a model call has declared it.
    pub need: Option<Need>,
    pub timeout: Option<f64>,
    /// The run's next step may be on another machine, so its reservation is left to run out.
    #[serde(skip)]
    pub roams: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttemptOutcome {
    /// From `reconcile`: the step took effect, with this result.
    Done(Json),
    /// It has definitely not taken effect.
    Refused(String),
    /// This worker could not begin it. It lacks the function, say, or the function cannot take the input.
    NotStarted(String),
    /// `wait` is in seconds, as the other side stated it.
    Failed { error: String, retryable: bool, wait: Option<f64> },
    /// A limit is in the way for `wait` seconds.
    Postponed { error: String, wait: f64 },
    /// It was interrupted, or lost with its worker. One that is `lingering` may still be running.
    Cut { lingering: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttemptReport {
    pub ending: AttemptOutcome,
    /// How many of its model calls were answered, and what all of them cost in US dollars.
    pub calls: u32,
    pub cost: Option<f64>,
    /// A tool in it began a side effect that has no lasting key.
    pub acted: bool,
    /// The worker that made it is closing.
    pub closing: bool,
    /// Its error is a programming error. That goes to a person, and never fails the run by itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_bug: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub traceback: Option<String>,
}

impl From<AttemptOutcome> for AttemptReport {
    fn from(ending: AttemptOutcome) -> AttemptReport {
        AttemptReport { ending, calls: 0, cost: None, acted: false, closing: false, is_bug: false, traceback: None }
    }
}

impl AttemptReport {
    /// For a programming error that no other attempt can get past.
    pub fn of_bug(error: String, traceback: Option<String>) -> AttemptReport {
        AttemptReport {
            is_bug: true,
            traceback,
            ..AttemptOutcome::Failed { error, retryable: false, wait: None }.into()
        }
    }
}
