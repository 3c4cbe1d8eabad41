//! The messages that are stored in a run's workflow history.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidegate_policy::Time;

use crate::{Error, Item, Json, Name, RunOptions, RunView};

/// The version of these messages. A history with a later version is refused.
pub(super) const FORMAT: u32 = 1;

/// The refusal that is recorded for a signal whose event the run has had already.
pub(super) const DUPLICATE: &str = "duplicate";

pub(super) fn to_json(message: &impl Serialize) -> String {
    serde_json::to_string(message).expect("a message always serialises")
}

/// Shortens a name for the summary in Temporal's UI. The limit is 400 bytes, and escaping can triple a name's length.
pub(super) fn summary(name: &str) -> &str {
    &name[..name.floor_char_boundary(120)]
}

/// JSON of any size, inline or in pages. See [`BlobStore`](super::blob_store::BlobStore).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum BlobRef {
    Value(Box<RawValue>),
    Paged { pages: Vec<String>, tail: String },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct WorkflowInput {
    pub format: u32,
    #[serde(rename = "origin")]
    pub run_options: RunOptions,
    pub digest: String,
    pub created_at: Time,
    /// The run's input, or the [`JournalSegment`] that earlier executions recorded.
    #[serde(rename = "past")]
    pub initial_state: InitialState,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mail: Vec<Mail>,
    /// Follow-up activities that the previous execution had not finished.
    #[serde(rename = "errands", default, skip_serializing_if = "Vec::is_empty")]
    pub follow_ups: Vec<Activity>,
    /// The [`TurnInput::token`] for this execution's first turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum InitialState {
    Input(BlobRef),
    Journal(BlobRef),
}

impl WorkflowInput {
    pub fn read(text: &str) -> Result<WorkflowInput, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        match serde_json::from_str(text).map(|Versioned { format }| format) {
            Ok(..=FORMAT) => Ok(serde_json::from_str(text)?),
            Ok(newer) => Err(Error::Store(format!(
                "a run was written by a newer Tidegate (format {newer}; this one reads up to {FORMAT})"
            ))),
            Err(_) => Err(Error::Conflict("that id belongs to a workflow that is not Tidegate's".into())),
        }
    }
}

/// A signal. One with no command only triggers a turn.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Mail {
    pub id: u64,
    pub command: Option<BlobRef>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct JournalSegment {
    /// The preceding segment, if an earlier workflow execution recorded it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earlier: Option<BlobRef>,
    /// Each entry's hash and line.
    pub lines: Vec<(String, Box<RawValue>)>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, Json>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<(Name, Option<Item>)>,
    /// The ids of the signals that the run has processed, each with the reason if its command was refused.
    #[serde(rename = "read", skip_serializing_if = "Vec::is_empty")]
    pub processed_mail: Vec<(u64, Option<String>)>,
    /// The blob pages that the run has started to use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pages: Vec<String>,
    /// The workers whose code did not match the journal: one for each consecutive turn that declined the run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub declined_by: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Memo {
    pub run: RunView,
    pub parked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ActivityKind {
    /// Temporal does not retry it, since the state machine decides on further attempts.
    Step,
    /// It is retried until it succeeds.
    #[serde(rename = "errand")]
    FollowUp,
    /// It is retried for about a day, and its run does not wait for it.
    #[serde(rename = "notice")]
    Webhook,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Activity {
    /// For a step, the number of the journal entry that started the attempt.
    pub id: String,
    pub kind: ActivityKind,
    pub summary: String,
    pub payload: String,
    /// The most times that Temporal may try it. Zero for no limit.
    pub attempts: u32,
    /// Seconds without a heartbeat after which its worker counts as lost.
    pub lease: f64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ActivityInput {
    pub run: Name,
    pub work: ActivityWork,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ActivityWork {
    /// An attempt that Temporal delivers only once.
    Step { job: BlobRef, input: BlobRef },
    /// An attempt that must not run twice. Temporal may redeliver it, since it can be lost on the way to a closing
    /// worker. So a worker first claims it with a heartbeat, which tells the next worker that it may have started.
    ClaimedStep { job: BlobRef, input: BlobRef },
    #[serde(rename = "letters")]
    SendMessages(BlobRef),
    #[serde(rename = "announce")]
    CallWebhook(BlobRef),
    /// Releases the listed blob pages, once the run has ended.
    Release(BlobRef),
    /// Offers the run's next turn to any worker.
    Move,
}

/// A turn's input. It is not recorded.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct TurnInput {
    pub run: Name,
    /// The random token that the previous turn returned. A worker that has the run cached under it needs no history.
    pub token: Option<u64>,
    /// The workflow's input, and the results of its turns.
    pub history: Option<(String, Vec<String>)>,
    pub mail: Vec<String>,
    /// The steps that have ended, by activity id. The report is missing if the worker was lost.
    pub ended: Vec<(String, Option<String>)>,
    pub cancelled: bool,
    /// The history is getting long, so no step may start.
    pub draining: bool,
    /// Set once no step is running, so that the workflow can continue as new. Holds the follow-ups in progress.
    pub handover: Option<Vec<Activity>>,
}

impl TurnInput {
    /// Whether this is the first turn of a workflow execution.
    pub fn is_first(&self) -> bool {
        self.history.as_ref().is_some_and(|(_, turns)| turns.is_empty())
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct TurnOutput {
    /// The turn's [`JournalSegment`]. Missing if the worker needs the history first.
    #[serde(rename = "leaf")]
    pub segment: Option<BlobRef>,
    pub token: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub start: Vec<Activity>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cancel: Vec<String>,
    /// When the next turn is due, and in how many seconds that is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wake: Option<(Time, f64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memo: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
    /// The follow-up that releases the run's blob pages, just before the workflow ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<Activity>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum End {
    Continue(String),
    Complete(String),
    Fail { kind: String, message: String },
}
