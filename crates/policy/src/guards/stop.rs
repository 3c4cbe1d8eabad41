//! Who is stopped, and why.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Time;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reason {
    SamePrompt { calls: u32 },
    SameToolCall { turns: u32 },
    Errors { mistakes: f64, calls: f64 },
    Spending { spent: f64, usual: f64, window: f64 },
    SameAnswer { turns: u32 },
    SameRejection { calls: u32 },
    Overflow { calls: u32, bytes: u64 },
    Waste { calls: u32, usd: f64 },
}

impl Reason {
    pub fn guard(&self) -> &'static str {
        match self {
            Reason::Errors { .. } => "error_rate",
            Reason::Spending { .. } => "cost_velocity",
            _ => "loop",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Reason::SamePrompt { calls } => {
                write!(f, "a loop: {calls} calls in a row repeated a prompt and got the same answer")
            }
            Reason::SameToolCall { turns } => {
                write!(f, "a loop: {turns} turns in a row repeated a tool call and got the same result")
            }
            Reason::SameAnswer { turns } => {
                write!(f, "a loop: {turns} turns in a row repeated a message and got the same answer")
            }
            Reason::SameRejection { calls } => {
                write!(f, "a loop: {calls} calls in a row repeated a prompt that was rejected")
            }
            Reason::Overflow { calls, .. } => {
                write!(f, "a loop: {calls} calls in a row were too long for the model, and none was shortened")
            }
            Reason::Waste { calls, usd } => {
                write!(f, "a loop: {calls} calls in a row brought nothing new, and cost ${usd:.2}")
            }
            Reason::Errors { mistakes, calls } => {
                write!(f, "its error rate: {mistakes:.0} of its last {calls:.0} calls were rejected")
            }
            Reason::Spending { spent, usual, window } => {
                write!(f, "its cost velocity: ${spent:.2} in {window} s, against a usual ${usual:.2}")
            }
        }
    }
}

/// An identity that the guards track.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub id: u64,
    /// `(kind, name)`, where the kind is `agent`, `task`, `user`, `conversation` or `prompt`. `None` for callers that
    /// cannot be told apart. A stop on those blocks nothing, and only records that an alert was raised.
    pub name: Option<(String, String)>,
    /// The agent or Tidegate key that the subject belongs to.
    #[serde(default)]
    pub under: Option<String>,
    /// The name and the team of the caller's Tidegate key.
    #[serde(default)]
    pub key: Option<String>,
    #[serde(default)]
    pub team: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub subject: Subject,
    pub reason: Reason,
    pub until: Time,
    /// The caller or agent whose statistics caused the stop, if that is not the subject itself.
    #[serde(default, rename = "owner")]
    pub evidence_from: Option<u64>,
}

impl Stop {
    /// Whether the stop blocks a request of this length. A context overflow stop allows shorter requests.
    pub(super) fn blocks(&self, length: u64) -> bool {
        self.subject.name.is_some() && !matches!(self.reason, Reason::Overflow { bytes, .. } if length < bytes)
    }
}
