//! What goes into a pool and what comes out.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{CircuitId, CounterReading, Demand, Failure, Limit, NamedLimit, Priority, Source, Time, Usage};

/// One run of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Replica(pub u32);

impl Replica {
    pub fn call(self, number: u32) -> CallId {
        CallId(u64::from(self.0) << 32 | u64::from(number))
    }

    pub(crate) fn calls(self) -> RangeInclusive<CallId> {
        self.call(0)..=self.call(u32::MAX)
    }
}

impl CallId {
    pub fn replica(self) -> Replica {
        Replica((self.0 >> 32) as u32)
    }
}

/// A task's whole need, as it declares it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Need {
    pub calls: Option<f64>,
    pub tokens: Option<f64>,
    /// Seconds without a call after which the task counts as abandoned.
    pub idle: f64,
}

/// Names a call across all its attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId(u64);

/// Hashes of the credential and the model that a call goes out with. The provider keeps its counters by these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Account {
    pub credential: u64,
    pub model: u64,
}

/// A place in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuePosition {
    pub priority: Priority,
    /// When the call first asked. A retry keeps this, and so its place.
    pub since: Time,
    /// A hash of who shares fairly with whom.
    pub agent: u64,
    /// When its task began. Between agents with equal claims, the oldest task goes first.
    pub started: Time,
    /// It waited before, and was sent away.
    pub returning: bool,
    /// Its turn has come already: the provider throttled it, or its task has prepaid it.
    pub ahead: bool,
    /// Its task holds a reservation. The pool sets this.
    pub continuing: bool,
}

impl QueuePosition {
    pub fn new(priority: Priority, agent: u64, since: Time) -> QueuePosition {
        QueuePosition { priority, since, agent, started: since, returning: false, ahead: false, continuing: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub call: CallId,
    pub account: Account,
    pub circuit: CircuitId,
    pub demand: Demand,
    pub order: QueuePosition,
    /// A hash of its task's name, or zero.
    pub task: u64,
    pub need: Option<Need>,
    /// It follows a failure of the provider's.
    pub retry: bool,
    /// It would rather go elsewhere now than at its deadline.
    pub has_fallback: bool,
    /// When it stops waiting.
    pub deadline: Time,
    /// Seconds for which its lease holds, unless renewed.
    pub lease: f64,
    /// It has failed at this target lately, so another failure says nothing new about the target.
    #[serde(default)]
    pub has_failed: bool,
    /// It asks the model to reason at length before it answers.
    #[serde(default)]
    pub reasons_long: bool,
}

/// What a call waits for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Blocker {
    Pause,
    Ramp,
    Limit(Limit),
    Concurrency { limit: u32, source: Source },
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Blocker::Pause => f.write_str("a pause after the provider's refusal"),
            Blocker::Ramp => f.write_str("a gradual start"),
            Blocker::Limit(limit) => write!(f, "the limit of {limit}"),
            Blocker::Concurrency { limit, .. } => write!(f, "the limit of {limit} calls at once"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Denial {
    /// No wait would help.
    NeverFits { limit: Limit, need: f64 },
    /// The day's quota cannot cover the whole task. `wait` is until it can, if it ever can.
    BeyondTheDay { limit: Limit, need: f64, left: f64, wait: Option<f64> },
    /// The provider has said that the quota is used up. `wait` is until it comes back, if that is known.
    Parked { wait: Option<f64> },
    /// The provider rejects the key that the gateway has for it.
    KeyRejected,
    /// The call's turn is `wait` seconds away, which is past its deadline.
    TooLong { wait: f64, blocker: Blocker },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Go,
    Deny(Denial),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dispatch {
    pub decided: Vec<(CallId, Decision)>,
    /// When to dispatch again if nothing else happens, a waiter of this replica to see to it, and what for.
    pub next: Option<(Time, CallId, Blocker)>,
}

/// A throttle, as the refused call sees it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Throttle {
    /// Seconds that the call's retry policy says to wait.
    pub delay: f64,
    /// Whether `delay` is the provider's own figure.
    pub stated: bool,
    /// How often this call has been throttled, this time included.
    pub count: u32,
    /// Nothing reads it, but stored entries have it in this position.
    pub previous: Option<Time>,
    /// The program itself has reported it, so it needs no second refusal to pause the pool. Stored entries
    /// without this field were written when every throttle counted so.
    #[serde(default = "yes")]
    pub is_certain: bool,
}

fn yes() -> bool {
    true
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    /// A stream has opened, and may yet turn out to hold an error.
    Pending,
    Accepted,
    Throttled {
        named: Option<NamedLimit>,
        throttle: Throttle,
    },
    Failed(Failure),
    /// The key is the gateway's own, and the provider does not take it.
    KeyRejected,
}

/// What the provider made of a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProviderFeedback {
    pub readings: Vec<CounterReading>,
    pub verdict: Verdict,
}

/// What a call cost.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Settlement {
    Used(Usage),
    /// It may have run in full, so its estimate stands.
    Unknown,
    /// The provider turned it down: it counts as a request, with no tokens.
    Rejected,
    NotSent,
}

/// Where a throttled call comes back in the queue, once it has waited as long as it was told to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Requeue {
    /// The pool has no say: the call was not throttled.
    Unchanged,
    InPlace,
    AtTheBack,
    /// Nobody else is held back. So many of all calls are refused in this way.
    Alone {
        stray_share: f64,
    },
    /// It is larger than a whole limit.
    NeverFits,
}
