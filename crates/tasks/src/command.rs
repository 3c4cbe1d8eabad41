//! Inbox items, which a run opens for people, and commands, which it receives from outside.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

use crate::json::present;
use crate::{AnswerSchema, Error, Json, Name, Outcome, checked_name, checked_run_id};

/// How long a sender waits for its command to be applied. The command stays stored after a timeout.
pub(crate) const DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_WHY_BYTES: usize = 4000;

/// Why a run needs a person.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// Its code has asked a question.
    Question,
    /// A step has run out of retries.
    Failed,
    /// It is not known whether a step took effect.
    InDoubt,
    /// An undo needs approval.
    UndoApproval,
    /// An undo has run out of retries.
    UndoFailed,
    /// Its code has a programming error, or does not match its journal.
    Parked,
    /// Its journal cannot be read.
    Damaged,
}

/// What a person decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Choice {
    /// Supplies a question's answer or a step's result. For a step in doubt, confirms that the step took effect.
    Answer,
    /// Answers a question with `true`, or allows an undo to run.
    Approve,
    /// Answers a question with `false`, or prevents an undo from running.
    Reject,
    /// Tries again. For a step in doubt, confirms that the step did not take effect.
    Retry,
    /// Gives up an undo, or lets a parked run go on with its new code.
    Skip,
    /// Undoes the run's steps, and then fails the run.
    Abort,
}

/// A decision that waits for a person in the inbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Item {
    /// The run's id.
    pub run: Name,
    /// The run's task.
    pub task: Name,
    /// The step's name. Empty if the item is about the whole run.
    pub step: Name,
    /// The entry of the audit trail that opened it.
    pub entry: u64,
    /// Why a person is needed.
    pub reason: Reason,
    /// What happened, in words.
    pub message: String,
    /// The question, or the step's input. Missing if it is larger than 64 KB.
    pub value: Option<Json>,
    /// The decisions that it accepts.
    pub choices: Vec<Choice>,
    /// When it was opened.
    pub opened_at: Time,
    /// When it will be decided automatically, if nobody has answered.
    pub deadline: Option<Time>,
    /// The first part of the value, if the value is larger than 64 KB.
    #[serde(default)]
    pub excerpt: Option<String>,
    /// The JSON Schema that a question's answer has to fit.
    #[serde(default)]
    pub schema: Option<AnswerSchema>,
    /// Where the error was raised.
    #[serde(default)]
    pub traceback: Option<String>,
    /// A diff of the journal (`-`) against the current code (`+`).
    #[serde(default)]
    pub diff: Option<String>,
    /// What `skip` risks by letting a parked run go on: side effects that may run again, or the run's failure.
    #[serde(default)]
    pub warning: Option<String>,
}

impl Item {
    /// An item about a whole run, with no choices yet.
    pub(crate) fn new(run: &Name, task: &Name, entry: u64, reason: Reason, message: String, now: Time) -> Item {
        Item {
            run: run.clone(),
            task: task.clone(),
            step: Name::default(),
            entry,
            reason,
            message,
            value: None,
            choices: Vec::new(),
            opened_at: now,
            deadline: None,
            excerpt: None,
            schema: None,
            traceback: None,
            diff: None,
            warning: None,
        }
    }

    /// The warning to show before `choice`, if it can repeat a side effect.
    pub fn risk_of(&self, choice: Choice) -> Option<String> {
        match (self.reason, choice) {
            (Reason::InDoubt, Choice::Retry) => {
                Some(format!("{:?} will run again. If it did take effect, it happens twice.", self.step))
            }
            (Reason::Parked, Choice::Skip) => self.warning.clone(),
            _ => None,
        }
    }

    /// A summary in one sentence.
    pub fn headline(&self) -> String {
        let step = if self.step.is_empty() { String::new() } else { format!(" at {:?}", self.step) };
        format!("the run {:?} of {} needs a person{step}: {}", self.run, self.task, self.message)
    }
}

/// Who decided, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attribution {
    pub by: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
}

impl Attribution {
    pub fn new(by: &str, why: Option<String>) -> Result<Attribution, Error> {
        if why.as_ref().is_some_and(|why| why.len() > MAX_WHY_BYTES) {
            return Err(Error::invalid("why", format!("must have at most {MAX_WHY_BYTES} bytes")));
        }
        Ok(Attribution { by: checked_name("by", by)?, why })
    }

    /// The attribution of an automatic decision, such as one made when a deadline passes.
    pub(crate) fn automatic(by: &str) -> Attribution {
        Attribution { by: by.into(), why: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    /// Optional if the run has only one open item.
    pub step: Option<Name>,
    /// The item's `entry`. Setting it keeps the answer from applying to a later item of the same step.
    pub entry: Option<u64>,
    pub choice: Choice,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub value: Option<Json>,
    #[serde(rename = "signature")]
    pub attribution: Attribution,
    /// The answer was accepted before the item's deadline, so it applies even if a worker reads it later.
    #[serde(default)]
    pub in_time: bool,
}

/// An event that a program sends to a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SentEvent {
    pub name: Name,
    /// A second event with the same name and id is ignored.
    pub id: Option<Name>,
    pub value: Json,
    /// An event that was sent before a deadline meets it, even if a worker reads it later.
    pub sent_at: Time,
}

impl Command {
    pub fn send(name: &str, value: Json, id: Option<&str>, now: Time) -> Result<Command, Error> {
        let id = id.map(checked_run_id).transpose()?;
        Ok(Command::Send(SentEvent { name: checked_name("name", name)?, id, value, sent_at: now }))
    }

    /// The sender's attribution, if the command cancels or aborts the run.
    pub(crate) fn cancel_attribution(&self) -> Option<&Attribution> {
        match self {
            Command::Cancel(attribution) => Some(attribution),
            Command::Answer(answer) if answer.choice == Choice::Abort => Some(&answer.attribution),
            _ => None,
        }
    }

    /// Sets `in_time` on an answer that has been validated against its run and is being queued for a worker.
    pub(crate) fn accepted(self) -> Command {
        if let Command::Answer(answer) = self { Command::Answer(Answer { in_time: true, ..answer }) } else { self }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Answer(Answer),
    Cancel(Attribution),
    /// Retries whatever has failed. Steps in doubt are not retried.
    Retry(Attribution),
    Send(SentEvent),
    ChildEnded {
        step: Name,
        outcome: Outcome,
    },
}
