//! The requests that a task's code makes, the attempts that carry them out, and their outcomes.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidegate_policy::RetryPolicy;

use crate::json::present;
use crate::{AnswerSchema, Error, Json, Name};

const MAX_NAME_BYTES: usize = 200;
/// Longer than a name, because a child's id is its parent's id plus its step's name.
pub(crate) const MAX_RUN_ID_BYTES: usize = 900;
const DAY_SECS: f64 = 86_400.0;

fn reject_if(is_invalid: bool, field: &'static str, problem: &str) -> Result<(), Error> {
    if is_invalid { Err(Error::invalid(field, problem)) } else { Ok(()) }
}

fn check_identifier(field: &'static str, name: &str, max_bytes: usize) -> Result<Name, Error> {
    if name.is_empty() || name.len() > max_bytes || name.contains(char::is_control) || name.trim() != name {
        let rule = format!("must have 1 to {max_bytes} bytes, with no control character and no space at either end");
        return Err(Error::invalid(field, rule));
    }
    Ok(name.into())
}

pub fn checked_name(field: &'static str, name: &str) -> Result<Name, Error> {
    check_identifier(field, name, MAX_NAME_BYTES)
}

pub fn checked_run_id(id: &str) -> Result<Name, Error> {
    check_identifier("id", id, MAX_RUN_ID_BYTES)
}

/// What running a step twice would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// It has no side effect, so repeating it only costs time or money.
    None,
    /// Repeating it is safe, because it passes its idempotency key on.
    Idempotent,
    /// Repeating it would do harm.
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
    /// How long the called service remembers an idempotency key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key_ttl: Option<f64>,
    /// The step has a `reconcile` function, which finds out whether it took effect.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reconciles: bool,
    /// When its retries run out, the error is raised in the task's code instead of going to a person.
    #[serde(default, skip_serializing_if = "is_default")]
    pub raises: bool,
    /// Whether undoing the step needs a person's approval. The default is `true` only for an `AtMostOnce` step.
    #[serde(default, skip_serializing_if = "is_default")]
    pub approve_undo: Option<bool>,
}

impl StepOptions {
    pub fn new(function: Name, effect: Effect) -> StepOptions {
        StepOptions {
            function,
            effect,
            retry: RetryPolicy::default(),
            timeout: None,
            key_ttl: None,
            reconciles: false,
            raises: false,
            approve_undo: None,
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        checked_name("name", &self.function)?;
        if let Err(setting) = self.retry.validate() {
            return Err(Error::invalid(setting.field, format!("must be {}", setting.must_be)));
        }
        reject_if(self.timeout == Some(0.0), "timeout", "must be above zero")?;
        reject_if(self.key_ttl == Some(0.0), "key_ttl", "must be above zero")?;
        reject_if(self.key_ttl.is_some() && self.effect != Effect::Idempotent, "key_ttl", "is for an idempotent step")?;
        reject_if(self.reconciles && self.effect == Effect::None, "reconcile", "is for a step that has an effect")
    }

    pub(crate) fn key_ttl_secs(&self) -> f64 {
        self.key_ttl.unwrap_or(DAY_SECS)
    }
}

/// The step that undoes a step or a child task. It gets the same input as the call that it undoes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Undo(pub Arc<StepOptions>);

/// The calls and tokens that a task expects to use, reserved on its first model.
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
    /// `agent`, `profile` and `need` apply to the run's model calls.
    #[serde(default, skip_serializing_if = "is_default")]
    pub agent: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub profile: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub need: Option<Need>,
    /// How many seconds a person is given to decide each of the run's inbox items.
    #[serde(default, skip_serializing_if = "is_default")]
    pub answer_within: Option<f64>,
    /// The run was started without its task's definition, so its first worker supplies `need` and `answer_within`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_name: bool,
}

impl RunOptions {
    pub fn by_name(task: &str) -> Result<RunOptions, Error> {
        Ok(RunOptions { task: checked_name("task", task)?, by_name: true, ..RunOptions::default() })
    }

    pub fn check(&self) -> Result<(), Error> {
        checked_name("name", &self.task)?;
        let Need { calls, tokens } = self.need.unwrap_or_default();
        reject_if(calls == Some(0), "calls", "must be above zero")?;
        reject_if(tokens == Some(0), "tokens", "must be above zero")?;
        reject_if(self.answer_within == Some(0.0), "answer_within", "must be above zero")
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
        /// How many seconds a person is given to answer.
        within: Option<f64>,
        /// The answer's schema. Without one, any JSON is accepted.
        #[serde(default, skip_serializing_if = "is_default")]
        answer: Option<AnswerSchema>,
    },
    Child(Box<RunOptions>),
    /// Waits for the next event of this name, for at most `within` seconds.
    Event {
        name: Name,
        within: Option<f64>,
    },
}

impl Kind {
    pub(crate) fn has_effect(&self) -> bool {
        match self {
            Kind::Step(options) => options.effect != Effect::None,
            Kind::Child(_) => true,
            Kind::Sleep { .. } | Kind::Question { .. } | Kind::Event { .. } => false,
        }
    }

    pub(crate) fn answer_schema(&self) -> Option<&AnswerSchema> {
        if let Kind::Question { answer, .. } = self { answer.as_ref() } else { None }
    }

    /// The step's function, or the child's task.
    pub(crate) fn function(&self) -> Option<&Name> {
        match self {
            Kind::Step(options) => Some(&options.function),
            Kind::Child(run_options) => Some(&run_options.task),
            Kind::Sleep { .. } | Kind::Question { .. } | Kind::Event { .. } => None,
        }
    }

    /// Describes the call. Replay treats two calls as the same if their descriptions and inputs are equal.
    pub(crate) fn describe(&self) -> String {
        match self {
            Kind::Step(options) => format!("the function {}", options.function),
            Kind::Child(run_options) => format!("the task {}", run_options.task),
            Kind::Sleep { .. } => "a sleep".into(),
            Kind::Question { .. } => "a question".into(),
            Kind::Event { name, .. } => format!("a wait for the event {name}"),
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

/// The result that the task's code receives for a [`Request`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done(Json),
    Failed(String),
    /// The deadline of a question or of a wait for an event has passed.
    Unanswered,
}

/// What an undo is told about the step that it reverses.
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
pub struct AttemptSpec {
    pub run: Name,
    #[serde(rename = "origin")]
    pub run_options: Arc<RunOptions>,
    pub step: Name,
    /// The number of the `Attempting` or `Reconciling` journal entry that was recorded for this attempt.
    pub entry: u64,
    pub function: Name,
    pub effect: Effect,
    /// The step's `reconcile` function is to be run, not the step.
    pub reconcile: bool,
    pub attempt: u32,
    pub idempotency_key: String,
    pub input: Json,
    pub undone: Option<Undone>,
    /// The calls and tokens to reserve for the task. `None` once the run has called a model.
    pub need: Option<Need>,
    pub timeout: Option<f64>,
    /// The run's next step may be on another machine, so its reservation (see `need`) is left to expire.
    #[serde(skip)]
    pub may_change_worker: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttemptOutcome {
    /// The result. From `reconcile`, it means that the step took effect.
    Done(Json),
    /// The step has definitely not taken effect.
    Refused(String),
    /// This worker could not start the step: it lacks the function, say, or the function cannot take the input.
    NotStarted(String),
    /// `wait` is the retry delay that the called service asked for, in seconds.
    Failed { error: String, retryable: bool, wait: Option<f64> },
    /// A limit blocks the step for `wait` seconds.
    Postponed { error: String, wait: f64 },
    /// The attempt was interrupted, or its worker was lost. If `lingering` is set, it may still be running.
    #[serde(rename = "cut")]
    Interrupted { lingering: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttemptReport {
    #[serde(rename = "ending")]
    pub outcome: AttemptOutcome,
    /// How many of the attempt's model calls were answered.
    pub calls: u32,
    /// The cost of all its model calls, in US dollars.
    pub cost: Option<f64>,
    /// A tool call in the attempt began a side effect that has no durable idempotency key.
    pub acted: bool,
    /// The worker that ran the attempt is shutting down.
    pub closing: bool,
    /// The error is a programming error, which goes to a person and never fails the run by itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_bug: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub traceback: Option<String>,
    /// The attempt has stored progress in Temporal, which must be released when the run ends.
    #[serde(default, skip_serializing_if = "is_default")]
    pub emitted: bool,
}

impl From<AttemptOutcome> for AttemptReport {
    fn from(outcome: AttemptOutcome) -> AttemptReport {
        AttemptReport {
            outcome,
            calls: 0,
            cost: None,
            acted: false,
            closing: false,
            is_bug: false,
            traceback: None,
            emitted: false,
        }
    }
}

impl AttemptReport {
    /// Reports a programming error, which retrying cannot fix.
    pub fn from_bug(error: String, traceback: Option<String>) -> AttemptReport {
        let outcome = AttemptOutcome::Failed { error, retryable: false, wait: None };
        AttemptReport { is_bug: true, traceback, ..outcome.into() }
    }
}
