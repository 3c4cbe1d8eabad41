//! The inputs and outputs of a pool.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    Account, CallId, CircuitId, CounterReading, Demand, Failure, Hold, Limit, NamedLimit, Priority, Source, Time, Usage,
};

/// The total calls and tokens that a task declares it will use.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Need {
    pub calls: Option<f64>,
    pub tokens: Option<f64>,
    /// Seconds without a call after which the task counts as abandoned.
    pub idle: f64,
}

/// The facts that determine a call's position in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuePosition {
    pub priority: Priority,
    /// When the call first arrived. A retry keeps this time, and so its position.
    pub since: Time,
    /// A hash of the agent, which is the unit of fair queueing.
    pub agent: u64,
    /// When the call's task began. Ties between agents go to the oldest task.
    pub started: Time,
    /// The call was queued before and rejected, and the client has retried it.
    pub returning: bool,
    /// The call skips the queue, because the provider throttled it on its turn or its task's reservation covers it.
    pub ahead: bool,
    /// The call continues a task that already holds a reservation. The pool sets this.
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
    /// The call is a retry after a provider failure.
    pub retry: bool,
    /// The call has a fallback, so it should be rejected at once if it cannot be admitted by its deadline.
    pub has_fallback: bool,
    /// When the call stops waiting in the queue.
    pub deadline: Time,
    /// Seconds that the call may hold its concurrency slot once admitted, unless it renews this lease.
    pub lease: f64,
    /// The request recently failed at this target, so another failure says nothing new about the target.
    #[serde(default)]
    pub has_failed: bool,
    /// The request asks for extended reasoning, so a long delay before the answer is expected.
    #[serde(default, rename = "reasons_long")]
    pub expects_long_reasoning: bool,
}

/// What a call waits for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Blocker {
    Pause,
    /// The gradual start after a pause or idle time.
    Ramp,
    Limit(Limit),
    Concurrency {
        limit: u32,
        source: Source,
    },
    /// The scheduler, before the pool's queue.
    Held(Hold),
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Blocker::Pause => f.write_str("a pause after the provider's refusal"),
            Blocker::Ramp => f.write_str("a gradual start"),
            Blocker::Limit(limit) => write!(f, "the limit of {limit}"),
            Blocker::Concurrency { limit, .. } => write!(f, "the limit of {limit} calls at once"),
            Blocker::Held(Hold::Cache) => f.write_str("the prompt cache"),
            Blocker::Held(Hold::Server) => f.write_str("a busy server"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Denial {
    /// The call is larger than the whole limit.
    NeverFits { limit: Limit, need: f64 },
    /// The daily quota cannot cover the whole task. `wait` is the seconds until it can, if ever.
    BeyondTheDay { limit: Limit, need: f64, left: f64, wait: Option<f64> },
    /// The provider reported the quota as exhausted. `wait` is the seconds until it resets, if known.
    Parked { wait: Option<f64> },
    /// The provider rejects the gateway's API key.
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
    /// When to dispatch again if nothing changes, the local waiter that should do it, and what blocks the queue.
    pub next: Option<(Time, CallId, Blocker)>,
}

/// Details of a throttled attempt.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Throttle {
    /// Seconds that the call's retry policy says to wait.
    pub delay: f64,
    /// Whether `delay` is the provider's own figure.
    pub stated: bool,
    /// How often this call has been throttled, this time included.
    pub count: u32,
    /// Unused, but stored entries have a field in this position.
    pub previous: Option<Time>,
    /// A tool reported the throttle, so one is enough to pause the pool. True if a stored entry lacks it.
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
    /// The provider answered, or began to.
    Accepted,
    /// The provider refused the call as over a rate limit. `named` is the limit that the refusal names, if any.
    Throttled { named: Option<NamedLimit>, throttle: Throttle },
    /// Any other error.
    Failed(Failure),
    /// The provider rejected the gateway's own API key.
    KeyRejected,
}

/// The provider's response to a call: its rate limit headers and its verdict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProviderFeedback {
    pub readings: Vec<CounterReading>,
    pub verdict: Verdict,
}

/// How a call is charged when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Settlement {
    Used(Usage),
    /// The call may have run in full, so it is charged its estimate.
    Unknown,
    /// The provider rejected the call, which counts as one request with no tokens.
    Rejected,
    NotSent,
}

/// Where a throttled call rejoins the queue after its retry delay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Requeue {
    /// The call was not throttled.
    Unchanged,
    /// The call keeps its position.
    InPlace,
    /// The call goes behind the others, so that a different request probes the pause.
    AtTheBack,
    /// Only this call backs off; the pool is not paused. `stray_share` is the share of all calls refused in this way.
    Alone { stray_share: f64 },
    /// The call is larger than a whole limit.
    NeverFits,
}
