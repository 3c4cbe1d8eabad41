//! A run's journal, which is also its audit trail.

use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

use crate::call::is_default;
use crate::{Attribution, Choice, Delta, Json, Kind, Name, Need, Reason, RunOptions, Undo};

/// The state of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It is executing, or waits for a worker.
    Running,
    /// It waits for a time, an event or a child.
    Sleeping,
    /// It has an item in the inbox.
    NeedsPerson,
    /// It has failed or been cancelled, and its steps are being undone.
    Compensating,
    /// It has its result.
    Completed,
    /// Its code raised an error, or it was aborted.
    Failed,
    /// A person or its parent stopped it.
    Cancelled,
}

impl State {
    /// Whether the run is over.
    pub fn is_final(self) -> bool {
        matches!(self, State::Completed | State::Failed | State::Cancelled)
    }
}

/// Why an attempt produced no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    Error,
    /// The step reported that it did not take effect.
    Refused,
    /// A limit blocked it, so the step is postponed.
    Limit,
    Timeout,
    Crash,
    /// Its worker was closing, or the run no longer needed it.
    Stopped,
    /// Its worker could not begin it.
    NotStarted,
}

/// Why a run is parked: its code has a bug, or does not match its journal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ParkCause {
    pub message: String,
    /// The recorded steps that the code contradicts or skips.
    pub steps: Vec<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub traceback: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub diff: Option<String>,
    /// What `skip` risks by letting a parked run go on: side effects that may run again, or the run's failure.
    #[serde(default, skip_serializing_if = "is_default")]
    pub warning: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    /// The entry's value is the run's input.
    Created(RunOptions),
    /// The task's own settings, for a run that was started by name.
    Configured {
        need: Option<Need>,
        answer_within: Option<f64>,
    },
    /// The entry's value is the call's input, unless this is a step with no effect.
    Called {
        step: Name,
        kind: Kind,
        digest: String,
        #[serde(default, skip_serializing_if = "is_default")]
        undo: Option<Undo>,
        /// The input of a step with no effect, as a delta against its function's previous input, or else against the
        /// run's input.
        #[serde(default, skip_serializing_if = "is_default")]
        delta: Option<Delta>,
    },
    /// Edited code has redefined a step or a question that has no result yet. The value is as for `Called`.
    Amended {
        step: Name,
        kind: Kind,
        digest: String,
    },
    /// `step` is going to undo the step `undoes`.
    Undoing {
        step: Name,
        undoes: Name,
    },
    /// An attempt is about to start. This entry is stored first, so that a crash cannot hide the attempt.
    Attempting {
        step: Name,
        attempt: u32,
    },
    AttemptFailed {
        step: Name,
        how: FailureKind,
        error: String,
        /// The attempt was interrupted, but may still be running.
        #[serde(default, skip_serializing_if = "is_default")]
        lingering: bool,
        /// A tool call in the attempt began a side effect that has no durable idempotency key.
        #[serde(default, skip_serializing_if = "is_default")]
        acted: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        is_bug: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        traceback: Option<String>,
    },
    /// The model calls that an attempt made, recorded just before its outcome. `cost` is in US dollars.
    Spent {
        step: Name,
        calls: u32,
        cost: Option<f64>,
    },
    Scheduled {
        step: Name,
        due: Time,
    },
    /// The step's `reconcile` function is scheduled, to find out whether it took effect.
    Doubted {
        step: Name,
        due: Time,
    },
    Reconciling {
        step: Name,
    },
    /// `took_effect` is missing if that could not be found out.
    Reconciled {
        step: Name,
        took_effect: Option<bool>,
        #[serde(default, skip_serializing_if = "is_default")]
        error: Option<String>,
    },
    /// The entry's value is the result.
    Completed {
        step: Name,
    },
    Failed {
        step: Name,
        error: String,
    },
    Unanswered {
        step: Name,
    },
    /// Nothing waits for the call any more.
    Withdrawn {
        step: Name,
    },
    /// A cancel command is sent to a child.
    Recalled {
        step: Name,
    },
    /// The code waits again for a call that was withdrawn.
    Revived {
        step: Name,
    },
    Asked {
        step: Name,
        reason: Reason,
        message: String,
        deadline: Option<Time>,
    },
    Parked(ParkCause),
    /// The parked run goes on, because its code runs and matches the journal again.
    Unparked,
    /// An inbox item was decided. `step` is empty for a parked run. If no item is open, the entry's value answers a
    /// question that has not been asked yet.
    Answered {
        step: Name,
        choice: Choice,
        #[serde(flatten)]
        attribution: Attribution,
    },
    /// A program has sent the run an event. The entry's value is the event's.
    Received {
        name: Name,
        id: Option<Name>,
    },
    /// A queued command was refused when it reached the run.
    Ignored {
        why: String,
    },
    /// The run has begun to end, and `verdict` will be its final state. The entry's value is the result.
    Closing {
        verdict: State,
        #[serde(default, skip_serializing_if = "is_default")]
        error: Option<String>,
        #[serde(flatten)]
        attribution: Option<Attribution>,
    },
    Entered {
        state: State,
    },
    /// The run was resumed after its worker was lost.
    Recovered,
    /// A failed or cancelled run is retried.
    Reopened(Attribution),
    /// All earlier entries were deleted. `after` is the hash of the last deleted entry.
    Pruned {
        after: String,
        #[serde(flatten)]
        attribution: Attribution,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// Counted from 1 in each run.
    pub number: u64,
    pub at: Time,
    pub event: Event,
    pub value: Option<Json>,
}
